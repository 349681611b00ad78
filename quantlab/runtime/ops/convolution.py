"""Convolutions over one to three spatial axes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantlab.runtime.ops.padding import pad_last, window_margins


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    strides: list[int] | None = None,
    pad_type: str = "valid",
    pad: list[int] | None = None,
    dilations: list[int] | None = None,
    groups: int = 1,
) -> Tensor:
    ones, zeros = [1] * (x.ndim - 2), [0] * (x.ndim - 2)
    strides, dilations = strides or ones, dilations or ones
    margins = window_margins(pad_type, pad, x.shape[2:], _extents(weight, dilations), strides)
    # torch pads without a copy, but only by the same amount on both sides.
    even = [max(0, min(pair)) for pair in margins]
    x = pad_last(x, [(a - both, b - both) for (a, b), both in zip(margins, even, strict=True)])
    return torch.convolution(x, weight, bias, strides, even, dilations, False, zeros, groups)


def _extents(weight: Tensor, dilations: list[int]) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], dilations, strict=True)]


OPS: dict[str, Callable[..., Any]] = {op.__name__: op for op in (conv,)}
