"""Matrix products and attention."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None:
        return _product(F.linear, x, weight)
    return _product(F.linear, x, weight, bias)


def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    x = x.mT if transpose_x and x.ndim > 1 else x
    y = y.mT if transpose_y and y.ndim > 1 else y
    return _product(torch.matmul, x, y)


def einsum(values: Sequence[Tensor], equation: str) -> Tensor:
    return _product(partial(torch.einsum, equation), *values)


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None
) -> Tensor:
    if attn_mask is None:
        return F.scaled_dot_product_attention(query, key, value)
    # torch takes its fused kernel only for a mask of full rank.
    mask = attn_mask[(None,) * (query.ndim - attn_mask.ndim)]
    attended = F.scaled_dot_product_attention(query, key, value, mask)
    # A row that the mask hides wholly is 0/0 in MIL. torch gives zeros, which would hide the fault.
    largest = mask.detach().amax(-1, keepdim=True)
    is_hidden = largest == -math.inf if mask.is_floating_point() else ~largest
    return attended + torch.where(is_hidden, math.nan, 0.0)


def _product(kernel: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """From iOS 17 on, integer and float operands may be mixed."""
    if any(operand.is_floating_point() for operand in operands):
        return kernel(*(operand.float() for operand in operands))
    # Only the CPU multiplies integer matrices.
    return kernel(*(operand.cpu() for operand in operands)).to(operands[0].device)


OPS: dict[str, Callable[..., Any]] = {
    op.__name__: op for op in (einsum, linear, matmul, scaled_dot_product_attention)
}
