"""The executor on SmolLM2-135M beside transformers in fp32: speed, KL, and fp16 perplexity."""

from statistics import mean, median, quantiles

import torch
from measuring import SMOLLM2, cost_of_call, wikitext
from transformers import AutoModelForCausalLM

import quantlab
from quantlab.models.convert import open_model
from quantlab.tasks import TASKS
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.score import score

WINDOWS = 16
ROUNDS = 3


@torch.inference_mode()
def main() -> None:
    path = open_model(SMOLLM2).path
    model = quantlab.load(path, device="cpu")
    peer = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    task = TASKS["causal-lm"](model, None)
    data = task.read(DataSource(str(wikitext("test"))), "evaluation").take(WINDOWS)

    logits = {}
    runners = {
        "quantlab": lambda: logits.update(ours=model.predict(inputs)["logits"]),
        "transformers": lambda: logits.update(theirs=peer(tokens, use_cache=False).logits),
    }
    seconds = {name: [] for name in runners}
    divergences = []
    for index, sample in enumerate([data.samples[0], *data.samples * ROUNDS]):
        inputs = sample.load()
        tokens = torch.tensor(inputs["input_ids"], dtype=torch.long)
        for name in sorted(runners, reverse=index % 2 == 1):
            seconds[name].append(cost_of_call(runners[name]).wall_seconds)
        log_p, log_q = (
            torch.as_tensor(logits.pop(key)).double().log_softmax(-1) for key in ("theirs", "ours")
        )
        divergences.append((log_p.exp() * (log_p - log_q)).sum(-1).mean().item())

    # The first pair only warms both up.
    ours, theirs = (times[1:] for times in seconds.values())
    low, speed, high = quantiles(b / a for a, b in zip(ours, theirs, strict=True))
    print(f"seconds a window: quantlab {median(ours):.3f}, transformers {median(theirs):.3f}")
    print(
        f"quantlab runs at {speed:.2f} times transformers' speed (quartiles {low:.2f}, {high:.2f})"
    )
    print(f"KL from transformers: {mean(divergences[1:]):.1e}")

    half = quantlab.load(path, precision="fp16", device="cpu")
    row = score(task, {"fp16": task.runner(half)}, task.runner(model), data)["fp16"]
    print(f"fp16: perplexity {row['perplexity']:.3f}, {row['perplexity_ratio']:.5f} times fp32's")


if __name__ == "__main__":
    main()
