"""Tests of a way to feed a decoder, which run its positions, masks and caches but no weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from quantlab.mil.constexpr import constant_value
from quantlab.mil.program import Op
from quantlab.runtime.executor import Executor
from quantlab.runtime.graph import needed_ops, part_of
from quantlab.support.errors import InputError
from quantlab.tasks.decoding.feeds import Call, Computed, Feed
from quantlab.tasks.decoding.flow import SHAPE_READERS, Flow
from quantlab.tasks.decoding.trace import FIRST_LABEL, NO_TOKEN, Attended, Trace

Bursts = Sequence[Sequence[Call]]
"""Runs of calls that follow one another. Each starts from empty caches, the first at position 0."""

_REACH = 2
"""Every token must attend to this many before it. A sliding window may hide the others."""

_LOOKUPS = ("gather", "gather_along_axis", "gather_nd", "slice_by_index", "slice_by_size")

_COMPARISONS = ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal")


@dataclass(frozen=True, order=True)
class Fault:
    """Of several ways that fail, the one that got furthest is the one to tell of."""

    calls_passed: int
    stage: int
    text: str

    @property
    def is_error(self) -> bool:
        return self.stage == 0

    @property
    def is_in_writing(self) -> bool:
        return self.stage == 1


def attention_fault(trace: Trace, feeds: Mapping[str, Feed], bursts: Bursts) -> Fault | None:
    """None if each call writes only its own slots, and each token attends to just itself and the
    tokens before it."""
    passed = 0
    try:
        for calls in bursts:
            for call, attentions in trace.run(feeds, calls):
                for stage, test in enumerate((_misplaced, _misread), 1):
                    if text := next(
                        filter(None, (test(a, calls[0][0], call) for a in attentions)), ""
                    ):
                        return Fault(passed, stage, f"at position {call[0]}, {text}")
                passed += 1
    except InputError as error:
        return Fault(passed, 0, str(error).rstrip("."))
    return None


def _misplaced(attended: Attended, first: int, call: Call) -> str | None:
    keys, end = attended.keys - FIRST_LABEL, sum(call)
    is_token = (attended.keys != 0) & (attended.keys != NO_TOKEN)
    if (is_token & ((keys < first) | (keys >= end) | (keys != keys.round()))).any():
        return "a slot of a cache holds a mixture of tokens"
    copies = torch.bincount((keys[0][is_token[0]] - first).long(), minlength=end - first)
    # A graph may both store a new key and join it to the cache.
    if copies.max() > 2:
        return "a call writes slots that are not its own"
    if not copies[max(call[0] - 1 - first, 0) :].all():
        return "a token is missing from a cache"
    return None


def _misread(attended: Attended, first: int, call: Call) -> str | None:
    keys, queries = attended.keys - FIRST_LABEL, attended.queries[:, 0] - FIRST_LABEL
    seen = attended.is_open & (attended.keys > 0)
    newest, oldest = keys.where(seen, -1).amax(1), keys.where(seen, torch.inf).amin(1)
    if (newest > queries).any():
        return "a token attends to later ones, so the model is not causal"
    if first == 0 and (attended.is_open & (attended.keys == 0)).any():
        return "a token attends to empty slots"
    is_unbroken = (newest == queries) & (seen.sum(1) == queries - oldest + 1)
    if not (is_unbroken & (oldest <= (queries - _REACH).clamp(min=first))).all():
        return "a token does not attend once to itself and to each token before it"
    return None


class Encodings:
    """How one input is turned into position encodings: by `lookups` in tables, or as angles.

    One that `is_summed` along the text is no position itself, but a mask that gives them.
    """

    def __init__(self, flow: Flow, name: str) -> None:
        self._function, self._name = flow.function, name
        reached = list(flow.reached([name], stop=SHAPE_READERS))
        self.lookups = [op for op in reached if op.type in _LOOKUPS and self._is_table(flow, op)]
        self._has_angles = any(op.type in ("sin", "cos") for op in reached)
        plain = flow.reached([name], stop=(*SHAPE_READERS, *_COMPARISONS))
        self.is_summed = any(op.type == "cumsum" for op in plain)

    def __bool__(self) -> bool:
        return self._has_angles or bool(self.lookups)

    def allows_ring(self, period: int) -> bool:
        """An input that says where a token is in the text cannot go round a ring."""
        tables = (self._function.type_of(op.inputs["x"][0]).shape or () for op in self.lookups)
        return not self._has_angles and all(period in shape for shape in tables)

    def fault(self, feed: Computed, bursts: Bursts) -> Fault | None:
        """None if the rows that are looked up exist, and rise from the first token on."""
        if (executor := self._executor) is None:
            return None
        for passed, calls in enumerate(bursts):
            rows: dict[str, list[torch.Tensor]] = {}
            for start, count in calls:
                value = feed.at(torch.tensor([start]), count)[0]
                for name, found in executor.start({self._name: value}).finish().items():
                    if text := self._outside(name, found):
                        return Fault(passed, 0, f"at position {start}, {text}")
                    rows.setdefault(name, []).extend([found.flatten()] * (found.numel() == count))
            # A negative index counts from the end, so it shows as a fall.
            if not passed and any(
                (torch.cat(own).diff() < 0).any() for own in rows.values() if own
            ):
                return Fault(passed, 0, "the rows that it looks up do not rise with the position")
        return None

    @cached_property
    def _indices(self) -> dict[str, Op]:
        return {
            str(index): op
            for op in self.lookups
            for index in [op.argument("indices" if op.type.startswith("gather") else "begin")]
            if index in self._function.types
        }

    @cached_property
    def _executor(self) -> Executor | None:
        """Of the indices that follow from this input alone."""
        ops = self._function.block.ops

        def alone() -> Iterator[str]:
            for name in self._indices:
                read = {own for op in needed_ops(ops, [name]) for own in op.reads()} | {name}
                yield from [name] * (read & self._function.inputs.keys() == {self._name})

        names = list(alone())
        part = part_of(self._function, needed_ops(ops, names), names)
        return Executor(part, torch.device("cpu")) if names else None

    def _outside(self, name: str, indices: torch.Tensor) -> str | None:
        op = self._indices[name]
        longest = max(size or 1 for size in self._function.type_of(op.inputs["x"][0]).shape or (1,))
        if op.type == "gather":
            axis = constant_value(self._function, op.argument("axis"))
            shape = self._function.type_of(op.inputs["x"][0]).shape or ()
            longest = shape[0 if axis is None else int(axis)] or longest
        is_inside = ((indices >= 0) & (indices < longest)).all()
        return None if is_inside else f"the {op} is sent outside its table"

    def _is_table(self, flow: Flow, op: Op) -> bool:
        table = op.inputs["x"][0]
        return self._function.type_of(table).dtype.is_float and not flow.is_computed(table)
