"""95% intervals by resampling whole samples, since the values within one are not independent."""

from collections.abc import Callable, Sequence

import numpy as np

RESAMPLES = 2000
_VALUES_AT_ONCE = 1 << 20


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
        low, high = np.quantile(statistic(_resampled_means(table)), [0.025, 0.975]).tolist()
    return {name: float(statistic(table.mean(axis=0))), f"{name}_low": low, f"{name}_high": high}


def _resampled_means(table: np.ndarray) -> np.ndarray:
    # One fixed seed makes an interval depend on the samples alone.
    generator = np.random.default_rng(0)
    step = max(_VALUES_AT_ONCE // table.size, 1)
    counts = (min(step, RESAMPLES - start) for start in range(0, RESAMPLES, step))
    draws = (generator.integers(len(table), size=(count, len(table))) for count in counts)
    return np.concatenate([table[draw].mean(axis=1) for draw in draws])
