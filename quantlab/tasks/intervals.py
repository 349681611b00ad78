"""95% intervals by resampling whole samples, since the values within one are not independent."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

RESAMPLES = 2000
_INDICES_AT_ONCE = 2**20


def with_interval(
    name: str,
    rows: Sequence[float] | Sequence[Sequence[float]],
    statistic: Callable[[np.ndarray], np.ndarray] = lambda mean: mean[..., 0],
) -> dict[str, float | None]:
    """`statistic` of the rows' mean, and its percentile bootstrap interval.

    `statistic` takes means of shape [..., values]. One sample has no interval.
    """
    table = np.asarray(rows, np.float64).reshape(len(rows), -1)
    low = high = None
    if len(table) > 1:
        means = np.concatenate([table[block].mean(axis=1) for block in resamples(len(table))])
        low, high = np.quantile(statistic(means), [0.025, 0.975]).tolist()
    return {name: float(statistic(table.mean(axis=0))), f"{name}_low": low, f"{name}_high": high}


def resamples(count: int) -> Iterator[np.ndarray]:
    """The indices of `RESAMPLES` resamples of `count` samples, in blocks of [resamples, count]."""
    # One fixed seed makes an interval depend on the samples alone.
    generator = np.random.default_rng(0)
    step = max(_INDICES_AT_ONCE // count, 1)
    for start in range(0, RESAMPLES, step):
        yield generator.integers(count, size=(min(step, RESAMPLES - start), count))
