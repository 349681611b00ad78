"""Telling, from its values, a table that a formula made from a weight that training made.

Training leaves noise in every row and column. Each test looks for a structure that noise would
break, in a few lines of the matrix, so that a large weight is all but unread.
"""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

SINUSOIDS = "a Fourier basis or a table of sinusoids"

_LINES, _GLANCE = 16, 128
_MISFITS = 2
"""Lines that may fail a test, such as a table's padding row."""

_SHORTEST_WAVE, _LONGEST_WAVE = 24, 1024
_NOISE_FLOOR = 5e-5
"""Of a wave's mean power. Rounding to bfloat16 or int8 stays below it, and training does not."""

_SLOWEST_TONE = 0.15
"""In radians a step. Learned positions can be smooth too, but they are slower than this."""

_MOST_MAGNITUDES = 64
_LARGEST_BASIS = 2**24

_window = cache(np.blackman)


def analytic_kind(values: np.ndarray, is_depthwise: bool) -> str | None:
    """What sort of fixed table this is, in words. None if it may have been learned."""
    for matrix in _matrices(values):
        for lines in (matrix, matrix.T):
            if _is_plainly_noise(lines) or len(sample := _sample(lines)) <= _MISFITS:
                continue
            if _mostly(_is_one_bump, sample) or _is_selection(sample):
                return "a filter bank or a selection matrix"
            if _are_tones(sample):
                return SINUSOIDS
            if _is_plain_basis(sample) and lines.size <= _LARGEST_BASIS and _is_plain_basis(lines):
                return "an orthogonal transform"
    if is_depthwise and len(values) > _LINES and values[0].min() < values[0].max():
        return "one filter for all channels" if _is_repeated(values) else None
    return None


def _matrices(values: np.ndarray) -> Iterator[np.ndarray]:
    """The values cut after their first axis, and before their last."""
    values = values.squeeze()
    if values.ndim > 1:
        yield values.reshape(len(values), -1)
    if values.ndim > 2 and values.shape[-1] >= _SHORTEST_WAVE:
        yield values.reshape(-1, values.shape[-1])


def _is_plainly_noise(lines: np.ndarray) -> bool:
    """A glance that settles most weights: stretches of three lines are of both signs, of many
    magnitudes, and far from smooth or periodic."""
    start = max(0, lines.shape[1] - _GLANCE) // 2
    chosen = [len(lines) * fifth // 5 for fifth in (1, 2, 4)]
    block = lines[chosen, start : start + _GLANCE].astype(np.float64)
    if not np.isfinite(block).all() or not block.all() or block.min(axis=1).max() > 0:
        return False
    magnitudes = np.count_nonzero(np.diff(np.sort(np.abs(block))), axis=1)
    power = np.sort(np.abs(np.fft.rfft(block * _window(block.shape[1]))) ** 2)
    is_broad = power[:, power.shape[1] // 3] > 100 * _NOISE_FLOOR * power.mean(axis=1)
    return bool(is_broad.all() and magnitudes.min() > min(_MOST_MAGNITUDES, block.shape[1] / 2))


def _sample(lines: np.ndarray) -> np.ndarray:
    """A few lines from all over, scaled to 1 at most. Blank ones are left out."""
    chosen = np.unique(np.linspace(0, len(lines) - 1, _LINES).astype(int))
    # The columns of a long table are cut short, as they would touch every page of it.
    sample = lines[chosen, : 4 * _LONGEST_WAVE if lines.strides[0] < lines.strides[1] else None]
    peaks = np.abs(sample := sample.astype(np.float32)).max(axis=1)
    if not 0 < peaks.max() < np.inf:
        return sample[:0]
    return sample[peaks > 1e-6 * peaks.max()] / peaks.max()


def _mostly(test: Callable[[np.ndarray], bool], sample: np.ndarray) -> bool:
    misfits = 0
    for line in sample:
        misfits += not test(line)
        if misfits > _MISFITS * len(sample) / _LINES:
            return False
    return True


def _is_one_bump(line: np.ndarray) -> bool:
    """Whether it rises to one peak, falls, and is all but zero for a quarter of its length."""
    if line.min() < 0 or (line < line.max() / 100).mean() < 1 / 4:
        return False
    steps, peak = np.diff(line), line.argmax()
    return bool((steps[:peak] >= 0).all() and (steps[peak:] <= 0).all())


def _is_selection(sample: np.ndarray) -> bool:
    return bool(sample.min() == 0 and ((sample == 0) | (sample == 1)).all())


def _are_tones(sample: np.ndarray) -> bool:
    """Whether each line's spectrum is empty but for a band, and some band is a clear tone."""
    return _mostly(_is_noiseless, sample) and any(map(_is_tone, sample))


def _spectrum(line: np.ndarray) -> np.ndarray:
    """The power of the middle of a line, less its padding. Empty if too little is left."""
    nonzero = np.flatnonzero(line)
    line = line[nonzero[0] : nonzero[-1] + 1]
    line = line[max(0, len(line) - _LONGEST_WAVE) // 2 :][:_LONGEST_WAVE]
    if len(line) < _SHORTEST_WAVE:
        return line[:0]
    return np.abs(np.fft.rfft(line * _window(len(line)))) ** 2


def _is_noiseless(line: np.ndarray) -> bool:
    power = np.sort(_spectrum(line))
    return bool(power.size and power[len(power) // 3] < _NOISE_FLOOR * power.mean())


def _is_tone(line: np.ndarray) -> bool:
    if not (power := _spectrum(line)).any():
        return False
    radians = np.linspace(0, np.pi, len(power))
    centre = np.average(radians, weights=power)
    spread = np.sqrt(np.average((radians - centre) ** 2, weights=power))
    return bool(centre > max(_SLOWEST_TONE, 3 * spread))


def _is_plain_basis(lines: np.ndarray) -> bool:
    """Orthogonal lines of a few magnitudes, as in a Hadamard or Haar matrix. A random rotation has
    many magnitudes, and a ternary weight is not orthogonal."""
    if len(lines) > lines.shape[1] or len(np.unique(np.abs(lines[0]))) > _MOST_MAGNITUDES:
        return False
    lines = lines.astype(np.float32)
    if len(np.unique(np.abs(lines))) > _MOST_MAGNITUDES:
        return False
    products = lines @ lines.T
    squares = products.diagonal().copy()
    np.fill_diagonal(products, 0)
    return bool((np.abs(products) < 1e-3 * np.sqrt(squares * squares[:, None])).all())


def _is_repeated(kernels: np.ndarray) -> bool:
    return bool((kernels[1] == kernels[0]).all() and (kernels == kernels[0]).all())
