"""Fused attention, which skips the keys that a mask leaves no weight on."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_QUERY_BLOCK = 128

_UNDERFLOW = 105.0
"""exp(-105) is zero in float32."""


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None
) -> Tensor:
    if attn_mask is None:
        return F.scaled_dot_product_attention(query, key, value)
    # torch takes its fused kernel only for a mask of full rank.
    mask = attn_mask[(None,) * (query.ndim - attn_mask.ndim)]
    if not mask.is_floating_point():
        mask = torch.where(mask, 0.0, -math.inf)
    largest = mask.detach().amax(-1, keepdim=True)
    is_square = mask.shape[-2:] == (query.shape[-2], key.shape[-2])
    # Finding what to skip reads values, which would stall an accelerator.
    if query.is_cpu and is_square and query.shape[-2] > _QUERY_BLOCK and largest.isfinite().all():
        return _attend_in_blocks(query, key, value, mask, largest)
    attended = F.scaled_dot_product_attention(query, key, value, mask)
    # A row that the mask hides wholly is 0/0 in MIL. torch gives zeros, which would hide the fault.
    return attended + torch.where(largest == -math.inf, math.nan, 0.0)


def _attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, largest: Tensor
) -> Tensor:
    """Give each block of queries only the keys that can matter; a causal mask hides about half.

    No score exceeds `bound` in size, so a key whose mask lies far enough below the row's largest
    has a weight of exactly zero, and leaving it out changes nothing.
    """
    lengths = (tensor.detach().norm(dim=-1).max() for tensor in (query, key))
    bound = math.prod(length.item() for length in lengths) / math.sqrt(query.shape[-1])
    blocks = []
    for start in range(0, query.shape[-2], _QUERY_BLOCK):
        rows = slice(start, start + _QUERY_BLOCK)
        closest = (mask.detach()[..., rows, :] - largest[..., rows, :]).flatten(0, -2).amax(0)
        kept = torch.nonzero(~(closest < -2 * bound - _UNDERFLOW))
        keys = slice(int(kept[0]), int(kept[-1]) + 1)
        operands = query[..., rows, :], key[..., keys, :], value[..., keys, :]
        blocks.append(F.scaled_dot_product_attention(*operands, mask[..., rows, keys]))
    return torch.cat(blocks, dim=-2)
