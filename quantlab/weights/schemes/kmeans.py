"""Fit tables by one-dimensional k-means, for all the groups of a matrix at once.

In one dimension a cluster is a run of the sorted values, and prefix sums give any run's squared
error at once. Dynamic programming then finds the best cuts (Wang and Song, "Ckmeans.1d.dp", 2011),
but is slow over every value. So it runs over a few dozen bins of about equal error, and then
again over ever closer places around the cuts that it chose.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from quantlab.weights.schemes.pruned import pruned_places
from quantlab.weights.schemes.rtn import widen

_BATCH = 2**20
"""Values whose groups are fitted together."""

_THREADS = min(4, os.cpu_count() or 1)
"""Batches that are fitted at once. Each takes about 60 MB."""

_SLAB = 2**16
"""Values that are given their codes at once, few enough to stay in the processor's cache."""

_LEAST_IMPORTANCE = 1e-6
"""As a share of a group's mean. A value that calibration never used still gets a near entry."""

_ZERO_IMPORTANCE = 1000
"""How many other values a pruned one counts for, so that the rest settle around an entry at 0."""

_REACHES = (1 / 4, 1 / 12, 1 / 48, 0)
"""How far each refinement may move a cut, as a share of the clusters beside it."""

_MOVES = np.arange(-4, 5)


def fit_tables(
    weight: np.ndarray, tables: int, entries: int, importance: np.ndarray | None = None
) -> np.ndarray:
    """Sorted float32 [tables, entries] that about minimize sum(importance * error**2).

    `importance` is finite, not negative, and broadcasts to `weight`. A group with no more
    distinct values than entries is held exactly. So are a pruned weight's zeros, if there are
    more than two entries.
    """
    zeros = pruned_places(weight) if entries > 2 else None
    if zeros is None:
        return _fit(weight, tables, entries, importance)
    mass = np.broadcast_to(np.float32(1) if importance is None else importance, weight.shape)
    mass = _normalized(mass.reshape(tables, -1)).reshape(weight.shape)
    mass[zeros] = _ZERO_IMPORTANCE
    found = _fit(weight, tables, entries, mass)
    pruned = np.flatnonzero(zeros.reshape(tables, -1).any(axis=1))
    found[pruned, np.abs(found[pruned]).argmin(axis=1)] = 0
    return np.sort(found, axis=1)


def _fit(
    weight: np.ndarray, tables: int, entries: int, importance: np.ndarray | None
) -> np.ndarray:
    rows, size = len(weight) // tables, weight.size // tables
    step = max(1, _BATCH // max(size, 2**12)) * rows

    def batch(start: int) -> np.ndarray:
        own = slice(start, start + step)
        given = None if importance is None else np.broadcast_to(importance, weight.shape)[own]
        values, mass = _sorted_groups(weight[own].reshape(-1, size), given)
        is_few = np.count_nonzero(values[:, 1:] != values[:, :-1], axis=1) < entries
        found = np.empty((len(values), entries), np.float32)
        if not is_few.all():
            found[:] = _centres(_Runs(values, mass), entries)
        for group in np.flatnonzero(is_few):
            distinct = np.unique(values[group])
            found[group] = distinct.take(np.arange(entries), mode="clip")
        return found

    # A group that is larger than a batch takes too much memory to share it with others.
    with ThreadPoolExecutor(_THREADS if size <= _BATCH else 1) as pool:
        return np.concatenate(list(pool.map(batch, range(0, len(weight), step))))


def nearest_codes(weight: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """Each value's nearest entry in its table, as uint8. Tables need not be sorted."""
    order = tables.argsort(axis=1, kind="stable")
    levels = np.take_along_axis(tables, order, axis=1).astype(np.float64)
    middles = (levels[:, 1:] + levels[:, :-1]) / 2
    edges = middles.astype(np.float32)
    np.nextafter(edges, -np.inf, out=edges, where=edges > middles)
    groups = weight.reshape(len(tables), -1)
    codes = np.zeros(groups.shape, np.uint8)
    step = max(1, _SLAB // groups.shape[1])
    for first in range(0, len(groups), step):
        rows = slice(first, first + step)
        is_sorted = (order[rows] == np.arange(order.shape[1])).all()
        for start in range(0, groups.shape[1], _SLAB):
            part = rows, slice(start, start + _SLAB)
            values, ranks = widen(groups[part]), codes[part]
            for edge in edges[rows].T:
                ranks += (values > edge[:, None]).view(np.uint8)
            if not is_sorted:
                ranks[:] = np.take_along_axis(order[rows], ranks, axis=1)
    return codes.reshape(weight.shape)


def _sorted_groups(
    groups: np.ndarray, importance: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Sorted float32 [groups, values], and what each value weighs."""
    mass = None if importance is None else _normalized(importance.reshape(groups.shape))
    if groups.dtype == np.float16 and groups.shape[1] >= _BATCH:
        return _histogram(groups[0], None if mass is None else mass[0])
    if mass is None:
        return np.sort(widen(groups), axis=1), None
    # With a value in its upper half, a float64 sorts as that value does, and carries the lower half
    # along. That is several times as fast as `argsort`.
    pairs = np.stack([mass, widen(groups)], axis=2)
    pairs.view(np.float64).sort(axis=1)
    return np.ascontiguousarray(pairs[..., 1]), pairs[..., 0]


def _normalized(importance: np.ndarray) -> np.ndarray:
    mean = importance.mean(axis=1, keepdims=True, dtype=np.float64)
    mass = np.empty(importance.shape, np.float32)
    np.divide(importance, np.where(mean > 0, mean, 1), out=mass, casting="same_kind")
    return np.maximum(mass, _LEAST_IMPORTANCE, out=mass)


def _histogram(group: np.ndarray, mass: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """A large fp16 group as its distinct values, of which there are few."""
    totals = np.zeros(2**16)
    for start in range(0, group.size, _BATCH):
        part = slice(start, start + _BATCH)
        shares = None if mass is None else mass[part]
        totals += np.bincount(group[part].view(np.uint16), shares, totals.size)
    present = np.flatnonzero(totals)
    values = widen(present.astype(np.uint16).view(np.float16))
    order = values.argsort(kind="stable")
    return values[None, order], totals[present][None, order]


class _Runs:
    """The means and errors of runs of sorted values. Places are [groups, ...]; a run goes from
    `start` up to, but not including, `stop`."""

    def __init__(self, values: np.ndarray, mass: np.ndarray | None) -> None:
        self.groups, self.size = values.shape
        self._values = values
        # Sums run outwards from the median, so that no outlier swamps the digits of the rest.
        middle = self.size // 2
        self._median = values[:, middle : middle + 1].astype(np.float64)
        # Each term is written where its sum will be: those below the median negated, and all
        # those above it one place on.
        sums = np.empty((2 if mass is None else 3, self.groups, self.size + 1))
        sums[..., middle] = 0
        for sign, source, target in (
            (-1, slice(middle), slice(middle)),
            (1, slice(middle, None), slice(middle + 1, None)),
        ):
            terms = sums[..., target]
            centred = np.subtract(values[:, source], self._median, out=terms[1])
            weights = sign if mass is None else np.multiply(mass[:, source], sign, out=terms[2])
            np.multiply(centred, weights, out=terms[0])
            centred *= terms[0]
            outwards = terms[..., ::sign]
            np.cumsum(outwards, axis=2, out=outwards)
        self._first, self._second = sums[:2]
        self._mass = None if mass is None else sums[2]

    def sums(self, places: np.ndarray) -> np.ndarray:
        """The prefix sums of mass, and of the first and second moments: [3, *places.shape]."""
        starts = np.arange(self.groups) * (self.size + 1)
        flat = places + starts.reshape(-1, *[1] * (places.ndim - 1))
        mass = places if self._mass is None else self._mass.take(flat)
        return np.stack([mass, self._first.take(flat), self._second.take(flat)])

    def value(self, places: np.ndarray) -> np.ndarray:
        starts = np.arange(self.groups)[:, None] * self.size
        return self._values.take(places + starts, mode="clip")

    def ends(self, start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value of each run; of an empty one, the next value."""
        first = np.minimum(start, self.size - 1)
        return self.value(first), self.value(np.maximum(stop - 1, first))

    def mean(self, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        mass, first, _ = self.sums(stop) - self.sums(start)
        mean = first / np.where(mass > 0, mass, 1) + self._median
        return mean.clip(*self.ends(start, stop)).astype(np.float32)

    def count_up_to(self, limits: np.ndarray) -> np.ndarray:
        pairs = zip(self._values, limits, strict=True)
        return np.array([values.searchsorted(limit, "right") for values, limit in pairs])


def _error(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The squared error about the mean, between two sets of prefix sums."""
    mass, first = after[0] - before[0], after[1] - before[1]
    first *= first
    first /= np.maximum(mass, _LEAST_IMPORTANCE / 2, out=mass)
    return np.subtract(after[2] - before[2], first, out=first)


def _centres(runs: _Runs, entries: int) -> np.ndarray:
    bins = max(64, 3 * entries)
    edges = _bin_edges(runs, bins)
    # Few clusters span many bins. A limit saves work, and is raised until none is held back by it.
    span = min(bins, max(16, 4 * bins // entries))
    while True:
        chosen = _best_edges(runs, edges, entries, span)
        cuts = np.take_along_axis(edges, chosen, axis=1)
        if span == bins or not ((np.diff(chosen) == span) & (cuts[:, 1:] > 0)).any():
            break
        span = min(bins, 2 * span)
    for reach in _REACHES:
        cuts = _refined(runs, cuts, reach)
    return runs.mean(cuts[:, :-1], cuts[:, 1:])


def _bin_edges(runs: _Runs, bins: int) -> np.ndarray:
    """[groups, bins + 1] places, from splitting the bins of most error at their means. Where
    there is nothing left to split, the spare edges lie at 0."""
    edges = np.tile([0, runs.size], (runs.groups, 1))
    while (count := edges.shape[1] - 1) < bins:
        sums = runs.sums(edges)
        low, high = runs.ends(edges[:, :-1], edges[:, 1:])
        errors = np.where(low < high, _error(sums[..., :-1], sums[..., 1:]), -np.inf)
        worst = errors.argsort(axis=1, kind="stable")[:, -min(count // 2 + 1, bins - count) :]
        start, stop = (np.take_along_axis(edges, worst + side, axis=1) for side in (0, 1))
        low, high = runs.ends(start, stop)
        splits = runs.count_up_to(np.minimum(runs.mean(start, stop), np.nextafter(high, low)))
        edges = np.sort(np.hstack([edges, np.where(low < high, splits, 0)]), axis=1)
    return edges


def _best_edges(runs: _Runs, edges: np.ndarray, entries: int, span: int) -> np.ndarray:
    """Which [groups, entries + 1] edges give least error, with up to `span` bins in a cluster."""
    groups, count = edges.shape
    # costs[group, i, j] is the error of the bins from edge j - span + i to edge j.
    sums = runs.sums(np.pad(edges, ((0, 0), (span, 0))))
    starts = sliding_window_view(sums, count, axis=2)
    costs = _error(starts[:, :, :span], starts[:, :, span:])
    # Scaled to a group's whole error, they fit float32, which is twice as fast.
    costs /= np.maximum(_error(sums[..., :1], sums[..., -1:]), 1e-300)[..., None]
    costs = costs.astype(np.float32)
    best = np.full((entries + 1, groups, span + count), np.inf, np.float32)
    best[0, :, span:][edges == 0] = 0
    earlier = sliding_window_view(best, count, axis=2)[:, :, :span]
    totals = np.empty_like(costs)
    for used in range(entries):
        np.add(earlier[used], costs, out=totals).min(axis=1, out=best[used + 1, :, span:])
    group, chosen = np.arange(groups), [np.full(groups, count - 1)]
    for used in reversed(range(entries)):
        stop = chosen[-1]
        steps = (earlier[used][group, :, stop] + costs[group, :, stop]).argmin(axis=1)
        chosen.append(stop - span + steps)
    return np.stack(chosen[::-1], axis=1)


def _refined(runs: _Runs, cuts: np.ndarray, reach: float) -> np.ndarray:
    """The best cuts among a few places around each of these, which are themselves among them."""
    sizes = np.diff(cuts, axis=1)
    steps = np.maximum(np.sqrt(sizes[:, 1:] * sizes[:, :-1]) * (reach / _MOVES[-1]), 1)
    moves = np.rint(np.pad(steps, ((0, 0), (1, 1)))[..., None] * _MOVES).astype(np.intp)
    places = (cuts[..., None] + moves).clip(0, runs.size)
    # With groups on the last axis, NumPy's inner loops are long: [cut, from, to, group].
    sums = np.ascontiguousarray(np.moveaxis(runs.sums(places), 1, -1))
    places = np.moveaxis(places, 0, -1)
    totals = _error(sums[:, :-1, :, None], sums[:, 1:, None])
    totals[places[:-1, :, None] > places[1:, None]] = np.inf
    for cut in range(1, len(totals)):
        totals[cut] += totals[cut - 1].min(axis=0)[:, None]
    group, move = np.arange(runs.groups), np.zeros(runs.groups, np.intp)
    refined = cuts.copy()
    for cut in reversed(range(len(totals))):
        move = totals[cut][:, move, group].argmin(axis=0)
        refined[:, cut] = places[cut, move, group]
    return refined
