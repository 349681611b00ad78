from dataclasses import replace

import numpy as np
import pytest
from method_inputs import correlated_inputs, layer_of, tensor, weight_of

from quantlab.fitting.methods import METHODS
from quantlab.fitting.statistics.statistics import Drift


def corrected(weight, exact, given, stream_gap=None):
    def by_halves(gap):
        return tensor([[gap[half::2].T @ given[half::2]] for half in (0, 1)])

    drift = Drift(by_halves(exact - given), None if stream_gap is None else by_halves(stream_gap))
    layer = layer_of(weight, [given], "int4", 1)
    statistics = replace(layer.statistics, drift=drift, damping=1e-7 * layer.importance[:1])
    return METHODS["upstream"](replace(layer, statistics=statistics)).weight.numpy()


@pytest.mark.parametrize("has_stream", [False, True])
@pytest.mark.parametrize("rows", [12, 40])
def test_an_error_that_the_inputs_explain_is_fitted_by_least_squares(has_stream, rows):
    generator = np.random.default_rng(0)
    weight, exact = weight_of(rows, 32), generator.standard_normal((20_000, 32))
    given = exact @ (np.eye(32) + 0.03 * generator.standard_normal((32, 32)))
    gap = given @ generator.standard_normal((32, rows)) * 0.02 * has_stream
    expected = np.linalg.lstsq(given, exact @ weight.T + gap, rcond=None)[0].T
    found = corrected(weight, exact, given, gap if has_stream else None)
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(weight - expected)


def test_noise_that_the_inputs_do_not_explain_is_hardly_fitted():
    weight, x = weight_of(48, 64), correlated_inputs(64, rows=512)
    noise = np.random.default_rng(3).standard_normal((512, 48))
    plain = np.linalg.lstsq(x, noise, rcond=None)[0].T
    moved = corrected(weight, x, x, noise) - weight
    assert np.square(x @ moved.T).sum() < 0.05 * np.square(x @ plain.T).sum()


def test_an_error_along_a_strong_input_is_corrected_where_noise_swamps_the_rest():
    generator = np.random.default_rng(0)
    weight, direction = weight_of(48, 128), generator.choice([-1.0, 1.0], (1, 128))
    strength = generator.standard_normal((512, 1))
    x = generator.standard_normal((512, 128)) + strength * direction
    explained = 0.5 * strength * generator.standard_normal((1, 48))
    moved = corrected(weight, x, x, explained + generator.standard_normal((512, 48))) - weight
    assert np.square(x @ moved.T - explained).sum() < 0.1 * np.square(explained).sum()
