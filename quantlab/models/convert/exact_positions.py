"""A pass for coremltools' converter that casts to fp16, except what follows from lengths alone.

With a flexible length, a graph computes its rotary angles and relative positions on each call.
In fp16, the angle at position 500 would be off by 0.1 or more.
"""

from typing import Any

from coremltools.converters.mil.mil.passes.pass_registry import register_pass

from quantlab.models.convert.lazy_array import fp16_cast

EXACT_CAST_PASS = "quantlab::fp16_cast_but_positions"


@register_pass(namespace="quantlab", override=True)
class fp16_cast_but_positions(fp16_cast):
    def apply(self, prog: Any) -> None:
        self._exact = {op for function in prog.functions.values() for op in _positional(function)}
        try:
            super().apply(prog)
        finally:
            self._exact = set()

    def is_valid_op(self, op: Any) -> bool:
        return op not in self._exact and super().is_valid_op(op)


def _positional(function: Any) -> set[Any]:
    """The ops that read only shapes, and constants that are no matrices."""
    found: set[Any] = set()
    for op in function.operations:
        read = op.get_flattened_inputs()
        derived = [var.op in found or getattr(var.op, "op_type", "") == "shape" for var in read]
        if any(derived) and all(d or _is_vector(var) for d, var in zip(derived, read, strict=True)):
            found.add(op)
    return found


def _is_vector(var: Any) -> bool:
    return var.val is not None and sum(size != 1 for size in var.shape) < 2
