"""Running a graph of one fixed length on fewer tokens, at the cost of those alone.

The length shows only in the shapes given to `reshape`, and in constants such as masks and rotary
tables, which are cut to fit what they meet. A graph may depend on its length in other ways too, so
callers compare with a whole window first.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from quantlab.mil.program import Op
from quantlab.runtime.executor import Executor, Instruction
from quantlab.runtime.ops import elementwise, ops_of

_BROADCASTING = {*ops_of(elementwise), "select"}

Shape = tuple[int, ...]


class ShortExecutor(Executor):
    """Takes 2 tokens or more, as an axis of 1 would be broadcast and not cut."""

    def __init__(self, plain: Executor) -> None:
        super().__init__(plain.function, plain.device, plain.precision, beside=plain, fuses=False)

    def _step(self, op: Op, last_reads: list[str]) -> Instruction:
        step = super()._step(op, last_reads)
        if op.type == "reshape":
            before, after = self.function.type_of(op.inputs["x"][0]), op.outputs[op.output]
            return replace(step, function=partial(_reshape, before.fixed_shape, after.fixed_shape))
        if op.type == "scaled_dot_product_attention":
            return replace(step, function=partial(_attend, step.function))
        if op.type in _BROADCASTING and len(step.bound) > 1:
            return replace(step, function=partial(_cut_alike, step.function))
        return step


def _reshape(before: Shape, after: Shape, x: Tensor, **_: Any) -> Tensor:
    """The shortened axis is the one with as many elements before it on both sides."""
    if x.shape == before:
        return x.reshape(after)
    short = next(axis for axis, size in enumerate(before) if size != x.shape[axis])
    for axis, size in enumerate(after):
        if size > 1 and math.prod(after[:axis]) == math.prod(before[:short]):
            return x.reshape(*after[:axis], -1, *after[axis + 1 :])
    raise ValueError("it mixes the positions with an earlier axis")


def _attend(kernel: Callable[..., Tensor], **arguments: Any) -> Tensor:
    if (mask := arguments.get("attn_mask")) is not None:
        queries, keys = (arguments[name].shape[-2] for name in ("query", "key"))
        arguments["attn_mask"] = mask[..., :queries, :keys]
    return kernel(**arguments)


def _cut_alike(kernel: Callable[..., Tensor], **arguments: Any) -> Tensor:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    for axis in range(-max((t.ndim for t in tensors.values()), default=0), 0):
        sizes = {n: t.shape[axis] for n, t in tensors.items() if t.ndim >= -axis}
        least = min((size for size in sizes.values() if size > 1), default=1)
        tensors |= {n: tensors[n].narrow(axis, 0, least) for n, s in sizes.items() if s > least}
    return kernel(**arguments | tensors)
