"""Ops on tensors that repeat along some axes, at the cost of the part that does not repeat.

A trace's caches differ only by slot and layer, so even a gigabyte of them takes a few kilobytes.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantlab.runtime.ops import shapes, slices


def narrowed(tensor: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    """With one element along these axes or, by default, along all that are only broadcast."""
    for axis in _repeating(tensor) if axes is None else axes:
        tensor = tensor.narrow(axis, 0, min(1, tensor.shape[axis]))
    return tensor


def narrowed_together(tensors: Sequence[Tensor], but: int) -> list[Tensor]:
    """Along the axes on which all of them are only broadcast, except one."""
    shared = _repeating(*tensors) - {but}
    return [narrowed(tensor, shared) for tensor in tensors]


def compacted(tensor: Tensor) -> Tensor:
    """The same values, broadcast along each axis on which they are all equal."""
    small = narrowed(tensor)
    for axis in range(small.ndim):
        if (small == (first := narrowed(small, [axis]))).all():
            small = first
    return small.expand(tensor.shape)


def elementwise(kernel: Callable[..., Tensor], /, **arguments: Any) -> Tensor:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    result = kernel(**arguments | {name: narrowed(value) for name, value in tensors.items()})
    return result.expand(torch.broadcast_shapes(*(value.shape for value in tensors.values())))


def concat(values: Sequence[Tensor], axis: int, interleave: bool = False) -> Tensor:
    axis %= values[0].ndim
    if len({(*value.shape[:axis], *value.shape[axis + 1 :]) for value in values}) > 1:
        raise ValueError("its operands differ in shape")
    joined = shapes.concat(narrowed_together(values, axis), axis, interleave)
    return compacted(joined.expand(*values[0].shape[:axis], -1, *values[0].shape[axis + 1 :]))


def stack(values: Sequence[Tensor], axis: int) -> Tensor:
    return concat([value.unsqueeze(axis) for value in values], axis)


def slice_update(x: Tensor, update: Tensor, **options: Any) -> Tensor:
    if slices.slice_by_index(x, **options).shape != update.shape:
        raise ValueError(f"its slice does not have its update's shape, {list(update.shape)}")
    squeezed = options.get("squeeze_mask") or [False] * x.ndim
    kept = [axis for axis in range(x.ndim) if not squeezed[axis]]
    shared = {
        axis: own
        for own, axis in enumerate(kept)
        if update.shape[own] == x.shape[axis]
        and axis in _repeating(x)
        and own in _repeating(update)
    }
    for name in ("begin_mask", "end_mask"):
        given = options.get(name) or [False] * x.ndim
        options[name] = [is_open or axis in shared for axis, is_open in enumerate(given)]
    small = slices.slice_update(narrowed(x, shared), narrowed(update, shared.values()), **options)
    return small.expand(x.shape)


def _repeating(*tensors: Tensor) -> set[int]:
    axes = range(tensors[0].ndim)
    return {
        axis for axis in axes if all(t.stride(axis) == 0 or t.shape[axis] == 1 for t in tensors)
    }
