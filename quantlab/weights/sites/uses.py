"""Following a constant to the ops that really consume it, and what each makes of its axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantlab.mil.constexpr import constant_value
from quantlab.mil.program import Function, Op
from quantlab.weights.schemes.layout import Layout
from quantlab.weights.sites.graph import option

GATHERS = ("gather", "gather_along_axis", "gather_nd")
RECURRENT = ("gru", "lstm", "rnn")
CONVOLUTIONS = ("conv", "conv_transpose")
ATTENTION = "scaled_dot_product_attention"
PRODUCTS = ("linear", "matmul", "einsum", ATTENTION, *CONVOLUTIONS, *RECURRENT)

_RESHAPES = ("cast", "expand_dims", "identity", "reshape", "squeeze")
_PARTS = ("slice_by_index", "slice_by_size", "split", "tile")

_FEWEST_STACK_INPUTS = 8
"""Below this, a scale for each row would cost about as much as its codes."""

Axes = tuple[int | None, ...]
"""For each axis of a value, the axis of the stored constant that it is; None for a new one."""


@dataclass(frozen=True)
class Operand:
    """One parameter of an op. The two values of an `einsum` are `left` and `right`."""

    function: Function
    op: Op
    parameter: str

    @property
    def is_weight(self) -> bool:
        """Whether the op multiplies by the constant as a matrix or looks rows up in it."""
        if self.op.type in GATHERS:
            return self.parameter == "x"
        if self.op.type in ("linear", *CONVOLUTIONS, *RECURRENT):
            return self.parameter.startswith("weight")
        return self.op.type in ("matmul", "einsum")

    def option(self, parameter: str, default: int = 0) -> int:
        return option(self.function, self.op, parameter, default)

    def channel_axes(self, rank: int) -> tuple[int, int]:
        """A weight's axes of output channels and of input channels."""
        if self.op.type == "conv_transpose":
            return 1, 0
        if self.op.type == "matmul":
            transposed = bool(self.option(f"transpose_{self.parameter}"))
            return (-1, -2) if (self.parameter == "y") != transposed else (-2, -1)
        if self.op.type == "einsum" and rank > 2:
            # MIL's one equation is "...chw,...whu->...chu".
            return (-3, -1) if self.parameter == "left" else (-1, -3)
        return 0, 1


@dataclass(frozen=True)
class Use(Operand):
    """An op that reads a constant, perhaps through transposes, casts, reshapes and slices.

    `axes` is None if a reshape mixed them. `whole` is false if the op sees slices or copies.
    """

    axes: Axes | None
    whole: bool

    def layout(self, shape: tuple[int, ...]) -> Layout | None:
        """The constant as this op's matrix, or None if its axes do not map onto one."""
        if self.axes is None or len(self.axes) < 2 or not self.is_weight:
            return None
        channel, block = (axis % len(self.axes) for axis in self.channel_axes(len(self.axes)))
        if self.axes[channel] is None:
            return None
        rest = [axis for axis in range(len(self.axes)) if axis not in (channel, block)]
        seen = [a for index in (channel, block, *rest) if (a := self.axes[index]) is not None]
        order = (*seen, *(axis for axis in range(len(shape)) if axis not in seen))
        groups = self.option("groups", 1) if self.op.type == "conv_transpose" and self.whole else 1
        if groups > 1 and shape[order[0]] == 1 and shape[order[1]] == groups:
            return Layout(shape, (order[1], order[0], *order[2:]))  # Depthwise.
        # Before iOS 18, scales lie along a single axis, so groups must share them.
        return Layout(shape, order, groups if self.function.os >= 18 else 1)

    def stack_layout(self, shape: tuple[int, ...]) -> Layout | None:
        """The constant as several matrices that this product takes apart, if it is that."""
        layout = self.layout(shape) if self.op.type in PRODUCTS else None
        if layout is None or self.axes is None:
            return None
        # A kernel's other axes are its taps, unless they were picked from before it got here.
        is_kernel = self.op.type in CONVOLUTIONS
        rest = [axis for axis in layout.order[2:] if not is_kernel or axis not in self.axes]
        inputs = self.axes[self.channel_axes(len(self.axes))[1]]
        is_stack = inputs is not None and math.prod(shape[axis] for axis in rest) > 1
        is_wide = layout.inputs >= _FEWEST_STACK_INPUTS
        return replace(layout, stacked=len(rest)) if is_stack and is_wide else None


def find_uses(function: Function, name: str, *, picked: bool = False) -> list[Use]:
    """With `picked`, the matrices that a lookup takes out of a stack are followed too."""
    passed = ("transpose", *_RESHAPES, *_PARTS, *(GATHERS if picked else ()))
    move = _pick if picked else _move
    rank, uses = len(function.types[name].fixed_shape), []
    pending: list[tuple[str, Axes | None, bool]] = [(name, tuple(range(rank)), True)]
    while pending:
        name, axes, whole = pending.pop()
        for op, parameter in function.consumers(name):
            if parameter == "x" and op.type in passed:
                still_whole = whole and op.type not in (*_PARTS, *GATHERS)
                pending += [(o, move(function, op, name, o, axes), still_whole) for o in op.outputs]
            elif op.type == "while_loop" and (inside := _carried_unchanged(function, op, name)):
                pending += [(other, axes, whole) for other in inside]
            else:
                side = "left" if op.inputs[parameter][0] == name else "right"
                given = side if op.type == "einsum" else parameter
                uses.append(Use(function, op, given, axes, whole))
    return uses


def _carried_unchanged(function: Function, loop: Op, name: str) -> list[str]:
    """What a loop variable is called in the loop's blocks and after it, if no turn changes it."""
    starts, body = loop.inputs.get("loop_vars", ()), loop.blocks[-1:]
    lists = [*(block.inputs for block in loop.blocks), loop.outputs, *(b.outputs for b in body)]
    if not body or starts.count(name) != 1 or any(len(names) != len(starts) for names in lists):
        return []
    *names, returned = (list(names)[starts.index(name)] for names in lists)
    maker = function.producers.get(returned)
    source = maker.argument("x") if maker and maker.type == "identity" else returned
    return list(dict.fromkeys(names)) if source == names[-2] and name not in names else []


def _pick(function: Function, op: Op, source: str, result: str, axes: Axes | None) -> Axes | None:
    """`_move`, for lookups too, and for slices and reshapes that do away with a stack's axis."""
    before, after = function.types[source].shape, function.types[result].shape
    if axes is None or not before or not after or len(axes) != len(before):
        return None
    if op.type == "gather_nd":
        indices = function.type_of(op.argument("indices") or source).shape or (None,)
        kept = axes[option(function, op, "batch_dims") + (indices[-1] or len(axes)) :]
        return (None,) * (len(after) - len(kept)) + kept
    if op.type in GATHERS:
        axis = option(function, op, "axis") % len(axes)
        return axes[:axis] + (None,) * (len(after) - len(before) + 1) + axes[axis + 1 :]
    mask = constant_value(function, op.argument("squeeze_mask"))
    if mask is not None and mask.size == len(axes):
        return tuple(axis for axis, is_gone in zip(axes, mask.flat, strict=True) if not is_gone)
    moved = _move(function, op, source, result, axes)
    return _merged(before, after, axes) if moved is None and op.type == "reshape" else moved


def _merged(before: Sequence[int | None], after: Sequence[int | None], axes: Axes) -> Axes:
    """The axes after a reshape. A run of several counts as its innermost, as when experts are
    laid side by side, unless it mixes more than two of the constant's."""
    pending = [(size, axis) for size, axis in zip(before, axes, strict=True) if size != 1]
    found: list[int | None] = []
    for size in reversed(after):
        run: list[int | None] = []
        length = 1
        while size and pending and (last := pending[-1][0]) and length < size:
            run, length = [*run, pending.pop()[1]], length * last
        if length != size:
            break
        own = [axis for axis in run if axis is not None]
        found.append(own[0] if 0 < len(own) < 3 else None)
    return (None,) * (len(after) - len(found)) + tuple(reversed(found))


def _move(function: Function, op: Op, source: str, result: str, axes: Axes | None) -> Axes | None:
    """The axes of an op's result, given those of its input."""
    before, after = function.types[source].shape, function.types[result].shape
    if axes is None or before is None or after is None:
        return None
    if op.type == "transpose":
        permutation = constant_value(function, op.argument("perm"))
        return None if permutation is None else tuple(axes[axis] for axis in permutation)
    if before == after or (op.type in _PARTS and len(before) == len(after)):
        return axes
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return None
    kept = iter([axis for axis, size in zip(axes, before, strict=True) if size != 1])
    return tuple(None if size == 1 else next(kept) for size in after)
