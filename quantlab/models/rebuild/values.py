"""The kinds of value that stand in for a constant. Each takes a shape, and knows nothing of MIL."""

import math

import numpy as np

MASKED = -30000.0
"""Softmax makes exactly zero of it, and the sum of two such masks is still finite in fp16."""

SLAB = 2**20
"""The elements worked on at a time, so that no wide copy of a large tensor is ever made."""

Shape = tuple[int, ...]

_POOL = 2**16
_TAIL = 3.0


def normal(
    shape: Shape, dtype: type[np.generic], rng: np.random.Generator, mean: float, spread: float
) -> np.ndarray:
    """Normal values, cut at three deviations. Large tensors draw from a pool of them, which is
    several times faster than drawing and rounding each one."""
    size = math.prod(shape)
    draws = rng.standard_normal(min(size, _POOL), np.float32).clip(-_TAIL, _TAIL)
    pool = (mean + spread * draws).astype(dtype)
    if size <= _POOL:
        return np.reshape(pool, shape)
    values = np.empty(size, dtype)
    for start in range(0, size, SLAB):
        slab = values[start : start + SLAB]
        pool.take(rng.integers(0, _POOL, slab.size, np.uint16), out=slab, mode="clip")
    return values.reshape(shape)


def ramp(shape: Shape) -> np.ndarray:
    """0, 1, 2 and so on along the last axis that has several elements."""
    axis = last_long_axis(shape)
    return np.broadcast_to(_along(np.arange(shape[axis]), axis, len(shape)), shape)


def visible(shape: Shape) -> np.ndarray:
    """Which keys (the last axis) each query (the one before) may see. The last query sees all."""
    queries, keys = (1, 1, *shape)[-2:]
    seen = np.tri(queries, keys, max(keys - queries, 0), bool)
    return np.broadcast_to(seen.reshape(shape[-2:]), shape)


def inverse_frequencies(count: int, base: float) -> np.ndarray:
    return base ** -(np.arange(count) / count)


def rotary_angles(shape: Shape, axis: int, pairing: str, base: float) -> np.ndarray:
    """Position times frequency, with channels along `axis` and positions along the others.

    `pairing` says which channels turn together: `halves`, `neighbours`, or `none` for a table
    that has one column per pair.
    """
    width = shape[axis]
    pairs = width if pairing == "none" else (width + 1) // 2
    pair = np.arange(width) // 2 if pairing == "neighbours" else np.arange(width) % pairs
    others = [1 if index == axis else size for index, size in enumerate(shape)]
    positions = np.arange(math.prod(others), dtype=np.float32).reshape(others)
    frequencies = inverse_frequencies(pairs, base)[pair].astype(np.float32)
    return positions * _along(frequencies, axis, len(shape))


def last_long_axis(shape: Shape) -> int:
    return max((axis for axis, size in enumerate(shape) if size > 1), default=len(shape) - 1)


def _along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return vector.reshape([-1 if index == axis else 1 for index in range(rank)])
