"""The rules of `const` and the `constexpr_*` ops, and the output types that follow from them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantlab.mil.dtypes import DTYPES
from quantlab.mil.opsets import Definition
from quantlab.mil.program import Op
from quantlab.mil.validate.scope import Fault, Scope
from quantlab.mil.values import ValueType

_PACKED_TABLE_SIZES = (2, 4, 16, 64, 256)


@dataclass(frozen=True)
class _Arguments:
    op: Op
    scope: Scope

    def type(self, parameter: str) -> ValueType:
        argument = self.op.argument(parameter)
        assert argument is not None
        return self.scope.type_of(argument)

    def has(self, parameter: str) -> bool:
        return self.op.argument(parameter) is not None

    def shape(self, parameter: str) -> tuple[int, ...]:
        return self.type(parameter).fixed_shape

    def length(self, parameter: str) -> int:
        if len(self.shape(parameter)) != 1:
            raise Fault(f"needs a vector for '{parameter}', not {self.type(parameter)}")
        return self.shape(parameter)[0]

    def values(self, parameter: str) -> np.ndarray:
        values = self.scope.inline(self.op, parameter)
        if values is None:
            raise Fault(f"needs '{parameter}' written in the program, not in a weight file")
        return values

    def axis(self, parameter: str, rank: int) -> int:
        axis = self.values(parameter)
        if axis.ndim or not -rank <= axis < rank:
            raise Fault(f"has {parameter} {axis.tolist()}, which is no axis of rank-{rank} data")
        return int(axis)

    def dense_shape(self) -> tuple[int, ...]:
        self.length("shape")
        return tuple(self.values("shape").tolist())


def check_constant(op: Op, version: Definition, scope: Scope) -> None:
    if op.blocks:
        raise Fault("cannot have blocks")
    if op.type == "const":
        expected = [op.attributes["val"].type]
    else:
        for name in op.reads():
            if name not in scope.constant_ops:
                raise Fault(f"reads '{name}', which no const or constexpr op defines")
        expected = _RULES[op.type, version.since](_Arguments(op, scope))
    declared = list(op.outputs.values())
    if declared != expected:
        raise Fault(f"declares {_listed(declared)}, but its parameters give {_listed(expected)}")


def _listed(types: list[ValueType]) -> str:
    return " and ".join(map(str, types)) or "no output"


def _affine_dequantize(given: _Arguments) -> list[ValueType]:
    shape = given.shape("quantized_data")
    channels = shape[given.axis("axis", len(shape))]
    for parameter in ("scale", "zero_point"):
        if given.shape(parameter) not in ((), (channels,)):
            raise Fault(
                f"needs a scalar or {channels} values for '{parameter}', "
                f"not {given.type(parameter)}"
            )
    return [ValueType(given.type("scale").dtype, shape)]


def _cast(given: _Arguments) -> list[ValueType]:
    if (dtype := given.values("output_dtype").tolist()) != "fp32":
        raise Fault(f"can only cast to fp32, not {dtype}")
    return [ValueType(DTYPES["fp32"], given.shape("source_val"))]


def _packed_lut_to_dense(given: _Arguments) -> list[ValueType]:
    entries, shape = given.length("lut"), given.dense_shape()
    if entries not in _PACKED_TABLE_SIZES:
        raise Fault(f"has a table of {entries} entries, not one of {_PACKED_TABLE_SIZES}")
    _check_packed(given, "indices", math.prod(shape) * (entries.bit_length() - 1))
    return [ValueType(given.type("lut").dtype, shape)]


def _packed_sparse_to_dense(given: _Arguments) -> list[ValueType]:
    shape = given.dense_shape()
    size = math.prod(shape)
    _check_packed(given, "mask", size)
    mask = given.scope.inline(given.op, "mask")
    if mask is not None:
        mask = np.unpackbits(mask, bitorder="little")
        if mask[size:].any():
            raise Fault("has set bits in the padding of its mask")
    _check_count(given, "nonzero_data", mask, size)
    return [ValueType(given.type("nonzero_data").dtype, shape)]


def _blockwise_shift_scale(given: _Arguments) -> list[ValueType]:
    _check_scale(given, given.shape("data"), "data")
    return [ValueType(given.type("scale").dtype, given.shape("data"))]


def _lut_to_dense(given: _Arguments) -> list[ValueType]:
    shape = _looked_up_shape(given, given.shape("indices"), "indices")
    return [ValueType(given.type("lut").dtype, shape)]


def _sparse_to_dense(given: _Arguments) -> list[ValueType]:
    _check_mask(given, "mask", "nonzero_data")
    return [ValueType(given.type("nonzero_data").dtype, given.shape("mask"))]


def _lut_to_sparse(given: _Arguments) -> list[ValueType]:
    _check_mask(given, "indices_mask", "indices_nonzero_data")
    shape = _looked_up_shape(given, given.shape("indices_mask"), "indices_nonzero_data")
    count = given.length("indices_nonzero_data") * given.shape("lut")[-1]
    return [ValueType(DTYPES["uint1"], shape), ValueType(given.type("lut").dtype, (count,))]


def _sparse_blockwise_shift_scale(given: _Arguments) -> list[ValueType]:
    _check_mask(given, "data_mask", "nonzero_data")
    _check_scale(given, given.shape("data_mask"), "nonzero_data")
    values = ValueType(given.type("scale").dtype, given.shape("nonzero_data"))
    return [given.type("data_mask"), values]


def _check_packed(given: _Arguments, parameter: str, bits: int) -> None:
    needed = (bits + 7) // 8
    if given.length(parameter) != needed:
        raise Fault(f"needs {needed} bytes of '{parameter}', not {given.length(parameter)}")


def _check_mask(given: _Arguments, mask: str, values: str) -> None:
    _check_count(given, values, given.scope.inline(given.op, mask), math.prod(given.shape(mask)))


def _check_count(given: _Arguments, values: str, mask: np.ndarray | None, size: int) -> None:
    """A mask in a weight file is not read, so only its size bounds the count."""
    count = given.length(values)
    if count > size or (mask is not None and np.count_nonzero(mask) != count):
        raise Fault(f"has {count} values in '{values}', which is not what its mask selects")


def _check_blocks(shape: tuple[int, ...], counts: tuple[int, ...], parameter: str) -> None:
    if not shape:
        raise Fault("cannot compress a scalar")
    if len(counts) != len(shape) or any(
        count == 0 or size % count for size, count in zip(shape, counts, strict=True)
    ):
        raise Fault(f"has '{parameter}' in {list(counts)} blocks, which do not tile {list(shape)}")


def _check_scale(given: _Arguments, shape: tuple[int, ...], data: str) -> None:
    _check_blocks(shape, given.shape("scale"), "scale")
    if not given.has("offset"):
        return
    offset, dtype = given.type("offset"), given.type(data).dtype
    if offset.shape != given.shape("scale"):
        raise Fault(f"needs an offset shaped like its scale, {given.type('scale')}, not {offset}")
    if offset.dtype is not dtype and not offset.dtype.is_float:
        raise Fault(f"needs an offset that is {dtype.name} or float, not {offset.dtype.name}")


def _looked_up_shape(given: _Arguments, shape: tuple[int, ...], indices: str) -> tuple[int, ...]:
    lut, dtype = given.shape("lut"), given.type(indices).dtype
    _check_blocks(shape, lut[:-2], "lut")
    entries, width = lut[-2:]
    if entries != 2**dtype.bits:
        raise Fault(f"needs {2**dtype.bits} table entries for {dtype.name} indices, not {entries}")
    grown = list(shape)
    if given.has("vector_axis"):
        grown[given.axis("vector_axis", len(shape))] *= width
    elif width != 1:
        raise Fault(f"has table entries of {width} values, but no 'vector_axis'")
    return tuple(grown)


_RULES: dict[tuple[str, int], Callable[[_Arguments], list[ValueType]]] = {
    ("constexpr_affine_dequantize", 16): _affine_dequantize,
    ("constexpr_blockwise_shift_scale", 18): _blockwise_shift_scale,
    ("constexpr_cast", 16): _cast,
    ("constexpr_cast", 18): _cast,
    ("constexpr_lut_to_dense", 16): _packed_lut_to_dense,
    ("constexpr_lut_to_dense", 18): _lut_to_dense,
    ("constexpr_lut_to_sparse", 18): _lut_to_sparse,
    ("constexpr_sparse_blockwise_shift_scale", 18): _sparse_blockwise_shift_scale,
    ("constexpr_sparse_to_dense", 16): _packed_sparse_to_dense,
    ("constexpr_sparse_to_dense", 18): _sparse_to_dense,
}
