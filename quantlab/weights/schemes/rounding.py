"""Encode a matrix without calibration data."""

import numpy as np

from quantlab.weights.schemes import Codes, Scheme


def round_matrix(matrix: np.ndarray, scheme: Scheme, groups: int) -> Codes:
    return scheme.encode(matrix, groups)
