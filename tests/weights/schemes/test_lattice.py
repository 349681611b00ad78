"""Weights that already lie on a grid, and pruned ones, under plain rounding."""

import numpy as np
import pytest
import torch
from builders import decoded_by_coremltools, linear_package, normal
from method_inputs import on_grid, pruned

from quantlab.weights.schemes import parse_scheme
from quantlab.weights.schemes.rtn import round_to_nearest

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# The scheme, its blocks to a row of 128, and the weight's grid.
HELD = [
    ("int4", 4, {}),
    ("int4", 8, {}),
    ("int4", 1, {"block": 128}),
    ("int4", 4, {"block": 64 * 128}),
    ("int4", 1, {"codes": (-1, 1), "block": 128}),
    ("uint4-sym", 4, {"codes": (-7, 8)}),
    ("uint4", 4, {"shift": "whole"}),
    ("uint4", 4, {"signs": True}),
    ("uint4", 4, {"codes": (0, 3), "shift": "whole"}),
    ("uint4-float", 4, {"shift": "whole"}),
    ("int8", 4, {"shift": "whole"}),
    ("int8", 1, {"codes": (-128, 127), "block": 128}),
    ("int8", 4, {"codes": (-128, 127), "block": 64 * 128}),
    ("uint8", 1, {"codes": (-128, 127), "block": 128, "shift": "whole"}),
    ("uint8-float", 4, {"codes": (-128, 127), "block": 128}),
]


def decoded(name, weight, groups):
    return parse_scheme(name).encode(weight, groups).decode().astype(weight.dtype)


def decibels(found, weight):
    exact = weight.astype(np.float64)
    return -10 * np.log10(np.square(found - exact).sum() / np.square(exact).sum() + 1e-30)


@pytest.mark.parametrize(("name", "groups", "grid"), HELD)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_grid_that_the_scheme_holds_comes_back_bit_for_bit(name, groups, grid, dtype):
    weight = on_grid(**grid, scale_dtype=dtype).astype(dtype)
    weight[5:40] = 0
    np.testing.assert_array_equal(decoded(name, weight, groups), weight)
    assert (parse_scheme(name).encode(weight, groups).scale > 0).all()


@pytest.mark.parametrize(("name", "groups", "grid"), [*HELD, ("uint4-float", 4, {"shift": "any"})])
def test_a_grid_that_was_rounded_to_fewer_bits_comes_back_as_closely(name, groups, grid):
    weight = on_grid(**grid, scale_dtype=np.float32)
    assert decibels(decoded(name, weight.astype(np.float16), groups), weight) > 62
    if "4" in name:
        coarse = torch.tensor(weight).bfloat16().half().numpy()
        assert decibels(decoded(name, coarse, groups), weight) > 52


@pytest.mark.parametrize("name", ["int4", "uint4", "uint4-float", "uint8", "uint8-float", "lut4"])
@pytest.mark.parametrize("size", [1e-4, 0.1, 1e4])
def test_rounding_twice_changes_nothing(name, size):
    once = decoded(name, normal(64, 128, scale=size), 4)
    assert decibels(decoded(name, once, 4), once) > (62 if "float" in name else 200)


def test_a_few_rows_off_the_grid_are_rounded_and_spoil_no_other():
    weight, scheme = on_grid().astype(np.float16), parse_scheme("int4")
    weight[60:] = normal(4, 128)
    found = scheme.exact(weight, 4).decode().astype(np.float16)
    np.testing.assert_array_equal(found[:60], weight[:60])
    np.testing.assert_array_equal(found[60:], decoded("int4", weight[60:], 4))


@pytest.mark.parametrize("name", ["int4", "uint4", "uint4-float", "int8", "uint8", "uint8-float"])
@pytest.mark.parametrize("width", [1, 2, 3, 4, 8, 9, 16, 32])
def test_ordinary_weights_are_not_taken_for_a_grid(name, width):
    scheme = parse_scheme(name)
    for seed in range(6):
        weight = normal(64, 4 * width, seed=seed, dtype=np.float32) + 0.3 * (seed == 5)
        weight = torch.tensor(weight).to(torch.bfloat16 if seed < 3 else torch.half).half().numpy()
        assert scheme.exact(weight, 4) is None
        plain = round_to_nearest(weight, scheme, 4)
        np.testing.assert_equal(tuple(vars(scheme.encode(weight, 4)).values()), plain)


@pytest.mark.parametrize("name", ["int4", "uint4", "uint4-float", "uint8-float", "lut2", "lut4"])
@pytest.mark.parametrize("share", [0.05, 0.5, 0.97])
@pytest.mark.parametrize("centre", [0, 0.5])
def test_pruned_zeros_stay_zero(name, share, centre):
    weight = pruned(normal(64, 128) + np.float16(centre), share)
    found = decoded(name, weight, 4)
    assert not found[weight == 0].any()
    assert decibels(found, weight) > (6 if name == "lut2" else 17)


def test_a_pruned_palette_is_as_good_as_the_best_table_with_a_zero():
    """Lloyd's iterations, with one entry pinned, can improve on it by little."""
    weight = pruned(normal(64, 128, dtype=np.float32), 0.05)
    codes = parse_scheme("lut3").encode(weight, 1)
    table, values = codes.tables[0].copy(), weight.reshape(-1)
    for _ in range(30):
        nearest = np.abs(values[:, None] - table).argmin(1)
        table = np.array([values[nearest == i].mean() if t else 0 for i, t in enumerate(table)])
    assert decibels(table[nearest], values) < decibels(codes.decode(), weight) + 0.05


TABLE = np.random.default_rng(0).choice(normal(16), (64, 128))


@pytest.mark.parametrize(
    ("weight", "name", "words"),
    [
        (on_grid(), "int4-b32", None),
        (on_grid(), "int4-b64", "int4-b32 should store it exactly"),
        (on_grid(), "lut4", "int4-b32 should store it exactly"),
        (on_grid(), "lut2", None),
        (on_grid(signs=True), "int4-b32", "uint4-b32 should store it exactly"),
        (on_grid(shift="any", block=64), "uint4-b32", "uint4-b64-float should store it exactly"),
        (on_grid(codes=(-128, 127), block=128, shift="whole"), "int8", "uint8 should store it"),
        (TABLE, "int4-b32", "lut4 should store it exactly"),
        (TABLE, "lut4-g16", None),
        (pruned(normal(64, 128), 0.5), "lut1", "their zeros are not kept"),
        (pruned(normal(64, 128), 0.9), "lut4", None),
        (normal(64, 128), "uint8-float", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_quantize_warns_of_what_its_scheme_cannot_keep(cli, tmp_path, weight, name, words):
    source = linear_package(tmp_path / "float.mlpackage", weight.astype(np.float16))
    out = tmp_path / "q.mlpackage"
    status, _, errors = cli("quantize", source, "--scheme", name, "--out", out)
    warnings = [line for line in errors.splitlines() if line.startswith("warning")]
    assert status == 0
    assert [words in line and "'w'" in line for line in warnings] == ([True] if words else [])
    if name in ("int4-b32", "lut4-g16") and not words:
        np.testing.assert_array_equal(decoded_by_coremltools(out)["w"], weight.astype(np.float16))
