"""The parameters of a `constexpr_*` op, chosen so that it decodes to given values.

Scales, zero points and tables depend only on the range of the values. Codes are then fitted to
whatever those hold, so they come out right when a dump spells a scale out, or shares one.
"""

import math

import numpy as np

from quantlab.mil.constexpr import constant_value
from quantlab.mil.dtypes import DTYPES, DType, pack
from quantlab.mil.program import Function, Op
from quantlab.models.rebuild.readers import Reader
from quantlab.models.rebuild.values import SLAB, Shape

ZERO_POINTS = ("offset", "zero_point")
MASKS = ("data_mask", "indices_mask", "mask")

_SAMPLE = 2**14
_SMALLEST_PEAK = 1e-3


def zero_points(reader: Reader, rng: np.random.Generator, vary: bool) -> np.ndarray:
    """The middle of the codes' range, or values around it."""
    middle, half = _range(_code_type(reader))
    declared = reader.function.type_of(reader.argument)
    reach = math.ceil(half / 8) if vary and half > 1 else 0
    drawn = middle + rng.integers(-reach, reach + 1, declared.fixed_shape)
    return _cast(drawn, declared.dtype)


def sparsity_mask(reader: Reader, rng: np.random.Generator) -> np.ndarray:
    """A mask that sets exactly as many places as the op has values."""
    function, op = reader.function, reader.op
    count = reader.shape("indices_nonzero_data" if "lut" in op.type else "nonzero_data")[0]
    is_packed = op.argument("shape") is not None
    shape = op.outputs[op.output].fixed_shape if is_packed else reader.shape(reader.parameter)
    mask = np.zeros(math.prod(shape), np.uint8)
    mask[:count] = 1
    rng.shuffle(mask)
    declared = function.type_of(reader.argument).fixed_shape
    return (pack(mask, DTYPES["uint1"]) if is_packed else mask).reshape(declared)


def fitted(reader: Reader, wanted: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Any other parameter. `wanted` is the op's result: for a sparse result, its values."""
    declared = reader.function.type_of(reader.argument)
    shape, dtype = declared.fixed_shape, declared.dtype
    match reader.parameter:
        case "scale":
            peak = max(float(np.abs(_sample(wanted)).max()), _SMALLEST_PEAK)
            return peak / _range(_code_type(reader))[1] * rng.uniform(1, 1.25, shape)
        case "lut":
            return _cast(_tables(wanted, shape, rng), dtype)
        case "data" | "quantized_data":
            scale, zero_point = _scale_and_zero_point(reader, wanted.ndim)
            return _affine_codes(wanted, scale, zero_point, dtype)
        case "nonzero_data" if "scale" in reader.op.inputs:
            scale, zero_point = _scale_and_zero_point(reader, 1)
            return _cast(wanted / scale.max() + zero_point.mean(), dtype)
        case "indices" if is_fitted(reader.function, reader.op):
            return _indices(reader, wanted)
        case "indices" | "indices_nonzero_data":
            return rng.integers(0, 2**dtype.bits, shape, np.uint8)
    return wanted.reshape(-1)[: math.prod(shape)].reshape(shape)


def is_fitted(function: Function, op: Op) -> bool:
    """False where only the spread of the values is kept: under pruning and tables of vectors."""
    lut = op.argument("lut")
    shape = function.type_of(lut).fixed_shape if lut is not None else ()
    return "sparse" not in op.type and not (len(shape) > 1 and shape[-1] > 1)


def _code_type(reader: Reader) -> DType:
    arguments = map(reader.op.argument, ("data", "quantized_data", "nonzero_data"))
    return reader.function.type_of(next(a for a in arguments if a is not None)).dtype


def _range(dtype: DType) -> tuple[int, int]:
    """The middle code, and how far codes go to either side of it."""
    if dtype.is_float:
        return 0, 1
    half = 2 ** (dtype.bits - 1) - 1
    return half if dtype.name.startswith("u") else 0, half


def _cast(values: np.ndarray, dtype: DType) -> np.ndarray:
    if not dtype.is_float:
        low = 0 if dtype.name.startswith("u") else -(2 ** (dtype.bits - 1))
        values = np.clip(np.rint(values), low, low + 2**dtype.bits - 1)
    return np.asarray(values, dtype.numpy)


def _sample(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1)[:: (values.size // _SAMPLE) | 1].astype(np.float32)


def _tables(wanted: np.ndarray, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Evenly spaced quantiles, stretched a little differently in each table."""
    *groups, entries, vector_size = shape if len(shape) > 1 else (*shape, 1)
    levels = np.quantile(_sample(wanted), (np.arange(entries) + 0.5) / entries, method="nearest")
    tables = levels[:, None] * rng.uniform(1, 1.1, (*groups, 1, vector_size))
    return (rng.permuted(tables, axis=-2) if vector_size > 1 else tables).reshape(shape)


def _scale_and_zero_point(reader: Reader, rank: int) -> list[np.ndarray]:
    """Both in fp32, with the rank of the codes."""
    function, op = reader.function, reader.op
    axis = reader.option("axis") % rank
    arrays = []
    for argument in op.argument("scale"), op.argument("zero_point") or op.argument("offset"):
        array = np.zeros(1) if argument is None else constant_value(function, argument)
        assert array is not None
        if array.ndim < rank:
            array = array.reshape([-1 if index == axis else 1 for index in range(rank)])
        arrays.append(array.astype(np.float32))
    return arrays


def _affine_codes(
    wanted: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, dtype: DType
) -> np.ndarray:
    codes = np.empty(wanted.shape, dtype.numpy)
    scale = np.where(scale == 0, np.float32(1), scale)
    step = max(1, SLAB * len(wanted) // wanted.size)
    for start in range(0, len(wanted), step):
        rows = np.arange(start, min(start + step, len(wanted)))
        slab = wanted[start : start + step].astype(np.float32)
        slab /= _per_element(scale, wanted.shape, rows)
        slab += _per_element(zero_point, wanted.shape, rows)
        codes[start : start + step] = _cast(slab, dtype)
    return codes


def _per_element(per_block: np.ndarray, shape: Shape, rows: np.ndarray) -> np.ndarray:
    """Values of blocks, made to broadcast against some rows of a tensor."""
    spread = per_block[rows * len(per_block) // shape[0]]
    for axis in range(1, len(shape)):
        if 1 < spread.shape[axis] < shape[axis]:
            spread = spread.repeat(shape[axis] // spread.shape[axis], axis)
    return spread


def _indices(reader: Reader, wanted: np.ndarray) -> np.ndarray:
    lut = constant_value(reader.function, reader.op.argument("lut"))
    assert lut is not None
    if lut.ndim == 1:
        return pack(_nearest(wanted, lut), DTYPES[f"uint{lut.size.bit_length() - 1}"])
    indices = np.empty(wanted.shape, np.uint8)
    sizes = [size // count for size, count in zip(wanted.shape, lut.shape[:-2], strict=True)]
    for group in np.ndindex(lut.shape[:-2]):
        block = tuple(slice(i * n, (i + 1) * n) for i, n in zip(group, sizes, strict=True))
        indices[block] = _nearest(wanted[block], lut[group].reshape(-1))
    return indices


def _nearest(values: np.ndarray, table: np.ndarray) -> np.ndarray:
    order = table.argsort().astype(np.uint8)
    levels = table[order].astype(np.float32)
    edges = (levels[1:] + levels[:-1]) / 2
    flat, indices = values.reshape(-1), np.empty(values.size, np.uint8)
    for start in range(0, flat.size, SLAB):
        slab = flat[start : start + SLAB].astype(np.float32)
        indices[start : start + SLAB] = order[edges.searchsorted(slab)]
    return indices.reshape(values.shape)
