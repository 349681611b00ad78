"""The values of constants, compressed or not, decoded with NumPy.

Each function has the name and parameters of its MIL op, and returns the op's own dtype.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from quantlab.mil.dtypes import DTYPES, unpack
from quantlab.mil.program import Argument, Function, Op
from quantlab.support.errors import InputError, first_line

_INDEX_TYPES = {2**bits: f"uint{bits}" for bits in (1, 2, 4, 6, 8)}
_SHORTEST_RUN, _LONGEST_RUN = 2**9, 2**15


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
    # NumPy is slow in fp16, so work in fp32 and round wherever fp16 arithmetic would. Integer
    # codes and their differences are exact in fp16.
    is_inexact = data.dtype.kind == "f"
    blocks, per_block = _blocks(data.astype(scale.dtype) if is_inexact else data, scale.shape)
    values = blocks.astype(np.float32)
    if offset is not None:
        values -= offset.astype(np.float32).reshape(per_block)
        if (is_inexact or offset.dtype.kind == "f") and offset.dtype != np.float32:
            values[...] = values.astype(scale.dtype)
    values *= scale.astype(np.float32).reshape(per_block)
    return values.reshape(data.shape).astype(scale.dtype, copy=False)


def constexpr_lut_to_dense(
    indices: np.ndarray,
    lut: np.ndarray,
    vector_axis: np.ndarray | None = None,
    shape: np.ndarray | None = None,
) -> np.ndarray:
    """Before iOS 18 there is one table, and `indices` are packed bytes that fill `shape`."""
    if shape is not None:
        if lut.size not in _INDEX_TYPES:
            raise ValueError(f"its table has {lut.size} entries, not 2, 4, 16, 64 or 256")
        return lut.reshape(-1)[_unpacked(indices, _INDEX_TYPES[lut.size], shape)]
    *groups, entries, vector_size = lut.shape
    blocks, per_block = _blocks(indices, groups)
    tables = lut.reshape(-1, entries, vector_size)
    if vector_size == 1 and math.prod(groups[1:]) == 1:
        return looked_up(tables[..., 0], indices.reshape(len(tables), -1)).reshape(indices.shape)
    table_of_block = np.arange(len(tables)).reshape(per_block)
    planes = [
        tables[:, :, place][table_of_block, blocks].reshape(indices.shape)
        for place in range(vector_size)
    ]
    if vector_size == 1:
        return planes[0]
    if vector_axis is None:
        raise ValueError("a table of vectors needs a vector_axis")
    axis = range(indices.ndim)[int(vector_axis)]
    sizes = list(indices.shape)
    sizes[axis] *= vector_size
    return np.stack(planes, axis + 1).reshape(sizes)


def looked_up(tables: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Each row of `codes` as entries of the same row of `tables`."""
    if codes.size and codes.max() >= tables.shape[1]:
        raise IndexError(f"an index is past its table's {tables.shape[1]} entries")
    if codes.shape[1] < _SHORTEST_RUN:
        return np.take_along_axis(tables, codes, axis=1)
    values = np.empty(codes.shape, tables.dtype)
    for table, own, out in zip(tables, codes, values, strict=True):
        # NumPy widens indices to eight bytes each, so it gets few enough to stay in the cache.
        for start in range(0, len(own), _LONGEST_RUN):
            run = slice(start, start + _LONGEST_RUN)
            table.take(own[run], out=out[run], mode="clip")
    return values


def constexpr_sparse_to_dense(
    nonzero_data: np.ndarray, mask: np.ndarray, shape: np.ndarray | None = None
) -> np.ndarray:
    """Before iOS 18, `mask` is packed bytes that fill `shape`."""
    is_set = (mask if shape is None else _unpacked(mask, "uint1", shape)) != 0
    if (count := np.count_nonzero(is_set)) != nonzero_data.size:
        raise ValueError(f"its mask sets {count} places for {nonzero_data.size} values")
    dense = np.zeros(is_set.shape, nonzero_data.dtype)
    dense[is_set] = nonzero_data
    return dense


def constexpr_lut_to_sparse(
    indices_mask: np.ndarray,
    indices_nonzero_data: np.ndarray,
    lut: np.ndarray,
    vector_axis: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    indices = constexpr_sparse_to_dense(indices_nonzero_data, indices_mask)
    dense = constexpr_lut_to_dense(indices, lut, vector_axis)
    mask = indices_mask
    if vector_axis is not None:
        mask = np.repeat(mask, lut.shape[-1], int(vector_axis))
    return mask, dense[mask != 0]


def constexpr_sparse_blockwise_shift_scale(
    data_mask: np.ndarray,
    nonzero_data: np.ndarray,
    scale: np.ndarray,
    offset: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    data = constexpr_sparse_to_dense(nonzero_data, data_mask)
    return data_mask, constexpr_blockwise_shift_scale(data, scale, offset)[data_mask != 0]


def _blocks(array: np.ndarray, counts: Sequence[int]) -> tuple[np.ndarray, list[int]]:
    """Each axis split into (block, place in block), and the shape that gives a block one value."""
    if len(counts) != array.ndim or any(
        not count or size % count for size, count in zip(array.shape, counts, strict=True)
    ):
        raise ValueError(f"{list(counts)} blocks do not divide the shape {list(array.shape)}")
    split = [n for size, k in zip(array.shape, counts, strict=True) for n in (k, size // k)]
    return array.reshape(split), [n for k in counts for n in (k, 1)]


def _unpacked(stream: np.ndarray, dtype: str, shape: np.ndarray) -> np.ndarray:
    sizes = shape.tolist()
    count = math.prod(sizes)
    if stream.size != DTYPES[dtype].byte_count(count):
        raise ValueError(f"{stream.size} bytes do not hold {dtype} values of the shape {sizes}")
    return unpack(stream.reshape(-1), DTYPES[dtype], count).reshape(sizes)


DECODERS: dict[str, Callable[..., np.ndarray | tuple[np.ndarray, ...]]] = {
    decoder.__name__: decoder
    for decoder in (
        const,
        constexpr_affine_dequantize,
        constexpr_blockwise_shift_scale,
        constexpr_cast,
        constexpr_lut_to_dense,
        constexpr_lut_to_sparse,
        constexpr_sparse_blockwise_shift_scale,
        constexpr_sparse_to_dense,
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
    if unset := [name for name, value in arguments.items() if value is None]:
        raise InputError(f"the {op} is malformed: its '{unset[0]}' is not a constant.")
    try:
        # A product past the range of fp16 is inf, which is what the op defines.
        with np.errstate(over="ignore", invalid="ignore"):
            result = DECODERS[op.type](**arguments)
    except (TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"the {op} is malformed: {first_line(error)}.") from error
    results = result if isinstance(result, tuple) else (result,)
    if len(results) != len(op.outputs):
        raise InputError(f"the {op} is malformed: it must declare {len(results)} outputs.")
    return results
