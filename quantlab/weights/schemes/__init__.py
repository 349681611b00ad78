"""The formats that a weight can be stored in. To add one, subclass `Scheme` and list it here."""

import re

from quantlab.support.errors import InputError, nearest
from quantlab.weights.schemes.affine import Affine
from quantlab.weights.schemes.base import Codes, Scheme
from quantlab.weights.schemes.half import Half
from quantlab.weights.schemes.one_table import OneTable
from quantlab.weights.schemes.palette import Palette

__all__ = ["SCHEMES", "Codes", "Scheme", "grid_name", "parse_scheme"]

SCHEMES: dict[type[Scheme], str | None] = {
    Half: None,
    Affine: "quantlab.fitting.grids.affine:AffineGrid",
    Palette: "quantlab.fitting.grids.palette:PaletteGrid",
    OneTable: "quantlab.fitting.grids.one_table:OneTableGrid",
}
"""Each scheme, and the `Grid` that calibrated methods use for it. A grid needs torch, so it is
imported on use. A scheme with codes but no grid can only be rounded."""


def parse_scheme(name: str) -> Scheme:
    text = name.strip().lower()
    for kind in SCHEMES:
        if scheme := kind.parse(text):
            return scheme
    size = re.search(r"[1-9]\d+(?=\D*$)", text)
    families = [family for kind in SCHEMES for family in kind.families]
    suffixed = [each for kind in SCHEMES for each in kind.suggestions(size[0] if size else None)]
    raise InputError(
        f"unknown scheme '{name}'; did you mean '{nearest(text, families + suffixed)}'? The "
        f"schemes are {', '.join(families)}. A suffix such as -b32 gives a scale per 32 inputs, "
        "-float a float offset, -g16 a table per 16 outputs, -v2 a table of pairs, and -scaled one "
        "table with a scale per output."
    )


def grid_name(scheme: Scheme) -> str:
    if (name := SCHEMES[type(scheme)]) is None:
        raise InputError(
            f"{scheme.name} cannot be calibrated; use `method: rtn`, or another scheme."
        )
    return name
