"""`quantize.rotate`: the float model stays the same, and outlier columns stop costing bits."""

import numpy as np
import pytest
from builders import build, decoded_by_coremltools, linear_package, mb, normal
from language_models import LENGTH
from run_files import write_recipe
from scipy.linalg import hadamard as sylvester

import quantlab
from quantlab.mil.read import read_package
from quantlab.mil.write import write_package
from quantlab.models.convert import open_model
from quantlab.runtime.model import Model
from quantlab.weights import rotation
from quantlab.weights.rotation import rotated
from quantlab.weights.sites import survey
from quantlab.weights.sites.hadamard import hadamard


def weights(package):
    return [site for site in survey(package).sites if site.is_weight]


def test_the_matrix_is_sylvesters_with_signs_and_is_its_own_inverse():
    R = hadamard().astype(np.float16).astype(float)
    np.testing.assert_array_equal(R @ R, np.eye(64))
    signs = 8 * R[0]
    np.testing.assert_array_equal(signs[:, None] * R * signs, sylvester(64) / 8)
    assert np.abs(R.sum(axis=0)).max() < 4


def test_shared_inputs_lookups_and_other_readers_keep_their_values(tmp_path):
    table, first, second, odd = (normal(n, 128, seed=n) for n in (96, 64, 80, 48))

    def body(x, ids):
        tied = mb.const(val=table, name="table")
        rows = mb.gather(x=tied, indices=ids)
        mixed = mb.add(x=rows, y=x)
        products = [(rows, first), (mixed, second), (mixed, tied)]
        outputs = [mb.linear(x=v, weight=w, name=f"y{i}") for i, (v, w) in enumerate(products)]
        right = mb.const(val=odd.T.copy(), name="right")
        return *outputs, mb.matmul(x=mixed, y=right, name="y3")

    source = read_package(
        build(tmp_path / "a.mlpackage", body, [((3, 128), "fp16"), ((3,), "int32")])
    )
    with pytest.warns(quantlab.QuantlabWarning, match="1 weight.*'right'"):
        turned = write_package(rotated(source, weights(source)), tmp_path / "b.mlpackage")
    x, ids = normal(3, 128), np.array([5, 0, 95], np.int32)
    found = Model(turned).predict({"x": x, "ids": ids})
    rows = table[ids].astype(float)
    pairs = (rows, first), (rows + x, second), (rows + x, table), (rows + x, odd)
    for index, (given, weight) in enumerate(pairs):
        np.testing.assert_allclose(found[f"y{index}"], given @ weight.T, atol=1e-3)
    assert sum(op.type == "linear" for op in turned.functions[0].ops) == 3 + 2
    stored = decoded_by_coremltools(turned.path)["table"]
    np.testing.assert_allclose(stored, table @ np.kron(np.eye(2), hadamard()), atol=3e-4)
    assert len(weights(turned)) == 4


@pytest.mark.parametrize(
    "weight", [normal(64, 96), normal(64, 128) * (normal(64, 128, seed=1) > 0)]
)
def test_an_odd_width_or_a_pruned_weight_is_refused(weight, tmp_path):
    source = read_package(linear_package(tmp_path / "a.mlpackage", weight))
    with pytest.raises(quantlab.InputError, match="no weight can be rotated"):
        rotated(source, weights(source))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["prefill", "step", "stateful"])
def test_a_decoder_keeps_its_scores_and_its_roles(llama, texts, layout, tmp_path):
    source = open_model(str(llama), length=LENGTH, layout=layout)
    turned = write_package(rotated(source, weights(source)), tmp_path / "b.mlpackage")
    assert {s.name: s.roles for s in weights(turned)} == {s.name: s.roles for s in weights(source)}
    scores = quantlab.evaluate(turned.path, texts / "test.txt", reference=source.path, samples=2)
    assert 0 < scores["kl"] < 1e-5


@pytest.fixture
def spiky(tmp_path):
    weight = normal(128, 128) * np.where(np.arange(128) % 64, 1, 12).astype(np.float16)
    (tmp_path / "data").mkdir()
    for seed in range(3):
        np.savez(tmp_path / f"data/{seed}.npz", x=normal(4, 128, seed=seed + 1))
    model, data = linear_package(tmp_path / "a.mlpackage", weight), {"data": tmp_path / "data"}
    return write_recipe(
        tmp_path / "r.yaml", model=model, quantize={"scheme": "int4"}, evaluate=data
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the result is poor")
def test_outlier_columns_cost_less(spiky, tmp_path):
    plain, turned = (
        quantlab.run(spiky, tmp_path / str(on), overrides={"quantize.rotate": on}).rows["quantized"]
        for on in (False, True)
    )
    assert turned["sqnr_db"] > plain["sqnr_db"] + 4
    assert turned["bits_per_weight"] / plain["bits_per_weight"] == pytest.approx(
        turned["weight_bytes"] / plain["weight_bytes"]
    )


@pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")
def test_a_wrong_rotation_would_show_in_the_scores(spiky, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(rotation, "hadamard", lambda: 2 * hadamard())
    row = quantlab.run(spiky, tmp_path / "run", overrides={"quantize.rotate": True}).rows[
        "quantized"
    ]
    assert row["sqnr_db"] < 0
