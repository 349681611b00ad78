"""Ops that make a tensor from a pattern."""

import math

import torch
from torch import Tensor

from quantlab.runtime.ops.arguments import along, check_positive, check_size, positive_axis


def fill(shape: list[int], value: float = 0.0, *, device: torch.device) -> Tensor:
    check_positive("shape", shape)
    check_size(shape)
    return torch.full(shape, value, device=device)


def fill_like(ref_tensor: Tensor, value: float = 0.0) -> Tensor:
    return torch.full(ref_tensor.shape, value, device=ref_tensor.device)


def range_1d(end: Tensor, start: Tensor, step: Tensor) -> Tensor:
    start, step = start.reshape(()), step.reshape(())
    span, stride = end.item() - start.item(), step.item()
    if not stride or not math.isfinite(span / stride):
        raise ValueError(f"a range from {start.item()} to {end.item()} by {stride} has no length")
    count = max(0, math.ceil(span / stride))
    check_size([count])
    return start + step * torch.arange(count, dtype=start.dtype, device=start.device)


def one_hot(
    indices: Tensor,
    one_hot_vector_size: int,
    axis: int = -1,
    on_value: float = 1,
    off_value: float = 0,
) -> Tensor:
    check_positive("one_hot_vector_size", [one_hot_vector_size])
    check_size([*indices.shape, one_hot_vector_size])
    axis = positive_axis(axis, indices.ndim + 1)
    classes = along(
        torch.arange(one_hot_vector_size, device=indices.device), axis, indices.ndim + 1
    )
    return torch.where(indices.unsqueeze(axis) == classes, on_value, off_value)


def band_part(x: Tensor, lower: int = -1, upper: int = -1) -> Tensor:
    x = x if lower < 0 else x.triu(-lower)
    return x if upper < 0 else x.tril(upper)
