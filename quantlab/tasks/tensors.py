"""Any model: arrays go in as they are, and each output is compared with the float model's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from quantlab.data.samples import Dataset, Sample
from quantlab.data.source import DataSource, Purpose
from quantlab.data.tensors import read_tensors
from quantlab.errors import InputError
from quantlab.runtime.model import Model
from quantlab.tasks.intervals import with_interval
from quantlab.tasks.task import Measures, Metrics, NonFiniteOutputError, Outputs, prepare_sample

MAX_SQNR_DB = 200.0
"""What identical outputs score, since JSON has no infinity."""


class Tensors:
    name = "tensors"
    objective = "relative_error"
    needs_reference = True

    def __init__(self, model: Model, tokenizer: str | None) -> None:
        self._model = model

    def read(self, source: DataSource, purpose: Purpose) -> Dataset:
        return read_tensors(source)

    def check(self, data: Dataset) -> None:
        for sample in data.samples:
            prepare_sample(self._model, sample)

    def overlap(self, seen: Sequence[Sample], scored: Sequence[Sample]) -> float:
        known = {sample.digest for sample in seen}
        return float(np.mean([sample.digest in known for sample in scored]))

    def measure(self, sample: Sample, outputs: Outputs, reference: Outputs | None) -> Measures:
        assert reference is not None
        measures: dict[str, float] = {}
        for name, expected in _scored(reference).items():
            if name not in outputs or outputs[name].shape != expected.shape:
                raise InputError(
                    f"on {sample.name}, the model has no output '{name}' of shape "
                    f"{list(expected.shape)}, as the reference has; the two cannot be compared."
                )
            # An output may hold -inf on purpose, as a mask does.
            compared = ~expected.isinf().cpu()
            a, b = (t.cpu()[compared].double() for t in (expected, outputs[name]))
            if not (a.isfinite().all() and b.isfinite().all()):
                raise NonFiniteOutputError(
                    f"the output '{name}' holds NaN or inf on {sample.name}."
                )
            signal, noise = a.square().sum().item(), (a - b).square().sum().item()
            norms = (signal * b.square().sum().item()) ** 0.5
            cosine = min((a @ b).item() / norms, 1.0) if norms else float(noise == 0)
            measures |= {f"signal.{name}": signal, f"noise.{name}": noise, f"cosine.{name}": cosine}
        return measures

    def summarize(self, measures: Sequence[Measures]) -> Metrics:
        """`sqnr_db` and `cosine` are those of the worst output; each output's follow."""
        names = _names(measures[0])
        energies = {n: [[m[f"signal.{n}"], m[f"noise.{n}"]] for m in measures] for n in names}
        sqnr = {n: with_interval("sqnr_db", energies[n], _decibels) for n in names}
        cosine = {n: with_interval("cosine", [m[f"cosine.{n}"] for m in measures]) for n in names}
        metrics: Metrics = {}
        for key, by_output in (("sqnr_db", sqnr), ("cosine", cosine)):
            metrics |= min(by_output.values(), key=lambda found: found[key] or 0.0)
        for name in names:
            for key, value in (sqnr[name] | cosine[name]).items():
                metrics[f"{key}.{name}"] = value
        return metrics | {"unit": "sample"}

    def loss(self, measures: Measures) -> float:
        ratios = [
            measures[f"noise.{n}"] / (measures[f"signal.{n}"] or 1.0) for n in _names(measures)
        ]
        return float(np.mean(ratios))

    def probe(self, sample: Sample, outputs: Outputs, generator: torch.Generator) -> Tensor:
        """The outputs along a random direction, whose mean square is their squared length."""
        scored = _scored(outputs)
        terms = []
        for output in scored.values():
            values = output[~output.isinf()].float()
            direction = torch.randn(values.shape, generator=generator).to(values.device)
            terms.append(values @ direction / (values.detach().norm().item() or 1.0))
        return torch.stack(terms).sum() / len(scored) ** 0.5


def _scored(outputs: Outputs) -> Outputs:
    """The float outputs. Indices and flags are scored only if there is nothing else."""
    return {name: value for name, value in outputs.items() if value.is_floating_point()} or outputs


def _names(measures: Measures) -> list[str]:
    return [key.removeprefix("signal.") for key in measures if key.startswith("signal.")]


def _decibels(mean: np.ndarray) -> np.ndarray:
    signal, noise = mean[..., 0], mean[..., 1]
    with np.errstate(divide="ignore", invalid="ignore"):
        decibels = np.where(noise == 0, MAX_SQNR_DB, 10 * np.log10(signal / noise))
    return decibels.clip(-MAX_SQNR_DB, MAX_SQNR_DB)
