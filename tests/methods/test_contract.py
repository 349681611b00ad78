"""What every method must do under every scheme, on ordinary and on extreme weights."""

import numpy as np
import pytest
import torch

from quantlab.calibrate.statistics import Statistics
from quantlab.methods import METHODS
from quantlab.schemes import parse_scheme

FAMILIES = ["int8", "uint8", "uint8-sym", "int4", "uint4", "uint4-sym"]
COLUMNS = 64

pytestmark = [
    pytest.mark.filterwarnings("error"),
    pytest.mark.parametrize("method", METHODS),
    pytest.mark.parametrize("family", FAMILIES),
    pytest.mark.parametrize("blocks", [1, 4]),
]


def encode(weight, method, family, blocks, inputs=None):
    if inputs is None:
        inputs = torch.randn(4096, COLUMNS, generator=torch.Generator().manual_seed(0))
    statistics = Statistics((inputs.T @ inputs)[None], len(inputs))
    scheme = parse_scheme(family)
    encoded = METHODS[method].fit(statistics, negative_scales=True)(weight, scheme, blocks)
    lowest, highest = scheme.code_range
    assert encoded.scale.shape == encoded.zero_point.shape == (len(weight), blocks)
    assert encoded.scale.dtype == weight.dtype
    assert np.isfinite(encoded.scale).all()
    assert (encoded.scale > 0).all() if method == "rtn" else (encoded.scale != 0).all()
    for codes in (encoded.codes, encoded.zero_point):
        assert lowest <= codes.min() <= codes.max() <= highest
    return encoded.decode().astype(weight.dtype).astype(np.float64)


def worst_row_error(decoded, weight):
    exact = weight.astype(np.float64)
    return (np.linalg.norm(decoded - exact, axis=1) / np.linalg.norm(exact, axis=1)).max()


def tolerance(family):
    return 0.02 if "8" in family else 0.2


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("size", [0.02, 500, 60_000, 65_504])
def test_large_and_ordinary_weights_decode_closely(method, family, blocks, dtype, size):
    weight = np.random.default_rng(0).uniform(-size, size, (12, COLUMNS))
    weight[0], weight[1] = np.abs(weight[0]), -np.abs(weight[1])
    weight[2, :2], weight[0, 0] = (size, -size), size
    weight = weight.astype(dtype)
    assert worst_row_error(encode(weight, method, family, blocks), weight) < tolerance(family)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_zeros_stay_zero_and_a_tiny_row_survives(method, family, blocks, dtype):
    weight = np.random.default_rng(0).uniform(-1, 1, (4, COLUMNS))
    weight[0], weight[1] = 0, weight[1] * 1e-6
    weight = weight.astype(dtype)
    decoded = encode(weight, method, family, blocks)
    assert not decoded[0].any()
    assert worst_row_error(decoded[1:], weight[1:]) < tolerance(family)


@pytest.mark.parametrize("live", [0, COLUMNS // 2])
def test_dead_inputs_keep_their_weights(method, family, blocks, live):
    weight = np.random.default_rng(0).uniform(-1, 1, (12, COLUMNS)).astype(np.float16)
    inputs = torch.randn(4096, COLUMNS, generator=torch.Generator().manual_seed(0))
    inputs[:, live:] = 0
    decoded = encode(weight, method, family, blocks, inputs)
    assert worst_row_error(decoded, weight) < 1.5 * tolerance(family)
