"""Calling one part of a decoder: alone, call after call, or for many calls at once."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from quantlab.runtime.batching import BatchedExecutor, batch_calls, shape_input
from quantlab.runtime.cache_writes import UnbatchableError
from quantlab.runtime.executor import Executor, Watchers, Weights
from quantlab.runtime.graph import needed_ops, part_of
from quantlab.runtime.model import Model
from quantlab.runtime.repeated import Repeated
from quantlab.runtime.stateless import Stateless, has_nested_state, stateless
from quantlab.support.errors import InputError
from quantlab.tasks.decoding.feeds import Cache, Call, Computed, Constant, Given, Link, Mask, Tokens
from quantlab.tasks.decoding.interface import Part

Values = Mapping[str, Any]

Step = Callable[[Tensor, Call, Values], tuple[list[Tensor], Values]]
"""From a call's tokens or hidden states, its place and the caches, to its results and the new
caches."""


class Stage:
    """`results` are the variables that are wanted of it.

    It `is_opaque` if it can only be called whole, through its model, as a pipeline must be.
    """

    def __init__(self, model: Model, part: Part, results: Sequence[str]) -> None:
        self.model, self.part, self.results = model, part, results
        self._plain, *others = model.executors
        self.is_opaque = bool(model.runs_whole or others or has_nested_state(self._plain.function))
        if self.is_opaque and not model.outputs.keys() >= set(results):
            raise InputError(
                f"{model.package.path.name} returns no logits, only what it picks from them, so "
                "only quantlab's own executor can score it, and only outside a pipeline."
            )
        self._pure = (
            Stateless(self._plain.function, {})
            if self.is_opaque
            else stateless(self._plain.function)
        )
        self._caches = {n: feed for n, feed in part.feeds.items() if isinstance(feed, Cache)}
        ((self._carrier, self._extent),) = (
            (name, feed.extent)
            for name, feed in part.feeds.items()
            if isinstance(feed, Tokens | Link)
        )

    def empty_caches(self) -> dict[str, Any]:
        """Zeros that take no memory, and the cells of the states that stay states."""
        zero, types = torch.zeros((), device=self.model.device), self._pure.function.inputs
        caches: dict[str, Any] = {name: zero.expand(c.shape) for name, c in self._caches.items()}
        caches |= {name: zero.expand(types[name].fixed_shape) for name in self._pure.carried}
        return caches | (self.model.make_state().cells if self.is_opaque else {})

    def inputs(self, carried: Tensor, call: Call) -> dict[str, Tensor]:
        """Those of one call, but for its caches and what is given."""
        start = torch.tensor([call[0]], device=self.model.device)
        values = {name: feed.at(start, call[1])[0] for name, feed in self._computed.items()}
        return values | {self._carrier: carried.reshape(self._extent.of(call[1]))}

    @cached_property
    def executors(self) -> Sequence[Executor]:
        """They make one call from empty caches, and leave out what only later calls would need."""
        if self.is_opaque or (not self.empty_caches() and [*self.model.outputs] == [*self.results]):
            return self.model.executors
        return [self._executor(self.results)]

    def once(self, values: Values, weights: Weights | None) -> list[Tensor]:
        if self.is_opaque:
            outputs = self.model.forward(values, weights)
        else:
            outputs = self.executors[0].start(values, weights).finish()
        return [outputs[name] for name in self.results]

    def stepper(self, given: Values, weights: Weights | None, watchers: Watchers | None) -> Step:
        def whole(values: Values) -> Values:
            return self.model.forward({**values, **given}, weights, watchers)

        run = whole if self.is_opaque else self._repeated.start(given, weights, watchers)

        def step(carried: Tensor, call: Call, caches: Values) -> tuple[list[Tensor], Values]:
            outputs = run({**caches, **self.inputs(carried, call)})
            renewed = {name: outputs[new] for name, new in self._pure.carried.items()}
            for name, cache in self._caches.items():
                renewed[name] = cache.renewed(caches[name], outputs[cache.output], call)
            return [outputs[name] for name in self.results], {**caches, **renewed}

        return step

    def batched(self, window: int) -> "BatchedStage":
        """Raises `UnbatchableError` if the graph uses its caches in an unknown way."""
        if self.is_opaque:
            raise UnbatchableError("it is a pipeline, or keeps state within a branch")
        moving = {n: feed for n, feed in self._computed.items() if not isinstance(feed, Constant)}
        growing = {n: f for n, f in moving.items() if isinstance(f, Mask) and f.spare is not None}
        batching = batch_calls(
            self._pure.function,
            tokens=[self._carrier],
            by_call=moving,
            growing=growing,
            caches=self.empty_caches(),
            results=self.results,
            window=window,
            fuse=self.model.precision == "fp32",
        )

        def inputs(carried: Tensor, starts: Sequence[int], count: int) -> dict[str, Any]:
            at, own = (
                torch.tensor(starts, device=self.model.device),
                1 if self.part.takes_one else count,
            )
            values = {
                n: feed.at(at[:1], own)[0] for n, feed in self._computed.items() if n not in moving
            }
            values |= {name: feed.at(at, own) for name, feed in moving.items()}
            for name, mask in growing.items():
                shapes = [mask.shape(start, own) for start in starts]
                values[shape_input(name)] = torch.tensor(shapes, device=at.device)
            values[self._carrier] = carried.reshape(-1, *self._extent.of(own))
            return values | self.empty_caches()

        body, tail = (
            BatchedExecutor(f, batching, self._plain) for f in (batching.body, batching.tail)
        )
        return BatchedStage(body, tail, batching.varying, inputs)

    @cached_property
    def _computed(self) -> dict[str, Computed]:
        return {name: feed for name, feed in self.part.feeds.items() if isinstance(feed, Computed)}

    @cached_property
    def _repeated(self) -> Repeated:
        renewing = [
            *self._pure.carried.values(),
            *(cache.output for cache in self._caches.values()),
        ]
        executor = self._executor([*self.results, *renewing])
        return Repeated(executor, executor.function.inputs.keys() & self.part.of_kind(Given))

    def _executor(self, outputs: Sequence[str]) -> Executor:
        function, plain = self._pure.function, self._plain
        part = part_of(function, needed_ops(function.block.ops, outputs), outputs)
        return Executor(part, plain.device, plain.precision, beside=plain)


@dataclass(frozen=True)
class BatchedStage:
    """See `Batching`. `inputs` makes those of `body`, from the calls' tokens or hidden states,
    their first positions, and the count of each one's tokens."""

    body: Executor
    tail: Executor
    varying: Collection[str]
    inputs: Callable[[Tensor, Sequence[int], int], dict[str, Any]]

    @property
    def executors(self) -> Sequence[Executor]:
        return self.body, self.tail
