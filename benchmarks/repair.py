"""The perplexity of a stock coremltools conversion of SmolLM2-135M, before and after `repair`.

python benchmarks/repair.py [STOCK.mlpackage]

The stock package is converted to the given path unless it is already there.
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from measuring import SMOLLM2, wikitext

LENGTH = 512
WINDOWS = 8


class Logits(torch.nn.Module):
    """Is given its positions and its mask, as transformers makes them with ops that do not
    convert. The mask holds float32's minimum, as transformers' own does."""

    def __init__(self, lm: torch.nn.Module) -> None:
        super().__init__()
        self.lm = lm
        hidden = torch.full((LENGTH, LENGTH), torch.finfo(torch.float32).min).triu(1)
        self.register_buffer("mask", hidden[None, None])
        self.register_buffer("positions", torch.arange(LENGTH)[None])

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.lm(
            input_ids, attention_mask=self.mask, position_ids=self.positions, use_cache=False
        ).logits


def convert(out: Path) -> None:
    """With coremltools' default passes. quantlab supplies only the `alias` op that it lacks."""
    import coremltools as ct
    from transformers import AutoModelForCausalLM

    from quantlab.models.convert.export import conversion_errors, export

    lm = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    program = export(Logits(lm).eval(), torch.zeros((1, LENGTH), dtype=torch.int32))
    with conversion_errors():
        ct.convert(
            program.run_decompositions({}),
            outputs=[ct.TensorType(name="logits")],
            minimum_deployment_target=ct.target.iOS18,
            compute_precision=ct.precision.FLOAT16,
            skip_model_load=True,
        ).save(str(out))


def measure(path: Path) -> None:
    from quantlab.mil.read import read_package
    from quantlab.mil.repair import repair
    from quantlab.runs.repair_check import check_repair
    from quantlab.runtime.half import HalfPrecisionError
    from quantlab.runtime.model import Model
    from quantlab.tasks import TASKS
    from quantlab.tasks.data.source import DataSource
    from quantlab.tasks.score import score

    stock = read_package(path)
    start = time.process_time()
    repaired, repairs = repair(stock)
    counts = dict(Counter(found.kind for found in repairs))
    print(f"repaired {counts} in {time.process_time() - start:.2f} CPU s")
    task = TASKS["causal-lm"](Model(stock, device="cpu"), SMOLLM2)
    data = task.read(DataSource(str(wikitext("test"))), "evaluation").take(WINDOWS)
    gap = check_repair(stock, repaired, task, data.samples[:1], device="cpu")
    print(f"largest relative change of an fp32 logit on one window: {gap:.1e}")
    for name, package in (("stock", stock), ("repaired", repaired)):
        for precision in ("fp32", "fp16"):
            runner = task.runner(Model(package, precision=precision, device="cpu"))
            try:
                result = (
                    f"perplexity {score(task, {name: runner}, None, data)[name]['perplexity']:.4f}"
                )
            except HalfPrecisionError as error:
                result = str(error)
            print(f"{name} {precision}: {result}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(sys.argv[1]) if sys.argv[1:] else Path(folder, "stock.mlpackage")
        if not path.exists():
            convert(path)
        measure(path)


if __name__ == "__main__":
    main()
