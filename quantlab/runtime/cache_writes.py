"""Recognising how a step graph writes one position into a cache, and writing many at once.

An operand that differs by position has the positions on a new first axis. A cache has none: it
is one tensor, into which they all write.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantlab.mil.program import Argument, Function, Op
from quantlab.runtime.ops import OPS
from quantlab.runtime.ops.slices import slice_by_index, slice_update
from quantlab.support.errors import InputError


class UnbatchableError(InputError):
    """A graph's positions cannot be run at once. The message is a clause that says why."""


def as_select(
    function: Function, op: Op, caches: Collection[str], from_tokens: Collection[str]
) -> Op | None:
    """`cache * keep + update * one_hot`, with or without `keep`, or a `select` between a cache
    and an update, as a `select` whose operands are not yet broadcast."""

    def factors(argument: Argument | None) -> list[Argument]:
        producer = function.producers.get(argument) if isinstance(argument, str) else None
        is_product = producer is not None and producer.type == "mul"
        return [*producer.inputs["x"], *producer.inputs["y"]] if producer and is_product else []

    if op.type == "select" and any(op.argument(side) in caches for side in "ab"):
        operands = {name: bound[0] for name, bound in op.inputs.items()}
    elif op.type == "add":
        for old, new in (("x", "y"), ("y", "x")):
            kept = [a for a in (op.inputs[old][0], *factors(op.argument(old))) if a in caches]
            updates = [a for a in factors(op.argument(new)) if a in from_tokens]
            masks = [a for a in factors(op.argument(new)) if a not in from_tokens]
            if kept and len(updates) == len(masks) == 1:
                operands = {"cond": masks[0], "a": updates[0], "b": kept[0]}
                break
        else:
            return None
    else:
        return None
    inputs = {n: (a if a in caches else _untiled(function, a),) for n, a in operands.items()}
    return Op("select", inputs, {}, op.outputs)


def _untiled(function: Function, argument: Argument) -> Argument:
    """The value before a `tile` that only broadcasts it, which no position needs a copy of."""
    source = argument
    while isinstance(source, str) and (op := function.producers.get(source)):
        if op.type not in ("tile", "cast"):
            break
        source = op.inputs["x"][0]
        if op.type == "tile":
            before, after = function.type_of(source).shape, op.outputs[op.output].shape
            if not before or not after:
                break
            if any(a not in (1, b) for a, b in zip(before, after, strict=True)):
                break
            argument = source
    return argument


def find_write(
    op: Op, caches: Collection[str], varying: Collection[str]
) -> Callable[..., Tensor] | None:
    """The function that does `op` for all positions, if it writes to a cache at the position."""

    def fits(cache: str, *by_position: str) -> bool:
        return op.argument(cache) in caches and all(op.argument(p) in varying for p in by_position)

    if op.type == "select" and fits("b", "cond", "a"):
        return _write_where
    if op.type == "select" and fits("a", "cond", "b"):
        return lambda window, cond, a, b: _write_where(window, ~cond.bool(), b, a)
    if op.type == "slice_update" and fits("x", "begin", "update"):
        return _write_slices
    if op.type.startswith("scatter") and fits("data", "indices", "updates"):
        return _scatter_nd if op.type == "scatter_nd" else partial(_scatter, op.type)
    return None


def _write_where(window: int, cond: Tensor, a: Tensor, b: Tensor) -> Tensor:
    mask, update = (with_rank(tensor, b.ndim) for tensor in (cond, a))
    axes = [axis for axis, size in enumerate(mask.shape[1:]) if size > 1]
    if len(axes) != 1 or update.shape[axes[0] + 1] != 1:
        raise UnbatchableError("a cache is written through a mask that is not one row of slots")
    places = mask.flatten(1).nonzero()
    slots = places[:, 1]
    is_one_each = torch.equal(places[:, 0], torch.arange(len(mask), device=mask.device))
    if not is_one_each or not (mask.flatten(1)[places[:, 0], slots] == 1).all():
        raise UnbatchableError("a cache is written through a mask that is not one-hot")
    shape = [len(slots) if axis == axes[0] else size for axis, size in enumerate(b.shape)]
    _check_slots(slots, b.shape[axes[0]], window)
    return b.index_copy(axes[0], slots, _merged(update, axes[0]).expand(shape))


def _write_slices(
    window: int, x: Tensor, update: Tensor, begin: Tensor, end: Tensor, **options: Any
) -> Tensor:
    end = end.expand_as(begin)
    axes = ((begin != begin[0]) | (end != end[0])).any(0).nonzero().flatten().tolist()
    if len(axes) != 1:
        raise UnbatchableError("a cache is written in a slice that does not move along one axis")
    axis, squeezed = axes[0], list(options.get("squeeze_mask") or [False] * x.ndim)
    kept_axis = axis - sum(squeezed[:axis])
    if squeezed[axis]:
        update, squeezed[axis] = update.unsqueeze(kept_axis + 1), False
    if update.shape[kept_axis + 1] != 1:
        raise UnbatchableError("a step writes several slots of a cache")
    slots = begin[:, axis].long() % x.shape[axis]
    _check_slots(slots, x.shape[axis], window)
    first, last = begin[0].tolist(), end[0].tolist()
    first[axis], last[axis] = 0, x.shape[axis]
    options |= {"begin": first, "end": last, "squeeze_mask": squeezed}
    whole = slice_by_index(x, **options).index_copy(kept_axis, slots, _merged(update, kept_axis))
    return whole if whole.shape == x.shape else slice_update(x, whole, **options)


def _scatter(
    op_type: str, window: int, data: Tensor, indices: Tensor, updates: Tensor, **options: Any
) -> Tensor:
    axis = options.pop("axis", 0) % data.ndim
    _check_slots(indices.reshape(len(indices), -1), data.shape[axis], window)
    if op_type == "scatter":
        return OPS[op_type](data, indices, updates.movedim(0, axis), axis, **options)
    return OPS[op_type](data, _merged(indices, axis), _merged(updates, axis), axis, **options)


def _scatter_nd(
    window: int, data: Tensor, indices: Tensor, updates: Tensor, **options: Any
) -> Tensor:
    places = indices.reshape(len(indices), -1, indices.shape[-1])
    axes = (places != places[0]).flatten(0, 1).any(0).nonzero().flatten().tolist()
    if len(axes) != 1:
        raise UnbatchableError("a cache is written at indices that do not move along one axis")
    _check_slots(places[..., axes[0]], data.shape[axes[0]], window)
    return OPS["scatter_nd"](data, indices, updates, **options)


def _check_slots(slots: Tensor, size: int, window: int) -> None:
    """One cache can stand for all steps' only if no step overwrites what another wrote."""
    if size < window or not (slots[1:] > slots[:-1]).all():
        raise UnbatchableError("the slots of a cache are used again within one window")


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """Each position's value with leading axes added, as broadcasting would add them."""
    return tensor[(slice(None), *[None] * (rank + 1 - tensor.ndim))]


def _merged(tensor: Tensor, axis: int) -> Tensor:
    """All positions' values, joined along their own `axis`."""
    return tensor.movedim(0, axis).flatten(axis, axis + 1)
