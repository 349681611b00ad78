"""Any model: arrays go in as they are, and each output is compared with the float model's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, warn
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.data.tensors import read_tensors
from quantlab.tasks.intervals import with_interval
from quantlab.tasks.names import Names
from quantlab.tasks.runner import OneCall, Outputs, Runner, prepare_sample, whole
from quantlab.tasks.task import Measures, Metrics, NonFiniteOutputError, Task
from quantlab.tasks.tensors.functions import EachFunction, bundled, by_function, function_names

MAX_SQNR_DB = 200.0
"""What identical outputs score, since JSON has no infinity."""


class Tensors(Task):
    name = "tensors"
    objective = "relative_error"
    needs_reference = True

    def __init__(self, model: Model, tokenizer: str | None, names: Names | None = None) -> None:
        if names is not None:
            raise InputError("`interface` is for the causal-lm task; remove it.")
        self._model = model
        self._functions = function_names(model.package)

    def runner(self, model: Model) -> Runner:
        is_whole = self._functions and not self._model.function
        if is_whole and function_names(model.package) != self._functions:
            raise InputError(
                "the reference has other functions than the model; choose one with --function."
            )
        return EachFunction(model) if is_whole else OneCall(model)

    def read(self, source: DataSource, purpose: Purpose, context: int | None = None) -> Dataset:
        if context is not None:
            raise InputError("`context` is for the causal-lm task; remove it.")
        files = read_tensors(source, self._functions)
        if not self._functions:
            return files
        samples, chosen = by_function(self._model.package, files), self._model.function
        if chosen and not samples[chosen]:
            raise InputError(
                f"no file of {files.name} holds the inputs of the function '{chosen}'; give such "
                "files, or choose another `function`."
            )
        if chosen:
            return replace(files, samples=samples[chosen])
        result = "are rounded, not calibrated" if purpose == "calibration" else "are not scored"
        for function in (name for name in samples if not samples[name]):
            warn(f"{files.name} has no data for the function '{function}'; its weights {result}.")
        return replace(files, samples=bundled(samples))

    def check(self, data: Dataset) -> None:
        functions = EachFunction(self._model)
        for sample in data.samples:
            for function, part in sample.parts.items():
                prepare_sample(functions.runner(function).model, part)
            if not sample.parts:
                prepare_sample(self._model, sample)

    def overlap(self, seen: Sequence[Sample], scored: Sequence[Sample]) -> float:
        def digests(samples: Sequence[Sample]) -> list[str]:
            return [part.digest for sample in samples for part in sample.parts.values() or [sample]]

        known = set(digests(seen))
        return float(np.mean([digest in known for digest in digests(scored)]))

    def measure(self, sample: Sample, outputs: Outputs, reference: Outputs | None) -> Measures:
        assert reference is not None
        measures: dict[str, float] = {}
        for name, expected in _scored(reference).items():
            if name not in outputs or whole(outputs[name]).shape != expected.shape:
                raise InputError(
                    f"on {sample.name}, the model has no output '{name}' of shape "
                    f"{list(expected.shape)}, as the reference has; the two cannot be compared."
                )
            # An output may hold -inf on purpose, as a mask does.
            compared = ~expected.isinf().cpu()
            a, b = (t.cpu()[compared].double() for t in (expected, whole(outputs[name])))
            if not (a.isfinite().all() and b.isfinite().all()):
                raise NonFiniteOutputError(
                    f"the output '{name}' holds NaN or inf on {sample.name}."
                )
            signal, noise = a.square().sum().item(), (a - b).square().sum().item()
            norms = (signal * b.square().sum().item()) ** 0.5
            cosine = min((a @ b).item() / norms, 1.0) if norms else float(noise == 0)
            measures |= {f"signal.{name}": signal, f"noise.{name}": noise, f"cosine.{name}": cosine}
        for name, output in reference.items():
            expected, actual = whole(output), whole(outputs[name])
            if not expected.is_floating_point():
                is_alike = actual.shape == expected.shape
                differing = (
                    (actual != expected).sum().item() / max(expected.numel(), 1) if is_alike else 1
                )
                measures[f"agreement.{name}"] = 1 - differing
        return measures

    def summarize(self, measures: Sequence[Measures]) -> Metrics:
        """`sqnr_db` and `cosine` are those of the worst output; each output's follow."""
        names = dict.fromkeys(name for m in measures for name in _names(m))
        sqnr, cosine = {}, {}
        for n in names:
            # A sample need not call every function.
            own = [m for m in measures if f"signal.{n}" in m]
            energies = [[m[f"signal.{n}"], m[f"noise.{n}"]] for m in own]
            sqnr[n] = with_interval("sqnr_db", energies, lambda mean: decibels(*mean.T))
            cosine[n] = with_interval("cosine", [m[f"cosine.{n}"] for m in own])
        metrics: Metrics = {}
        for key, by_output in (("sqnr_db", sqnr), ("cosine", cosine)):
            metrics |= min(by_output.values(), key=lambda found: found[key] or 0.0)
        for name in names:
            for key, value in (sqnr[name] | cosine[name]).items():
                metrics[f"{key}.{name}"] = value
        for key in dict.fromkeys(k for m in measures for k in m if k.startswith("agreement.")):
            shares = with_interval("agreement", [m[key] for m in measures if key in m])
            metrics |= {k + key.removeprefix("agreement"): value for k, value in shares.items()}
        return metrics | {"unit": "sample"}

    def loss(self, measures: Measures) -> float:
        ratios = [
            measures[f"noise.{n}"] / (measures[f"signal.{n}"] or 1.0) for n in _names(measures)
        ]
        return float(np.mean(ratios))

    def divergence(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Tensor:
        ratios = []
        for name, expected in _scored(reference).items():
            a, b = (t[~expected.isinf()].float() for t in (expected, whole(outputs[name])))
            ratios.append((a - b).square().sum() / (a.square().sum().item() or 1.0))
        return torch.stack(ratios).mean()

    def probe(self, sample: Sample, outputs: Outputs, generator: torch.Generator) -> Tensor:
        """The outputs along a random direction, whose mean square is their squared length."""
        scored = _scored(outputs)
        terms = []
        for output in scored.values():
            values = output[~output.isinf()].float()
            direction = torch.randn(values.shape, generator=generator).to(values.device)
            terms.append(values @ direction / (values.detach().norm().item() or 1.0))
        return torch.stack(terms).sum() / len(scored) ** 0.5


def _scored(outputs: Outputs) -> dict[str, Tensor]:
    """The float outputs. Indices and flags are scored only if there is nothing else."""
    tensors = {name: whole(value) for name, value in outputs.items()}
    return {name: value for name, value in tensors.items() if value.is_floating_point()} or tensors


def _names(measures: Measures) -> list[str]:
    return [key.removeprefix("signal.") for key in measures if key.startswith("signal.")]


def decibels(signal: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The ratio of two energies, within `MAX_SQNR_DB` of zero."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = np.where(noise == 0, MAX_SQNR_DB, 10 * np.log10(signal / noise))
    return ratio.clip(-MAX_SQNR_DB, MAX_SQNR_DB)
