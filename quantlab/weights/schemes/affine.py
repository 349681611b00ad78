"""Affine schemes: weight = scale * (code - zero point), per output channel or per block."""

from dataclasses import dataclass, replace

import numpy as np

from quantlab.mil.dtypes import DTYPES, DType
from quantlab.mil.write import StoredConstant, stored_size
from quantlab.weights.schemes.layout import Layout

MIN_FALLBACK_BLOCK = 8
"""Below this, the scales of a block would cost about as much as its codes."""


@dataclass(frozen=True)
class AffineCodes:
    """`codes` is [rows, columns]. `scale`, in the weight's dtype, and `zero_point` are
    [rows, blocks]. A zero point has the codes' type or, as a float offset, the weight's."""

    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray

    def decode(self, rows: slice = slice(None)) -> np.ndarray:
        """The matrix in float32, short of the last rounding to the weight's dtype."""
        codes, scale, zero_point = self.codes[rows], self.scale[rows], self.zero_point[rows]
        values = codes.reshape(*scale.shape, -1).astype(np.float32)
        if zero_point.any():
            values -= zero_point[..., None]
            if zero_point.dtype == np.float16:  # The op rounds this difference too.
                values[...] = values.astype(np.float16)
        values *= scale.astype(np.float32)[..., None]
        return values.reshape(codes.shape)

    def kept_finite(self) -> "AffineCodes":
        """With any code whose value would overflow the weight's dtype moved towards zero."""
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
class Affine:
    """A `symmetric` scheme has one fixed zero point. `block` counts input channels. With
    `float_offset`, the zero point is any float, so a block's range need not hold zero."""

    bits: int
    signed: bool
    symmetric: bool
    block: int | None = None
    float_offset: bool = False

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

    def fitted(self, layout: Layout) -> "Affine":
        """This scheme or, if its block does not divide the inputs, the largest smaller block
        that does, and failing that one scale per channel."""
        if self.block is None or layout.inputs % self.block == 0:
            return self
        smaller = range(min(self.block, layout.inputs), MIN_FALLBACK_BLOCK - 1, -1)
        block = next((size for size in smaller if layout.inputs % size == 0), layout.inputs)
        return replace(self, block=None if block == layout.inputs else block)

    def blocks(self, layout: Layout) -> int:
        """How many scales a row has."""
        return layout.inputs // self.block if self.block else 1

    def stored_bytes(self, layout: Layout, weight_dtype: DType, os: int) -> int:
        """The most that a weight adds to the file. Equal zero points are shared, and cost less."""
        scales = layout.rows * self.blocks(layout)
        offset_dtype = self._offset_dtype(weight_dtype)
        zero_points = stored_size(offset_dtype, scales) if self._stores_zero_point(os) else 0
        return (
            stored_size(self.dtype, layout.size) + stored_size(weight_dtype, scales) + zero_points
        )

    def store(
        self, encoded: AffineCodes, layout: Layout, weight_dtype: DType, os: int
    ) -> StoredConstant:
        codes = layout.from_matrix(encoded.codes), self.dtype
        if os < 18:
            return StoredConstant(
                "constexpr_affine_dequantize",
                {
                    "quantized_data": codes,
                    "zero_point": (encoded.zero_point.reshape(-1), self.dtype),
                    "scale": (encoded.scale.reshape(-1), weight_dtype),
                    "axis": (np.array(layout.order[0]), DTYPES["int32"]),
                },
            )
        parameters = {"data": codes, "scale": (layout.from_blocks(encoded.scale), weight_dtype)}
        if self._stores_zero_point(os):
            offset = layout.from_blocks(encoded.zero_point)
            parameters["offset"] = offset, self._offset_dtype(weight_dtype)
        return StoredConstant("constexpr_blockwise_shift_scale", parameters)

    def _offset_dtype(self, weight_dtype: DType) -> DType:
        return weight_dtype if self.float_offset else self.dtype

    def _stores_zero_point(self, os: int) -> bool:
        # Before iOS 18 the op requires one, even if it is all zeros.
        return os < 18 or not self.signed
