"""The distances from the float model that calibration and the search minimize."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quantlab.support.errors import InputError
from quantlab.tasks.distributions import fisher_probe, mean_kl
from quantlab.tasks.intervals import with_interval
from quantlab.tasks.metrics import Measures, Metrics, NonFiniteOutputError
from quantlab.tasks.runner import Outputs, whole
from quantlab.tasks.vectors import directions, mean_cosine

MAX_SQNR_DB = 200.0
"""The score of identical outputs, since JSON has no infinity."""


class Objective(Protocol):
    """`ours` and `theirs` are what `select` takes from the model's and the reference's outputs."""

    name: str

    def select(self, outputs: Outputs) -> Any: ...

    def measure(self, ours: Any, theirs: Any, sample: str) -> Measures:
        """The figures of one sample that `loss` and `summarize` need."""

    def summarize(self, measures: Sequence[Measures]) -> Metrics: ...

    def loss(self, measures: Measures) -> float:
        """How far one sample's outputs are from the float model's."""

    def divergence(self, ours: Any, theirs: Any) -> Tensor:
        """The loss as a scalar that is differentiable in `ours`."""

    def probe(self, ours: Any, generator: torch.Generator) -> Tensor:
        """A random scalar whose gradient g has E[(g . d)^2] = loss, for a small change d."""


class KlDivergence:
    """Compares the output `logits`, as [positions, classes]."""

    name = "kl"
    divergence = staticmethod(mean_kl)

    def select(self, outputs: Outputs) -> Tensor:
        return whole(outputs["logits"])

    def measure(self, ours: Tensor, theirs: Tensor, sample: str) -> Measures:
        if not math.isfinite(kl := mean_kl(ours, theirs).item()):
            raise NonFiniteOutputError(f"the model's logits hold NaN or inf on {sample}.")
        return {"kl": kl}

    def summarize(self, measures: Sequence[Measures]) -> Metrics:
        return with_interval("kl", [max(m["kl"], 0.0) for m in measures])

    def loss(self, measures: Measures) -> float:
        return measures["kl"]

    def probe(self, ours: Tensor, generator: torch.Generator) -> Tensor:
        return fisher_probe(ours, generator)


class ClassKl(KlDivergence):
    """For a classifier, whose `logits` are [items, classes]."""

    def probe(self, ours: Tensor, generator: torch.Generator) -> Tensor:
        # A label drawn from a confident model is nearly always its top class, so use noise instead.
        p = ours.detach().softmax(-1)
        noise = torch.randn(p.shape, generator=generator).to(p.device) * p.sqrt()
        return (ours * (noise - p * noise.sum(-1, keepdim=True))).sum() / (2 * len(ours)) ** 0.5


class CosineDistance:
    """Compares the output `embedding`, as [items, features]."""

    name = "cosine_distance"

    def select(self, outputs: Outputs) -> Tensor:
        return whole(outputs["embedding"])

    def measure(self, ours: Tensor, theirs: Tensor, sample: str) -> Measures:
        return {"cosine": mean_cosine(directions(ours, sample), directions(theirs, sample))}

    def summarize(self, measures: Sequence[Measures]) -> Metrics:
        return with_interval("cosine", [m["cosine"] for m in measures])

    def loss(self, measures: Measures) -> float:
        return 1 - measures["cosine"]

    def divergence(self, ours: Tensor, theirs: Tensor) -> Tensor:
        # This equals 1 - cosine, and keeps its precision when that is small.
        gaps = F.normalize(ours, dim=-1) - F.normalize(theirs.float(), dim=-1)
        return gaps.square().sum(-1).mean() / 2

    def probe(self, ours: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.randn(ours.shape, generator=generator).to(ours.device)
        return (F.normalize(ours, dim=-1) * noise).sum() / (2 * len(ours)) ** 0.5


class SquaredError:
    """Compares every output, each relative to its own energy. Integers are compared for equality.

    An output may hold -inf on purpose, as a mask does, so the reference's infinities are skipped.
    """

    name = "relative_error"

    def select(self, outputs: Outputs) -> dict[str, Tensor]:
        return {name: whole(value) for name, value in outputs.items()}

    def measure(self, ours: dict[str, Tensor], theirs: dict[str, Tensor], sample: str) -> Measures:
        measures: dict[str, float] = {}
        for name, expected in _scored(theirs).items():
            if name not in ours or ours[name].shape != expected.shape:
                raise InputError(
                    f"on {sample}, the model has no output '{name}' of shape "
                    f"{list(expected.shape)}, as the reference has; the two cannot be compared."
                )
            a, b = (t.cpu()[~expected.isinf().cpu()].double() for t in (expected, ours[name]))
            if not (a.isfinite().all() and b.isfinite().all()):
                raise NonFiniteOutputError(f"the output '{name}' holds NaN or inf on {sample}.")
            signal, noise = a.square().sum().item(), (a - b).square().sum().item()
            norms = (signal * b.square().sum().item()) ** 0.5
            cosine = min((a @ b).item() / norms, 1.0) if norms else float(noise == 0)
            measures |= {f"signal.{name}": signal, f"noise.{name}": noise, f"cosine.{name}": cosine}
        for name, a in theirs.items():
            if not a.is_floating_point():
                b = ours[name]
                differing = (a != b).sum().item() / max(a.numel(), 1) if a.shape == b.shape else 1
                measures[f"agreement.{name}"] = 1 - differing
        return measures

    def summarize(self, measures: Sequence[Measures]) -> Metrics:
        """`sqnr_db` and `cosine` are those of the worst output. Each output's own follow."""
        found: list[tuple[str, Metrics]] = []
        metrics: Metrics = {}
        for n in _outputs("signal", *measures):
            # A sample need not call every function.
            own = [m for m in measures if f"signal.{n}" in m]
            energies = [[m[f"signal.{n}"], m[f"noise.{n}"]] for m in own]
            sqnr = with_interval("sqnr_db", energies, lambda mean: decibels(*mean.T))
            cosine = with_interval("cosine", [m[f"cosine.{n}"] for m in own])
            found.append((n, sqnr | cosine))
            for key, figures in (("sqnr_db", sqnr), ("cosine", cosine)):
                metrics |= figures if figures[key] < metrics.get(key, math.inf) else {}
        for n in _outputs("agreement", *measures):
            shares = [m[f"agreement.{n}"] for m in measures if f"agreement.{n}" in m]
            found.append((n, with_interval("agreement", shares)))
        return metrics | {f"{key}.{n}": value for n, own in found for key, value in own.items()}

    def loss(self, measures: Measures) -> float:
        m, names = measures, _outputs("signal", measures)
        return float(np.mean([m[f"noise.{n}"] / (m[f"signal.{n}"] or 1.0) for n in names]))

    def divergence(self, ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> Tensor:
        ratios = []
        for name, expected in _scored(theirs).items():
            a, b = (t[~expected.isinf()].float() for t in (expected, ours[name]))
            ratios.append((a - b).square().sum() / (a.square().sum().item() or 1.0))
        return torch.stack(ratios).mean()

    def probe(self, ours: dict[str, Tensor], generator: torch.Generator) -> Tensor:
        terms = []
        for output in _scored(ours).values():
            values = output[~output.isinf()].float()
            direction = torch.randn(values.shape, generator=generator).to(values.device)
            terms.append(values @ direction / (values.detach().norm().item() or 1.0))
        return torch.stack(terms).sum() / len(terms) ** 0.5


def _scored(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """The float outputs. Indices and flags count towards the loss only if there are none."""
    return {name: value for name, value in outputs.items() if value.is_floating_point()} or outputs


def _outputs(kind: str, *measures: Measures) -> list[str]:
    keys = dict.fromkeys(key for m in measures for key in m)
    return [key.removeprefix(f"{kind}.") for key in keys if key.startswith(f"{kind}.")]


def decibels(signal: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The ratio of two energies, clipped to `MAX_SQNR_DB` either side of zero."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = np.where(noise == 0, MAX_SQNR_DB, 10 * np.log10(signal / noise))
    return ratio.clip(-MAX_SQNR_DB, MAX_SQNR_DB)
