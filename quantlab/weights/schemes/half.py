"""The `fp16` scheme, which stores half-precision values and no codes."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from quantlab.mil.dtypes import DTYPES, DType
from quantlab.mil.write import StoredConstant, stored_size
from quantlab.weights.schemes.base import ArraySpecs, Codes, Scheme
from quantlab.weights.schemes.layout import Layout

FP16 = DTYPES["fp16"]


@dataclass(frozen=True)
class HalfValues(Codes):
    values: np.ndarray

    def decode(self, rows: slice = slice(None)) -> np.ndarray:
        return self.values[rows].astype(np.float32)


@dataclass(frozen=True)
class Half(Scheme):
    """An fp32 weight is stored in fp16 and cast back as the model loads."""

    name = pattern = "fp16"
    families = (name,)
    codes_type = HalfValues
    has_codes = False
    largest_value = float(np.finfo(np.float16).max)
    bits = 16
    dtype = FP16

    @classmethod
    def parse(cls, name: str) -> Self | None:
        return cls() if name == cls.name else None

    def min_os(self, weight_dtype: DType) -> int:
        return 15 if weight_dtype == FP16 else 16

    def encode(self, matrix: np.ndarray, groups: int) -> HalfValues:
        return HalfValues(matrix.astype(np.float16, copy=False))

    def array_specs(self, rows: int, columns: int, groups: int) -> ArraySpecs:
        return {"values": ((rows, columns), None)}

    def stored_bytes(self, layout: Layout, weight_dtype: DType, os: int) -> int:
        return stored_size(FP16, layout.size)

    def store(
        self, encoded: HalfValues, layout: Layout, weight_dtype: DType, os: int
    ) -> StoredConstant:
        values = layout.from_matrix(encoded.values), FP16
        if weight_dtype == FP16:
            return StoredConstant("const", {"val": values})
        output_dtype = np.array("fp32"), DTYPES["string"]
        return StoredConstant(
            "constexpr_cast", {"source_val": values, "output_dtype": output_dtype}
        )
