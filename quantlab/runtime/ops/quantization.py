"""Quantization of activations, while the program runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantlab.runtime.ops.arguments import along, choose

_RANGES = {"int8": (-128, 127), "uint8": (0, 255)}


def straight_through(rounding: Callable[..., Tensor], x: Tensor, **options: Any) -> Tensor:
    """A rounding with a slope of one. A result that needs a gradient is held as floats."""
    rounded = rounding(x.detach() if x.requires_grad else x, **options)
    return rounded + (x - x.detach()).nan_to_num(0.0) if x.requires_grad else rounded


def quantize(
    input: Tensor,
    scale: Tensor,
    output_dtype: str,
    zero_point: Tensor | None = None,
    axis: int | None = None,
) -> Tensor:
    codes = straight_through(torch.round, input / _spread(scale, axis, input))
    if zero_point is not None:
        codes = codes + _spread(zero_point, axis, input)
    return codes.clamp(*choose("output_dtype", output_dtype, _RANGES))


def dequantize(
    input: Tensor, scale: Tensor, zero_point: Tensor | None = None, axis: int | None = None
) -> Tensor:
    codes = input if zero_point is None else input - _spread(zero_point, axis, input)
    return codes * _spread(scale, axis, input)


def _spread(parameter: Tensor, axis: int | None, input: Tensor) -> Tensor:
    if parameter.numel() == 1:
        return parameter.reshape(())
    if axis is None:
        raise ValueError("a vector of scales or zero points needs an axis")
    return along(parameter, axis, input.ndim)
