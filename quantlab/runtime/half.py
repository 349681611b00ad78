"""fp16 rounding of an op's results, which finds the first op that fp16 breaks."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from quantlab.mil.program import Function, Op
from quantlab.support.errors import InputError

_MASK_CARRIERS = ("add", "cast", "expand_dims", "identity", "reshape", "select", "tile")


class HalfPrecisionError(InputError):
    """An op overflowed or made NaN when its result was rounded to fp16."""


def round_to_half(value: Tensor, op: Op, function: Function, arguments: Iterable[Any]) -> Tensor:
    """`value` at fp16 precision. Gradients pass straight through, as small ones would vanish."""
    exact = value.detach()
    rounded = exact.half().float()
    # The sum of fp16 values cannot overflow fp32, so it is finite exactly when they all are.
    if not rounded.sum().isfinite():
        _diagnose(exact, rounded, op, function, list(_float_tensors(arguments)))
    if not value.requires_grad:
        return rounded
    return value + torch.where(exact.isfinite(), rounded - exact, 0.0)


def _diagnose(
    exact: Tensor, rounded: Tensor, op: Op, function: Function, operands: list[Tensor]
) -> None:
    if rounded.isnan().any() and not any(operand.isnan().any() for operand in operands):
        raise HalfPrecisionError(
            f"the {op} makes NaN in fp16. The model may break on a device; the usual causes are "
            "a row that a -inf mask hides wholly, and a division of zero by zero."
        )
    overflowed = rounded.isinf()
    if any(operand.isinf().any() for operand in operands) or op.type == "fill":
        overflowed &= exact.isfinite()
    if _only_feeds_softmax(op, function):
        # A mask of -65504 plus a score rounds to -inf, which softmax takes as it should.
        overflowed &= rounded > 0
    if overflowed.any():
        largest = exact[overflowed].abs().max().item()
        raise HalfPrecisionError(
            f"the {op} overflows fp16: it reaches {largest:.6g}, past 65504. The model may break "
            "on a device: rescale the op's input, or keep the op in fp32. `repair: true` and "
            "`quantize --repair` do so for norms and masks."
        )


def _only_feeds_softmax(op: Op, function: Function) -> bool:
    pending, seen = [op], {op}
    while pending:
        readers = [use for name in pending.pop().outputs for use in function.consumers(name)]
        if not readers:
            return False
        for reader, parameter in readers:
            if reader.type == "softmax" or parameter == "attn_mask" or reader in seen:
                continue
            if reader.type not in _MASK_CARRIERS:
                return False
            seen.add(reader)
            pending.append(reader)
    return True


def _float_tensors(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, list | tuple):
            yield from _float_tensors(argument)
        elif isinstance(argument, Tensor) and argument.is_floating_point():
            yield argument
