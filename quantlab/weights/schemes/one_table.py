"""One table for a whole weight, with a scale for each row, entries that are pairs, or both.

The two values of a pair go to neighbouring output channels, which is the form that the Neural
Engine is reported to take.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from quantlab.mil.constexpr import looked_up
from quantlab.mil.dtypes import DTYPES, DType
from quantlab.mil.write import StoredConstant, stored_size
from quantlab.weights.schemes.base import ArraySpecs, Codes, Scheme
from quantlab.weights.schemes.kmeans import fit_tables, nearest_codes
from quantlab.weights.schemes.layout import Layout
from quantlab.weights.schemes.palette import INDEX_BITS, Palette
from quantlab.weights.schemes.rtn import widen
from quantlab.weights.schemes.vector_kmeans import fit_vectors, nearest_vectors

_PAIRED_BITS = (2, 4, 6, 8)


@dataclass(frozen=True)
class OneTableCodes(Codes):
    """`codes` is uint8 [rows / width, columns], and `tables` is [width, entries]: row r looks up
    `codes[r // width]` in `tables[r % width]`. `scale` is [rows, 1], or [rows, 0] if there is none.
    """

    codes: np.ndarray
    tables: np.ndarray
    scale: np.ndarray

    def decode(self, rows: slice = slice(None)) -> np.ndarray:
        units, places = np.divmod(np.arange(len(self.scale))[rows], len(self.tables))
        tables = self.tables.astype(np.float32)[places]
        if self.scale.size:
            tables *= self.scale[rows]
        return looked_up(tables, self.codes[units])

    def decode_on(self, send: Callable[[np.ndarray], Any]) -> Any:
        values = send(self.tables).float()[:, send(self.codes).long()].transpose(0, 1).flatten(0, 1)
        return values * send(self.scale) if self.scale.size else values

    def kept_finite(self) -> Self:
        return replace(self, scale=_capped(self.scale, self.tables))


@dataclass(frozen=True)
class OneTable(Scheme):
    """`bits` are those of one weight, so a code has `width` times as many."""

    pattern = (
        rf"lut[{''.join(map(str, INDEX_BITS))}]-scaled|"
        rf"lut[{''.join(map(str, _PAIRED_BITS))}]-v2(-scaled)?"
    )
    families = ()
    codes_type = OneTableCodes
    uses_tables = True

    bits: int
    width: int = 1
    scaled: bool = True

    @classmethod
    def parse(cls, name: str) -> Self | None:
        if not re.fullmatch(cls.pattern, name):
            return None
        width = 2 if "-v2" in name else 1
        return cls(int(name[3]) // width, width, name.endswith("-scaled"))

    @classmethod
    def suggestions(cls, size: str | None) -> list[str]:
        pairs = [cls(bits // 2, 2, scaled) for bits in _PAIRED_BITS for scaled in (False, True)]
        return [scheme.name for scheme in (*map(cls, INDEX_BITS), *pairs)]

    @property
    def dtype(self) -> DType:
        return DTYPES[f"uint{self.bits * self.width}"]

    @property
    def entries(self) -> int:
        return 2**self.dtype.bits

    @property
    def name(self) -> str:
        return f"lut{self.dtype.bits}{'-v2' * (self.width > 1)}{'-scaled' * self.scaled}"

    @property
    def keeps_zeros(self) -> bool:
        return self.width == 1 and self.bits > 1

    def min_os(self, weight_dtype: DType) -> int:
        return 18

    def fitted(self, layout: Layout) -> Scheme:
        """An odd number of output channels gets single entries, of the same bits a weight."""
        if layout.channels % self.width == 0:
            return self
        return replace(self, width=1) if self.scaled else Palette(self.bits)

    def fit(
        self, matrix: np.ndarray, dtype: np.dtype, importance: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The tables and scales, in `dtype`, for a float32 matrix. A scale is its row's RMS."""
        limit, scale = np.finfo(dtype).max, np.empty((len(matrix), 0), dtype)
        mass = np.ones((1, 1), np.float32) if importance is None else importance
        if self.scaled:
            squares = np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64)[:, None]
            scale = np.sqrt(squares / matrix.shape[1]).clip(max=limit).astype(dtype)
            matrix = _unscaled(matrix, scale)
            mass = mass * np.square(widen(scale) / (scale.max() or 1))
        if self.width == 1:
            tables = fit_tables(matrix, 1, self.entries, mass)
        else:
            tables = fit_vectors(matrix, mass, self.entries)
        tables = tables.clip(-limit, limit).astype(dtype)
        return tables, _capped(scale, tables)

    def nearest(
        self, matrix: np.ndarray, tables: np.ndarray, scale: np.ndarray, row_weights: np.ndarray
    ) -> OneTableCodes:
        """`row_weights` say what an error costs in each row, before its scale."""
        values = _unscaled(matrix, scale) if self.scaled else matrix
        if self.width == 1:
            return OneTableCodes(nearest_codes(values, tables), tables, scale)
        return OneTableCodes(nearest_vectors(values, row_weights, tables), tables, scale)

    def encode(self, matrix: np.ndarray, groups: int) -> Codes:
        if (exact := self.exact(matrix, groups)) is not None:
            return exact
        tables, scale = self.fit(values := widen(matrix), matrix.dtype)
        return self.nearest(values, tables, scale, np.square(scale, dtype=np.float64).prod(axis=1))

    def exact(self, matrix: np.ndarray, groups: int, negative_scales: bool = False) -> Codes | None:
        # The first rows alone rule out most weights.
        for part in (matrix[: 4 * self.width], matrix):
            points = widen(part).reshape(-1, self.width, part.shape[1]).swapaxes(1, 2)
            entries, codes = np.unique(points.reshape(-1, self.width), axis=0, return_inverse=True)
            if len(entries) > self.entries:
                return None
        return OneTableCodes(
            codes.reshape(points.shape[:2]).astype(np.uint8),
            entries.take(np.arange(self.entries), axis=0, mode="clip").T.astype(matrix.dtype, "C"),
            np.ones((len(matrix), int(self.scaled)), matrix.dtype),
        )

    def array_specs(self, rows: int, columns: int, groups: int) -> ArraySpecs:
        return {
            "codes": ((rows // self.width, columns), (0, self.entries - 1)),
            "tables": ((self.width, self.entries), None),
            "scale": ((rows, int(self.scaled)), None),
        }

    def stored_bytes(self, layout: Layout, weight_dtype: DType, os: int) -> int:
        floats = self.width * self.entries, self.scaled * layout.rows
        codes = stored_size(self.dtype, layout.size // self.width)
        return codes + sum(stored_size(weight_dtype, count) for count in floats)

    def store(
        self, encoded: OneTableCodes, layout: Layout, weight_dtype: DType, os: int
    ) -> StoredConstant:
        shape, axis = list(layout.shape), layout.order[0]
        shape[axis] //= self.width
        parameters = {
            "indices": (replace(layout, shape=tuple(shape)).from_matrix(encoded.codes), self.dtype),
            "lut": (encoded.tables.T.reshape(*[1] * len(shape), -1, self.width), weight_dtype),
        }
        if self.width > 1:
            parameters["vector_axis"] = np.array(axis), DTYPES["int32"]
        table = StoredConstant("constexpr_lut_to_dense", parameters)
        if not self.scaled:
            return table
        scale = layout.from_blocks(encoded.scale), weight_dtype
        return StoredConstant("constexpr_blockwise_shift_scale", {"scale": scale}, table)


def _unscaled(matrix: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """A row whose scale is zero stays near zero."""
    return matrix / np.where(scale == 0, 1, widen(scale))


def _capped(scale: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """So that no entry overflows in any row."""
    if (largest := float(np.abs(tables).max())) <= 1:
        return scale
    most = np.nextafter(scale.dtype.type(float(np.finfo(scale.dtype).max) / largest), 0)
    return scale.clip(-most, most)
