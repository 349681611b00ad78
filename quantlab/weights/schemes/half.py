"""The `fp16` scheme: no codes, just half-precision values."""

from dataclasses import dataclass

import numpy as np

from quantlab.mil.dtypes import DTYPES, DType
from quantlab.mil.write import StoredConstant, stored_size
from quantlab.weights.schemes.layout import Layout

FP16 = DTYPES["fp16"]


@dataclass(frozen=True)
class HalfValues:
    values: np.ndarray

    def decode(self, rows: slice = slice(None)) -> np.ndarray:
        return self.values[rows].astype(np.float32)


@dataclass(frozen=True)
class Half:
    """An fp32 weight is stored in fp16 and cast back as the model loads."""

    name = "fp16"
    block = None

    def min_os(self, weight_dtype: DType) -> int:
        return 15 if weight_dtype == FP16 else 16

    def fitted(self, layout: Layout) -> "Half":
        return self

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
