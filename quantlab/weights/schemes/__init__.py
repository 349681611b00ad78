"""How a weight is stored: each scheme's name, size, oldest OS and MIL form."""

import re
from typing import Any, Protocol

import numpy as np

from quantlab.mil.dtypes import DType
from quantlab.mil.write import StoredConstant
from quantlab.support.errors import InputError, nearest
from quantlab.weights.schemes.affine import Affine
from quantlab.weights.schemes.half import Half
from quantlab.weights.schemes.layout import Layout
from quantlab.weights.schemes.palette import INDEX_BITS, Palette


class Codes(Protocol):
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

    def store(
        self, encoded: Any, layout: Layout, weight_dtype: DType, os: int
    ) -> StoredConstant: ...


_AFFINE = re.compile(
    r"(?:int(?P<signed>[48])|uint(?P<unsigned>[48])(?P<sym>-sym)?)(?:-b(?P<block>[1-9]\d{0,8}))?"
    r"(?P<float>-float)?"
)
_PALETTE = re.compile(r"lut(?P<bits>[1-8])(?:-g(?P<group>[1-9]\d{0,8}))?")
_AFFINES = ("int8", "int4", "uint8", "uint4", "uint8-sym", "uint4-sym")
_PALETTES = tuple(f"lut{bits}" for bits in INDEX_BITS)


def parse_scheme(name: str) -> Scheme:
    text = name.strip().lower()
    if text == "fp16":
        return Half()
    if match := _AFFINE.fullmatch(text):
        signed = match["signed"] is not None
        bits, symmetric = int(match["signed"] or match["unsigned"]), signed or bool(match["sym"])
        block = int(match["block"]) if match["block"] else None
        if match["float"] and symmetric:
            meant = Affine(bits, False, False, block, float_offset=True).name
            raise InputError(f"'{name}' is symmetric, so has no offset; did you mean '{meant}'?")
        return Affine(bits, signed, symmetric, block, bool(match["float"]))
    if match := _PALETTE.fullmatch(text):
        bits, group = int(match["bits"]), int(match["group"]) if match["group"] else None
        if bits not in INDEX_BITS:
            raise InputError(
                f"'{name}' cannot be stored, as Core ML has no {bits}-bit index type; did you mean "
                f"'{Palette(bits - 1, group).name}' or '{Palette(bits + 1, group).name}'?"
            )
        return Palette(bits, group)
    raise _unknown(name, text)


def _unknown(name: str, text: str) -> InputError:
    size = re.search(r"[1-9]\d+(?=\D*$)", text)
    blocked = [f"{family}-b{size[0] if size else 32}" for family in _AFFINES]
    grouped = [f"{family}-g{size[0] if size else 16}" for family in _PALETTES]
    floats = [f"{n}-float" for n in (*_AFFINES, *blocked) if n[0] == "u" and "sym" not in n]
    families = ["fp16", *_AFFINES, *_PALETTES]
    return InputError(
        f"unknown scheme '{name}'; did you mean "
        f"'{nearest(text, [*families, *blocked, *grouped, *floats])}'? The schemes are "
        f"{', '.join(families)}. A suffix such as -b32 gives a scale per 32 inputs, -float a float "
        "offset, and -g16 a table per 16 outputs."
    )
