"""Scoring models on a data set, one sample at a time, so that only measures are ever kept."""

from collections.abc import Mapping

import torch

from quantlab import progress
from quantlab.data.samples import Dataset, Sample
from quantlab.errors import warn
from quantlab.runtime.half import HalfPrecisionError
from quantlab.runtime.model import Model
from quantlab.tasks.task import Measures, Metrics, Task, run_sample


def score(
    task: Task, models: Mapping[str, Model], reference: Model | None, data: Dataset
) -> dict[str, Metrics]:
    """Each model's metrics and protocol. The reference runs once a sample, for all of them."""
    measures: dict[str, list[Measures]] = {name: [] for name in models}
    with torch.inference_mode():
        for sample in progress.track(data.samples, f"Scoring on {data.name}"):
            expected = None if reference is None else run_sample(reference, sample)
            for name, model in models.items():
                reuse = expected if model is reference else None
                outputs = reuse or run_sample(model, sample)
                measures[name].append(task.measure(sample, outputs, expected))
    return {
        name: task.summarize(measures[name])
        | {
            "samples": len(data.samples),
            "task": task.name,
            "data": data.name,
            "data_hash": data.digest,
            "precision": model.precision,
            "backend": f"quantlab-torch-{model.device.type}",
        }
        for name, model in models.items()
    }


def warn_if_half_breaks(model: Model, sample: Sample) -> None:
    """Try an fp16 model on one sample, so that an fp32 score does not hide an overflow."""
    try:
        with torch.inference_mode():
            run_sample(model, sample)
    except HalfPrecisionError as error:
        warn(str(error))
