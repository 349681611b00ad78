"""Find the evenly spaced levels that a weight already lies on, as it does after quantization-aware
training or an earlier quantization. Rounding would lay other levels over them.

A group's farthest value is a whole number of steps from zero or, with a float offset, from its
least value. Each such number is tried on a few values. Those that pass are tried on the whole
group, and the scale is then fitted by least squares.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from quantlab.mil.constexpr import constexpr_blockwise_shift_scale
from quantlab.weights.schemes.rtn import widen

if TYPE_CHECKING:
    from quantlab.weights.schemes.affine import Affine

Arrays = tuple[np.ndarray, ...]
"""Codes, scales and zero points."""

_PROBED = np.arange(12)[:, None]
"""Groups that decide whether a weight is searched. An ordinary weight costs only this look."""

_MOST_ELSEWHERE = 1 / 4
"""The share of a weight's energy that may lie off its levels. Past it, calibration gains more."""

_WITNESSES = 8
_CHUNK = 2**20


def seems_on_lattice(matrix: np.ndarray, scheme: "Affine", blocks: int) -> bool:
    """Whether most of a few groups lie on as many even levels as the scheme has."""
    width = matrix.shape[1] // blocks
    if width < scheme.bits * (1 + scheme.float_offset):  # So few values fit some levels by chance.
        return False
    rows, first = (
        (2 * _PROBED + 1) * len(matrix) // (2 * len(_PROBED)),
        _PROBED * 7 % blocks * width,
    )
    values = widen(matrix[rows, first + np.arange(min(width, 128))])
    # Whole rows may have been pruned, and zeros lie on any levels.
    if not values.any(axis=1).all() and (live := np.flatnonzero(matrix.any(axis=1))).size:
        rows = live[rows * len(live) // len(matrix)]
        values = widen(matrix[rows, first + np.arange(width)])
    values = values[values.any(axis=1)]
    # The quickest sign of an ordinary weight: values that differ, but by far less than a step.
    ordered = np.sort(values, axis=1) / 2
    gaps, span = ordered[:, 1:] - ordered[:, :-1], ordered[:, -1:] - ordered[:, :1]
    is_crowded = (span * 2**-13 < gaps) & (gaps < span * 2 ** (-1 - scheme.bits))
    if 2 * np.count_nonzero(is_crowded.any(axis=1)) >= len(values):
        return False
    fits = np.zeros(len(values), bool)
    for groups, _ in _lattices(values, scheme, fits):
        fits[groups] = True
    return 2 * fits.sum() > len(fits)


def move_onto_lattice(
    matrix: np.ndarray, scheme: "Affine", arrays: Arrays, negative_scales: bool
) -> bool:
    """Overwrite the rounded `arrays` in each group whose own levels the scheme can store more
    closely. Returns whether those are all, or nearly all, of the weight."""
    blocks, total, elsewhere = arrays[1].shape[1], 0.0, 0.0
    step = max(1, _CHUNK // max(matrix.shape[1], blocks * 2**scheme.bits))
    for start in range(0, len(matrix), step):
        rows = slice(start, start + step)
        values = widen(matrix[rows]).reshape(-1, matrix.shape[1] // blocks)
        best = tuple(array[rows].reshape(len(values), -1) for array in arrays)
        least = _errors(values, *best)
        is_exact = least == 0
        held = is_exact.copy()
        for groups, steps in _lattices(values, scheme, is_exact):
            for own, tried in _encodings(values[groups], steps, scheme, best, negative_scales):
                if not (is_open := least[groups[own]] > 0).any():
                    break
                at, found = groups[own][is_open], tuple(array[is_open] for array in tried)
                errors = _errors(values[at], *found)
                is_close = errors <= values.shape[1] * np.square(found[1][:, 0] / 8, dtype=float)
                is_better = is_close & (errors < least[at])
                held[at[is_close]], least[at[is_better]] = True, errors[is_better]
                for old, new in zip(best, found, strict=True):
                    old[at[is_better]] = new[is_better]
            is_exact |= least == 0
        energy = np.square(values, dtype=np.float64).sum(axis=1)
        total, elsewhere = total + energy.sum(), elsewhere + energy[~held].sum()
    return bool(elsewhere <= _MOST_ELSEWHERE * total)


def _lattices(values: np.ndarray, scheme: "Affine", is_done: np.ndarray) -> Iterator[Arrays]:
    """Some of the groups [groups, width], and each of their values as whole steps. A group comes
    once for each spacing that fits it, widest first, until the caller marks it in `is_done`."""
    reach = 2 ** (scheme.bits - 1) if scheme.symmetric else 2**scheme.bits - 1
    counts = np.arange(1, reach + 1, dtype=np.float32)
    # Up to 4 bits, the values may have been kept in bfloat16. Finer levels need fp16 at least.
    slack = counts * np.where(counts <= 16, np.float32(2**-7), np.float32(2**-10))
    shares, sizes = _shares(values, scheme)

    def fit(at: Any, tried: Any) -> np.ndarray:
        steps = shares[at] * counts[tried]
        allowed = np.minimum(sizes[at] * slack[tried], 0.25)
        return np.abs(steps - np.rint(steps)) <= allowed

    witnesses = np.argsort(shares[:, :128] == 0, axis=1, kind="stable")[:, :_WITNESSES].T
    groups = np.flatnonzero(~is_done)
    passed, tried = np.nonzero(fit((groups[:, None], witnesses[0, groups, None]), slice(None)))
    groups = groups[passed]
    for columns in witnesses[1:]:
        if len(groups):
            is_kept = fit((groups, columns[groups]), tried)
            groups, tried = groups[is_kept], tried[is_kept]
    while len(groups):
        is_first = np.diff(groups, prepend=-1) > 0
        at, own = groups[is_first], tried[is_first, None]
        if (fits := fit(at, own).all(axis=1)).any():
            yield at[fits], np.rint(shares[at[fits]] * counts[own[fits]])
        is_left = ~is_first & ~is_done[groups]
        groups, tried = groups[is_left], tried[is_left]


def _shares(values: np.ndarray, scheme: "Affine") -> Arrays:
    """Each value's distance from the origin, and the size that its rounding error goes with. Both
    are shares of its group's greatest distance."""
    sizes = np.abs(values) / 2
    peak = sizes.max(axis=1, keepdims=True)
    moved = values / 2
    if scheme.float_offset:
        moved, sizes = moved - moved.min(axis=1, keepdims=True), sizes + peak
        peak = moved.max(axis=1, keepdims=True)
    peak[peak == 0] = 1
    return moved / peak, sizes / peak


def _encodings(
    values: np.ndarray, steps: np.ndarray, scheme: "Affine", like: Arrays, negative_scales: bool
) -> Iterator[tuple[np.ndarray, Arrays]]:
    """Which groups the scheme's codes reach, and ways to store those, in the dtypes of `like`."""
    (lowest, highest), dtype = scheme.code_range, like[1].dtype
    values, steps = values.astype(np.float64), steps.astype(np.float64)
    low, high = steps.min(axis=1, keepdims=True), steps.max(axis=1, keepdims=True)
    shift = np.full_like(low, scheme.fixed_zero_point) if scheme.symmetric else -low.clip(max=0)
    if scheme.symmetric and negative_scales:
        steps = np.where((low + shift < lowest) | (high + shift > highest), -steps, steps)
    codes = steps + shift
    own = ((lowest <= codes) & (codes <= highest)).all(axis=1)
    # At the very end of the dtype's range, `kept_finite` could move a code by a whole step.
    own &= np.abs(values).max(axis=1) < 0.99 * float(np.finfo(dtype).max)
    if not own.any():
        return
    values, codes, shift = values[own], codes[own], shift[own]
    stored = codes.astype(like[0].dtype)
    for zero in _offsets(values, codes, dtype) if scheme.float_offset else [shift]:
        with np.errstate(all="ignore"):
            scales = _around(_slope(codes - zero, values), dtype)
        for scale in scales:
            yield own, (stored, scale, zero.astype(like[2].dtype))


@np.errstate(all="ignore")
def _offsets(values: np.ndarray, codes: np.ndarray, dtype: np.dtype) -> list[np.ndarray]:
    """Float offsets to try. Only a whole number decodes a group's zeros to zero."""
    code, value = (array.mean(axis=1, keepdims=True) for array in (codes, values))
    offset = code - value / _slope(codes - code, values)
    whole, has_zero = np.rint(offset), (values == 0).any(axis=1, keepdims=True)
    return [
        np.where(has_zero, whole, near).astype(dtype) for near in (whole, *_around(offset, dtype))
    ]


def _slope(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (np.vecdot(x, y) / np.vecdot(x, x))[:, None]


def _around(estimate: np.ndarray, dtype: np.dtype) -> list[np.ndarray]:
    """The nearest number in `dtype`, and those beside it."""
    nearest = estimate.astype(dtype)
    return [nearest, *(np.nextafter(nearest, dtype.type(end)) for end in (-np.inf, np.inf))]


@np.errstate(all="ignore")
def _errors(values: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
    """Each group's squared error, as Core ML decodes it."""
    decoded = widen(constexpr_blockwise_shift_scale(*arrays))
    return np.square(decoded - values, dtype=np.float64).sum(axis=1)
