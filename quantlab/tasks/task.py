"""The base class of tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlab.mil.program import Function
from quantlab.runtime.model import Model
from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.metrics import Measures as Measures
from quantlab.tasks.metrics import Metrics as Metrics
from quantlab.tasks.metrics import NonFiniteOutputError as NonFiniteOutputError
from quantlab.tasks.names import Names
from quantlab.tasks.objectives import Objective
from quantlab.tasks.runner import OneCall, Outputs, Runner

PREVIEW_LENGTH = 200
"""How many characters of text a preview shows."""


class Task:
    """Reads samples, runs them and scores the outputs, for one kind of model.

    A subclass sets `name` and `criterion`, and defines `samples`. It extends `measure` and
    `summarize` to add metrics, and overrides `runner` if a sample is not one call's inputs.
    It overrides `used` if more than a sample's own digest decides what is fed or scored.

    A task that can read text clears `takes_text` if its model has no tokenizer to copy.
    `calibration_samples` and `search_samples` are the default counts. Unrelated texts share a few
    stock passages, so an overlap up to `tolerated_overlap` gives no warning.
    """

    name: str
    criterion: Objective
    needs_reference = False
    uses_tokenizer = True
    takes_text = True
    calibration_samples = 32
    search_samples = 8
    tolerated_overlap = 0.02

    def __init__(self, model: Model, tokenizer: str | None, names: Names | None = None) -> None:
        self._model = model
        self._names = names

    @property
    def objective(self) -> str:
        return self.criterion.name

    @staticmethod
    def input_length(model: Model) -> int | None:
        """The length to convert a model with, if it is to be compared with this one."""
        return None

    def runner(self, model: Model) -> Runner:
        """A runner for the float model, or for one with the same inputs and outputs."""
        return OneCall(model)

    def read(self, source: DataSource, purpose: Purpose, context: int | None = None) -> Dataset:
        """All the samples of a source. Only a task that cuts text into windows takes `context`."""
        if context is not None:
            raise InputError("`context` applies only to the causal-lm task; remove it.")
        return replace(self.samples(source, purpose), identify=cache(self._identify))

    def samples(self, source: DataSource, purpose: Purpose) -> Dataset:
        raise NotImplementedError

    def for_scoring(self, data: Dataset) -> Dataset | None:
        """Calibration samples as ones to score, unless they must be read again for that."""
        return None

    def uncalled(self, data: Dataset) -> Mapping[str, Sequence[Function]]:
        """By name, the parts of the model that turn out never to run on these samples."""
        return {}

    def used(self, sample: Sample) -> object:
        """What decides a sample's measures besides its digest and the model, as JSON values.

        Caches, studies and sweeps are keyed on this, so it describes loaded values, never files.
        """
        return None

    def check(self, data: Dataset) -> None:
        """Raise if the model cannot take one of these samples."""

    def preview(self, sample: Sample) -> str:
        """The start of a sample as the model gets it, for a person to check."""
        arrays = (
            f"{function}{'.' * bool(function)}{name} {list(np.shape(values))}"
            for function, part in (sample.parts or {"": sample}).items()
            for name, values in part.load().items()
        )
        return f"{sample.name}: {', '.join(arrays)}"

    def check_reference(self, reference: Model) -> None:
        """Raise if a reference that the user chose cannot be compared with the model."""

    def overlap(self, seen: Sequence[Sample], scored: Sequence[Sample]) -> float:
        """The share of `scored` that also occurs in `seen`."""
        known = {digest for sample in seen for digest in self._digests(sample)}
        return float(np.mean([d in known for sample in scored for d in self._digests(sample)]))

    def measure(self, sample: Sample, outputs: Outputs, reference: Outputs | None) -> Measures:
        """Compare one sample's outputs with the float model's, and with the truth if it has any."""
        assert reference is not None
        return self.criterion.measure(*self._pair(sample, outputs, reference), sample.name)

    def summarize(self, measures: Sequence[Measures]) -> Metrics:
        """The metrics with their intervals, then the protocol."""
        return self.criterion.summarize(measures) | {"unit": "sample"}

    def loss(self, measures: Measures) -> float:
        return self.criterion.loss(measures)

    def divergence(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Tensor:
        return self.criterion.divergence(*self._pair(sample, outputs, reference))

    def probe(self, sample: Sample, outputs: Outputs, generator: torch.Generator) -> Tensor:
        return self.criterion.probe(self._compared(sample, outputs), generator)

    def _compared(self, sample: Sample, outputs: Outputs) -> Any:
        """The part of the outputs that `criterion` takes."""
        return self.criterion.select(outputs)

    def _pair(self, sample: Sample, outputs: Outputs, reference: Outputs) -> tuple[Any, Any]:
        return self._compared(sample, outputs), self._compared(sample, reference)

    def _identify(self, sample: Sample) -> str:
        return fingerprint(sample.content, used) if (used := self.used(sample)) else sample.content

    def _digests(self, sample: Sample) -> list[str]:
        return [part.digest for part in sample.parts.values() or [sample]]

    def _names_for(self, model: Model) -> Names | None:
        """The recipe's names do not apply to a reference that quantlab converted."""
        return None if model.package.metadata.get("quantlab.task") == self.name else self._names
