"""95% intervals by resampling whole samples, since the values within one are not independent."""

from collections.abc import Callable, Sequence

import numpy as np

RESAMPLES = 2000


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
        # One fixed seed makes an interval depend on the samples alone.
        generator = np.random.default_rng(0)
        draws = (generator.integers(len(table), size=len(table)) for _ in range(RESAMPLES))
        means = np.stack([table[draw].mean(axis=0) for draw in draws])
        low, high = np.quantile(statistic(means), [0.025, 0.975]).tolist()
    return {name: float(statistic(table.mean(axis=0))), f"{name}_low": low, f"{name}_high": high}
