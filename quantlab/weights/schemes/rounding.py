"""Encode a matrix in any scheme, with no data."""

import numpy as np

from quantlab.weights.schemes import Codes, Scheme
from quantlab.weights.schemes.affine import Affine, AffineCodes
from quantlab.weights.schemes.half import HalfValues
from quantlab.weights.schemes.kmeans import cluster
from quantlab.weights.schemes.layout import Layout
from quantlab.weights.schemes.palette import Palette, PaletteCodes
from quantlab.weights.schemes.rtn import round_to_nearest


def groups_of(scheme: Affine | Palette, layout: Layout) -> int:
    return scheme.blocks(layout) if isinstance(scheme, Affine) else scheme.tables(layout)


def round_matrix(
    matrix: np.ndarray, scheme: Affine | Palette, groups: int
) -> AffineCodes | PaletteCodes:
    if isinstance(scheme, Affine):
        return round_to_nearest(matrix, scheme, groups)
    return cluster(matrix, scheme, groups)


def encode(matrix: np.ndarray, scheme: Scheme, layout: Layout) -> Codes:
    """A matrix in any scheme, with no data."""
    if isinstance(scheme, Affine | Palette):
        return round_matrix(matrix, scheme, groups_of(scheme, layout))
    return HalfValues(matrix.astype(np.float16, copy=False))
