"""What the rest of quantlab needs to know about a kind of model, and how a sample is run."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from quantlab.data.samples import Dataset, Sample
from quantlab.data.source import DataSource, Purpose
from quantlab.errors import InputError
from quantlab.runtime.executor import Weights
from quantlab.runtime.model import Model

Outputs = Mapping[str, Tensor]

Measures = Mapping[str, float]
"""A few numbers about one sample, from which a task's metrics are computed."""

Metrics = dict[str, float | int | str | None]


class NonFiniteOutputError(InputError):
    """A model gave NaN or inf where the score needs a number."""


class Task(Protocol):
    """Made from the float `Model` and a tokenizer's name. `objective` names what `loss` gives."""

    name: str
    objective: str
    needs_reference: bool

    def read(self, source: DataSource, purpose: Purpose) -> Dataset:
        """All the samples of a source."""

    def check(self, data: Dataset) -> None:
        """Raise if the model cannot take one of these samples."""

    def overlap(self, seen: Sequence[Sample], scored: Sequence[Sample]) -> float:
        """The share of `scored` that also occurs in `seen`."""

    def measure(self, sample: Sample, outputs: Outputs, reference: Outputs | None) -> Measures:
        """Compare outputs with the truth and, if given, with the float model's outputs."""

    def summarize(self, measures: Sequence[Measures]) -> Metrics:
        """Metrics with their intervals, then the protocol."""

    def loss(self, measures: Measures) -> float:
        """How far one sample's outputs are from the float model's."""

    def probe(self, sample: Sample, outputs: Outputs, generator: torch.Generator) -> Tensor:
        """A random scalar whose gradient g has E[(g . d)^2] = `loss`, for a small change d."""


def prepare_sample(model: Model, sample: Sample) -> dict[str, Any]:
    """A sample's inputs as the model takes them. State starts at zero unless the sample sets it."""
    try:
        inputs, state = dict(sample.load()), model.make_state()
        for name in inputs.keys() & model.states.keys():
            state.write_state(name, inputs.pop(name))
        return model.prepare(inputs, state)
    except InputError as error:
        raise InputError(f"{sample.name}: {error}") from error


def run_sample(model: Model, sample: Sample, weights: Weights | None = None) -> Outputs:
    """The outputs that are tensors. A classifier's dictionary is given as its probabilities."""
    scores: dict[str, Tensor] = {}

    def keep(name: str) -> Any:
        return lambda arguments: scores.update({name: arguments["probabilities"]})

    last_ops = (op for executor in model.executors for op in executor.function.block.ops)
    watchers = {op: keep(list(op.outputs)[1]) for op in last_ops if op.type == "classify"}
    outputs = model.forward(prepare_sample(model, sample), weights, watchers) | scores
    return {name: value for name, value in outputs.items() if isinstance(value, Tensor)}
