"""A function's states as plain inputs and outputs, so that its graph shows what reaches what.

A state that stacks every layer's cache becomes an input for each layer. A write then copies one
layer's cache and not all, and each cache is dropped as soon as its layer has run.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from quantlab.mil.blobs import BlobStore
from quantlab.mil.constexpr import constant_value
from quantlab.mil.dtypes import DTYPES
from quantlab.mil.program import Argument, Block, Function, Op
from quantlab.mil.values import Constant, ValueType, inline_message

_Rows = tuple[int, int]
"""A range along a state's first axis."""

_SLICES = ("slice_by_index", "slice_update")


@dataclass(frozen=True)
class Stateless:
    """`carried` maps each input that stands for a state to the variable with its next value."""

    function: Function
    carried: Mapping[str, str]


def has_nested_state(function: Function) -> bool:
    """Whether a branch or a loop uses a state, which `stateless` cannot follow."""
    inner = (op for top in function.block.ops for block in top.blocks for op in block.walk())
    return any(op.type in ("read_state", "write_state") for op in inner)


def stateless(function: Function) -> Stateless:
    """All ops but the states' reads, writes and slices are the function's own."""
    states = {name: kind for name, kind in function.inputs.items() if kind.kind == "state"}
    if not states or has_nested_state(function):
        return Stateless(function, {})
    inputs = {name: kind for name, kind in function.inputs.items() if name not in states}
    pieces: dict[Op, _Rows] = {}
    # The variables that hold a state, or a version of a stacked one, by their rows.
    held: dict[str, dict[_Rows | None, str]] = {}
    for name, kind in states.items():
        pieces |= (found := _stacked_uses(function, name))
        held[name] = {rows: f"{name}[{rows[0]}:{rows[1]}]" for rows in found.values()}
        held[name] = held[name] or {None: name}
        inputs |= {own: _narrowed(kind, rows) for rows, own in held[name].items()}
    first = {name: held[name] for name in states}

    ops = []
    for op in function.block.ops:
        if op.type == "read_state" and None in (now := held[str(op.argument("input"))]):
            ops.append(Op("identity", {"x": (now[None],)}, {}, op.outputs))
        elif op.type == "read_state":
            held[op.output] = now
        elif op.type == "write_state":
            data = str(op.argument("data"))
            held[str(op.argument("input"))] = held.get(data, {None: data})
        elif op in pieces:
            stack, rows = held[str(op.argument("x"))], pieces[op]
            ops.append(_overwriting(function, _on_rows(function, op, stack[rows], rows)))
            if op.type == "slice_update":
                held[op.output] = stack | {rows: op.output}
        else:
            ops.append(_overwriting(function, op))
    carried = {own: held[name][rows] for name in states for rows, own in first[name].items()}
    block = Block({}, tuple(ops), function.block.outputs)
    return Stateless(Function(function.name, function.os, inputs, block), carried)


def _stacked_uses(function: Function, state: str) -> dict[Op, _Rows]:
    """The rows of each op that slices a state. Empty unless it is used in no other way."""
    uses = function.consumers(state)
    versions = [op.output for op, _ in uses if op.type == "read_state"]
    found: dict[Op, _Rows] = {}
    for version in versions:  # The list grows.
        for op, parameter in function.consumers(version):
            if op.type == "write_state" and op.argument("input") == state:
                continue
            is_slice = op.type in _SLICES and parameter == "x" and op in function.block.ops
            if not is_slice or (rows := _rows(function, op)) is None:
                return {}
            found[op] = rows
            versions += [op.output] * (op.type == "slice_update")
    ranges = sorted(set(found.values()))
    is_closed = all(op.argument("data") in versions for op, _ in uses if op.type == "write_state")
    is_apart = all(before[1] <= after[0] for before, after in pairwise(ranges))
    is_private = set(versions).isdisjoint(function.block.outputs)
    return found if is_closed and is_apart and is_private else {}


def _rows(function: Function, op: Op) -> _Rows | None:
    def first(parameter: str, default: int) -> int | None:
        argument = op.argument(parameter)
        return default if argument is None else _first_element(function, argument)

    size = (function.type_of(op.inputs["x"][0]).shape or (None,))[0]
    begin = 0 if first("begin_mask", 0) else first("begin", 0)
    end = size if first("end_mask", 0) else first("end", 0)
    if size and begin is not None and first("squeeze_mask", 0):
        return begin % size, begin % size + 1
    if not size or begin is None or end is None or first("stride", 1) != 1:
        return None
    rows = range(size)[begin:end]
    return (rows.start, rows.stop) if rows else None


def _first_element(function: Function, argument: Argument) -> int | None:
    """Bounds that move with the position are joined from pieces, of which the first is fixed."""
    while (value := constant_value(function, argument)) is None:
        op = function.producers.get(str(argument))
        if op is None or op.type not in ("concat", "stack", "expand_dims", "identity"):
            return None
        argument = op.inputs["values" if "values" in op.inputs else "x"][0]
    return int(value.flat[0]) if value.size else None


def _on_rows(function: Function, op: Op, source: str, rows: _Rows) -> Op:
    """The same slice, of a variable that holds only those rows."""
    whole = function.type_of(op.inputs["x"][0])

    def masks() -> Iterator[tuple[str, tuple[Argument]]]:
        for name in ("begin_mask", "end_mask"):
            given = constant_value(function, op.argument(name))
            rest = [False] * (len(whole.fixed_shape) - 1) if given is None else given[1:].tolist()
            yield name, (_literal([True, *rest], "bool"),)

    outputs = {op.output: _narrowed(whole, rows)} if op.type == "slice_update" else op.outputs
    return Op(op.type, {**op.inputs, "x": (source,), **dict(masks())}, {}, outputs)


def _overwriting(function: Function, op: Op) -> Op:
    """An update of a whole cache is just its new value, and does not read the old one."""
    if op.type != "slice_update" or not (result := op.outputs[op.output]).is_fixed:
        return op
    update = function.type_of(op.inputs["update"][0])
    steps = constant_value(function, op.argument("stride"))
    if not update.is_fixed or math.prod(update.fixed_shape) != math.prod(result.fixed_shape):
        return op
    if steps is not None and (steps != 1).any():
        return op
    shape = _literal(result.fixed_shape, "int32")
    return Op("reshape", {"x": op.inputs["update"], "shape": (shape,)}, {}, op.outputs)


def _narrowed(kind: ValueType, rows: _Rows | None) -> ValueType:
    shape = kind.fixed_shape if rows is None else (rows[1] - rows[0], *kind.fixed_shape[1:])
    return replace(kind, shape=shape, kind="tensor")


def _literal(values: Collection[int], dtype: str) -> Constant:
    array = np.array(values, DTYPES[dtype].numpy)
    return Constant(inline_message(array, DTYPES[dtype]), BlobStore(Path()))
