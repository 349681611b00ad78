"""The masks that a step graph takes as inputs: what each one means, and its values."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from quantlab.mil.program import Function, Op
from quantlab.runtime.executor import Executor
from quantlab.runtime.graph import needed_ops, part_of, upstream
from quantlab.runtime.model import Model
from quantlab.runtime.state import StateCell
from quantlab.support.errors import InputError
from quantlab.tasks.names import MASK_KINDS

_MASKING = ("add", "mul", "select", "scaled_dot_product_attention")

Order = Literal["slots", "shifted", "appended"]
"""Where attention finds the tokens: each in its own slot; all at the end, as in a cache that
shifts; or the earlier ones in their slots and the current one after the last slot."""


@dataclass(frozen=True)
class Mask:
    kind: str
    shape: tuple[int, ...]
    order: Order = "slots"

    def at(self, positions: Tensor) -> Tensor:
        """[positions, *shape]"""
        size, position = math.prod(self.shape), positions[:, None]
        slots = torch.arange(size, device=positions.device)
        if self.kind in ("write", "keep"):
            picked = slots == position % size  # A cache shorter than the window is a ring.
        elif self.order == "shifted":
            picked = slots >= size - 1 - position
        elif self.order == "appended":
            picked = (slots < position) | (slots == size - 1)
        else:
            picked = slots <= position
        return torch.where(picked, *MASK_KINDS[self.kind]).reshape(-1, *self.shape)


def mask_kind(
    plain: Executor,
    name: str,
    inputs: Mapping[str, Any],
    data: Collection[str],
    cached: Collection[str],
) -> str | None:
    """What the input `name` means, from what zeros and ones in it become where they meet `data`:
    the variables that depend on a token or a cache. `cached` are those that hold a cache."""
    function = plain.function
    from_mask, meetings = {name}, []
    for op in function.block.ops:
        parameters = [p for p, bound in op.inputs.items() if from_mask.intersection(bound)]
        if parameters and any(read in data for read in op.reads()):
            meetings.append((op, parameters[0]))
        elif parameters:
            from_mask.update(op.outputs)
    writing = upstream(function, cached, stop=("softmax", "scaled_dot_product_attention"))
    writes = [
        (op, p) for op, p in meetings if op.output in writing and op.type in ("mul", "select")
    ]
    for op, parameter in writes or [(op, p) for op, p in meetings if op.type in _MASKING]:
        met = str(op.argument(parameter))
        part = part_of(function, needed_ops(function.block.ops, [met]), [met])
        executor = Executor(part, plain.device, beside=plain)
        try:
            zeros, ones = (
                executor.start({**inputs, name: torch.full_like(inputs[name], value)}).finish()[met]
                for value in (0, 1)
            )
        except InputError:  # The trial inputs need not suit every graph; the caller reports it.
            continue
        rise = ones.float().clamp(-1e4, 1e4).mean() - zeros.float().clamp(-1e4, 1e4).mean()
        if kind := _kind(function, op, parameter, rise.item(), bool(writes), data, cached):
            return kind
    return None


def zero_inputs(model: Model) -> dict[str, Any]:
    """Zeros in the default shape of every input and state, which take no memory."""
    zero = torch.zeros((), device=model.device)
    values: dict[str, Any] = {name: zero.expand(input_shape(model, name)) for name in model.inputs}
    return values | {n: StateCell(zero.expand(t.fixed_shape)) for n, t in model.states.items()}


def input_shape(model: Model, name: str) -> tuple[int, ...]:
    return model.input_shapes(name).default or tuple(s or 1 for s in model.inputs[name].shape or ())


def _kind(
    function: Function,
    op: Op,
    parameter: str,
    rise: float,
    is_write: bool,
    data: Collection[str],
    cached: Collection[str],
) -> str | None:
    """`rise` is how much the op's `parameter` grows as the mask goes from zeros to ones."""
    if rise == 0:
        return None
    if is_write:
        others = [op.argument("a")] if op.type == "select" else list(op.reads())
        passes_cache = any(other in cached for other in others)
        return "keep" if passes_cache == (rise > 0) else "write"
    if op.type == "select":
        return "visible" if (op.argument("a") in data) == (rise > 0) else "hidden"
    is_added = op.type != "mul" and function.type_of(op.inputs[parameter][0]).dtype.is_float
    if is_added and 0 < rise < 10:
        return "additive"
    return "visible" if rise > 0 else "hidden"
