"""95% bootstrap intervals. They resample whole samples, whose own values are not independent."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

RESAMPLES = 2000
_INDICES_AT_ONCE = 2**20

Statistic = Callable[[np.ndarray], np.ndarray]


def with_interval(
    name: str,
    rows: Sequence[float] | Sequence[Sequence[float]],
    statistic: Statistic = lambda mean: mean[..., 0],
) -> dict[str, Any]:
    """`statistic` of the rows' mean, which it takes as [..., values], with its interval."""
    table = np.asarray(rows, np.float64).reshape(len(rows), -1)
    return bootstrapped(name, len(table), lambda chosen: statistic(table[chosen].mean(axis=-2)))


def with_change(
    name: str, ours: Sequence[float], theirs: Sequence[float] | None = None
) -> dict[str, Any]:
    """The mean of `ours`, and its paired difference from the float model's, if that is given."""
    changes = (
        {}
        if theirs is None
        else with_interval(f"{name}_change", np.subtract(ours, theirs).tolist())
    )
    return with_interval(name, ours) | changes


def per_token(name: str, means: Sequence[float], counts: Sequence[int]) -> dict[str, Any]:
    """The exponential of a mean over all tokens, from each sample's mean and count of tokens."""
    return with_interval(name, np.c_[np.multiply(counts, means), counts].tolist(), _exp_of_ratio)


def _exp_of_ratio(mean: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(mean[..., 0] / mean[..., 1], 700.0))


def bootstrapped(name: str, count: int, statistic: Statistic) -> dict[str, Any]:
    """`statistic` takes indices of samples, as [..., count]. One sample has no interval."""
    from scipy.stats import bootstrap  # It is slow to import, and only scoring needs it.

    indices, low, high = np.arange(count), None, None
    if count > 1:
        # SciPy gives no interval, and warns, if any resample is NaN. Here those are left out.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            drawn = bootstrap(
                [indices],
                lambda chosen, axis: statistic(chosen),
                n_resamples=RESAMPLES,
                batch=max(_INDICES_AT_ONCE // count, 1),
                method="percentile",
                rng=np.random.default_rng(0),
            ).bootstrap_distribution
        low, high = np.nanquantile(drawn, [0.025, 0.975]).tolist()
    return {name: float(statistic(indices)), f"{name}_low": low, f"{name}_high": high}
