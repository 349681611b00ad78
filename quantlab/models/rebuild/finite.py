"""Replace the literals of a dump that give NaN whatever its weights are.

`(1 - mask) * -inf` is NaN wherever the mask is 1. Calibrating activations through such a mask
then leaves NaN as their scales.
"""

from collections.abc import Iterator

import numpy as np

from quantlab.mil.package import Package
from quantlab.mil.program import Block, Function, Op
from quantlab.mil.proto import Message, model_pb
from quantlab.mil.values import Constant, inline_message
from quantlab.models.rebuild.values import MASKED
from quantlab.support.errors import warn


def with_finite_literals(package: Package) -> Package:
    spec = model_pb.Model()
    spec.CopyFrom(package.spec)
    products, scaled = [], []
    for function in package.functions:
        source = spec.mlProgram.functions[function.name]
        body = source.block_specializations[source.opset]
        for reader, parameter, literal, message in _literals(function, function.block, body):
            is_scale = reader.type in ("dequantize", "quantize") and parameter == "scale"
            is_float = literal.type.kind == "tensor" and literal.type.dtype.is_float
            if not (is_scale or reader.type == "mul") or literal.blob or not is_float:
                continue
            values = literal.array()
            if is_scale and not np.isfinite(values).all():
                scaled.append(reader)
                values = np.where(np.isfinite(values), values, 1)
            elif np.isinf(values).any():
                products.append(reader)
                values = np.where(np.isinf(values), np.copysign(MASKED, values), values)
            else:
                continue
            dtype = literal.type.dtype
            message.CopyFrom(inline_message(values.astype(dtype.numpy), dtype))
    if products:
        warn(
            f"{len(products)} op(s) multiply by infinity, which makes NaN of a zero (the first is "
            f"the {products[0]}); the rebuilt package has the magnitude {-MASKED:,.0f} instead."
        )
    if scaled:
        warn(
            f"{len(scaled)} op(s) have a scale that is not finite (the first is the {scaled[0]}); "
            "the rebuilt package has 1 instead."
        )
    return Package(package.path, spec, package.blobs) if products or scaled else package


def _literals(
    function: Function, block: Block, message: Message
) -> Iterator[tuple[Op, str, Constant, Message]]:
    """Each op and parameter that is given a literal, the literal, and the message that holds it."""
    for op, operation in zip(block.ops, message.operations, strict=True):
        if op.type == "const" and "val" in op.attributes:
            for reader, parameter in function.consumers(op.output):
                yield reader, parameter, op.attributes["val"], operation.attributes["val"]
        for parameter, bound in op.inputs.items():
            for index, argument in enumerate(bound):
                if isinstance(argument, Constant):
                    held = operation.inputs[parameter].arguments[index].value
                    yield op, parameter, argument, held
        for inner, inner_message in zip(op.blocks, operation.blocks, strict=True):
            yield from _literals(function, inner, inner_message)
