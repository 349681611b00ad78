"""Convolutions over one to three spatial axes."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from quantlab.runtime.accelerators import full_convolutions
from quantlab.runtime.ops.arguments import along, bad_choice, check_size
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
    padded = [size + 2 * both for size, both in zip(x.shape[2:], even, strict=True)]
    check_size([*x.shape[:2], *padded])
    return _convolve(x, weight, bias, strides, even, dilations, False, zeros, groups)


def conv_quantized(
    x: Tensor,
    weight: Tensor,
    quantization_type: str,
    quant_scale: Tensor,
    quant_bias: Tensor,
    bias: Tensor | None = None,
    nbits: int = 8,
    strides: list[int] | None = None,
    pad_type: str = "valid",
    pad: list[int] | None = None,
    dilations: list[int] | None = None,
    groups: int = 1,
) -> Tensor:
    if quantization_type != "linear":
        # MIL also names "lut", but gives the op no parameter that could hold the table.
        raise bad_choice("quantization_type", quantization_type, ["linear"])
    weight = weight * along(quant_scale, 0, weight.ndim) + along(quant_bias, 0, weight.ndim)
    return conv(x, weight, bias, strides, pad_type, pad, dilations, groups)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    pad: list[int] | None = None,
    output_shape: list[int] | None = None,
    pad_type: str = "valid",
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv`: spread the input in full, then cut off what `conv` would pad."""
    ones, zeros = [1] * (x.ndim - 2), [0] * (x.ndim - 2)
    strides, dilations = strides or ones, dilations or ones
    extents = _extents(weight, dilations)
    stretched = [size * stride for size, stride in zip(x.shape[2:], strides, strict=True)]
    spread = [n - stride + k for n, stride, k in zip(stretched, strides, extents, strict=True)]
    check_size([len(x), weight.shape[1] * groups, *spread])
    sizes = output_shape[2:] if output_shape else stretched
    margins = window_margins(pad_type, pad, sizes, extents, strides)
    if output_shape or pad_type.startswith("same"):
        margins = [
            (before, whole - before - size)
            for (before, _), whole, size in zip(margins, spread, sizes, strict=True)
        ]
    full = _convolve(x, weight, None, strides, zeros, dilations, True, zeros, groups)
    result = pad_last(full, [(-before, -after) for before, after in margins])
    return result if bias is None else result + along(bias, 1, x.ndim)


def _convolve(x: Tensor, *arguments: Any) -> Tensor:
    with full_convolutions() if x.is_cuda else nullcontext():
        return torch.convolution(x, *arguments)


def _extents(weight: Tensor, dilations: list[int]) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], dilations, strict=True)]
