import numpy as np
import pytest
from scipy import stats

from quantlab.tasks.intervals import RESAMPLES, with_interval


def total(mean):
    return mean.sum(axis=-1)


@pytest.mark.parametrize("values", [1, 2])
@pytest.mark.parametrize("samples", [2, 3, 16, 161, 1379])
def test_resampling_in_blocks_equals_resampling_one_at_a_time(samples, values):
    table = np.random.default_rng(samples).lognormal(size=(samples, values))
    generator = np.random.default_rng(0)
    totals = [
        total(table[generator.integers(samples, size=samples)].mean(axis=0))
        for _ in range(RESAMPLES)
    ]
    found = with_interval("x", table.tolist(), total)
    assert [found["x_low"], found["x_high"]] == np.quantile(totals, [0.025, 0.975]).tolist()


def test_an_interval_agrees_with_scipys():
    losses = np.random.default_rng(1).lognormal(size=200)
    low, high = stats.bootstrap([losses], np.mean, method="percentile", rng=2).confidence_interval
    found = with_interval("x", losses.tolist())
    assert [found["x_low"], found["x_high"]] == pytest.approx([low, high], abs=0.05 * (high - low))


def test_one_sample_has_no_interval():
    assert with_interval("x", [3.0]) == {"x": 3.0, "x_low": None, "x_high": None}
