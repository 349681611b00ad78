"""Running a decoder's caches and masks alone, to see which tokens each token attends to.

Every value that a token would give is replaced by a label of the token's position. The labels
pass through the graph's own writes, slices and masks, so no weight is read.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import torch
from torch import Tensor

from quantlab.mil.program import Function, Op
from quantlab.runtime import ops
from quantlab.runtime.executor import Executor, Instruction
from quantlab.runtime.graph import part_of, reads
from quantlab.runtime.ops import (
    activations,
    elementwise,
    norms,
    padding,
    quantization,
    reductions,
    shapes,
    slices,
)
from quantlab.runtime.signatures import as_is, as_sequence
from quantlab.tasks.decoding import compact
from quantlab.tasks.decoding.feeds import Cache, Call, Computed, Extent, Feed, Link, Tokens
from quantlab.tasks.decoding.flow import ATTENTION, SHAPE_READERS, Flow, Role

FIRST_LABEL = 2**21
"""That of position 0. An empty slot holds 0, and a sum of labels is too large to be one."""

NO_TOKEN = -1
"""The label of a score that belongs to no token, such as an attention sink's."""

_HIDDEN_BELOW = -80.0

_ELEMENTWISE = ops.ops_of(elementwise)
_PER_TOKEN = {*_ELEMENTWISE, *ops.ops_of(activations, norms, quantization)}
_REDUCTIONS = {name for name in ops.ops_of(reductions) if name.startswith("reduce_")} - {
    "reduce_argmax",
    "reduce_argmin",
}
_MOVES = {
    *ops.ops_of(shapes, slices, padding),
    *(name for name in ops.OPS if name.startswith(("gather", "scatter"))),
}
_KNOWN = {*_PER_TOKEN, *_REDUCTIONS, *_MOVES, "matmul", "einsum", ATTENTION}
_COMPACT: dict[str, Callable[..., Tensor]] = {
    "concat": compact.concat,
    "stack": compact.stack,
    "slice_update": compact.slice_update,
}


@dataclass(frozen=True)
class Attended:
    """One attention in one call. `queries` is [rows, 1], and the others are [rows, slots]."""

    queries: Tensor
    keys: Tensor
    is_open: Tensor


@dataclass(frozen=True)
class _Scores:
    """The labels of each score's two operands, and what masks have added to it."""

    first: Tensor
    second: Tensor
    bias: Tensor


class Trace:
    """Follows some of a graph's `attentions`. Of the graph's inputs, they depend on `caches` and
    on `inputs`, which positions and masks fill. `writers` decide what the slots hold. Of some,
    only the shape is read; `valued` and `filling` are the other inputs and writers.

    It `is_possible` unless a token's values pass through an op that labels cannot. Without
    `renews`, what only a later call would read is left out, and it cannot be run.
    """

    def __init__(self, flow: Flow, attentions: Sequence[Op], renews: bool = True) -> None:
        self.flow, self.attentions, self.is_possible = flow, attentions, True
        self._renews = renews
        self._ops: dict[Op, Op] = {}
        self._stubs: set[str] = set()
        self._read: set[str] = set()
        ends = {op: _without_values(op) for op in attentions}
        read = [name for op in ends.values() for name in op.reads()]
        self._add(self._compared(read))
        self.writers = self._computed_inputs()
        self.filling = self._by_value(self.writers)
        self._ops |= ends
        self._add(read)
        self.inputs = self._computed_inputs()
        self.valued = self._by_value(self.inputs)
        self.caches = [name for name in flow.carried if name in self._read]

    def run(
        self, feeds: Mapping[str, Feed], calls: Sequence[Call]
    ) -> Iterator[tuple[Call, list[Attended]]]:
        """Make the calls one after another, from empty caches."""
        types = self.flow.function.types
        caches = {name: torch.zeros(()).expand(types[name].fixed_shape) for name in self.caches}
        for start, count in calls:
            values = dict(caches)
            for name in self.inputs:
                computed = feeds[name]
                assert isinstance(computed, Computed)
                values[name] = computed.at(torch.tensor([start]), count)[0]
            labels = FIRST_LABEL + start + torch.arange(count, dtype=torch.float32)[None]
            for name in self._stubs:
                extent = self._extent(name, feeds.get(name), count)
                values[name] = extent.spread(labels[:, :1] if extent.axis is None else labels)[0]
            results = self._executor.start(values).finish()
            yield (start, count), [results[op.output] for op in self.attentions]
            for name, old in caches.items():
                new, feed = results[self.flow.carried[name]], feeds.get(name)
                if isinstance(feed, Cache):
                    new = feed.renewed(old, new, (start, count), _written)
                caches[name] = new

    @cached_property
    def _executor(self) -> Executor:
        function, renewed = self.flow.function, (self.flow.carried[name] for name in self.caches)
        chosen = [self._ops[op] for op in function.block.ops if op in self._ops]
        outputs = [*(op.output for op in self.attentions), *renewed]
        ends = {self._ops[op] for op in self.attentions}
        return _Tracer(part_of(function, chosen, outputs), self.flow, ends)

    def _computed_inputs(self) -> list[str]:
        inputs = (name for name in self.flow.function.inputs if name in self._read)
        return [n for n in inputs if n not in self._stubs and n not in self.flow.carried]

    def _by_value(self, names: Iterable[str]) -> set[str]:
        """Those of which more than the shape is read, by the ops that are taken in so far."""
        ops = (op for op in self._ops.values() if op.type not in SHAPE_READERS)
        return {name for op in ops for name in reads(op)}.intersection(names)

    def _compared(self, names: Iterable[str]) -> Iterator[str]:
        """The queries and keys behind these operands of attention."""
        for name in names:
            role = self.flow.roles.get(name)
            if role == Role.SCORES:
                yield from self._compared(self.flow.function.producers[name].reads())
            elif role:
                yield name

    def _add(self, names: Iterable[str]) -> None:
        flow, pending = self.flow, list(names)
        while pending:
            if (name := pending.pop()) in self._read:
                continue
            self._read.add(name)
            op = flow.function.producers.get(name)
            if name in flow.sources or flow.roles.get(name) == Role.GIVEN or self._is_sized(name):
                self._stubs.add(name)
            elif op is None:
                pending += [flow.carried[name]] if self._renews and name in flow.carried else []
            elif not op.is_constant and op not in self._ops:
                self.is_possible &= name not in flow.roles or _is_followed(flow, op)
                self._ops[op] = _as_traced(flow, op)
                pending += reads(self._ops[op])

    def _is_sized(self, name: str) -> bool:
        """A fresh variable whose shape is read needs no history if only its length is flexible."""
        function = self.flow.function
        return (
            self.flow.roles.get(name) == Role.FRESH
            and (function.types[name].shape or ()).count(None) == 1
            and len(function.producers[name].outputs) == 1
            and any(op.type in SHAPE_READERS for op, _ in function.consumers(name))
        )

    def _extent(self, name: str, feed: Feed | None, count: int) -> Extent:
        if isinstance(feed, Tokens | Link):
            return feed.extent
        declared = self.flow.function.types[name].shape or ()
        features = self.flow.sources.get(name)
        axes = [
            a for a in range(len(declared)) if features is None or a != features % len(declared)
        ]
        fitting = [a for a in axes if declared[a] is None] or [
            a for a in axes if declared[a] == count
        ]
        return Extent(tuple(size or 1 for size in declared), fitting[-1] if fitting else None)


def _is_followed(flow: Flow, op: Op) -> bool:
    roles = {flow.roles[name] for name in op.reads() if name in flow.roles}
    is_mixed = Role.SHARES in roles or (Role.SCORES in roles and len(roles) > 1)
    return op.type in _KNOWN and not is_mixed


def _without_values(op: Op) -> Op:
    return replace(op, inputs={name: bound for name, bound in op.inputs.items() if name != "value"})


def _as_traced(flow: Flow, op: Op) -> Op:
    """The op itself, or an `identity` of the operands whose labels it passes on."""
    role = flow.roles.get(op.output)
    if role is None or op.type not in _PER_TOKEN:
        return op
    labelled = tuple(name for name in op.reads() if name in flow.roles)
    if op.type == "select":
        is_run = op.argument("cond") not in labelled
    elif role == Role.SCORES:
        is_run = op.type in ("add", "sub")
    elif op.type == "mul":
        is_masked = any(map(flow.is_computed, op.reads()))
        is_run = is_masked and (role == Role.CACHED or _joins_cache(flow, op.output))
    else:
        is_run = op.type in ("add", "sub") and role == Role.CACHED and len(labelled) == 2
    return op if is_run else Op("identity", {"x": labelled}, {}, op.outputs)


def _joins_cache(flow: Flow, name: str) -> bool:
    return any(
        _joins_cache(flow, op.output)
        if op.type == "cast"
        else op.type in ("add", "sub") and flow.roles.get(op.output) == Role.CACHED
        for op, _ in flow.function.consumers(name)
    )


class _Tracer(Executor):
    def __init__(self, function: Function, flow: Flow, ends: Collection[Op]) -> None:
        self._flow, self._ends = flow, ends
        super().__init__(function, torch.device("cpu"), fuses=False)

    def _step(self, op: Op, last_reads: list[str]) -> Instruction:
        roles = self._flow.roles
        if op.type == "identity":
            return Instruction(op, _passed_on, {}, [("x", as_sequence, op.inputs["x"])], last_reads)
        if op.type == ATTENTION:
            bound = [(name, as_is, arguments) for name, arguments in op.inputs.items()]
            return Instruction(op, _fused_attention, {}, bound, last_reads)
        step = super()._step(op, last_reads)
        kernel, role = step.function, roles.get(op.output)
        if op in self._ends:
            kernel = _attention
        elif op.type in SHAPE_READERS and op.argument("x") in roles:
            kernel = partial(_shape_of, kernel)
        elif role and op.type in _REDUCTIONS:
            kernel = partial(_reduced, ops.OPS["reduce_max"])
        elif role == Role.SCORES and op.type in ("matmul", "einsum"):
            kernel = _matmul if op.type == "matmul" else _einsum
        elif role == Role.SCORES:
            kernel = partial(_masked if op.type in _ELEMENTWISE else _moved, kernel)
        elif role and op.type in _ELEMENTWISE:
            kernel = partial(compact.elementwise, kernel)
        elif role:
            kernel = _COMPACT.get(op.type, kernel)
        return replace(step, function=kernel)


def _written(cache: Tensor, axis: int, slots: Tensor, new: Tensor) -> Tensor:
    small, update = compact.narrowed_together([cache, new], axis)
    return small.index_copy(axis, slots, update).expand(cache.shape)


def _passed_on(x: Sequence[Any]) -> Any:
    if len(x) == 1 or isinstance(x[0], _Scores):
        return x[0]
    largest = reduce(torch.maximum, (compact.narrowed(value).float() for value in x))
    return largest.expand(torch.broadcast_shapes(*(value.shape for value in x)))


def _shape_of(kernel: Callable[..., Tensor], x: Any) -> Tensor:
    return kernel(x.bias if isinstance(x, _Scores) else x)


def _reduced(kernel: Callable[..., Tensor], x: Any, **options: Any) -> Tensor:
    """Subtracting the largest score changes no share, so that counts as zero."""
    return kernel(x.bias, **options).zero_() if isinstance(x, _Scores) else kernel(x, **options)


def _scores(first: Tensor, second: Tensor, bias: Tensor | None = None) -> _Scores:
    return _Scores(
        *torch.broadcast_tensors(first, second, torch.zeros(()) if bias is None else bias)
    )


def _matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> _Scores:
    rows, columns = (x.mT if transpose_x else x)[..., :1], (y.mT if transpose_y else y)[..., :1, :]
    return _scores(compact.compacted(rows), compact.compacted(columns))


def _einsum(values: Sequence[Tensor], equation: str) -> _Scores:
    x, y = (value.double() for value in values)
    pairs = (
        (x, torch.ones_like(y)),
        (torch.ones_like(x), y),
        (torch.ones_like(x), torch.ones_like(y)),
    )
    first, second, terms = (torch.einsum(equation, *pair) for pair in pairs)
    return _scores((first / terms).float(), (second / terms).float())


def _masked(kernel: Callable[..., Tensor], /, **arguments: Any) -> Any:
    scores = {name: value for name, value in arguments.items() if isinstance(value, _Scores)}
    bias = compact.elementwise(kernel, **arguments | {n: own.bias for n, own in scores.items()})
    return next((_scores(own.first, own.second, bias) for own in scores.values()), bias)


def _moved(kernel: Callable[..., Any], /, **arguments: Any) -> Any:
    def field(value: Any, name: str) -> Any:
        if isinstance(value, tuple):
            others = (
                (lambda v: v) if name == "bias" else partial(torch.full_like, fill_value=NO_TOKEN)
            )
            return [getattr(v, name) if isinstance(v, _Scores) else others(v) for v in value]
        return getattr(value, name) if isinstance(value, _Scores) else value

    results = [
        kernel(**{key: field(value, name) for key, value in arguments.items()})
        for name in ("first", "second", "bias")
    ]
    return tuple(map(_Scores, *results)) if isinstance(results[0], tuple) else _Scores(*results)


def _fused_attention(query: Tensor, key: Tensor, attn_mask: Tensor | None = None) -> Attended:
    scores = _matmul(query, key, transpose_y=True)
    if attn_mask is not None and not attn_mask.is_floating_point():
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
    return _attention(_scores(scores.first, scores.second, attn_mask))


def _attention(x: _Scores, axis: int = -1) -> Attended:
    fields = [field.movedim(axis, -1) for field in (x.first, x.second, x.bias)]
    first, second, bias = (
        field.reshape(-1, field.shape[-1])
        for field in compact.narrowed_together(fields, x.bias.ndim - 1)
    )
    # A row of scores has one query.
    is_query = ((first == first.amax(1, keepdim=True)) | (first == NO_TOKEN)).all()
    queries, keys = (first, second) if is_query else (second, first)
    return Attended(queries.amax(1, keepdim=True), keys, bias > _HIDDEN_BELOW)
