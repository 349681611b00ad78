"""Affine schemes: weight = scale * (code - zero point), per output channel or per block."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from quantlab.mil.dtypes import DTYPES, DType
from quantlab.mil.write import StoredConstant, stored_size
from quantlab.support.errors import InputError
from quantlab.weights.schemes.base import ArraySpecs, Codes, Scheme
from quantlab.weights.schemes.lattice import move_onto_lattice, seems_on_lattice
from quantlab.weights.schemes.layout import Layout
from quantlab.weights.schemes.rtn import round_to_nearest

MIN_FALLBACK_BLOCK = 8
"""Below this, the scales of a block would cost about as much as its codes."""

_NAME = re.compile(
    r"(?:int(?P<signed>[48])|uint(?P<unsigned>[48])(?P<sym>-sym)?)(?:-b(?P<block>[1-9]\d{0,8}))?"
    r"(?P<float>-float)?"
)


@dataclass(frozen=True)
class AffineCodes(Codes):
    """`codes` is [rows, columns]. `scale`, in the weight's dtype, and `zero_point` are
    [rows, blocks]. A zero point has the codes' type or, as a float offset, the weight's."""

    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray

    def decode(self, rows: slice = slice(None)) -> np.ndarray:
        codes, scale, zero_point = self.codes[rows], self.scale[rows], self.zero_point[rows]
        values = codes.reshape(*scale.shape, -1).astype(np.float32)
        if zero_point.any():
            values -= zero_point[..., None]
            if zero_point.dtype == np.float16:  # The op rounds this difference too.
                values[...] = values.astype(np.float16)
        values *= scale.astype(np.float32)[..., None]
        return values.reshape(codes.shape)

    def decode_on(self, send: Callable[[np.ndarray], Any]) -> Any:
        zero_point = send(self.zero_point)[..., None]
        steps = send(self.codes).reshape(*self.scale.shape, -1).float() - zero_point
        steps = steps.half().float() if self.zero_point.dtype == np.float16 else steps
        return (steps * send(self.scale)[..., None]).reshape(self.codes.shape)

    @np.errstate(divide="ignore")
    def kept_finite(self) -> Self:
        """Move any code whose value would overflow the weight's dtype towards zero."""
        scale = np.abs(self.scale.astype(np.float64))[..., None]
        zero = self.zero_point.astype(np.float64)[..., None]
        reach = float(np.finfo(self.scale.dtype).max) / scale
        if (reach > 1.01 * (np.abs(zero) + 255)).all():
            return self
        codes = self.codes.reshape(*self.scale.shape, -1)
        codes = np.clip(codes, np.ceil(zero - reach), np.floor(zero + reach))
        # The difference from a float offset is rounded, which can take it out of reach again.
        steps = (codes - zero).astype(self.scale.dtype)
        codes -= np.sign(steps) * (np.abs(steps) > reach)
        return replace(self, codes=codes.astype(self.codes.dtype).reshape(self.codes.shape))


@dataclass(frozen=True)
class Affine(Scheme):
    """A `symmetric` scheme has one fixed zero point. With `float_offset`, the zero point is any
    float, so a block's range need not include zero."""

    pattern = r"int[48](-b[1-9]\d*)?|uint[48]-sym(-b[1-9]\d*)?|uint[48](-b[1-9]\d*)?(-float)?"
    families = ("int8", "int4", "uint8", "uint4", "uint8-sym", "uint4-sym")
    codes_type = AffineCodes

    bits: int
    signed: bool
    symmetric: bool
    block: int | None = None
    float_offset: bool = False

    @classmethod
    def parse(cls, name: str) -> Self | None:
        if not (match := _NAME.fullmatch(name)):
            return None
        signed = match["signed"] is not None
        bits, symmetric = int(match["signed"] or match["unsigned"]), signed or bool(match["sym"])
        block = int(match["block"]) if match["block"] else None
        if match["float"] and symmetric:
            meant = cls(bits, False, False, block, float_offset=True).name
            raise InputError(f"'{name}' is symmetric, so it has no offset; did you mean '{meant}'?")
        return cls(bits, signed, symmetric, block, bool(match["float"]))

    @classmethod
    def suggestions(cls, size: str | None) -> list[str]:
        block = f"-b{size or 32}"
        floats = [f"uint{bits}{suffix}-float" for suffix in ("", block) for bits in (8, 4)]
        return [family + block for family in cls.families] + floats

    @property
    def dtype(self) -> DType:
        return DTYPES[f"{'int' if self.signed else 'uint'}{self.bits}"]

    @property
    def name(self) -> str:
        symmetry = "-sym" if self.symmetric and not self.signed else ""
        block = f"-b{self.block}" if self.block else ""
        return f"{self.dtype.name}{symmetry}{block}{'-float' if self.float_offset else ''}"

    @property
    def code_range(self) -> tuple[int, int]:
        lowest = -(2 ** (self.bits - 1)) if self.signed else 0
        return lowest, lowest + 2**self.bits - 1

    @property
    def fixed_zero_point(self) -> int:
        return 0 if self.signed else 2 ** (self.bits - 1) - 1

    def min_os(self, weight_dtype: DType) -> int:
        return 16 if self.bits == 8 and self.block is None and not self.float_offset else 18

    def fitted(self, layout: Layout) -> Self:
        """This scheme or, if its block does not divide the inputs, the largest smaller block
        that does, and failing that one scale per channel."""
        if self.block is None or layout.inputs % self.block == 0:
            return self
        smaller = range(min(self.block, layout.inputs), MIN_FALLBACK_BLOCK - 1, -1)
        block = next((size for size in smaller if layout.inputs % size == 0), layout.inputs)
        return replace(self, block=None if block == layout.inputs else block)

    def groups(self, layout: Layout) -> int:
        return layout.inputs // self.block if self.block else 1

    def encode(self, matrix: np.ndarray, groups: int) -> AffineCodes:
        arrays = round_to_nearest(matrix, self, groups)
        if seems_on_lattice(matrix, self, groups):
            move_onto_lattice(matrix, self, arrays, negative_scales=False)
        return AffineCodes(*arrays).kept_finite()

    def exact(self, matrix: np.ndarray, groups: int, negative_scales: bool = False) -> Codes | None:
        if not seems_on_lattice(matrix, self, groups):
            return None
        arrays = round_to_nearest(matrix, self, groups)
        is_held = move_onto_lattice(matrix, self, arrays, negative_scales)
        return AffineCodes(*arrays).kept_finite() if is_held else None

    def array_specs(self, rows: int, columns: int, groups: int) -> ArraySpecs:
        zeros = (self.fixed_zero_point,) * 2 if self.symmetric else self.code_range
        return {
            "codes": ((rows, columns), self.code_range),
            "scale": ((rows, groups), None),
            "zero_point": ((rows, groups), None if self.float_offset else zeros),
        }

    def stored_bytes(self, layout: Layout, weight_dtype: DType, os: int) -> int:
        """An upper bound: weights with equal zero points share them in the file."""
        scales = layout.rows * self.groups(layout)
        offset_dtype = weight_dtype if self.float_offset else self.dtype
        # Before iOS 18 the op requires a zero point, even if it is all zeros.
        offsets = stored_size(offset_dtype, scales) if os < 18 or not self.signed else 0
        return stored_size(self.dtype, layout.size) + stored_size(weight_dtype, scales) + offsets

    def store(
        self, encoded: AffineCodes, layout: Layout, weight_dtype: DType, os: int
    ) -> StoredConstant:
        codes = layout.from_matrix(encoded.codes), self.dtype
        if os < 18:
            parameters = {
                "quantized_data": codes,
                "zero_point": (encoded.zero_point.reshape(-1), self.dtype),
                "scale": (encoded.scale.reshape(-1), weight_dtype),
                "axis": (np.array(layout.order[0]), DTYPES["int32"]),
            }
            return StoredConstant("constexpr_affine_dequantize", parameters)
        parameters = {"data": codes, "scale": (layout.from_blocks(encoded.scale), weight_dtype)}
        if not self.signed:
            offset = layout.from_blocks(encoded.zero_point)
            parameters["offset"] = offset, weight_dtype if self.float_offset else self.dtype
        return StoredConstant("constexpr_blockwise_shift_scale", parameters)


def as_unsigned(stored: StoredConstant) -> StoredConstant:
    """Signed codes from before iOS 18 as the same values in unsigned codes, with the zero point
    128. Any other constant is returned as it is."""
    parameters = dict(stored.parameters)
    if stored.op_type == "constexpr_affine_dequantize":
        for name in ("quantized_data", "zero_point"):
            values, dtype = parameters[name]
            if dtype.name == "int8":
                parameters[name] = values.view(np.uint8) ^ np.uint8(128), DTYPES["uint8"]
    return replace(stored, parameters=parameters)
