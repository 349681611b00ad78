"""Run the user's function on a model, or replay the calls that it made on the float model."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import median
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from quantlab.mil.program import Op
from quantlab.runtime.executor import Executor, Weights
from quantlab.runtime.model import Model
from quantlab.runtime.state import StateCell
from quantlab.runtime.store import kept
from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.metrics import NonFiniteOutputError, other_reference
from quantlab.tasks.pipeline.function import UserFunction
from quantlab.tasks.pipeline.parts import Arrays, Listener, Models, parts_of
from quantlab.tasks.pipeline.replay import Replay, prepared
from quantlab.tasks.pipeline.samples import Item
from quantlab.tasks.pipeline.scores import ScoreReader, Scores
from quantlab.tasks.pipeline.settings import Settings
from quantlab.tasks.pipeline.tape import Call, Tape, TapeRecorder
from quantlab.tasks.runner import Outputs, Recorder, record_together

_RUNAWAY = 10_000, 100
"""A loop never ends if it makes more calls than the first, plus the second for each of float's."""

_ROWS_AN_INPUT = 4
"""With fewer rows than this for each input of its usual layer, a part needs all of its calls."""


@dataclass(frozen=True)
class Played:
    """What the function returned on one sample, and how often it called each part."""

    scores: Scores
    counts: Mapping[str, int]


@dataclass(frozen=True)
class Recording(Played):
    tape: Tape


class Player:
    """Calls the function. `model` is the float one, whose recordings all other models follow."""

    def __init__(self, settings: Settings, model: Model) -> None:
        self.settings, self.function = settings, UserFunction(settings.function)
        self._reader = ScoreReader(settings)
        self._recordings: WeakValueDictionary[Sample, Recording] = WeakValueDictionary()
        self._held: list[Recording] = []
        self._is_repeatable = False
        self.follow(model)

    def follow(self, model: Model) -> None:
        self.model = model
        self.parts, self._aliases = parts_of(model, self.settings.alias)

    def recording(self, sample: Sample) -> Recording:
        """That of an evaluation's sample lasts only as long as its outputs do."""
        assert isinstance(sample, Item)
        if (found := self._recordings.get(sample)) is None:
            found = self._recordings[sample] = self._recorded(sample)
            self._held += [found] * (sample.purpose == "calibration")
        return found

    def play(
        self, sample: Sample, parts: Mapping[str, Model], listener: Listener | None = None
    ) -> Played:
        assert isinstance(sample, Item)
        where, check = sample.name, None
        if parts is not self.parts:
            where += " with a model other than the float one"
            check = partial(_check_ends, sum(self.recording(sample).counts.values()))
        models = Models(parts, self._aliases, listener, check)
        returned = self.function(models, sample.value(), self._seed(sample), where)
        return Played(self._reader.read(returned, self.function.name, where), models.counts)

    def _seed(self, sample: Sample) -> int:
        return int(fingerprint(self.settings.seed, sample.digest)[:8], 16)

    def _recorded(self, sample: Sample) -> Recording:
        recorder = TapeRecorder(self.settings.calls, self._seed(sample) / 2**32)
        played = self.play(sample, self.parts, recorder)
        recording = Recording(played.scores, played.counts, recorder.finish())
        if not self._is_repeatable and recording.tape.calls:
            self._is_repeatable = True
            if self._recorded(sample).tape.digest != recording.tape.digest:
                raise InputError(
                    f"the pipeline {self.function.name} makes other calls when it is run again on "
                    f"{sample.name}, so models cannot be compared by it. Keep nothing from one "
                    "sample to the next, and draw random numbers from `numpy.random`, `random` or "
                    "`torch`, which are seeded for each sample, or from a generator with a seed."
                )
        return recording


def _check_ends(expected: int, calls: int) -> None:
    if calls > _RUNAWAY[0] + _RUNAWAY[1] * expected:
        raise NonFiniteOutputError(
            f"its loop has not ended after {calls - 1:,} calls, where the float model made "
            f"{expected:,}; limit the loop's steps."
        )


class ScoredOutputs(Mapping[str, Tensor]):
    """A model's outputs on the float model's calls, and what the function does with the model
    itself. Each is computed when it is asked for, so only scoring lets the function run freely."""

    def __init__(self, player: Player, sample: Sample, parts: Mapping[str, Model]) -> None:
        self._player, self._sample, self._parts = player, sample, parts
        self._recording = player.recording(sample)

    @cached_property
    def played(self) -> Played:
        is_float = self._parts is self._player.parts
        return self._recording if is_float else self._player.play(self._sample, self._parts)

    @cached_property
    def _outputs(self) -> dict[str, Tensor]:
        """A search for a goal holds the float model's for all of its samples."""
        outputs = Replay(self._parts, None).outputs(self._recording.tape)
        return {name: kept(value) for name, value in outputs.items()}

    def __getitem__(self, name: str) -> Tensor:
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __bool__(self) -> bool:
        """Even with no calls, there are scores."""
        return True


class PipelineRunner:
    def __init__(self, player: Player, model: Model) -> None:
        self.model, self._player = model, player
        is_float = model is player.model
        self.parts = player.parts if is_float else parts_of(model, player.settings.alias)[0]
        self.executors: Sequence[Executor] = [e for m in self.parts.values() for e in m.executors]
        if self.parts.keys() != player.parts.keys():
            raise other_reference(
                f"the model has the parts {[*self.parts]}, and the reference {list(player.parts)}"
            )
        if model.backend.startswith("coreml") and any(m.states for m in self.parts.values()):
            raise InputError(
                "Core ML keeps a model's states to itself, so a pipeline that has any cannot be "
                "compared there; remove `backend` or --backend."
            )

    def run(self, sample: Sample, weights: Weights | None = None) -> Outputs:
        assert isinstance(sample, Item)
        if sample.is_scored and weights is None:
            return ScoredOutputs(self._player, sample, self.parts)
        return Replay(self.parts, weights).outputs(self._player.recording(sample).tape)

    def record_ops(
        self,
        samples: Sequence[Sample],
        ops: Collection[Op],
        record: Recorder,
        weights: Weights | None = None,
    ) -> Iterator[set[Op]]:
        """Part by part from the tapes, and then all the parts that need more than those hold."""
        tapes = [self._player.recording(sample).tape for sample in samples]
        starved: dict[str, set[Op]] = {}
        for name in dict.fromkeys(call.part for tape in tapes for call in tape.calls):
            stages = self.parts[name].executors
            if not (wanted := {op for e in stages for op in e.function.ops if op in ops}):
                continue
            calls = [[call for call in tape.calls if call.part == name] for tape in tapes]
            every = [call for own in calls for call in own]
            if len(every) < sum(t.counts[name] for t in tapes) and self._gives_few_rows(every):
                starved[name] = wanted
                continue
            values = [inputs for own in calls for inputs in self._inputs(own, weights)]
            owners = [sample for sample, own in zip(samples, calls, strict=True) for _ in own]
            yield from record_together(stages, values, owners, wanted, record, weights)
        if starved:
            for sample in samples:
                self._player.play(
                    sample, self.parts, self._shadow(sample, starved, record, weights)
                )
            yield set[Op]().union(*starved.values())

    @torch.no_grad()
    def _inputs(self, calls: Sequence[Call], weights: Weights | None) -> list[dict[str, Any]]:
        """Those of all the samples are held at once, so they go to the store."""
        return [
            {
                n: StateCell(kept(v.value)) if isinstance(v, StateCell) else kept(v)
                for n, v in own.items()
            }
            for own in map(Replay(self.parts, weights).inputs, calls)
        ]

    @torch.no_grad()
    def _gives_few_rows(self, calls: Sequence[Call]) -> bool:
        """As a step of a decoder does, which shows each of its layers one row."""
        model, ratios = self.parts[calls[0].part], list[float]()

        def see(op: Op, arguments: Mapping[str, Any]) -> None:
            x, weight = arguments["x"], arguments.get("weight")
            width = x.shape[1 if op.type == "conv" else -1] or 1
            ratios.append(x.numel() / width / (width if weight is None else weight[0].numel()))

        ops = (op for executor in model.executors for op in executor.function.ops)
        watchers = {op: partial(see, op) for op in ops if op.type in ("linear", "conv", "matmul")}
        model.forward(self._inputs(calls[:1], None)[0], None, watchers)
        return bool(ratios) and len(calls) * median(ratios) < _ROWS_AN_INPUT

    def _shadow(
        self, sample: Sample, ops: Mapping[str, set[Op]], record: Recorder, weights: Weights | None
    ) -> Listener:
        """Repeats each call with `weights` while the function runs, so that none is stored."""
        # What is known about the rows of a sample's tape does not apply to these.
        whole = replace(sample, digest=f"all of {sample.digest}")
        watchers = {op: partial(record, op, whole) for own in ops.values() for op in own}
        mode: Callable[[], Any] = partial(torch.inference_mode, torch.is_inference_mode_enabled())

        def repeat(name: str, given: Arrays, made: Arrays) -> None:
            if name in ops:
                with mode(), torch.no_grad():
                    model = self.parts[name]
                    model.forward(prepared(model, given, {}), weights, watchers)

        return repeat
