import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantlab.weights.schemes import kmeans
from quantlab.weights.schemes.kmeans import fit_tables, nearest_codes
from quantlab.weights.schemes.palette import Palette, PaletteCodes

pytestmark = pytest.mark.filterwarnings("error")


def least_error(values, mass, entries):
    """The optimum, by dynamic programming over every run of the sorted values."""
    order = values.argsort()
    values, mass = values[order].astype(np.float64), mass[order]
    costs = np.full((len(values) + 1,) * 2, np.inf)
    for start in range(len(values)):
        x, m = values[start:] - values[start], mass[start:]
        costs[start, start + 1 :] = np.cumsum(m * x * x) - np.cumsum(m * x) ** 2 / np.cumsum(m)
    best = costs[0]
    for _ in range(entries - 1):
        best = np.minimum(best, (best[:, None] + costs).min(axis=0))
    return best[-1]


def errors_of(weight, tables, importance=1.0):
    decoded = PaletteCodes(nearest_codes(weight, tables), tables).decode().astype(np.float64)
    return (importance * (decoded - weight) ** 2).reshape(len(tables), -1).sum(axis=1)


def with_outliers(rng, shape):
    values = rng.normal(0, 0.02, shape)
    values[::4, :4] = 60_000, -60_000, 900, -3
    return values


DRAWS = {
    "normal": lambda rng, shape: rng.normal(0, 0.05, shape),
    "heavy tails": lambda rng, shape: rng.standard_t(1.5, shape),
    "outliers": with_outliers,
    "an outlier for each entry": lambda rng, shape: np.where(
        np.arange(shape[1]) < 3, rng.uniform(-6e4, 6e4, shape), rng.normal(size=shape)
    ),
    "huge": lambda rng, shape: rng.uniform(-65_504, 65_504, shape),
    "far from zero": lambda rng, shape: rng.normal(500, 30, shape),
    "subnormal": lambda rng, shape: rng.normal(0, 1e-5, shape),
    "mostly zeros": lambda rng, shape: rng.normal(size=shape) * (rng.random(shape) < 0.3),
    "clumps": lambda rng, shape: rng.integers(0, 21, shape) ** 2 + rng.normal(0, 0.3, shape),
}


@pytest.mark.slow
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("entries", "excess"), [(2, 0.002), (8, 0.002), (16, 0.005), (64, 0.03)])
def test_tables_are_near_the_optimum(draw, is_weighted, entries, excess):
    rng = np.random.default_rng(0)
    weight = DRAWS[draw](rng, (8, 120)).astype(np.float16)
    importance = rng.lognormal(0, 2, 120) if is_weighted else np.ones(120)
    tables = fit_tables(weight, 2, entries, importance if is_weighted else None)
    assert (tables.shape, tables.dtype) == ((2, entries), np.float32)
    assert (np.diff(tables) >= 0).all()
    for group, error in zip(
        weight.reshape(2, -1), errors_of(weight, tables, importance), strict=True
    ):
        assert error <= (1 + excess) * least_error(group, np.tile(importance, 4), entries)


@pytest.mark.slow
@given(
    data=st.data(),
    bits=st.sampled_from([1, 2, 3, 4, 6, 8]),
    width=st.sampled_from([16, 32]),
    columns=st.sampled_from([1, 7, 200]),
)
def test_few_distinct_values_are_held_exactly(data, bits, width, columns):
    floats = st.floats(width=width, allow_nan=False, allow_infinity=False)
    levels = data.draw(st.lists(floats, min_size=1, max_size=2**bits))
    rng = np.random.default_rng(0)
    weight = rng.choice(np.array(levels, f"float{width}"), (6, columns))
    weight[2:4], weight[4:] = 0, rng.normal(size=(2, columns))
    encoded = Palette(bits, 2).encode(weight, 3, rng.integers(0, 2, columns))
    assert (encoded.codes.dtype, encoded.tables.dtype) == (np.uint8, weight.dtype)
    assert np.isfinite(encoded.tables).all()
    np.testing.assert_array_equal(encoded.decode()[:4], weight[:4])


def test_no_importance_at_all_is_equal_importance():
    weight = np.random.default_rng(0).normal(size=(8, 100)).astype(np.float32)
    importance = np.ones((8, 1))
    importance[:4] = 0
    plain = errors_of(weight, fit_tables(weight, 2, 8))
    np.testing.assert_allclose(errors_of(weight, fit_tables(weight, 2, 8, importance)), plain, 1e-3)


def test_values_of_no_importance_take_no_entry_from_the_others():
    weight = np.random.default_rng(0).normal(size=(4, 100)).astype(np.float32)
    weight[:, 50:] *= 3
    importance = np.arange(100) < 50
    (error,) = errors_of(weight, fit_tables(weight, 1, 8, importance), importance)
    assert error <= 1.002 * least_error(weight[:, :50].ravel(), np.ones(200), 8)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_the_size_of_weights_and_of_importance_does_not_matter(size):
    rng = np.random.default_rng(0)
    weight, importance = rng.normal(size=(4, 100)).astype(np.float32), rng.random(100)
    scaled = fit_tables(weight * np.float32(size), 1, 8, importance * size)
    np.testing.assert_allclose(scaled / size, fit_tables(weight, 1, 8, importance), 1e-4)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_batches_and_histograms_change_nothing(is_weighted, monkeypatch):
    rng = np.random.default_rng(0)
    weight = rng.standard_t(4, (300, 48)).astype(np.float16).T
    importance = rng.random(weight.shape) if is_weighted else np.ones(1)
    given = importance if is_weighted else None
    plain = errors_of(weight, fit_tables(weight, 3, 16, given), importance)
    monkeypatch.setattr(kmeans, "_BATCH", 1000)
    monkeypatch.setattr(kmeans, "_SLAB", 700)
    for dtype in (np.float16, np.float32):
        tables = fit_tables(weight.astype(dtype), 3, 16, given)
        np.testing.assert_allclose(errors_of(weight, tables, importance), plain, 2e-3)


@given(entries=st.sampled_from([2, 16, 256]), seed=st.integers(0, 999), is_half=st.booleans())
def test_codes_name_the_nearest_entry_of_any_table(entries, seed, is_half):
    rng, dtype = np.random.default_rng(seed), np.float16 if is_half else np.float32
    weight, tables = (rng.normal(size=s).astype(dtype) for s in ((6, 50), (3, entries)))
    tables[0].sort()
    tables[1, 0] = tables[1, -1]
    distances = np.abs(weight[..., None].astype(np.float64) - tables.repeat(2, axis=0)[:, None])
    chosen = np.take_along_axis(distances, nearest_codes(weight, tables)[..., None], axis=2)
    np.testing.assert_array_equal(chosen[..., 0], distances.min(axis=2))
