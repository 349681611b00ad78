"""The values of constants, compressed or not, decoded with NumPy.

Each function has the name and parameters of its MIL op, and returns the op's own dtype.
"""

from collections.abc import Callable

import numpy as np

from quantlab.errors import InputError, first_line
from quantlab.mil.program import Argument, Function, Op


def const(val: np.ndarray) -> np.ndarray:
    return val


def constexpr_cast(source_val: np.ndarray, output_dtype: np.ndarray) -> np.ndarray:
    return source_val.astype(np.float32)


def constexpr_affine_dequantize(
    quantized_data: np.ndarray, zero_point: np.ndarray, scale: np.ndarray, axis: np.ndarray
) -> np.ndarray:
    along_axis = [1] * quantized_data.ndim
    along_axis[int(axis)] = -1
    values = quantized_data.astype(np.float32)
    values -= zero_point.reshape(along_axis)
    values *= scale.astype(np.float32).reshape(along_axis)
    return values.astype(scale.dtype, copy=False)


def constexpr_blockwise_shift_scale(
    data: np.ndarray, scale: np.ndarray, offset: np.ndarray | None = None
) -> np.ndarray:
    # Split each axis into (block, place in block), so that a block's scale broadcasts over it.
    split = [n for size, k in zip(data.shape, scale.shape, strict=True) for n in (k, size // k)]
    per_block = [n for k in scale.shape for n in (k, 1)]
    values = data.astype(np.float32).reshape(split)
    if offset is not None:
        values -= offset.astype(np.float32).reshape(per_block)
    values *= scale.astype(np.float32).reshape(per_block)
    return values.reshape(data.shape).astype(scale.dtype, copy=False)


DECODERS: dict[str, Callable[..., np.ndarray | tuple[np.ndarray, ...]]] = {
    decoder.__name__: decoder
    for decoder in (
        const,
        constexpr_affine_dequantize,
        constexpr_blockwise_shift_scale,
        constexpr_cast,
    )
}


def constant_value(function: Function, argument: Argument | None) -> np.ndarray | None:
    """What a literal, or a variable that a constant op defines, holds. None for anything else."""
    if not isinstance(argument, str):
        return None if argument is None else argument.array()
    op = function.producers.get(argument)
    if op is None or not op.is_constant:
        return None
    return decode(function, op)[list(op.outputs).index(argument)]


def decode(function: Function, op: Op) -> tuple[np.ndarray, ...]:
    """The outputs of a `const` or `constexpr_*` op."""
    if op.type not in DECODERS:
        raise InputError(f"quantlab cannot decode the {op}.")
    parameters = ["val"] if op.type == "const" else [*op.inputs, *op.attributes]
    arguments = {name: constant_value(function, op.argument(name)) for name in parameters}
    try:
        result = DECODERS[op.type](**arguments)
    except (TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"the {op} is malformed: {first_line(error)}.") from error
    return result if isinstance(result, tuple) else (result,)
