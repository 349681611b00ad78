"""A variable's histogram, and the range in it that costs least.

Bins are those of a float with four bits of mantissa, so one pass needs no range beforehand. Each
value counts by its squared gradient, so a cost is an estimate of the task's loss.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlab.mil.dtypes import DType
from quantlab.mil.pairs import Pair
from quantlab.runtime.store import kept

_BINS, _SHIFT = 1024, 19
_FIRST_BIN = (127 - 30) << 4
_BOUNDS = ((np.arange(_BINS + 1, dtype=np.int32) + _FIRST_BIN) << _SHIFT).view(np.float32)
_EDGES = _BOUNDS[:-1].astype(float)
_CENTRES = (_EDGES + _BOUNDS[1:]) / 2

_LEAST_WEIGHT = 0.1
"""Of the mean. A gradient says little of a large change, so no value may be clipped for nothing."""

_NORMAL = {-2.857: 0.0113, -1.356: 0.222, 0.0: 0.5334, 1.356: 0.222, 2.857: 0.0113}
"""Points and weights that stand for a normal distribution."""

_TRIED = 2 ** (np.arange(-144, 33) / 16)
"""Ranges, as multiples of the largest value."""

_CHUNK = 2**20


def _table() -> np.ndarray:
    return np.zeros((2, _BINS))


@dataclass
class Histogram:
    """`low` and `high` are of all values. The tables, for positive and then negative values, are
    of those with a gradient: their `counts`, their squared gradients, and the squared change of the
    probe that `clipping` at each bin makes. `reaches` has each call's largest, in octaves."""

    low: float = 0.0
    high: float = 0.0
    counts: np.ndarray = field(default_factory=_table)
    squares: np.ndarray = field(default_factory=_table)
    clipping: np.ndarray = field(default_factory=_table)
    reaches: list[float] = field(default_factory=list)

    @classmethod
    def joined(cls, parts: Sequence["Histogram"]) -> "Histogram":
        tables = (np.sum([vars(h)[n] for h in parts], 0) for n in ("counts", "squares", "clipping"))
        counts, squares, clipping = tables
        reaches = max(parts, key=lambda h: max(h.reaches, default=-math.inf)).reaches
        low, high = min(h.low for h in parts), max(h.high for h in parts)
        return cls(low, high, counts, squares, clipping, reaches)

    @property
    def spread(self) -> float:
        """In octaves, how much larger or smaller new data may be than a call that was seen. This
        is Silverman's bandwidth, which narrows as there are more calls."""
        count = len(self.reaches)
        return 1.06 * float(np.std(self.reaches, ddof=1)) * count**-0.2 if count > 1 else 0.5

    @property
    def has_costs(self) -> bool:
        return bool(0 < self.squares.sum() < math.inf)

    def see_extremes(self, _: Mapping[str, Any], values: Tensor) -> None:
        if values.numel():
            low, high = (float(end) for end in values.detach().aminmax())
            self.low = min(self.low, low)
            self.high = math.inf if math.isnan(high) else max(self.high, high)

    def see(self, arguments: Mapping[str, Any], values: Tensor) -> None:
        self.see_extremes(arguments, values)
        held = kept(values.detach())
        values.requires_grad_().register_hook(lambda gradient: self.add(held, gradient))

    def add(self, values: Tensor, gradient: Tensor) -> None:
        sums = torch.zeros(3, 2 * _BINS, dtype=torch.float64)
        for x, g in zip(*(t.flatten().split(_CHUNK) for t in (values, gradient)), strict=True):
            bits, g = x.cpu().float().view(torch.int32), g.cpu().double()
            bins = (((bits & 0x7FFFFFFF) >> _SHIFT) - _FIRST_BIN).clamp_(0, _BINS - 1)
            bins = bins.add_(bits < 0, alpha=_BINS).long()
            for total, terms in zip(sums, ((g != 0).double(), g * g, g), strict=True):
                total += torch.bincount(bins, terms, 2 * _BINS)
        counts, squares, slopes = sums.view(3, 2, _BINS).numpy()
        if len(filled := np.flatnonzero(counts.sum(0)[1:])):
            self.reaches.append(math.log2(_CENTRES[filled[-1] + 1]))
        self.counts += counts
        self.squares += squares
        # Clipped values all move one way, so their effects add up before they are squared.
        self.clipping += (_above(slopes * _CENTRES) - _EDGES * _above(slopes)) ** 2


def plain_pair(histogram: Histogram, scheme: str, dtype: DType) -> Pair:
    """From the minimum and the maximum."""
    return _pair(histogram.high, -histogram.low, scheme, dtype)


def best_pair(histogram: Histogram, scheme: str, dtype: DType) -> Pair:
    if not histogram.has_costs:
        return plain_pair(histogram, scheme, dtype)
    tops = [
        _BOUNDS[np.flatnonzero(side)[-1] + 1] if side[1:].any() else 0 for side in histogram.counts
    ]
    if not any(tops):
        return plain_pair(histogram, scheme, dtype)
    if scheme == "int8":
        up = down = max(tops) * _TRIED
    else:
        up, down = (grid.ravel() for grid in np.meshgrid(*np.outer(tops, _TRIED)))
    steps = _usable((up + down) / (254 if scheme == "int8" else 255), dtype)
    best = int(np.argmin(_costs(histogram, up, down, steps)))
    return _pair(up[best], down[best], scheme, dtype)


def cost(histogram: Histogram, pair: Pair) -> float:
    """The estimated loss that a pair adds, summed over the samples."""
    if not histogram.has_costs:
        return 0.0
    zero, step = 128 if pair.zero_point is None else pair.zero_point, np.array([pair.scale])
    return float(_costs(histogram, (255 - zero) * step, zero * step, step)[0])


def _costs(histogram: Histogram, up: np.ndarray, down: np.ndarray, steps: np.ndarray) -> np.ndarray:
    mean = histogram.squares.sum() / histogram.counts.sum()
    weights = histogram.squares + _LEAST_WEIGHT * mean * histogram.counts
    apart = _above(weights * _CENTRES**2) - 2 * _EDGES * _above(weights * _CENTRES)
    clipping = np.maximum(apart + _EDGES**2 * _above(weights), histogram.clipping)
    growths = [(2 ** (point * histogram.spread), share) for point, share in _NORMAL.items()]
    clipped = sum(
        share * factor**2 * np.interp(reach / factor, _EDGES, side)
        for reach, side in zip((up, down), clipping, strict=True)
        for factor, share in growths
    )
    # A value that is far smaller than a step loses no more than itself.
    both, first = weights.sum(0), np.searchsorted(_CENTRES, steps / 12**0.5)
    lost = np.append(0, np.cumsum(both * _CENTRES**2))[first]
    return clipped + lost + np.append(_above(both), 0)[first] * steps**2 / 12


def _above(table: np.ndarray) -> np.ndarray:
    """For each bin, the sum from it upwards."""
    return np.cumsum(table[..., ::-1], -1)[..., ::-1]


def _pair(up: float, down: float, scheme: str, dtype: DType) -> Pair:
    if scheme == "int8":
        return Pair(float(_usable(max(up, down) / 127, dtype)))
    scale = float(_usable((up + down) / 255, dtype))
    return Pair(scale, min(round(down / scale), 255))


def _usable(scale: Any, dtype: DType) -> np.ndarray:
    """As it is stored: not so small that a device may flush it to zero, nor int8 overflow."""
    limits = np.finfo(np.dtype(dtype.numpy).name)
    clipped = np.clip(scale, float(limits.tiny), float(limits.max) / 128)
    return clipped.astype(dtype.numpy).astype(float)
