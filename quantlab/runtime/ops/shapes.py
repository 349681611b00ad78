"""Ops that reshape, join, split or reorder a tensor. They return views wherever torch can."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlab.runtime.ops.arguments import check_positive, check_size, positive_axis
from quantlab.runtime.ops.padding import pad_last, pairs
from quantlab.runtime.ops.slices import crop


def identity(x: Tensor) -> Tensor:
    """A view, so that an observer can ask for its gradient and leave `x` as it is."""
    return x.view_as(x) if isinstance(x, Tensor) else x


def shape(x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int32, device=x.device)


def reshape(x: Tensor, shape: list[int], *, os: int) -> Tensor:
    if 0 in shape and (os >= 17 or len(shape) == x.ndim):
        # A zero copies the input's size, with the two shapes lined up at their last axes.
        inherited = [*[1] * len(shape), *x.shape][-len(shape) :]
        shape = [size or old for size, old in zip(shape, inherited, strict=True)]
    return x.reshape(shape)


def reshape_like(
    x: Tensor,
    ref_tensors: Sequence[Tensor],
    begins: Sequence[Tensor],
    ends: Sequence[Tensor],
    end_masks: Sequence[Tensor],
) -> Tensor:
    sizes: list[int] = []
    for reference, begin, end, to_last in zip(ref_tensors, begins, ends, end_masks, strict=True):
        sizes += reference.shape[int(begin) : None if to_last else int(end)]
    return x.reshape(sizes)


def flatten2d(x: Tensor, axis: int = 1) -> Tensor:
    if abs(axis) > x.ndim:
        raise ValueError(f"the axis {axis} is out of range for rank {x.ndim}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def expand_dims(x: Tensor, axes: list[int]) -> Tensor:
    for axis in sorted([positive_axis(axis, x.ndim + len(axes)) for axis in axes]):
        x = x.unsqueeze(axis)
    return x


def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(axes)


def transpose(x: Tensor, perm: list[int]) -> Tensor:
    return x.permute(perm)


def tile(x: Tensor, reps: list[int]) -> Tensor:
    if len(reps) != x.ndim:
        raise ValueError(f"it needs {x.ndim} counts, but has {reps}")
    check_positive("reps", reps)
    sizes = [size * count for size, count in zip(x.shape, reps, strict=True)]
    check_size(sizes)
    if all(1 in pair for pair in zip(x.shape, reps, strict=True)):
        return x.expand(sizes)
    return x.repeat(reps)


def concat(values: Sequence[Tensor], axis: int, interleave: bool = False) -> Tensor:
    parts = [value if value.ndim else value[None] for value in values]
    if not interleave:
        return torch.cat(parts, axis)
    axis = positive_axis(axis, parts[0].ndim)
    return torch.stack(parts, axis + 1).flatten(axis, axis + 1)


def stack(values: Sequence[Tensor], axis: int) -> Tensor:
    return torch.stack(list(values), axis)


def split(
    x: Tensor, axis: int, num_splits: int | None = None, split_sizes: list[int] | None = None
) -> tuple[Tensor, ...]:
    if split_sizes is not None:
        return x.split(split_sizes, axis)
    if not num_splits or x.shape[axis] % num_splits:
        raise ValueError(f"it needs split_sizes, or a num_splits that divides {x.shape[axis]}")
    return x.tensor_split(num_splits, axis)


def reverse(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.flip(list(range(x.ndim)) if axes is None else axes)


def sliding_windows(x: Tensor, axis: int, size: int, stride: int = 1) -> Tensor:
    check_positive("size and stride", [size, stride])
    axis = positive_axis(axis, x.ndim)
    return x.unfold(axis, size, stride).movedim(-1, axis + 1)


def pixel_shuffle(x: Tensor, upscale_factor: int) -> Tensor:
    return F.pixel_shuffle(x, upscale_factor)


def pixel_unshuffle(x: Tensor, downscale_factor: int) -> Tensor:
    return F.pixel_unshuffle(x, downscale_factor)


def depth_to_space(x: Tensor, block_size: int) -> Tensor:
    """Unlike in `pixel_shuffle`, the place in the block is the outer part of a channel's index."""
    return _join_blocks(x.unflatten(1, (block_size, block_size, -1)).permute(0, 3, 4, 1, 5, 2))


def space_to_depth(x: Tensor, block_size: int) -> Tensor:
    return _cut_blocks(x, block_size, block_size).permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


def batch_to_space(x: Tensor, block_shape: list[int], crops: list[int]) -> Tensor:
    image = _join_blocks(x.unflatten(0, (*block_shape, -1)).permute(2, 3, 4, 0, 5, 1))
    return crop(image, crops[:2], crops[2:])


def space_to_batch(x: Tensor, block_shape: list[int], paddings: list[int]) -> Tensor:
    if min(paddings) < 0:
        raise ValueError(f"its paddings are {paddings}, but must not be negative")
    height, width = block_shape
    padded = pad_last(x, pairs(paddings))
    return _cut_blocks(padded, height, width).permute(3, 5, 0, 1, 2, 4).flatten(0, 2)


def _cut_blocks(image: Tensor, height: int, width: int) -> Tensor:
    """[n, C, H, W] as [n, C, H / height, height, W / width, width]."""
    return image.unflatten(3, (-1, width)).unflatten(2, (-1, height))


def _join_blocks(blocks: Tensor) -> Tensor:
    return blocks.flatten(4, 5).flatten(2, 3)
