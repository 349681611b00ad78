"""Running tokens through any decoder that an `Interface` describes."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlab.mil.program import Op
from quantlab.runtime.executor import Watchers, Weights
from quantlab.runtime.graph import downstream
from quantlab.runtime.model import Model
from quantlab.runtime.store import kept
from quantlab.runtime.tensors import to_tensor
from quantlab.support.errors import InputError, warn
from quantlab.tasks.data.samples import Padding, Sample
from quantlab.tasks.decoding.feeds import Call, Link
from quantlab.tasks.decoding.interface import Interface
from quantlab.tasks.decoding.stage import BatchedStage, Stage, Values
from quantlab.tasks.runner import Recorder, Rows, record_together

Text = Sequence[int] | np.ndarray

Given = Mapping[str, Tensor]
"""The values of an interface's `Given` inputs."""

Feeder = Callable[[Text], Tensor]
"""From the next tokens of a sequence to the logits that follow the last of them."""


class Decoder:
    """It makes a real call after another, as a device does, until `batch` lets it make them at
    once. `length` is the most tokens that a sequence may have."""

    def __init__(self, model: Model, interface: Interface) -> None:
        self.model, self.interface = model, interface
        self.length, self.vocabulary = interface.length, interface.vocabulary
        links = [f for p in interface.parts for f in p.feeds.values() if isinstance(f, Link)]
        wanted = [*([link.output] for link in links), list(interface.logits.pieces)]
        self._stages = []
        for part, results in zip(interface.parts, wanted, strict=True):
            own = model.parts[part.name] if part.name else model
            is_other = part.name and part.function != own.function
            self._stages.append(
                Stage(own.with_function(str(part.function)) if is_other else own, part, results)
            )
        self.executors = [executor for stage in self._stages for executor in stage.model.executors]
        self._batched: list[BatchedStage] = []
        self._why_stepped: str | None = None

    def batch(self) -> None:
        """Raises `UnbatchableError` if a graph uses its caches in an unknown way."""
        self._batched = self._batched or [s.batched(self.interface.kept) for s in self._stages]

    def step_as(self, why: str) -> None:
        """Go back to real calls, with a warning of this reason when a known text takes them."""
        self._batched, self._why_stepped = [], why

    def logits(
        self, tokens: Text, weights: Weights | None = None, given: Given | None = None
    ) -> Tensor | Rows:
        """[tokens, vocabulary]. Row i predicts the token after `tokens[i]`."""
        padded, starts = self._cut(tokens)
        if self._is_one_call(starts):
            results, call = [padded[0]], (0, padded.shape[1])
            for stage in self._stages:
                values = {**stage.empty_caches(), **stage.inputs(results[0], call), **(given or {})}
                results = stage.once(values, weights)
            return self._joined([result[None] for result in results])[: len(tokens)]
        run = self.at_once if self._is_batched(padded.numel()) else self.in_turn
        return Rows(
            len(tokens), partial(_first_rows, run(padded, starts, weights, given), len(tokens))
        )

    def in_turn(
        self, tokens: Tensor, starts: Sequence[int], weights: Weights | None, given: Given | None
    ) -> Rows:
        """The logits of real calls. `tokens` is [calls, count]."""
        step, caches, rows = self._stepper(weights, given), self._empty_caches(), list[Tensor]()
        for own, start in zip(tokens, starts, strict=True):
            logits, caches = step(own, start, caches)
            rows += logits
        return Rows(len(rows), lambda part: torch.stack(rows[part]))

    def at_once(
        self, tokens: Tensor, starts: Sequence[int], weights: Weights | None, given: Given | None
    ) -> Rows:
        """The same from batched calls. The last part's head runs only for the rows asked for."""
        carried, count = tokens, tokens.shape[1]
        for stage in self._batched:
            inputs = {**stage.inputs(carried, starts, count), **(given or {})}
            hidden = stage.body.start(inputs, weights).finish()
            if stage is not self._batched[-1]:
                (carried,) = stage.tail.start(hidden, weights).finish().values()
        each = 1 if self.interface.parts[-1].takes_one else count

        def compute(rows: slice) -> Tensor:
            first, stop, _ = rows.indices(tokens.numel())
            calls = slice(first // each, -(-stop // each))
            own = {n: v[calls] if n in stage.varying else v for n, v in hidden.items()}
            logits = self._joined(list(stage.tail.start(own, weights).finish().values()))
            return logits[first % each :][: stop - first]

        return Rows(tokens.numel(), compute)

    def start(self, weights: Weights | None = None, given: Given | None = None) -> Feeder:
        """A new sequence. Tokens that do not fill a call are padded, and sent again next time."""
        interface, step = self.interface, self._stepper(weights, given)
        # A call that is made again must find the caches as they were, and a real state is not.
        is_undoable = not any(stage.is_opaque and stage.model.states for stage in self._stages)
        resumes = interface.resumes and (is_undoable or interface.counts[0] == 1)
        seen, done, caches = list[int](), 0, self._empty_caches()

        def feed(tokens: Text) -> Tensor:
            nonlocal done, caches
            self._check_fits(len(seen) + len(tokens) if len(tokens) else 0)
            seen.extend(map(int, tokens))
            if not resumes:
                done, caches = 0, self._empty_caches()
            while True:
                left = len(seen) - done
                fitting = bisect_right(interface.counts, left) if interface.resumes else 0
                count = interface.counts[fitting - 1] if fitting else interface.count_for(left)
                logits, after = step(self._padded(seen[done : done + count], count), done, caches)
                if count <= left:
                    done, caches = done + count, after
                if count >= left:
                    return logits[left - 1].clone()

        return feed

    def record_ops(
        self,
        samples: Sequence[Sample],
        texts: Sequence[Text],
        ops: Collection[Op],
        record: Recorder,
        weights: Weights | None = None,
        given: Sequence[Given] = (),
    ) -> Iterator[set[Op]]:
        """Like `Runner.record_ops`, for each sample's tokens."""
        given = given or [{}] * len(samples)
        cuts = [self._cut(text) for text in texts]
        if given[0]:
            by_token = downstream(self.executors[0].function, [self.interface.tokens])
            record = partial(_record_unpadded_frames, record, by_token)
        is_single = all(self._is_one_call(starts) for _, starts in cuts)
        if not is_single and not self._is_batched(max(tokens.numel() for tokens, _ in cuts)):
            yield from self._record_in_turn(samples, texts, ops, record, weights, given)
            return
        padded = [
            _with_padding(s, len(t), c[0].numel())
            for s, t, c in zip(samples, texts, cuts, strict=True)
        ]
        carried = [tokens for tokens, _ in cuts]
        for index, stage in enumerate(self._stages):
            values = []
            for own, (tokens, starts), known in zip(carried, cuts, given, strict=True):
                if is_single:
                    inputs = stage.empty_caches() | stage.inputs(own, (0, tokens.shape[1]))
                else:
                    inputs = self._batched[index].inputs(own, starts, tokens.shape[1])
                values.append({**inputs, **known})
            executors = stage.executors if is_single else self._batched[index].executors
            goes_on = stage is not self._stages[-1]
            carried.clear()
            yield from record_together(
                executors, values, padded, ops, record, weights, finish=goes_on
            )
            if goes_on:
                carried = [kept(outputs[stage.results[0]]) for outputs in values]
                stage.model.release_constants()

    def release_constants(self) -> None:
        for executor in self.executors:
            executor.release_constants()

    def _record_in_turn(
        self,
        samples: Sequence[Sample],
        texts: Sequence[Text],
        ops: Collection[Op],
        record: Recorder,
        weights: Weights | None,
        given: Sequence[Given],
    ) -> Iterator[set[Op]]:
        """Each call needs all layers of the one before, so all ops are yielded at the end."""
        current: list[Sample] = []
        watchers = {op: partial(lambda op, own: record(op, current[0], own), op) for op in ops}
        for sample, text, known in zip(samples, texts, given, strict=True):
            with torch.no_grad():
                step, caches = self._stepper(weights, known, watchers), self._empty_caches()
                for tokens, start in zip(*self._cut(text), strict=True):
                    current[:] = [_with_padding(sample, len(text) - start, len(tokens))]
                    _, caches = step(tokens, start, caches)
        self.release_constants()
        yield set(ops)

    def _stepper(
        self, weights: Weights | None, given: Given | None, watchers: Watchers | None = None
    ) -> Callable[[Tensor, int, list[Values]], tuple[Tensor, list[Values]]]:
        """From a call's tokens, its position and each part's caches, to logits and new caches."""
        steps = [stage.stepper(given or {}, weights, watchers) for stage in self._stages]

        def step(tokens: Tensor, start: int, caches: list[Values]) -> tuple[Tensor, list[Values]]:
            results, renewed, count = [tokens], [], len(tokens)
            for stage, run, own in zip(self._stages, steps, caches, strict=True):
                each = 1 if stage.part.takes_one else count
                calls: list[Call] = [(start + first, each) for first in range(0, count, each)]
                outputs = [
                    run(x, call, own)
                    for x, call in zip(results[0].reshape(len(calls), -1), calls, strict=True)
                ]
                results = [
                    torch.stack(pieces) for pieces in zip(*(o[0] for o in outputs), strict=True)
                ]
                renewed.append(outputs[-1][1])
            return self._joined(results), renewed

        return step

    def _joined(self, pieces: Sequence[Tensor]) -> Tensor:
        """[tokens, vocabulary], from each piece of the logits as [calls, *its own shape]."""
        rows = [
            piece.flatten(1)
            if axis is None
            else piece.movedim(axis + 1, 1).flatten(0, 1).flatten(1)
            for piece, axis in zip(pieces, self.interface.logits.pieces.values(), strict=True)
        ]
        logits = rows[0] if len(rows) == 1 else torch.cat(rows, 1)
        if self.interface.logits.are_shares:
            return logits.clamp(min=torch.finfo(logits.dtype).tiny).log()
        return logits

    def _empty_caches(self) -> list[Values]:
        return [stage.empty_caches() for stage in self._stages]

    def _cut(self, tokens: Text) -> tuple[Tensor, range]:
        """A known text as [calls, count], and the position of each call."""
        self._check_fits(len(tokens))
        count = self.interface.count_for(len(tokens))
        starts = range(0, len(tokens), count)
        return self._padded(tokens, count * len(starts)).reshape(-1, count), starts

    def _padded(self, tokens: Text, count: int) -> Tensor:
        """The model is causal, so padding at the end changes nothing before it."""
        padded = np.pad(np.asarray(tokens, np.int32), (0, count - len(tokens)), mode="edge")
        return to_tensor(padded, self.model.device)

    def _is_one_call(self, starts: Sequence[int]) -> bool:
        return len(starts) == 1 and not any(part.takes_one for part in self.interface.parts)

    def _is_batched(self, total: int) -> bool:
        """Warns if it is not, unless real calls are what was asked for."""
        most, why = self.interface.kept, self._why_stepped
        if self._batched and total <= most:
            return True
        if self._batched:
            why = f"a cache of {most} slots is used again within one window"
        if why:
            count = self.interface.count_for(total)
            warn(
                f"the positions of this model cannot be batched, as {why}. It is run "
                f"{'one token' if count == 1 else f'{count} tokens'} at a time, which is slow; a "
                "shorter `context` helps."
            )
        return False

    def _check_fits(self, count: int) -> None:
        if not 0 < count <= self.length:
            raise InputError(
                f"{self.model.package.path.name} takes 1 to {self.length} tokens, not {count}."
            )


def _first_rows(rows: Rows, count: int, part: slice) -> Tensor:
    return rows[slice(*part.indices(count))]


def _with_padding(sample: Sample, real: int, length: int) -> Sample:
    return replace(sample, padding=Padding(real, length) if real < length else None)


def _record_unpadded_frames(
    record: Recorder, by_token: Collection[str], op: Op, sample: Sample, values: Mapping[str, Any]
) -> None:
    """The tokens' padding does not apply to what is computed from the encoder alone."""
    record(op, sample if op.output in by_token else replace(sample, padding=None), values)
