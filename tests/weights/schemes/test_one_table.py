"""Vector palettes, and one table with a scale per row."""

import numpy as np
import pytest
import torch
from builders import normal
from method_inputs import correlated_inputs, layer_of, tensor

from quantlab.fitting.grids import fit_grid, grid_type
from quantlab.fitting.methods.gptq import gptq
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.schemes.layout import Layout
from quantlab.weights.schemes.targets import why_unsuited
from quantlab.weights.schemes.vector_kmeans import fit_vectors, nearest_vectors

NAMES = ["lut3-scaled", "lut4-v2", "lut6-v2-scaled", "lut8-v2-scaled"]


def snr_db(name, weight):
    error = parse_scheme(name).encode(weight, 1).decode() - weight
    return 10 * np.log10(np.square(weight, dtype=float).sum() / np.square(error, dtype=float).sum())


@pytest.mark.parametrize("seed", range(6))
def test_the_nearest_pair_is_that_of_a_plain_search(seed):
    generator = np.random.default_rng(seed)
    rows, columns = 2 * generator.integers(1, 9), generator.integers(1, 50)
    values = generator.standard_normal((rows, columns)).astype(np.float32)
    table, costs = generator.standard_normal((2, 64)), generator.uniform(0.1, 1, rows)
    gaps = values.reshape(-1, 2, columns, 1) - table[:, None]
    errors = (gaps**2 * costs.reshape(-1, 2, 1, 1)).sum(axis=1)
    codes = nearest_vectors(values, costs, table)
    found = np.take_along_axis(errors, codes[..., None].astype(int), axis=2)[..., 0]
    np.testing.assert_allclose(found, errors.min(axis=2), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "scalar", "gain"), [("lut4-v2", 9.30, 0.3), ("lut6-v2", 14.62, 0.55)]
)
def test_pairs_beat_the_best_single_values_on_a_gaussian(name, scalar, gain):
    """`scalar` is the ratio of Max's optimal quantizer (1960) at the same bits."""
    assert snr_db(name, normal(256, 512)) > scalar + gain


def test_a_scale_lets_rows_of_any_size_share_a_table():
    weight = (normal(64, 512) * np.geomspace(0.01, 10, 64)[:, None]).astype(np.float16)
    error = parse_scheme("lut4-scaled").encode(weight, 1).decode() - weight
    assert (
        np.linalg.norm(error, axis=1) < 0.13 * np.linalg.norm(weight.astype(float), axis=1)
    ).all()


def test_important_pairs_draw_the_entries():
    values = np.concatenate([normal(64, 64, seed=1) + shift for shift in (-1, 1)]).astype(
        np.float32
    )
    importance = np.repeat([1e-3, 1], 64)[:, None]
    assert (fit_vectors(values, importance, 16)[0] > 0).sum() > 12


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [0, 1e-6, 1, 65_504])
def test_extreme_weights_decode_finitely_and_few_values_exactly(name, size):
    scheme, generator = parse_scheme(name), np.random.default_rng(0)
    weight = generator.uniform(-size, size, (32, 64)).astype(np.float16)
    decoded = scheme.encode(weight, 1).decode().astype(np.float16).astype(float)
    assert np.linalg.norm(decoded - weight) <= 0.35 * np.linalg.norm(weight.astype(float))
    few = (generator.choice([-1, 0, 1], (32, 64)) * size).astype(np.float16)
    np.testing.assert_array_equal(scheme.encode(few, 1).decode(), few)


@pytest.mark.parametrize("name", NAMES)
def test_every_path_gives_the_same_values(name):
    weight = normal(16, 32, dtype=np.float32) * np.linspace(0.5, 2, 16, dtype=np.float32)[:, None]
    layer = layer_of(weight, [correlated_inputs(32)], name, 1)
    grid = fit_grid(layer.format, layer.weight, torch.linspace(1, 3, 16)[:, None].expand(16, 32))
    codes = grid.encode(layer.weight)
    snap = grid.snapper(torch.arange(16)[None, None], torch.arange(32)[None, :, None])
    snapped = torch.cat([snap(i, x[None, None].clone())[0] for i, x in enumerate(layer.weight.T)]).T
    parameters = {"table": tensor(codes.tables), "scale": tensor(codes.scale)}
    differentiable = grid_type(layer.format.scheme).differentiable
    tracked = differentiable(codes, torch.tensor(codes.codes), parameters, torch.float32)
    for values in (snapped, tracked, codes.decode_on(torch.tensor)):
        np.testing.assert_allclose(values, codes.decode(), rtol=1e-6)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("is_coupled", [False, True])
def test_gptq_lowers_the_error_of_the_outputs(name, is_coupled):
    weight, inputs = normal(48, 64), correlated_inputs(64)
    rows = {"row_weights": torch.linspace(1, 2, 48), "row_correlation": torch.eye(48)}
    layer = layer_of(weight, [inputs], name, 1, **(rows if is_coupled else {}))
    errors = [
        np.square(inputs @ (own.encoded().decode() - weight).T).sum()
        for own in (gptq(layer), layer)
    ]
    assert errors[0] < 0.7 * errors[1]


def test_an_odd_number_of_rows_gets_single_values():
    odd = Layout((51, 64), (0, 1))
    assert [parse_scheme(name).fitted(odd).name for name in NAMES[1:3]] == ["lut2", "lut3-scaled"]


def test_the_neural_engine_takes_only_small_tables_with_no_scale():
    names = [*NAMES, "lut6-v2", "lut8-v2"]
    assert [n for n in names if not why_unsuited(parse_scheme(n), "ane")] == ["lut4-v2", "lut6-v2"]
