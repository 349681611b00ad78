"""What the rest of quantlab needs to know about a kind of model."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from quantlab.runtime.model import Model
from quantlab.support.errors import InputError
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.runner import Outputs, Runner

Measures = Mapping[str, Any]
"""What is kept of one sample for a task's metrics: numbers and strings, which are also the columns
of `samples.csv`, and small arrays."""

Metrics = dict[str, float | int | str | None]


class NonFiniteOutputError(InputError):
    """A model gave NaN or inf where the score needs a number."""


class Task(Protocol):
    """Made from the float `Model`, a tokenizer's name and a recipe's names for the model's inputs
    and outputs. `objective` names what `loss` gives.

    `calibration_samples` and `search_samples` are the counts to take where a recipe gives none.
    Unrelated texts share a few stock passages, so some `tolerated_overlap` draws no warning.
    """

    name: str
    objective: str
    needs_reference: bool = False
    calibration_samples: int = 32
    search_samples: int = 8
    tolerated_overlap: float = 0.02

    def runner(self, model: Model) -> Runner:
        """What runs this task's samples through the float model, or through one like it."""

    def read(self, source: DataSource, purpose: Purpose, context: int | None = None) -> Dataset:
        """All the samples of a source, of `context` tokens each if that is given."""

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

    def divergence(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Tensor:
        """What `loss` gives, as a scalar that is differentiable in `outputs`."""

    def probe(self, sample: Sample, outputs: Outputs, generator: torch.Generator) -> Tensor:
        """A random scalar whose gradient g has E[(g . d)^2] = `loss`, for a small change d."""
