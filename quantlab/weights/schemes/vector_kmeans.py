"""Fit a table of pairs by k-means in the plane, and find each pair's nearest entry.

The points are first summed into fine bins, so an iteration costs the same for any weight. Lloyd's
algorithm hardly moves entries between dense and sparse regions, so it starts from the density that
is best for many entries: the square root of the points' own (Gersho, 1979). They lie on a spiral
that turns by the golden angle, which spreads them evenly.
"""

from collections.abc import Iterator

import numpy as np

_BINS = 160
_REACH = 5.0
"""Bins are even in asinh(value / RMS), up to this. The outer ones are wide, and few are filled."""

_RINGS = 48
_ITERATIONS = 24
"""For 64 entries or more. Fewer entries start further from their best places, and get more."""

_GOLDEN_ANGLE = np.pi * (3 - 5**0.5)

_SCORES = 2**16
"""Distances that are worked out at once, few enough to stay in the processor's cache."""

_POINTS = 2**18

LEAST_SHARE = 1e-4
"""Of a pair's importance. With less, float32 would lose one of its values beside the other."""


def fit_vectors(values: np.ndarray, importance: np.ndarray, entries: int) -> np.ndarray:
    """Float32 [2, entries] for the pairs that rows 2i and 2i + 1 form in each column."""
    points, mass = _binned(values, np.broadcast_to(importance, values.shape))
    if len(points) <= entries:
        return points.take(np.arange(entries), axis=0, mode="clip").T.copy()
    table, even = _spiral(points, mass, entries), np.ones_like(points)
    for _ in range(_ITERATIONS * max(1, 64 // entries)):
        codes = _nearest(points, even, table)
        totals = np.bincount(codes, mass, entries)
        for place, own in zip(table, points.T, strict=True):
            sums = np.bincount(codes, mass * own, entries)
            np.divide(sums, totals, out=place, where=totals > 0, casting="same_kind")
        if (idle := np.flatnonzero(totals == 0)).size:
            errors = mass * np.square(points - table.T[codes]).sum(axis=1)
            table[:, idle] = points[errors.argsort(kind="stable")[-len(idle) :]].T
    return table


def nearest_vectors(values: np.ndarray, row_weights: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Uint8 [rows / 2, columns]: the entries with the least sum(row_weights * error**2)."""
    shares = row_weights.reshape(-1, 2)
    shares = np.maximum(shares / np.maximum(shares.max(1, keepdims=True), 1e-300), LEAST_SHARE)
    columns, found = values.shape[1], []
    for rows in _runs(values):
        weights = shares[rows.start // 2 : rows.stop // 2].astype(np.float32).repeat(columns, 0)
        found.append(_nearest(_pairs(values[rows]), weights, table.astype(np.float32)))
    return np.concatenate(found).reshape(-1, columns)


def _runs(values: np.ndarray) -> Iterator[slice]:
    step = 2 * max(1, _POINTS // values.shape[1])
    return (slice(start, start + step) for start in range(0, len(values), step))


def _pairs(rows: np.ndarray) -> np.ndarray:
    return np.stack([rows[0::2].ravel(), rows[1::2].ravel()], axis=1)


def _nearest(points: np.ndarray, weights: np.ndarray, table: np.ndarray) -> np.ndarray:
    """A distance, less the part that all entries share, is a product of two short vectors."""
    own, theirs = np.hstack([weights * points, weights]), np.vstack([-2 * table, table**2])
    codes, step = np.empty(len(points), np.uint8), _SCORES // table.shape[1]
    for start in range(0, len(points), step):
        codes[start : start + step] = (own[start : start + step] @ theirs).argmin(axis=1)
    return codes


def _binned(values: np.ndarray, importance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the pairs in each bin that has any, as [bins, 2], and their importance."""
    squares = sum(np.square(values[rows], dtype=np.float64).sum() for rows in _runs(values))
    unit = np.float32(max(np.sqrt(squares / values.size), 1e-30))
    floor = 1e-6 * importance.mean(dtype=np.float64) or 1.0
    sums = np.zeros((3, _BINS**2))
    for rows in _runs(values):
        points, own = _pairs(values[rows]), importance[rows]
        mass = np.add(own[0::2], own[1::2], dtype=np.float64).ravel() + floor
        places = (np.arcsinh(points / unit) * (_BINS / 2 / _REACH) + _BINS / 2).clip(0, _BINS - 1)
        places = places.astype(np.intp)
        bins = places[:, 0] * _BINS + places[:, 1]
        for total, terms in zip(sums, (mass, *(mass * own for own in points.T)), strict=True):
            total += np.bincount(bins, terms, _BINS**2)
    mass, *moments = sums[:, sums[0] > 0]
    return (np.stack(moments, axis=1) / mass[:, None]).astype(np.float32), mass / mass.sum()


def _spiral(points: np.ndarray, mass: np.ndarray, entries: int) -> np.ndarray:
    radii = np.hypot(*points.T.astype(np.float64))
    unit = np.sqrt(mass @ radii**2)
    edges = unit * np.sinh(np.linspace(0, np.arcsinh(radii.max() / unit), _RINGS + 1))
    shares = np.sqrt(np.histogram(radii, edges, weights=mass)[0].clip(0) * np.diff(edges**2))
    order, within = np.arange(entries), np.append(0, shares.cumsum() / shares.sum())
    radius = np.sqrt(np.interp((order + 0.5) / entries, within, edges**2))
    angle = order * _GOLDEN_ANGLE
    return (radius * np.stack([np.cos(angle), np.sin(angle)])).astype(np.float32)
