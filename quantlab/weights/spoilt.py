"""Find where codes lose what a weight was trained to have: its zeros, or its own few levels."""

from collections.abc import Iterator

import numpy as np

from quantlab.weights.schemes import Codes, Scheme
from quantlab.weights.schemes.affine import Affine
from quantlab.weights.schemes.lattice import seems_on_lattice
from quantlab.weights.schemes.layout import Layout
from quantlab.weights.schemes.palette import INDEX_BITS, Palette
from quantlab.weights.schemes.pruned import pruned_places
from quantlab.weights.schemes.rtn import widen
from quantlab.weights.sites import Site

_ROWS = 64
"""Only this many rows are looked at, from the middle of the weight."""

_BLOCKS = (None, 256, 128, 64, 32, 16)
_GROUPS = (32, 16, 8, 4, 2, 1)
_NEGLIGIBLE_ERROR = 1e-5


def spoilt(site: Site, scheme: Scheme, codes: Codes) -> Iterator[tuple[str, str]]:
    """What is lost, in words that follow a count of weights, and the remedy for this one."""
    if site.is_compressed or not scheme.has_codes:
        return
    matrix, start = site.matrix(), site.layout.rows // 2 // _ROWS * _ROWS
    rows = slice(start, start + _ROWS)
    part = matrix[rows]
    few = widen(part[:: _ROWS // 4, :2048])
    is_filled = pruned_places(few) is not None and codes.decode(rows)[part == 0].any()
    if is_filled and pruned_places(matrix) is not None:
        yield (
            "pruned, but their zeros are not kept",
            "use 2 bits or more, no vector palette, and a built-in method",
        )

    def is_close(decoded: np.ndarray) -> bool:
        values = widen(part).astype(np.float64)
        return np.square(decoded - values).sum() <= _NEGLIGIBLE_ERROR * np.square(values).sum()

    def holds(other: Scheme) -> bool:
        own, within = (matrix, rows) if other.uses_tables else (part, slice(None))
        found = other.exact(own, other.groups(site.layout))
        return found is not None and is_close(found.decode(within))

    others = [*_grids(part, site.layout, scheme.bits), *_tables(few, site.layout, scheme.bits)]
    is_lost = others and not is_close(codes.decode(rows)) and not holds(scheme)
    if is_lost and (holder := next(filter(holds, others), None)):
        yield (
            "already on a grid, as after quantization-aware training, and lose accuracy by being "
            "rounded to another",
            f"{holder.name} should store it exactly",
        )


def _grids(part: np.ndarray, layout: Layout, most_bits: int) -> list[Scheme]:
    """The affine schemes that may hold these rows, about the smallest first."""
    widest = Affine(8 if most_bits >= 8 else 4, False, False, float_offset=True)
    width = 4 * widest.bits  # The narrowest blocks that are usual.
    blocks = layout.columns // width if layout.columns % width == 0 else 1
    if most_bits < 4 or not seems_on_lattice(part, widest, blocks):
        return []
    return [
        Affine(bits, symmetric, symmetric, block, offset)
        for bits in range(4, widest.bits + 1, 4)
        for block in _BLOCKS
        for symmetric, offset in ((True, False), (False, False), (False, True))
        if layout.inputs % (block or 1) == 0
    ]


def _tables(few: np.ndarray, layout: Layout, most_bits: int) -> list[Scheme]:
    """The palettes that may hold a weight with these rows, if they repeat a few values."""
    if not 1 < len(np.unique(few[0])) <= min(2**most_bits, np.count_nonzero(few[0]) / 4):
        return []
    groups = [None, *(group for group in _GROUPS if layout.table_counts(group))]
    return [Palette(bits, group) for bits in INDEX_BITS if bits <= most_bits for group in groups]
