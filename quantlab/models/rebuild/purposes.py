"""What a constant is for, read from the ops that compute with it, and values that suit that."""

import math
from collections.abc import Sequence

import numpy as np

from quantlab.mil.program import Argument, Function
from quantlab.mil.values import ValueType
from quantlab.models.rebuild import values
from quantlab.models.rebuild.readers import Reader, inline_value, is_constant, source
from quantlab.models.rebuild.rotary import Rotary
from quantlab.models.rebuild.values import MASKED, Shape
from quantlab.weights.sites.uses import GATHERS

ROTARY_BASE = 10000.0

_BIAS, _GAIN = 0.02, 0.1
_CODE_STEP = 2**-8
_COMPARISONS = ("equal", "greater", "greater_equal", "less", "less_equal", "not_equal")
_NEED_POSITIVE = ("inverse", "log", "rsqrt", "sqrt")
_SCALING = ("floor_div", "mod", "mul", "pow", "real_div", *_NEED_POSITIVE)


def rotary_table(rotary: Rotary, shape: Shape, rank: int) -> np.ndarray:
    """`rank` counts the like tables before this one. Models have several for several bases."""
    angles = values.rotary_angles(shape, rotary.axis, rotary.pairing, ROTARY_BASE * (1 + rank))
    return np.sin(angles) if rotary.is_sine else np.cos(angles)


def stand_in(
    readers: Sequence[Reader], declared: ValueType, rng: np.random.Generator
) -> np.ndarray:
    """Values for a constant that is no rotary table. The first purpose that fits decides."""
    shape, dtype = declared.fixed_shape or (1,), declared.dtype.numpy
    if not declared.dtype.is_float:
        return _integers(readers, declared, rng)
    if (mask := _mask(readers, shape, rng)) is not None:
        return mask
    whole = [reader for reader in readers if not reader.looked_up]
    if any(r.op.type in ("matmul", "mul") and r.reaches(("cos", "sin")) for r in whole):
        is_vector = sum(size > 1 for size in shape) == 1
        if is_vector and not _is_ramp_times_frequencies(whole[0], shape):
            base = ROTARY_BASE * rng.uniform(1, 2)
            return values.inverse_frequencies(math.prod(shape), base).reshape(shape)
        if is_vector:
            return values.ramp(shape)
    if fan_in := max(map(_fan_in, whole), default=0):
        weight = values.normal(shape, dtype, rng, 0, fan_in**-0.5)
        # A filter bank weighs powers, and the logarithm of the result is taken.
        is_bank = any(r.reaches(_NEED_POSITIVE, ("add", "clip", "maximum")) for r in whole)
        return np.abs(weight) if is_bank else weight
    if any(r.op.type in _COMPARISONS for r in whole):
        return values.ramp(shape)
    if any(r.op.type in ("dequantize", "quantize") for r in whole if r.parameter == "scale"):
        return values.normal(shape, dtype, rng, _CODE_STEP, _CODE_STEP * _GAIN)
    if any(map(_is_gain, whole)):
        return values.normal(shape, dtype, rng, 1, _GAIN)
    return values.normal(shape, dtype, rng, 0, _BIAS)


def _fan_in(reader: Reader) -> int:
    """How many products a weight's reader sums, or an embedding's width. 0 for anything else."""
    kind, shape = reader.op.type, reader.shape(reader.parameter)
    if not reader.is_weight:
        return 0
    if kind in GATHERS:
        return math.prod(shape) // shape[reader.option("axis")] if len(shape) > 1 else 0
    if kind == "matmul":
        return shape[reader.channel_axes(len(shape))[1] % len(shape)]
    if kind == "einsum":
        is_left = reader.op.inputs["values"][0] == reader.argument
        return shape[-1 if is_left or len(shape) < 3 else -3]
    if kind == "conv_transpose":
        return math.prod(shape) // shape[1] // reader.option("groups", 1)
    return math.prod(shape[1:])


def _is_ramp_times_frequencies(reader: Reader, shape: Shape) -> bool:
    """In an outer product of two constants, the column holds positions and the row frequencies."""
    operands = (reader.op.argument(side) for side in "xy")
    return shape[-1] == 1 and all(is_constant(reader.function, operand) for operand in operands)


def _is_gain(reader: Reader) -> bool:
    """Whether the values must be near 1, or at least positive."""
    if reader.op.type in _SCALING or reader.parameter in ("gamma", "variance"):
        return True
    return reader.op.type == "add" and reader.reaches(_NEED_POSITIVE)


def _mask(readers: Sequence[Reader], shape: Shape, rng: np.random.Generator) -> np.ndarray | None:
    masked = MASKED * rng.uniform(0.75, 1)
    # With an axis of heads, what is added to the scores is a position bias.
    is_square = len(shape) > 1 and min(shape[-2:]) > 1 and math.prod(shape[:-2]) == 1
    for reader in readers:
        kind = reader.op.type
        if reader.parameter == "cond" and kind == "select":
            return values.visible(shape) == (_open_branch(reader) == "a")
        if kind == "select" and _becomes_scores(reader):
            return np.full(shape, 0 if _open_branch(reader) == reader.parameter else masked)
        is_given = reader.parameter == "attn_mask"
        if is_given and reader.function.type_of(reader.argument).dtype.name == "bool":
            return values.visible(shape)
        if is_given or (kind == "add" and is_square and _becomes_scores(reader)):
            return np.where(values.visible(shape), np.float32(0), np.float32(masked))
    return None


def _becomes_scores(reader: Reader) -> bool:
    through = ("add", "dequantize", "quantize", "select", "sub")
    return reader.reaches(("attn_mask", "exp", "softmax"), through)


def _open_branch(select: Reader) -> str:
    """Which branch of a `select` is taken where attention is allowed: `a` or `b`."""
    function, op = select.function, select.op
    for branch, other in ("ab", "ba"):
        known = inline_value(function, op.argument(branch))
        if known is not None:
            return branch if known == 0 else other
        if not is_constant(function, op.argument(branch)):
            return branch
    return "a" if _holds_where_visible(function, op.argument("cond")) else "b"


def _holds_where_visible(function: Function, condition: Argument | None) -> bool:
    """True for `slots <= position` and `mask != 0`; false for their opposites."""
    op, is_plain = source(function, condition), True
    while op is not None and op.type == "logical_not":
        op, is_plain = source(function, op.argument("x")), not is_plain
    if op is None or op.type not in _COMPARISONS:
        return is_plain
    x, y = op.argument("x"), op.argument("y")
    if op.type in ("equal", "not_equal"):
        is_to_zero = 0 in (inline_value(function, x), inline_value(function, y))
        return is_plain == ((op.type == "equal") != is_to_zero)
    slots_are_x = _keys(function, x) > _keys(function, y) and not _is_threshold(function, y)
    slots_are_x = slots_are_x or _is_threshold(function, x)
    return is_plain == (op.type.startswith("less") == slots_are_x)


def _keys(function: Function, argument: Argument | None) -> float:
    shape = () if argument is None else function.type_of(argument).shape
    return (shape[-1] or math.inf) if shape else 1


def _is_threshold(function: Function, argument: Argument | None) -> bool:
    """`mask > 0` reads like `position > slots`: the constant is on the smaller side."""
    return is_constant(function, argument) and _keys(function, argument) == 1


def _integers(
    readers: Sequence[Reader], declared: ValueType, rng: np.random.Generator
) -> np.ndarray:
    shape, bits = declared.fixed_shape or (1,), declared.dtype.bits
    is_signed = declared.dtype.name.startswith("int")
    half = 2 ** (bits - 1) - 1
    middle = 0 if is_signed else half
    if any(reader.parameter == "zero_point" for reader in readers):
        return np.full(shape, middle)
    if any(reader.op.type == "dequantize" for reader in readers):
        return values.normal(shape, declared.dtype.numpy, rng, middle, half / 8)
    if any(reader.parameter == "cond" for reader in readers):
        return values.visible(shape)
    limit = np.array(middle + half + 1)
    counted = values.ramp(shape)
    for reader in readers:
        if reader.parameter == "indices":
            indexed = reader.shape("x" if reader.op.type in GATHERS else "data")
            if reader.op.type.endswith("_nd"):
                counted = np.arange(math.prod(shape[:-1])).reshape(*shape[:-1], 1)
                limit = np.minimum(limit, min(indexed[reader.option("batch_dims") :][: shape[-1]]))
            else:
                limit = np.minimum(limit, indexed[reader.option("axis")])
    # A divisor of zero is the one other value that could fail.
    is_divisor = any(r.op.type in ("floor_div", "mod") and r.parameter == "y" for r in readers)
    return np.broadcast_to(np.maximum(counted % limit, int(is_divisor)), shape)
