import numpy as np
import pytest
from scipy import stats

from quantlab.tasks.intervals import RESAMPLES, with_interval
from quantlab.tasks.vectors import spearman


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


def test_an_interval_of_many_samples_is_the_normal_one():
    losses = np.random.default_rng(1).normal(size=400)
    low, high = stats.norm.interval(0.95, losses.mean(), stats.sem(losses))
    found = with_interval("x", losses.tolist())
    assert [found["x_low"], found["x_high"]] == pytest.approx([low, high], abs=0.05 * (high - low))


def test_resamples_that_have_no_correlation_are_left_out():
    scores, values = np.array([1, 1, 2, 3]), np.array([0.2, 0.1, 0.9, 0.5])
    resamples = np.random.default_rng(0).integers(4, size=(RESAMPLES, 4))
    varied = [chosen for chosen in resamples if np.ptp(scores[chosen])]
    distinct, which = np.unique(np.sort(varied), axis=0, return_inverse=True)
    drawn = np.array([stats.spearmanr(scores[c], values[c]).statistic for c in distinct])[which]
    found = spearman(scores, values, None)
    assert len(varied) < RESAMPLES
    assert [found["spearman_low"], found["spearman_high"]] == pytest.approx(
        np.quantile(drawn, [0.025, 0.975])
    )


def test_equal_correlations_of_different_rankings_differ_by_exactly_zero():
    scores = np.arange(23)
    for index in (5, 11, 20):
        swapped = np.r_[scores[:index], index + 1, index, scores[index + 2 :]]
        assert spearman(scores, swapped, np.r_[1, 0, scores[2:]])["spearman_change"] == 0


def test_one_sample_has_no_interval():
    assert with_interval("x", [3.0]) == {"x": 3.0, "x_low": None, "x_high": None}
