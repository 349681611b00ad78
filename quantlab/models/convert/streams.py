"""Keep a residual stream within fp16's range, which those of T5 models leave.

A stream is a sum that only RMS norms read. They ignore its scale, so all that is added to it can be
divided by a power of two, if their epsilons follow.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from coremltools.converters.mil import Builder as mb

_ROOMY = 2**12
"""Real data may reach further than the examples do."""


@contextmanager
def needed_divisor(model: torch.nn.Module) -> Iterator[Callable[[], float]]:
    """Watch the model's calls. Gives a function that then says what to divide its streams by."""
    peaks = [float(_ROOMY)]

    def note(module: Any, inputs: Any, output: torch.Tensor) -> None:
        peaks.extend(peak for peak in [output.abs().max().item()] if math.isfinite(peak))

    layers = (module for module in model.modules() if isinstance(module, torch.nn.Linear))
    hooks = [layer.register_forward_hook(note) for layer in layers]
    try:
        yield lambda: 2.0 ** math.ceil(math.log2(max(peaks) / _ROOMY))
    finally:
        for hook in hooks:
            hook.remove()


def find_stream(start: Any, is_norm: Callable[[Any, Any], bool]) -> list[Any]:
    """All the terms and partial sums of the sum that `start` is part of. It is empty if another op
    than a norm reads any, which `is_norm` says of an op and the value."""
    found = [start]
    for var in found:
        joined = _terms(var.op)
        for reader in var.child_ops:
            if _terms(reader):
                joined.append(reader.outputs[0])
            elif reader.op_type != "shape" and not is_norm(reader, var):
                return []
        if var.op is None or var in var.op.enclosing_block.outputs:
            return []
        found += [other for other in dict.fromkeys(joined) if other not in found]
    return found


def divide_stream(block: Any, stream: list[Any], divisor: float) -> None:
    """A `linear` has its input divided, as its own result may overflow."""
    factor = np.float32(1 / divisor)
    for var in (var for var in stream if not _terms(var.op)):
        op, reader = var.op, next(op for op in block.operations if op in var.child_ops)
        with mb.set_before_op(reader):
            if op.op_type == "linear":
                x, bias = mb.mul(x=op.x, y=factor), op.bias.val * factor
                divided = mb.linear(x=x, weight=op.weight, bias=bias)
            else:
                divided = mb.mul(x=var, y=factor)
        block.replace_uses_of_var_after_op(divided.op, var, divided)


def _terms(op: Any) -> list[Any]:
    """What an op adds, or only passes on."""
    kind = getattr(op, "op_type", "")
    return [op.x, op.y] if kind == "add" else [op.x] if kind in ("identity", "cast") else []
