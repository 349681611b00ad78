"""How a weight is stored: each scheme's name, size, oldest OS and MIL form."""

import re
from typing import Any, Protocol

import numpy as np

from quantlab.errors import InputError, nearest
from quantlab.mil.dtypes import DType
from quantlab.mil.write import Stored
from quantlab.schemes.affine import Affine
from quantlab.schemes.half import Half
from quantlab.schemes.layout import Layout


class Encoded(Protocol):
    """A weight matrix in some scheme: a dataclass of arrays."""

    def decode(self, rows: slice = ...) -> np.ndarray: ...


class Scheme(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def block(self) -> int | None: ...

    def min_os(self, weight_dtype: DType) -> int: ...

    def fitted(self, layout: Layout) -> "Scheme": ...

    def stored_bytes(self, layout: Layout, weight_dtype: DType, os: int) -> int: ...

    def store(self, encoded: Any, layout: Layout, weight_dtype: DType, os: int) -> Stored: ...


_AFFINE = re.compile(
    r"(?:int(?P<signed>[48])|uint(?P<unsigned>[48])(?P<sym>-sym)?)(?:-b(?P<block>[1-9]\d{0,8}))?"
)
_FAMILIES = ("fp16", "int8", "int4", "uint8", "uint4", "uint8-sym", "uint4-sym")


def parse_scheme(name: str) -> Scheme:
    text = name.strip().lower()
    if text == "fp16":
        return Half()
    if match := _AFFINE.fullmatch(text):
        signed = match["signed"] is not None
        block = int(match["block"]) if match["block"] else None
        return Affine(
            int(match["signed"] or match["unsigned"]), signed, signed or bool(match["sym"]), block
        )
    size = re.search(r"[1-9]\d+$", text)
    blocked = [f"{family}-b{size[0] if size else 32}" for family in _FAMILIES[1:]]
    raise InputError(
        f"unknown scheme '{name}'; did you mean '{nearest(text, [*_FAMILIES, *blocked])}'? The "
        f"schemes are {', '.join(_FAMILIES)}; a suffix such as -b32 gives a scale per 32 inputs."
    )
