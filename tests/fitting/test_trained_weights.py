"""Calibrated methods on weights that lie on a grid or a table, and on pruned ones."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from builders import build, decoded_by_coremltools, mb, normal
from method_inputs import correlated_inputs, layer_of, on_grid, pruned, tensor, weight_of
from run_files import read_csv, write_recipe

import quantlab
from quantlab.fitting.methods import METHODS
from quantlab.fitting.methods.settings import Settings
from quantlab.fitting.statistics.statistics import Drift
from quantlab.runtime.saved_work import SavedWork
from quantlab.weights.schemes import parse_scheme

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")

SHAPE = 64, 64
UNEVEN = np.exp(normal(64, scale=0.7))
# name: (scheme, weight). Each reads the one before it.
LAYERS = {
    "dense": ("int4-b32", normal(*SHAPE) * UNEVEN),
    "sparse_offset": ("uint4-b32-float", pruned(normal(*SHAPE, seed=1) * UNEVEN, 0.5)),
    "sparse_table": ("lut3-g16", pruned(normal(*SHAPE, seed=2) * UNEVEN, 0.1)),
    "sparse_whole": ("int4-b32", pruned(normal(*SHAPE, seed=3) * UNEVEN, 0.5)),
    "sparse_unsigned": ("uint4", pruned(normal(*SHAPE, seed=4) * UNEVEN, 0.3)),
    "exact_whole": ("int4-b32", on_grid(SHAPE)),
    "exact_unsigned": ("uint4-b16", on_grid(SHAPE, shift="whole")),
    "exact_table": ("lut4-g16", np.random.default_rng(0).choice(normal(16), SHAPE)),
    "exact_fine": ("int8", on_grid(SHAPE, (-128, 127), 64)),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "data").mkdir()
    for index, x in enumerate(np.split(correlated_inputs(64, rows=1024) / 8, 8)):
        np.savez(folder / "data" / f"{index}.npz", x=x.astype(np.float16))

    def call(out, layers, **keys):
        def body(x):
            for name, (_, weight) in layers.items():
                x = mb.relu(x=mb.linear(x=x, weight=mb.const(val=np.float16(weight), name=name)))
            return x

        model = build(out / "float.mlpackage", body, [((128, 64), "fp16")])
        rules = [{"name": name, "scheme": scheme} for name, (scheme, _) in layers.items() if scheme]
        keys["quantize"] |= {"rules": rules}
        data = {"data": folder / "data", "samples": 6}
        recipe = write_recipe(out / "r.yaml", model=model, calibration=data, device="cpu", **keys)
        result = quantlab.run(recipe, out / "run")
        return result, decoded_by_coremltools(result.package)

    return call


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gptq", "best", ["awq", "upstream", "rtn", "distill"]], ids=str)
def test_no_method_moves_an_exact_weight_or_a_pruned_zero(run, method, tmp_path, monkeypatch):
    # A step that is undone would prove nothing.
    monkeypatch.setattr("quantlab.fitting.chain.run._is_kept", lambda *_: True)
    result, found = run(tmp_path, LAYERS, quantize={"method": method, "negative_scales": False})
    for name, (scheme, weight) in LAYERS.items():
        weight, parsed = np.float16(weight), parse_scheme(scheme)
        if name.startswith("exact"):
            np.testing.assert_array_equal(found[name], weight, name)
        else:
            assert not found[name][weight == 0].any(), name
            groups = 64 // (parsed.block or parsed.group or 64)
            assert (found[name] != np.float16(parsed.encode(weight, groups).decode())).any(), name
    assert not [text for text in result.warnings if "grid" in text or "pruned" in text]


@pytest.mark.slow
def test_a_model_that_is_all_exact_loses_nothing_and_no_step_is_undone(run, tmp_path):
    layers = {name: layer for name, layer in LAYERS.items() if name.startswith("exact")}
    result, _ = run(tmp_path, layers, quantize={"method": "best"})
    steps = read_csv(result.folder / "steps.csv")
    assert {float(row["relative_error"]) for row in steps} == {0}
    assert not [text for text in result.warnings if "undone" in text]


@pytest.mark.slow
def test_a_search_finds_the_scheme_that_is_exact(run, tmp_path):
    layers = {
        "grid": (None, on_grid(SHAPE)),
        "ternary": (None, on_grid(SHAPE, (-1, 1), 4096)),
        "dense": (None, normal(*SHAPE)),
    }
    search = {"budget": {"bits_per_weight": 5.9}, "trials": 3, "samples": 2}
    search["schemes"] = ["lut2", "lut4", "int4-b32", "int8"]
    result, found = run(tmp_path, layers, quantize={"method": "gptq"}, search=search)
    for name in ("grid", "ternary"):
        np.testing.assert_array_equal(found[name], np.float16(layers[name][1]))
    assert not [text for text in result.warnings if "no effect" in text]


def test_a_grid_with_signed_scales_is_exact_only_if_those_are_allowed():
    weight, x = np.float16(on_grid(signs=True)), correlated_inputs(128)
    signed, positive = (
        METHODS["gptq"](layer_of(weight, [x], "int4", 4, negative_scales=allowed)).codes
        for allowed in (True, False)
    )
    np.testing.assert_array_equal(np.float16(signed.decode()), weight)
    assert (positive.scale > 0).all()


@pytest.mark.parametrize("name", ["int4", "uint4-float", "int8", "lut4"])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.8])
def test_gptq_still_beats_rounding_on_a_pruned_weight(name, share):
    weight, x = pruned(weight_of(64, 128), share), correlated_inputs(128, rows=4096)
    fitted = METHODS["gptq"](layer_of(weight, [x[:2048]], name, 4)).codes.decode()
    plain = parse_scheme(name).encode(weight, 4).decode()
    errors = [np.square(x[2048:] @ (m - weight).T).sum() for m in (fitted, plain)]
    assert not fitted[weight == 0].any()
    assert errors[0] < 0.9 * errors[1]


def test_upstream_gives_a_pruned_weight_the_least_squares_correction_of_its_other_values():
    weight, x = pruned(weight_of(8, 32), 0.5), correlated_inputs(32)
    drift = x @ normal(32, 32, scale=0.02, dtype=np.float64)
    layer, half = layer_of(weight, [x], "int4", 1), drift.T @ x / 2
    statistics = replace(layer.statistics, drift=Drift(tensor([[half], [half]])))
    found = METHODS["upstream"](replace(layer, statistics=statistics)).weight.numpy()
    hessian = x.T @ x + 0.01 * np.square(x).sum(0).mean() * np.eye(32)
    for row, own in zip(weight.astype(np.float64), found, strict=True):
        free, expected = row != 0, row.copy()
        expected[free] += np.linalg.solve(hessian[free][:, free], (row @ (2 * half))[free])
        np.testing.assert_allclose(own, expected, atol=0.02 * np.abs(expected - row).max())
        assert not own[~free].any()


def test_however_far_distill_shrinks_a_scale_it_stays_positive(monkeypatch):
    monkeypatch.setattr("quantlab.fitting.methods.distill.RATES", {"scale": 0.5})
    weight = weight_of(8, 64)
    weight[:4] *= np.float16(2e-6)
    layer = layer_of(weight, [np.eye(64)], "int4", 2)
    start = layer.encoded()
    network = SimpleNamespace(
        saved=SavedWork(None),
        formats={"w": layer.format},
        codes={"w": start},
        gains={},
        device=layer.weight.device,
        samples=1,
        seed=0,
        settings=Settings(),
        weight=lambda _: layer.weight,
        product_dtype=lambda _: layer.weight.dtype,
        loss=lambda _, values: (values("w") * layer.weight.sign()).sum(),
        validation_loss=lambda: 0.0,
    )
    METHODS["distill"](network)
    scale = network.codes["w"].scale
    assert (scale[4:] < 0.7 * start.scale[4:]).all()
    assert start.scale.min() == scale.min() == np.finfo(np.float16).smallest_subnormal
