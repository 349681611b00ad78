"""Recognising how a decoder's graph writes a call's tokens into a cache, and writing many calls'.

An operand that differs by call has the calls on a new first axis. A cache has none: it is one
tensor, into which they all write.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from quantlab.mil.constexpr import constant_value
from quantlab.mil.program import Argument, Function, Op
from quantlab.runtime.ops import OPS
from quantlab.runtime.ops.slices import slice_by_index, slice_update
from quantlab.support.errors import InputError

_FLIPS = ("transpose_x", "transpose_y")


class UnbatchableError(InputError):
    """A graph's calls cannot be run at once. The message is a clause that says why."""


Write = Callable[..., Tensor]
"""Takes the window's length, and then an op's arguments for all calls."""


@dataclass(frozen=True)
class _Terms:
    """What a variable is made of: a cache, a call's new values, and a mask of slots."""

    cache: Argument | None = None
    update: Argument | None = None
    mask: Argument | None = None
    product: Op | None = None

    def __or__(self, other: "_Terms") -> "_Terms":
        first, second = (other, self) if other.product else (self, other)
        return _Terms(
            first.cache or second.cache,
            first.update or second.update,
            first.mask or second.mask,
            first.product,
        )


class Blends:
    """Finds writes that are spelt as arithmetic, such as `cache + (update - cache) * mask`.

    Any sum or choice of a cache and new values under a mask is taken to replace the slots that
    the mask singles out. `unfinished` are the variables part way through one.
    """

    def __init__(
        self,
        function: Function,
        caches: Collection[str],
        varying: Collection[str],
        from_tokens: Collection[str],
    ) -> None:
        self._function, self._caches = function, caches
        self._varying, self._from_tokens = varying, from_tokens
        self.unfinished: dict[str, _Terms] = {}

    def take(self, op: Op) -> tuple[Op, Write] | None:
        """Is shown the ops in order. For one that ends a write, a `select` to stand for it all."""
        operands = [a for a in op.reads() if a in self._caches or a in self._varying]
        is_begun = any(name in self.unfinished for name in operands)
        mixes = len({name in self._caches for name in operands}) == 2
        if not is_begun and not (mixes and op.type in ("add", "sub", "mul", "select")):
            return None
        each = [self._terms(name) for name in operands]
        terms = reduce(or_, each)
        ends = op.type in ("add", "sub", "select") and len(each) > 1
        if not (ends and terms.cache and terms.update and terms.mask):
            self.unfinished.update(dict.fromkeys(op.outputs, terms))
            return None
        mask, update = (_untiled(self._function, a) for a in (terms.mask, terms.update))
        select = Op(
            "select", {"cond": (mask,), "a": (update,), "b": (terms.cache,)}, {}, op.outputs
        )
        if terms.product is None:
            return select, _write_where
        x, y = (constant_value(self._function, terms.product.argument(p)) for p in _FLIPS)
        is_first = terms.product.argument("x") == terms.mask
        return select, partial(_write_product, is_first, bool(x), bool(y))

    def _terms(self, name: str) -> _Terms:
        if name in self.unfinished:
            return self.unfinished[name]
        if name in self._caches:
            return _Terms(cache=name)
        if name not in self._from_tokens:
            return _Terms(mask=name)
        op = self._function.producers.get(name)
        while op and op.type == "cast":
            op = self._function.producers.get(str(op.argument("x")))
        if op and op.type in ("mul", "matmul"):
            updates = [a for a in op.reads() if a in self._from_tokens]
            masks = [a for a in op.reads() if a in self._varying and a not in updates]
            if len(updates) == len(masks) == 1:
                return _Terms(None, updates[0], masks[0], op if op.type == "matmul" else None)
        return _Terms(update=name)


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


def find_write(op: Op, caches: Collection[str], varying: Collection[str]) -> Write | None:
    """The function that does `op` for all calls, if it writes to a cache at the position."""

    def fits(cache: str, *by_position: str) -> bool:
        return op.argument(cache) in caches and all(op.argument(p) in varying for p in by_position)

    if op.type == "slice_update" and fits("x", "begin", "update"):
        return _write_slices
    if op.type.startswith("scatter") and fits("data", "indices", "updates"):
        return _scatter_nd if op.type == "scatter_nd" else partial(_scatter, op.type)
    return None


def read_widest(window: int, x: Tensor, begin: Tensor, end: Tensor, **options: Any) -> Tensor:
    """A cache up to each call's last token, as the widest of those slices. Masks hide the rest."""
    return slice_by_index(x, begin.tolist(), end.amax(0).tolist(), **options)


def _write_where(window: int, cond: Tensor, a: Tensor, b: Tensor) -> Tensor:
    mask, update = (with_rank(tensor, b.ndim) for tensor in (cond, a))
    axes = [axis for axis, size in enumerate(mask.shape[1:]) if size > 1]
    if len(axes) != 1 or update.shape[axes[0] + 1] != 1:
        raise UnbatchableError("a cache is written through a mask that is not one row of slots")
    rows = mask.flatten(1).float()
    return _write_marked(
        window, rows != rows.sort(1).values[:, [rows.shape[1] // 2]], update, b, *axes
    )


def _write_product(
    is_mask_first: bool,
    flips_x: bool,
    flips_y: bool,
    window: int,
    cond: Tensor,
    a: Tensor,
    b: Tensor,
) -> Tensor:
    """The mask is a matrix of slots by tokens, whose product with the tokens spreads them out."""
    mask, update = (with_rank(tensor, b.ndim) for tensor in (cond, a))
    flips_mask, flips_update = (flips_x, flips_y) if is_mask_first else (flips_y, flips_x)
    by_token = mask.mT if is_mask_first != flips_mask else mask
    if by_token.shape[1:-2].numel() != 1:
        raise UnbatchableError("a cache is written through a mask that is not one matrix")
    update = update.mT if flips_update else update
    return _write_marked(
        window, by_token.flatten(0, -2) != 0, update, b, b.ndim - 1 - is_mask_first
    )


def _write_marked(window: int, marks: Tensor, update: Tensor, cache: Tensor, axis: int) -> Tensor:
    """`marks` is [tokens, slots]."""
    if not (marks.sum(1) == 1).all():
        raise UnbatchableError("a cache is written through a mask that is not one-hot")
    slots = marks.nonzero()[:, 1]
    _check_slots(slots, cache.shape[axis], window)
    shape = [len(slots) if own == axis else size for own, size in enumerate(cache.shape)]
    return cache.index_copy(axis, slots, _merged(update, axis).expand(shape))


def _write_slices(
    window: int, x: Tensor, update: Tensor, begin: Tensor, end: Tensor, **options: Any
) -> Tensor:
    end = end.expand_as(begin)
    if len(begin) == 1:
        return slice_update(x, update[0], begin[0].tolist(), end[0].tolist(), **options)
    axes = ((begin != begin[0]) | (end != end[0])).any(0).nonzero().flatten().tolist()
    if len(axes) != 1:
        raise UnbatchableError("a cache is written in a slice that does not move along one axis")
    axis, squeezed = axes[0], list(options.get("squeeze_mask") or [False] * x.ndim)
    kept_axis = axis - sum(squeezed[:axis])
    if squeezed[axis]:
        update, squeezed[axis] = update.unsqueeze(kept_axis + 1), False
    offsets = torch.arange(update.shape[kept_axis + 1], device=x.device)
    slots = (begin[:, axis, None].long() % x.shape[axis] + offsets).flatten()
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
    if len(axes) != 1 and len(places) > 1:
        raise UnbatchableError("a cache is written at indices that do not move along one axis")
    for axis in axes:
        _check_slots(places[..., axis], data.shape[axis], window)
    return OPS["scatter_nd"](data, indices, updates, **options)


def _check_slots(slots: Tensor, size: int, window: int) -> None:
    """One cache can stand for all steps' only if no step overwrites what another wrote."""
    if size < window or not (slots[1:] > slots[:-1]).all():
        raise UnbatchableError("the slots of a cache are used again within one window")


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """Each call's value with leading axes added, as broadcasting would add them."""
    return tensor[(slice(None), *[None] * (rank + 1 - tensor.ndim))]


def _merged(tensor: Tensor, axis: int) -> Tensor:
    """All calls' values, joined along their own `axis`."""
    return tensor.movedim(0, axis).flatten(axis, axis + 1)
