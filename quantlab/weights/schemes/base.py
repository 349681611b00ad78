"""The base classes of a scheme and of its codes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from quantlab.mil.dtypes import DType
from quantlab.mil.write import StoredConstant
from quantlab.weights.schemes.layout import Layout

ArraySpecs = dict[str, tuple[tuple[int, ...], tuple[int, int] | None]]
"""The shape of each array of a `Codes`, and its range if it holds integers."""


@dataclass(frozen=True)
class Codes(ABC):
    """A weight matrix in some scheme. Its fields are arrays, which the cache stores by name."""

    @abstractmethod
    def decode(self, rows: slice = slice(None)) -> np.ndarray:
        """These rows of the matrix in float32, before they are rounded to the weight's dtype."""

    def decode_on(self, send: Callable[[np.ndarray], Any]) -> Any:
        """The same values on a GPU, where `send` turns an array into a tensor. Override this to
        send the codes, which are smaller than the matrix."""
        return send(self.decode())

    def kept_finite(self) -> Self:
        """A copy in which no decoded value overflows the weight's dtype."""
        return self


class Scheme(ABC):
    """A storage format for weights. A subclass is a frozen dataclass, listed in `SCHEMES`."""

    pattern: ClassVar[str]
    """A regular expression for its names, for the JSON Schema of recipes."""
    families: ClassVar[tuple[str, ...]]
    """Its names without suffixes, for error messages."""
    codes_type: ClassVar[type[Codes]]
    has_codes: ClassVar[bool] = True
    """False if it stores the values themselves, which leaves a method nothing to choose."""
    uses_tables: ClassVar[bool] = False
    """Whether its groups are runs of rows that share a lookup table, and not parts of a row."""
    largest_value: ClassVar[float] = math.inf

    bits: int
    block: int | None = None
    """How many input channels share a scale, if not all of them."""
    group: int | None = None
    """How many output channels share a table, if not all of them."""
    width: int = 1
    """How many neighbouring output channels share each code."""
    scaled: bool = False
    """Whether a second op scales the values of its table."""

    @classmethod
    @abstractmethod
    def parse(cls, name: str) -> Self | None:
        """The scheme with this lower-case name, or None if the name is not of this class."""

    @classmethod
    def suggestions(cls, size: str | None) -> list[str]:
        """Names with suffixes, to suggest for a misspelt name that holds the number `size`."""
        return []

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def dtype(self) -> DType:
        """The type of one stored code."""

    @abstractmethod
    def min_os(self, weight_dtype: DType) -> int: ...

    @property
    def keeps_zeros(self) -> bool:
        """Whether a pruned weight's zeros stay zero. One bit has no code to spare for them."""
        return self.bits > 1

    def fitted(self, layout: Layout) -> "Scheme":
        """This scheme, or the nearest one that a weight with this layout can take."""
        return self

    def groups(self, layout: Layout) -> int:
        """How many scales a row has or, if `uses_tables`, how many tables the weight has."""
        return 1

    @abstractmethod
    def encode(self, matrix: np.ndarray, groups: int) -> Codes:
        """Encode a finite fp16 or fp32 matrix without calibration data."""

    def exact(self, matrix: np.ndarray, groups: int, negative_scales: bool = False) -> Codes | None:
        """The codes of a matrix that already lies on values which this scheme can store, and that
        no method should therefore move. None for any other matrix."""
        return None

    @abstractmethod
    def array_specs(self, rows: int, columns: int, groups: int) -> ArraySpecs:
        """What `Layer.with_codes` checks a method's arrays against."""

    @abstractmethod
    def stored_bytes(self, layout: Layout, weight_dtype: DType, os: int) -> int:
        """The most that a weight adds to the weight file."""

    @abstractmethod
    def store(self, encoded: Any, layout: Layout, weight_dtype: DType, os: int) -> StoredConstant:
        """The MIL op that holds these codes."""
