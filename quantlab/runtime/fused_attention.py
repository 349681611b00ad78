"""Attention that a graph spells out, as one op.

For many positions the scores are by far the largest values of a step graph. The fused op never
holds them, and skips the slots that the mask hides.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from quantlab.mil.constexpr import constant_value
from quantlab.mil.program import Argument, Function, Op
from quantlab.runtime.ops.attention import scaled_dot_product_attention


@dataclass(frozen=True)
class Attention:
    """`op` stands for the last product of the spelt-out form, and is run by calling this."""

    op: Op
    scale: float
    is_key_transposed: bool

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor) -> Tensor:
        query = query * (self.scale * math.sqrt(query.shape[-1]))
        key = key.mT if self.is_key_transposed else key
        return scaled_dot_product_attention(query, key, value, attn_mask)


def as_attention(function: Function, op: Op) -> Attention | None:
    """The fused form, if `op` completes `softmax(query @ key * scale + mask) @ value`."""

    def maker(argument: Argument | None, op_type: str) -> Op | None:
        while isinstance(argument, str) and (found := function.producers.get(argument)):
            if found.type != "cast" or not found.outputs[found.output].dtype.is_float:
                return found if found.type == op_type else None
            argument = found.argument("x")
        return None

    def option(owner: Op, name: str, default: int) -> int:
        value = constant_value(function, owner.argument(name))
        return default if value is None else int(value)

    if op.type != "matmul" or option(op, "transpose_x", 0) or option(op, "transpose_y", 0):
        return None
    softmax = maker(op.argument("x"), "softmax")
    total = maker(softmax.argument("x"), "add") if softmax else None
    if softmax is None or total is None:
        return None
    scores, scale = total.argument("x"), 1.0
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
    inputs["attn_mask"] = total.inputs["y"]
    fused = Op("scaled_dot_product_attention", inputs, {}, op.outputs)
    return Attention(fused, scale, not option(product, "transpose_y", 0))
