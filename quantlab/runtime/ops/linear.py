"""Matrix products."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

_HUGE = 2**23
_STRIP = 1536


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dtype == torch.bfloat16:
        # Only calibration passes such a weight, where speed matters more than the last digits.
        product = F.linear(x.bfloat16(), weight).float()
        return product if bias is None else product.add_(bias)
    size = x.numel() // max(x.shape[-1], 1) * len(weight)
    if size >= _HUGE and x.is_cpu and x.is_floating_point() and not torch.is_grad_enabled():
        return _linear_in_strips(x, weight.float(), bias)
    if bias is None:
        return _product(F.linear, x, weight)
    return _product(F.linear, x, weight, bias)


def _linear_in_strips(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a window of logits. Strips that fit the processor's cache multiply faster."""
    out = x.new_empty(*x.shape[:-1], len(weight))
    for start in range(0, len(weight), _STRIP):
        strip = slice(start, start + _STRIP)
        out[..., strip] = F.linear(x, weight[strip], None if bias is None else bias[strip])
    return out


def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    x = x.mT if transpose_x and x.ndim > 1 else x
    y = y.mT if transpose_y and y.ndim > 1 else y
    return _product(torch.matmul, x, y)


def einsum(values: Sequence[Tensor], equation: str) -> Tensor:
    return _product(partial(torch.einsum, equation), *values)


def _product(kernel: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """From iOS 17 on, integer and float operands may be mixed."""
    if any(operand.is_floating_point() for operand in operands):
        return kernel(*(operand.float() for operand in operands))
    # Only the CPU multiplies integer matrices.
    return kernel(*(operand.cpu() for operand in operands)).to(operands[0].device)
