"""Palettes: weight = table[code], with one table for the tensor or for each group of rows."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from quantlab.mil.constexpr import looked_up
from quantlab.mil.dtypes import DTYPES, DType, pack
from quantlab.mil.write import StoredConstant, stored_size
from quantlab.support.errors import InputError
from quantlab.weights.schemes.base import ArraySpecs, Codes, Scheme
from quantlab.weights.schemes.kmeans import fit_tables, nearest_codes
from quantlab.weights.schemes.layout import Layout
from quantlab.weights.schemes.rtn import widen

INDEX_BITS = (1, 2, 3, 4, 6, 8)

MIN_NEURAL_ENGINE_GROUP = 8
"""Tables of fewer rows are reported to leave the Neural Engine."""

_MAX_FALLBACK_OVERHEAD = 1 / 4
"""The most that a fallback's fp16 tables may cost, as a share of its codes."""


@dataclass(frozen=True)
class PaletteCodes(Codes):
    """`codes` is uint8 [rows, columns]. `tables`, in the weight's dtype, is [tables, entries]:
    each serves an equal run of consecutive rows, and need not be sorted."""

    codes: np.ndarray
    tables: np.ndarray

    def decode(self, rows: slice = slice(None)) -> np.ndarray:
        codes, tables = self.codes[rows], self.tables.astype(np.float32)
        if rows != slice(None):
            tables = tables[np.arange(len(self.codes))[rows] // (len(self.codes) // len(tables))]
        runs = codes if len(tables) == len(codes) else codes.reshape(len(tables), -1)
        return looked_up(tables, runs).reshape(codes.shape)

    def decode_on(self, send: Callable[[np.ndarray], Any]) -> Any:
        indices = send(self.codes).reshape(len(self.tables), -1).long()
        return send(self.tables).float().gather(1, indices).view(self.codes.shape)


@dataclass(frozen=True)
class Palette(Scheme):
    pattern = rf"lut[{''.join(map(str, INDEX_BITS))}](-g[1-9]\d*)?"
    families = tuple(f"lut{bits}" for bits in INDEX_BITS)
    codes_type = PaletteCodes
    uses_tables = True

    bits: int
    group: int | None = None

    @classmethod
    def parse(cls, name: str) -> Self | None:
        if not (match := re.fullmatch(r"lut([1-8])(?:-g([1-9]\d{0,8}))?", name)):
            return None
        bits, group = int(match[1]), int(match[2]) if match[2] else None
        if bits not in INDEX_BITS:
            raise InputError(
                f"'{name}' cannot be stored, as Core ML has no {bits}-bit index type; did you mean "
                f"'{cls(bits - 1, group).name}' or '{cls(bits + 1, group).name}'?"
            )
        return cls(bits, group)

    @classmethod
    def suggestions(cls, size: str | None) -> list[str]:
        return [f"{family}-g{size or 16}" for family in cls.families]

    @property
    def dtype(self) -> DType:
        return DTYPES[f"uint{self.bits}"]

    @property
    def entries(self) -> int:
        return 2**self.bits

    @property
    def name(self) -> str:
        return f"lut{self.bits}{f'-g{self.group}' if self.group else ''}"

    def min_os(self, weight_dtype: DType) -> int:
        return 16 if self.group is None and self.bits != 3 else 18

    def fitted(self, layout: Layout) -> Self:
        """This scheme or, if its group does not tile the rows, the largest smaller group that
        does, and failing that the smallest larger one. A group that would leave the Neural
        Engine, or spend too much on tables, is skipped."""
        if self.group is None or layout.table_counts(self.group):
            return self
        code_bits = layout.columns * self.bits
        fewest = max(
            min(self.group, MIN_NEURAL_ENGINE_GROUP),
            16 * self.entries / (_MAX_FALLBACK_OVERHEAD * code_bits),
        )
        sizes = (*range(min(self.group, layout.rows), 0, -1), *range(self.group, layout.rows))
        group = next((n for n in sizes if n >= fewest and layout.table_counts(n)), layout.rows)
        return replace(self, group=None if group == layout.rows else group)

    def groups(self, layout: Layout) -> int:
        return layout.rows // self.group if self.group else 1

    def encode(
        self, matrix: np.ndarray, groups: int, importance: np.ndarray | None = None
    ) -> PaletteCodes:
        tables = fit_tables(matrix, groups, self.entries, importance).astype(matrix.dtype)
        return PaletteCodes(nearest_codes(matrix, tables), tables)

    def exact(self, matrix: np.ndarray, groups: int, negative_scales: bool = False) -> Codes | None:
        # The first row alone rules out most weights.
        for values in (matrix[0], *np.split(matrix, groups)):
            if len(np.unique(widen(values))) > self.entries:
                return None
        return self.encode(matrix, groups)

    def array_specs(self, rows: int, columns: int, groups: int) -> ArraySpecs:
        codes = (rows, columns), (0, self.entries - 1)
        return {"codes": codes, "tables": ((groups, self.entries), None)}

    def stored_bytes(self, layout: Layout, weight_dtype: DType, os: int) -> int:
        tables = stored_size(weight_dtype, self.groups(layout) * self.entries)
        return stored_size(self.dtype, layout.size) + tables

    def store(
        self, encoded: PaletteCodes, layout: Layout, weight_dtype: DType, os: int
    ) -> StoredConstant:
        codes = layout.from_matrix(encoded.codes)
        if os < 18:
            parameters = {
                "indices": (pack(codes, self.dtype), DTYPES["uint8"]),
                "lut": (encoded.tables.reshape(self.entries), weight_dtype),
                "shape": (np.array(layout.shape), DTYPES["uint32"]),
            }
            return StoredConstant("constexpr_lut_to_dense", parameters)
        lut = layout.from_tables(encoded.tables)
        return StoredConstant(
            "constexpr_lut_to_dense", {"indices": (codes, self.dtype), "lut": (lut, weight_dtype)}
        )
