"""CUDA's time over the CPU's, on a model of SmolLM2-135M's shape with random weights.

It needs no download. The losses show that both devices did the same work, and nothing of quality.
"""

import argparse
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

from quantlab.fitting.chain.candidates import Candidates
from quantlab.fitting.chain.layers import Calibration
from quantlab.fitting.chain.run import fit_plan, split_off
from quantlab.fitting.chain.scorer import WeightScorer
from quantlab.fitting.chain.steps import resolve
from quantlab.fitting.statistics.matrices import decoded_weight
from quantlab.mil.package import Package
from quantlab.models.convert import open_model
from quantlab.runtime.lazy_weights import LazyWeights
from quantlab.runtime.model import Model
from quantlab.support.errors import QuantlabWarning
from quantlab.tasks import TASKS
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.score import score
from quantlab.weights.prepare import prepare
from quantlab.weights.schemes import Scheme, parse_scheme

LENGTH = 512
VOCABULARY = 49152


def save_model_and_text(folder: Path, windows: int, layers: int) -> None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).half().save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=windows * LENGTH)
    (folder / "text.txt").write_text(" ".join(map(str, tokens)))


def stages(
    package: Package, text: Path, scheme: Scheme, device: str, scratch: Path
) -> dict[str, Callable[[], object]]:
    """To be run in order. Each gives its loss, if it has one."""
    prepared = prepare(package, [scheme], [], 18)
    plan, model = prepared.uniform(scheme), Model(prepared.package, device=device)
    task = TASKS["causal-lm"](model, str(text.parent))
    runner, data = task.runner(model), task.read(DataSource(str(text)), "calibration")
    fitted_on, validation_samples = split_off(data)
    candidates = Candidates(
        resolve("gptq", [scheme])[0], Calibration(runner, task, data, prepared.free)
    )
    scorer = WeightScorer(runner, runner, task, data.samples, scratch)
    list(scorer.losses({}))  # A search stores the float outputs once, before its trials.

    def trial() -> float:
        codes = {site: candidates.codes(site, own) for site, own in plan.items()}
        weights = LazyWeights().of(
            plan, lambda site: decoded_weight(site, codes[site], model.device)
        )
        return float(np.mean(list(scorer.losses(weights))))

    def best() -> float | None:
        calibration = Calibration(runner, task, fitted_on, prepared.free)
        return fit_plan(calibration, validation_samples, resolve("best", [scheme]), plan).state.loss

    return {
        "scoring": lambda: score(task, {"float": runner}, None, data)["float"]["perplexity"],
        "gptq": lambda: candidates.build({site: [own] for site, own in plan.items()}),
        "a trial": trial,
        "best": best,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheme", type=parse_scheme, default="int4-b32")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--layers", type=int, default=30)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    warnings.simplefilter("ignore", QuantlabWarning)
    print(f"{torch.cuda.get_device_name()} against {torch.get_num_threads()} CPU threads")
    on_cuda: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["QUANTLAB_CACHE"], folder = f"{scratch}/cache", Path(scratch, "model")
        save_model_and_text(folder, options.windows, options.layers)
        package = open_model(str(folder), length=LENGTH)
        for device in ("cuda", "cpu"):
            (own := Path(scratch, device)).mkdir()
            found = stages(package, folder / "text.txt", options.scheme, device, own)
            for name, work in found.items():
                start, loss = time.perf_counter(), work()
                torch.cuda.synchronize()
                seconds = time.perf_counter() - start
                ratio = on_cuda.setdefault(name, seconds) / seconds
                line = f"{name} on {device}: {seconds:.2f} s, loss {loss}"
                print(line if device == "cuda" else f"{line}; CUDA over CPU {ratio:.3f}")
        print(f"Peak GPU memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
