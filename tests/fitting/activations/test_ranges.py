import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantlab.fitting.activations.ranges import Histogram, best_pair, cost, plain_pair
from quantlab.mil.dtypes import DTYPES
from quantlab.mil.pairs import SCHEMES, Pair

FP16 = DTYPES["fp16"]


def seen(values, gradient, calls=2):
    """The same values in each call, so that new data is expected to be no larger."""
    histogram = Histogram()
    for x in (values.clone() for _ in range(calls)):
        histogram.see({}, x)
        (x * gradient / calls**0.5).sum().backward()
    return histogram


def error(values, gradient, pair):
    """By torch's own fake quantization. Each value counts for at least a tenth of the mean."""
    zero, limits = pair.zero_point or 0, (-128, 127) if pair.zero_point is None else (0, 255)
    rounded = torch.fake_quantize_per_tensor_affine(values, pair.scale, zero, *limits)
    return ((rounded - values) ** 2 @ (gradient**2 + 0.1 * gradient.square().mean())).item()


@pytest.fixture
def tailed():
    """Heavy tails, mostly above zero, whose large values matter little."""
    generator = torch.Generator().manual_seed(0)
    first, second, noise = torch.randn(3, 50_000, generator=generator)
    values = (first + 0.5) * (0.8 * second).exp().where(first > 0, 1)
    return values, noise.sign() / (1 + values.abs())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_range_is_about_the_best_of_a_plain_search(tailed, scheme):
    histogram = seen(*tailed)
    chosen, plain = (choose(histogram, scheme, FP16) for choose in (best_pair, plain_pair))
    zeros = [None] if scheme == "int8" else range(0, 100, 10)
    tried = [
        Pair(plain.scale * share, zero) for share in np.geomspace(0.05, 1, 20) for zero in zeros
    ]
    least = min(error(*tailed, pair) for pair in tried)
    assert error(*tailed, chosen) < min(1.1 * least, 0.9 * error(*tailed, plain))
    for pair in (chosen, plain):
        assert cost(histogram, pair) == pytest.approx(error(*tailed, pair), rel=0.15)


def test_values_with_no_gradient_do_not_count(tailed):
    values, gradient = tailed
    padded = seen(torch.cat([values, 900 * values]), torch.cat([gradient, 0 * gradient]))
    assert best_pair(padded, "int8", FP16) == best_pair(seen(*tailed), "int8", FP16)
    assert plain_pair(padded, "int8", FP16).scale == pytest.approx(
        900 * values.max().item() / 127, 1e-3
    )


def test_clipping_costs_the_square_of_errors_that_add_up():
    values = torch.cat([torch.linspace(-1, 1, 2000), torch.full((200,), 50.0)])
    signs = torch.tensor([1.0, -1.0]).repeat(len(values) // 2)
    opposed, alike = (seen(values, own) for own in (signs, signs.where(values < 50, 1)))
    lost = 50 - 1.27
    assert cost(alike, Pair(0.01)) == pytest.approx((200 * lost) ** 2, rel=0.1)
    assert cost(opposed, Pair(0.01)) == pytest.approx(1.1 * 200 * lost**2, rel=0.1)


def test_a_range_leaves_room_if_the_samples_differ_in_size():
    values, histogram = torch.linspace(-1, 1, 1000), Histogram()
    for size in (0.3, 0.5, 1.0):
        histogram.add(size * values, torch.ones(1000))
    assert 127 * best_pair(histogram, "int8", FP16).scale > 1.5
    assert 127 * best_pair(seen(values, torch.ones(1000)), "int8", FP16).scale < 1.1


@given(st.lists(st.floats(-6e4, 6e4, width=32), min_size=1, max_size=5), st.sampled_from(SCHEMES))
def test_any_values_get_a_scale_that_fp16_holds(values, scheme):
    histogram = seen(torch.tensor(values), torch.ones(len(values)))
    for pair in (choose(histogram, scheme, FP16) for choose in (best_pair, plain_pair)):
        assert 2**-14 <= pair.scale == float(np.float16(pair.scale)) <= 65504 / 128
        assert pair.scheme == scheme
        assert 0 <= (pair.zero_point or 0) <= 255
        assert 0 <= cost(histogram, pair) < np.inf
