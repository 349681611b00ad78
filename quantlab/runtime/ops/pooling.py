"""Pooling over one to three spatial axes.

The input is padded here, as torch's pools pad only evenly and by at most half a window.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlab.runtime.ops.padding import Margins, pad_last, window_margins

_AVERAGES: list[Callable[..., Tensor]] = [F.avg_pool1d, F.avg_pool2d, F.avg_pool3d]
_MAXIMA: list[Callable[..., Tensor]] = [F.max_pool1d, F.max_pool2d, F.max_pool3d]


def avg_pool(
    x: Tensor,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None = None,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
    exclude_padding_from_average: bool = False,
) -> Tensor:
    strides, margins, reach = _windows(x, kernel_sizes, pad_type, strides, pad, ceil_mode)
    average = _AVERAGES[x.ndim - 3]
    means = average(pad_last(x, reach), kernel_sizes, strides)
    counted = [(0, 0)] * len(margins) if exclude_padding_from_average else margins
    if counted == reach:
        return means
    # Divide by the share of each window that counts. What ceil_mode adds never does.
    ones = pad_last(x.new_ones(1, 1, *x.shape[2:]), counted, 1.0)
    rest = [(a - c, b - d) for (a, b), (c, d) in zip(reach, counted, strict=True)]
    shares = average(pad_last(ones, rest), kernel_sizes, strides)
    return means / torch.where(shares > 0, shares, 1.0)


def l2_pool(
    x: Tensor,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None = None,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    strides, _, reach = _windows(x, kernel_sizes, pad_type, strides, pad, ceil_mode)
    means = _AVERAGES[x.ndim - 3](pad_last(x.square(), reach), kernel_sizes, strides)
    # relu changes no value, but stops the infinite slope of a root at zero.
    return (means * math.prod(kernel_sizes)).relu().sqrt()


def max_pool(
    x: Tensor,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None = None,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    strides, _, reach = _windows(x, kernel_sizes, pad_type, strides, pad, ceil_mode)
    return _MAXIMA[x.ndim - 3](pad_last(x, reach, -math.inf), kernel_sizes, strides)


def _windows(
    x: Tensor,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None,
    pad: list[int] | None,
    ceil_mode: bool,
) -> tuple[list[int], Margins, Margins]:
    """The strides, the padding asked for, and the same with room for ceil_mode's last window."""
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"its input has rank {x.ndim}, but must have rank 3, 4 or 5")
    strides = strides or [1] * len(kernel_sizes)
    margins = window_margins(pad_type.lower(), pad, x.shape[2:], kernel_sizes, strides)
    if not ceil_mode:
        return strides, margins, margins
    reach = []
    for size, kernel, stride, (before, after) in zip(
        x.shape[2:], kernel_sizes, strides, margins, strict=True
    ):
        extra = (kernel - before - size - after) % stride
        last_start = before + size + after + extra - kernel
        starts_in_padding = last_start >= before + size and before + after > 0
        reach.append((before, after if starts_in_padding else after + extra))
    return strides, margins, reach
