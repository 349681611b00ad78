"""Skipping the start of a call when no weight that it reads has changed since the last run."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from quantlab.mil.program import Op
from quantlab.runtime.executor import Execution, Executor, steered
from quantlab.runtime.graph import reads
from quantlab.runtime.store import counted, room

_STOPS = 12
_KEPT_BYTES = 2**29

Versions = Mapping[Op, Hashable]
"""Says which value stands in for each constant op. Equal versions must be equal tensors."""


@dataclass(frozen=True)
class _Stop:
    """The live values before the step at `position`, when the weights so far had `versions`."""

    position: int
    versions: Sequence[Hashable]
    values: Mapping[str, Any]


@dataclass(frozen=True)
class _Trail:
    executor: Executor
    inputs: Mapping[str, Tensor]
    stops: list[_Stop] = field(default_factory=list)


class Prefixes:
    """Keeps a few stops along each sample's first call, whose inputs no weight has touched.

    `ops` are all the constants that may be replaced. Memory is bounded, whatever the model.
    """

    def __init__(self, ops: Collection[Op], samples: int) -> None:
        self._ops = ops
        self._room = min(_KEPT_BYTES, room() / 8) / (_STOPS * samples)
        self._trails: dict[int, _Trail] = {}
        self._readers: dict[Executor, list[tuple[int, Op]]] = {}

    @contextmanager
    def reused(self, versions: Versions, sample: int) -> Iterator[None]:
        calls = 0

        def steer(execution: Execution) -> None:
            nonlocal calls
            calls += 1
            # A state's cell changes in place, so its call cannot be taken up halfway.
            is_pure = all(isinstance(value, Tensor) for value in execution.values.values())
            if calls == 1 and is_pure and execution.position == 0:
                self._advance(execution, versions, self._trail(sample, execution))

        with steered(steer):
            yield

    def _trail(self, sample: int, execution: Execution) -> _Trail:
        known, inputs = self._trails.get(sample), execution.values
        if not (
            known
            and known.executor is execution.executor
            and all(torch.equal(known.inputs[name], value) for name, value in inputs.items())
        ):
            known = self._trails[sample] = _Trail(execution.executor, dict(inputs))
        return known

    def _advance(self, execution: Execution, versions: Versions, trail: _Trail) -> None:
        readers = self._first_readers(execution.executor)
        now, stops = [versions.get(op) for _, op in readers], trail.stops
        while stops and stops[-1].versions != now[: len(stops[-1].versions)]:
            stops.pop()
        if stops:
            execution.position, execution.values = stops[-1].position, dict(stops[-1].values)
        spacing = -(-len(readers) // _STOPS)
        for count, (position, _) in enumerate(readers):
            last = len(stops[-1].versions) if stops else 0
            if count >= last + spacing and position > readers[count - 1][0]:
                execution.advance(position)
                values = dict(execution.values)
                if _fits(values.values(), self._room):
                    stops.append(
                        _Stop(position, now[:count], {n: counted(v) for n, v in values.items()})
                    )

    def _first_readers(self, executor: Executor) -> list[tuple[int, Op]]:
        """Each replaceable constant with the first step that reads it, in the order of those."""
        if executor not in self._readers:
            function, first = executor.function, dict[Op, int]()
            for position, step in enumerate(executor.steps[function.block]):
                for producer in map(function.producers.get, reads(step.op)):
                    if producer is not None and producer in self._ops:
                        first.setdefault(producer, position)
            self._readers[executor] = [(position, op) for op, position in first.items()]
        return self._readers[executor]


def _fits(values: Collection[Any], room: float) -> bool:
    return all(isinstance(value, Tensor) for value in values) and (
        sum(value.untyped_storage().nbytes() for value in values) <= room
    )
