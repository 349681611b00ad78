"""The matrix that `quantize.rotate` turns inputs by, and how to know an op that applies it."""

from functools import cache, reduce

import numpy as np

from quantlab.mil.program import Function, Op
from quantlab.weights.sites.graph import literal

BLOCK = 64
"""A power of four, so that the matrix is exact in fp16."""

_SIGNS = 0x9E3779B97F4A7C15
"""Its bits are as good as random. Without signs, a block's mean would land in one column."""


@cache
def hadamard() -> np.ndarray:
    """Float32, symmetric and orthogonal."""
    plain = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (BLOCK.bit_length() - 1))
    signs = np.array([1 - 2 * (_SIGNS >> bit & 1) for bit in range(BLOCK)])
    return (signs[:, None] * plain * signs / BLOCK**0.5).astype(np.float32)


def is_rotation(function: Function, op: Op) -> bool:
    weight = literal(function, op.argument("weight")) if op.type == "linear" else None
    if weight is None or weight.type.shape != (BLOCK, BLOCK) or not weight.is_readable:
        return False
    return np.array_equal(weight.array(), hadamard())
