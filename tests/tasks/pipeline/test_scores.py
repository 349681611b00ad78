from fractions import Fraction

import numpy as np
import pytest
import torch
from scipy.stats import bootstrap

from quantlab import InputError
from quantlab.tasks.pipeline.scores import ScoreReader, measure_scores, summarize_scores
from quantlab.tasks.pipeline.settings import Settings


def read(*returned):
    reader = ScoreReader(Settings("unused.py:f"))
    return [reader.read(own, "f", f"sample {index}") for index, own in enumerate(returned)]


def summary(ours, theirs):
    return summarize_scores(list(map(measure_scores, read(*ours), read(*theirs))), {})


def test_a_ratio_is_of_sums_and_its_change_is_paired():
    generator = np.random.default_rng(0)
    words = generator.integers(0, 40, 200)
    before = generator.binomial(words, generator.uniform(0, 0.6, 200))
    after = before + generator.binomial(2, 0.1, 200)
    found = summary(zip(after, words, strict=True), zip(before, words, strict=True))

    def change(extra, count, axis):
        return extra.sum(axis) / count.sum(axis)

    paired = bootstrap((after - before, words), change, paired=True, rng=1).confidence_interval
    assert found["score.value"] == pytest.approx(after.sum() / words.sum())
    assert found["score_change.value"] == pytest.approx(change(after - before, words, 0))
    ends = found["score_change_low.value"], found["score_change_high.value"]
    assert ends == pytest.approx(tuple(paired), rel=0.1)
    assert found["score_high.value"] - found["score_low.value"] > 5 * (ends[1] - ends[0])


def test_each_model_has_its_own_denominators():
    found = summary([(1, 2), (0, 0), (3, 3)], [(1, 1), (0, 3), (0, 0)])
    assert found["score_change.value"] == pytest.approx(4 / 5 - 1 / 4)
    assert np.isfinite([found["score_change_low.value"], found["score_high.value"]]).all()
    with pytest.raises(InputError, match="denominator of 0 on every sample"):
        summary([(1, 0), (0, 0)], [(1, 1), (1, 1)])


def test_numbers_of_any_type_are_averaged():
    ours = [True, np.bool_(False), 2, Fraction(1, 2), torch.tensor(1.5), np.ones((1, 1)), 2**70 * 0]
    assert summary(ours, [0] * 7)["score.value"] == pytest.approx(6 / 7)


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([1.0, 2.0], [1.0, 4.0], 4 / 17),
        ([3.0, 4.0], [3.0, 4.0, 5.0], 25 / 50),
        (torch.ones(2, 3), np.ones((2, 2)), 2 / 4),
        ([7, 8, 9], [7, 0], 2 / 3),
        ([7], [7], 0),
        ([], [7, 8], 1),
    ],
)
def test_an_array_is_compared_with_the_float_models(ours, theirs, expected):
    found = summary([ours], [theirs])
    assert found["score.value"] == found["score_change.value"] == pytest.approx(expected)
    assert found["score_better.value"] == "lower"


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ((1, 2, 3), "a numerator and a denominator"),
        ((1, -2), "not negative"),
        ((np.nan, 2), "returned NaN"),
        ({"a": float("inf")}, "returned inf as 'a'"),
        ({"a": np.array([0, np.nan])}, "returned NaN as 'a'"),
        ({"a": {"b": 1}}, "a dict as 'a'"),
        ({"a": [[1], [2, 3]]}, "a list as 'a'"),
        ({"a": 1j}, "a complex as 'a'"),
        ({1: 1}, "a score named 1"),
        ({"a\n": 1}, "a score named"),
        ({"a": (1, 2)}, "a pair as 'a', but a number on sample 0"),
        ({"a": 1, "b": "text"}, "text as 'b', but nothing on sample 0"),
    ],
)
def test_a_bad_score_names_its_sample(returned, message):
    with pytest.raises(InputError, match=f"on sample 1, the pipeline f .*{message}"):
        read({"a": 1}, returned) if isinstance(returned, dict) else read((1, 1), returned)
