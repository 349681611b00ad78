"""Any models in any loop: fitted on the calls that the user's function makes, and scored by it."""

import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from quantlab.mil.program import Function
from quantlab.runtime.model import Model
from quantlab.support import progress
from quantlab.support.errors import InputError, warn
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.intervals import with_interval
from quantlab.tasks.names import Names
from quantlab.tasks.objectives import SquaredError
from quantlab.tasks.pipeline.runner import PipelineRunner, Player, ScoredOutputs
from quantlab.tasks.pipeline.samples import Item, read_items
from quantlab.tasks.pipeline.scores import measure_scores, roughly, summarize_scores
from quantlab.tasks.pipeline.settings import Settings
from quantlab.tasks.runner import Outputs, Runner
from quantlab.tasks.task import PREVIEW_LENGTH, Measures, Metrics, Task

_INNER_WEIGHT = 1 / 16
"""The errors of an output that leads to others show in those. It still counts a little, as the
user's code may read it too."""

_IDLE = "idle parts"


class Pipeline(Task):
    """The loss is a weighted mean of the outputs' relative errors, on the float model's calls."""

    name = "pipeline"
    criterion: SquaredError = SquaredError()
    uses_tokenizer = False
    search_samples = 16
    tolerated_overlap = 0.0

    def __init__(
        self,
        model: Model,
        tokenizer: str | None,
        names: Names | None = None,
        pipeline: Settings | None = None,
    ) -> None:
        if pipeline is None:
            raise InputError(
                "the pipeline task needs a function; give FILE.py:FUNCTION as `pipeline` or "
                "--pipeline."
            )
        for key, value in (("interface", names), ("function", model.function)):
            if value is not None:
                raise InputError(f"a pipeline chooses what it calls, and how; remove `{key}`.")
        super().__init__(model, tokenizer)
        self._player = Player(pipeline, model)

    def runner(self, model: Model) -> Runner:
        return PipelineRunner(self._player, model)

    def check_reference(self, reference: Model) -> None:
        self._player.follow(reference)

    def samples(self, source: DataSource, purpose: Purpose) -> Dataset:
        return read_items(source, purpose)

    def for_scoring(self, data: Dataset) -> Dataset:
        return replace(data, samples=[replace(_item(s), is_scored=True) for s in data.samples])

    def used(self, sample: Sample) -> object:
        """Fitting depends only on the calls, so it survives a change to how they are scored.

        The hash of the code misses a change to the tables, objects or files that a score is made
        from, so the float model's own figure counts too where trials are judged by it.
        """
        item, player = _item(sample), self._player
        code = player.function.digest if item.is_scored else None
        if item.purpose != "calibration":
            return None, code
        recording, limited = player.recording(item), player.settings.limited
        figure = [roughly(recording.scores[limited])] if limited and item.is_scored else []
        return recording.tape.digest, code, *figure

    def check(self, data: Dataset) -> None:
        """Of an evaluation's samples, only the first is tried."""
        if _item(data.samples[0]).purpose == "evaluation":
            self._player.recording(data.samples[0])
            return
        for sample in progress.track(data.samples, f"Recording the pipeline on {data.name}"):
            self._player.recording(sample)

    def uncalled(self, data: Dataset) -> dict[str, list[Function]]:
        idle = self._idle([self._player.recording(s).counts for s in data.samples], data.name)
        return {name: [e.function for e in self._player.parts[name].executors] for name in idle}

    def preview(self, sample: Sample) -> str:
        shown = reprlib.Repr()
        shown.maxstring = shown.maxother = PREVIEW_LENGTH // 2
        return f"{sample.name}: {' '.join(shown.repr(_item(sample).value()).split())}"

    def measure(self, sample: Sample, outputs: Outputs, reference: Outputs | None) -> Measures:
        measures: dict[str, Any] = {}
        if isinstance(outputs, ScoredOutputs):
            before = reference.played if isinstance(reference, ScoredOutputs) else None
            measures |= measure_scores(outputs.played.scores, before.scores if before else None)
            measures |= {f"calls.{name}": count for name, count in outputs.played.counts.items()}
            measures[_IDLE] = (before or outputs.played).counts
        if reference is not None:
            ours, theirs = self._pair(sample, outputs, reference)
            errors = self.criterion.measure(ours, theirs, sample.name)
            measures[self.objective] = sum(
                share * errors[f"noise.{name}"] / (errors[f"signal.{name}"] or 1.0)
                for name, share in self._shares(sample, theirs).items()
            )
            measures |= errors
        return measures

    def summarize(self, measures: Sequence[Measures]) -> Metrics:
        metrics: Metrics = {}
        if _IDLE in measures[0]:
            metrics |= summarize_scores(measures, self._player.settings.better)
            if idle := self._idle([own[_IDLE] for own in measures], "the samples that are scored"):
                warn(
                    f"the pipeline never calls {', '.join(map(repr, idle))} on the samples that "
                    "are scored, so the scores say nothing of what was done to the weights there."
                )
            for key in (f"calls.{name}" for name in self._player.parts):
                metrics[key] = fmean(own[key] for own in measures)
        if self.objective in measures[0]:
            metrics |= with_interval(self.objective, list(map(self.loss, measures)))
            metrics |= self.criterion.summarize(measures)
        function = self._player.function
        return metrics | {
            "unit": "sample",
            "pipeline": function.name,
            "pipeline_hash": function.digest,
        }

    def loss(self, measures: Measures) -> float:
        return measures[self.objective]

    def divergence(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Tensor:
        ours, theirs = self._pair(sample, outputs, reference)
        return _total(
            [
                share * self.criterion.divergence(ours, {name: theirs[name]})
                for name, share in self._shares(sample, theirs).items()
            ]
        )

    def probe(self, sample: Sample, outputs: Outputs, generator: torch.Generator) -> Tensor:
        ours = self._compared(sample, outputs)
        return _total(
            [
                share**0.5 * self.criterion.probe({name: ours[name]}, generator)
                for name, share in self._shares(sample, ours).items()
            ]
        )

    def _shares(self, sample: Sample, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        inner = self._player.recording(sample).tape.inner
        names = [name for name, value in outputs.items() if value.is_floating_point()] or outputs
        weights = {name: _INNER_WEIGHT if name in inner else 1 for name in names}
        return {name: weight / sum(weights.values()) for name, weight in weights.items()}

    def _idle(self, counts: Collection[Mapping[str, int]], where: str) -> list[str]:
        idle = [name for name in self._player.parts if not any(own[name] for own in counts)]
        if len(idle) == len(self._player.parts):
            raise InputError(
                f"the pipeline {self._player.function.name} calls no part of the model on {where}; "
                f'call the models that it is given, as in models["{idle[0]}"].predict(inputs).'
            )
        return idle


def _item(sample: Sample) -> Item:
    assert isinstance(sample, Item)
    return sample


def _total(terms: Sequence[Tensor]) -> Tensor:
    """A sample on which nothing is called has a gradient of zero."""
    return torch.stack(list(terms)).sum() if terms else torch.zeros((), requires_grad=True)
