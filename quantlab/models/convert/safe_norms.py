"""A pass for coremltools' converter that makes RMS norms safe in fp16.

`x * rsqrt(mean(x**2) + eps)` overflows once |x| passes 256, and language models reach tens of
thousands. With `s = max(max|x|, sqrt(eps))` and `y = x / s`, the same value is
`y * rsqrt(mean(y**2) + (sqrt(eps) / s)**2)`, in which nothing that is squared exceeds 1. It also
avoids storing `eps`, which is subnormal in fp16.
"""

import math
from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil.passes.graph_pass import AbstractGraphPass
from coremltools.converters.mil.mil.passes.helper import block_context_manager
from coremltools.converters.mil.mil.passes.pass_registry import register_pass

from quantlab.models.convert.streams import divide_stream, find_stream

PASS_NAME = "quantlab::safe_norms"

_SMALLEST_NORMAL = float(np.finfo(np.float16).tiny)


@register_pass(namespace="quantlab", override=True)
class safe_norms(AbstractGraphPass):
    divisor = "1"
    """An option of the pass: what to divide the residual streams by."""

    def apply(self, prog: Any) -> None:
        for function in prog.functions.values():
            self._rewrite(function)

    @block_context_manager
    def _rewrite(self, block: Any) -> None:
        divided = _divide_streams(block, float(self.divisor)) if float(self.divisor) > 1 else ()
        for op in list(block.operations):
            for inner in op.blocks:
                self._rewrite(inner)
            if norm := _match(op):
                x, axes, epsilon = norm
                epsilon /= float(self.divisor) ** 2 if op in divided else 1
                with mb.set_before_op(op):
                    safe = _build(x, axes, epsilon, op.outputs[0].name)
                block.replace_uses_of_var_after_op(op, op.outputs[0], safe)
                block.remove_ops([op])


def _divide_streams(block: Any, divisor: float) -> set[Any]:
    """Returns the last op of each norm whose input is now smaller."""
    norms = {op: norm[0] for op in block.operations if (norm := _match(op))}

    def is_norm(reader: Any, var: Any) -> bool:
        squares = _is_square(reader.outputs[0], var) and var in norms.values()
        return squares or norms.get(reader) is var

    divided: set[Any] = set()
    for op, x in norms.items():
        if op not in divided and (stream := find_stream(x, is_norm)):
            divided |= {other for other, read in norms.items() if read in stream}
            divide_stream(block, stream, divisor)
    return divided


def _match(op: Any) -> tuple[Any, Any, float] | None:
    """The input, axes and epsilon of the norm that `op` completes, if it completes one."""
    if op.op_type == "mul":
        for x, factor in ((op.x, op.y), (op.y, op.x)):
            if _made_by(factor, "rsqrt") or _is_power(factor, -0.5):
                return _match_mean_square(x, factor.op.x)
    if op.op_type == "real_div" and (_made_by(op.y, "sqrt") or _is_power(op.y, 0.5)):
        return _match_mean_square(op.x, op.y.op.x)
    return None


def _match_mean_square(x: Any, total: Any) -> tuple[Any, Any, float] | None:
    if not _made_by(total, "add"):
        return None
    for mean, epsilon in ((total.op.x, total.op.y), (total.op.y, total.op.x)):
        is_mean = _made_by(mean, "reduce_mean") and mean.op.keep_dims.val
        if is_mean and _is_square(mean.op.x, x) and _is_scalar(epsilon) and epsilon.val >= 0:
            return x, mean.op.axes, float(np.asarray(epsilon.val).item())
    return None


def _is_square(var: Any, x: Any) -> bool:
    is_product = _made_by(var, "mul") and var.op.x is var.op.y
    return (_is_power(var, 2) or _made_by(var, "square") or is_product) and var.op.x is x


def _build(x: Any, axes: Any, epsilon: float, name: str) -> Any:
    root = np.float32(math.sqrt(epsilon))
    largest = mb.reduce_max(x=mb.abs(x=x), axes=axes, keep_dims=True)
    size = mb.maximum(x=largest, y=np.float32(max(float(root), _SMALLEST_NORMAL)))
    y = mb.real_div(x=x, y=size)
    mean = mb.reduce_mean(x=mb.mul(x=y, y=y), axes=axes, keep_dims=True)
    ratio = mb.real_div(x=root, y=size)
    return mb.mul(x=y, y=mb.rsqrt(x=mb.add(x=mean, y=mb.mul(x=ratio, y=ratio))), name=name)


def _made_by(var: Any, op_type: str) -> bool:
    return var.op is not None and var.op.op_type == op_type


def _is_scalar(var: Any) -> bool:
    return var.val is not None and np.size(var.val) == 1


def _is_power(var: Any, exponent: float) -> bool:
    return _made_by(var, "pow") and _is_scalar(var.op.y) and bool(var.op.y.val == exponent)
