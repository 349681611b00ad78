"""Attention that a graph spells out, as one op.

For many positions the scores are by far the largest values of a graph. The fused op never
holds them, and skips the slots that the mask hides.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from quantlab.mil.constexpr import constant_value
from quantlab.mil.program import Argument, Function, Op
from quantlab.runtime.graph import downstream
from quantlab.runtime.ops.attention import scaled_dot_product_attention

_FEWEST_QUERIES = 64
"""With fewer, fusing gains nothing."""


@dataclass(frozen=True)
class Attention:
    """`op` stands for the last product of the spelt-out form, and is run by calling this.
    `inner` are the ops before it that it replaces too."""

    op: Op
    scale: float
    is_key_transposed: bool
    inner: tuple[Op, ...]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None
    ) -> Tensor:
        query = query * (self.scale * math.sqrt(query.shape[-1]))
        key = key.mT if self.is_key_transposed else key
        return scaled_dot_product_attention(query, key, value, attn_mask)


def fused_attentions(function: Function) -> dict[Op, Attention]:
    """By its last product, each attention of many queries whose inner results nothing else reads.

    A product with a weight is left as it is, because calibration must see that op.
    """
    ends = {op: as_attention(function, op) for op in function.block.ops if op.type == "matmul"}
    computed = downstream(function, function.inputs) if any(ends.values()) else set()

    def is_private(op: Op) -> bool:
        return len(function.consumers(op.output)) == 1 and op.output not in function.block.outputs

    def suits(op: Op, attention: Attention) -> bool:
        operands = [attention.op.argument(name) for name in ("query", "key", "value")]
        results = [function.types[inner.output] for inner in attention.inner]
        queries = (function.types[op.output].shape or (None, None))[-2]
        return (
            (queries or _FEWEST_QUERIES) >= _FEWEST_QUERIES
            and all(name in computed and function.types[name].dtype.is_float for name in operands)
            and all(result.shape == results[0].shape for result in results)
            and all(map(is_private, attention.inner))
        )

    return {op: found for op, found in ends.items() if found and suits(op, found)}


def as_attention(function: Function, op: Op) -> Attention | None:
    """The fused form, if `op` completes `softmax(query @ key * scale + mask) @ value`.
    The scale and the mask may be absent."""
    inner: list[Op] = []

    def maker(argument: Argument | None, op_type: str) -> Op | None:
        passed = []
        while isinstance(argument, str) and (found := function.producers.get(argument)):
            passed.append(found)
            if found.type != "cast" or not found.outputs[found.output].dtype.is_float:
                inner.extend(passed if found.type == op_type else ())
                return found if found.type == op_type else None
            argument = found.argument("x")
        return None

    def option(owner: Op, name: str, default: int) -> int:
        value = constant_value(function, owner.argument(name))
        return default if value is None else int(value)

    if op.type != "matmul" or option(op, "transpose_x", 0) or option(op, "transpose_y", 0):
        return None
    softmax = maker(op.argument("x"), "softmax")
    if softmax is None:
        return None
    total = maker(softmax.argument("x"), "add")
    scores, scale = (total or softmax).argument("x"), 1.0
    if scaling := maker(scores, "mul"):
        factor = constant_value(function, scaling.argument("y"))
        if factor is None or factor.size != 1:
            return None
        scores, scale = scaling.argument("x"), float(factor.item())
    product = maker(scores, "matmul")
    if product is None or option(product, "transpose_x", 0):
        return None

    inputs = {"query": product.inputs["x"], "key": product.inputs["y"], "value": op.inputs["y"]}
    shapes = [function.type_of(a).shape or () for (a,) in (*inputs.values(), op.inputs["x"])]
    rank = len(shapes[0])
    is_plain = rank >= 3 and all(shape[:-2] == shapes[0][:-2] for shape in shapes)
    if not is_plain or option(softmax, "axis", -1) % rank != rank - 1:
        return None
    inputs |= {"attn_mask": total.inputs["y"]} if total else {}
    fused = Op("scaled_dot_product_attention", inputs, {}, op.outputs)
    return Attention(fused, scale, not option(product, "transpose_y", 0), tuple(inner))
