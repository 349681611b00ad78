"""Scores models on a data set one sample at a time, keeping measures and not outputs."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch

from quantlab.mil.package import Package
from quantlab.runtime.half import HalfPrecisionError
from quantlab.support import progress
from quantlab.support.errors import InputError, warn
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.runner import Rows, Runner
from quantlab.tasks.task import Measures, Metrics, Task

_ROWS_AT_ONCE = 128

Report = Callable[[str, Sample, Measures], None]
"""Is called with a model's name, a sample and its measures, which include the CPU time."""


def score(
    task: Task,
    models: Mapping[str, Runner],
    reference: Runner | None,
    data: Dataset,
    report: Report | None = None,
) -> dict[str, Metrics]:
    """Each model's metrics and protocol. A runner, the reference too, runs once a sample."""
    if any(is_rebuilt(runner.model.package) for runner in models.values()):
        warn(
            "the model was rebuilt from a dump and has stand-in weights, so its scores test "
            "structure and speed, never quality."
        )
    measures: dict[str, list[Measures]] = {name: [] for name in models}
    with torch.inference_mode():
        for sample in progress.track(data.samples, f"Scoring on {data.name}"):
            start = time.process_time()
            expected = None if reference is None else reference.run(sample)
            for_reference = time.process_time() - start
            found: dict[Runner, Measures] = {}
            for name, model in models.items():
                if model not in found:
                    start = time.process_time() - (for_reference if model is reference else 0)
                    reuse = expected if model is reference else None
                    with _naming(name) if len(models) > 1 else nullcontext():
                        measured = task.measure(sample, reuse or model.run(sample), expected)
                    found[model] = {**measured, "cpu_seconds": time.process_time() - start}
                measures[name].append(found[model])
                if report is not None:
                    report(name, sample, found[model])
    return {
        name: task.summarize(measures[name])
        | {
            "samples": len(data.samples),
            "task": task.name,
            "data": data.name,
            "data_hash": data.content_digest,
            "precision": runner.model.precision,
            "backend": runner.model.backend,
        }
        for name, runner in models.items()
    }


@contextmanager
def _naming(variant: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (f"{error} The variant being scored was {variant}.",)
        raise


def is_rebuilt(package: Package) -> bool:
    return "quantlab.rebuilt" in package.metadata


def warn_if_half_breaks(model: Runner, sample: Sample) -> None:
    """Try an fp16 model on one sample, so that an fp32 score does not hide an overflow."""
    try:
        with torch.inference_mode():
            for output in model.run(sample).values():
                # Rows are computed only when they are asked for.
                if isinstance(output, Rows):
                    for start in range(0, len(output), _ROWS_AT_ONCE):
                        output.compute(slice(start, start + _ROWS_AT_ONCE))
    except HalfPrecisionError as error:
        warn(str(error))
