"""Stored cases for each kind of package, replayed by the executor and through coremltools."""

import json
import warnings

import feature_packages
import numpy as np
import pytest
import step_decoders
from builders import build, normal
from coreml_stand_in import pretend_to_be_a_mac
from coremltools.converters.mil import Builder as mb
from hypothesis import given
from hypothesis import strategies as st

import quantlab
from quantlab.mil.read import read_package
from quantlab.runs.verify import recording
from quantlab.runs.verify.cases import read_cases, small_inputs, small_outputs
from quantlab.runs.verify.recording import store_cases
from quantlab.runs.verify.replay import replay
from quantlab.runtime.coreml import CoreMLModel
from quantlab.runtime.ops import OPS
from quantlab.support.errors import InputError, QuantlabWarning

KINDS = [kind for kind in feature_packages.PROGRAMS if kind != ("stateful",)] + [("pipeline",)]


def stored(path, folder):
    package = read_package(path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", QuantlabWarning)
        store_cases(folder / "cases.zip", package)
    return read_cases(folder / "cases.zip").cases


@pytest.mark.parametrize("kind", KINDS, ids="-".join)
def test_each_kind_of_package_replays_in_the_executor_and_through_coremltools(
    kind, tmp_path, monkeypatch
):
    path = feature_packages.package(*kind)
    cases = stored(path, tmp_path)
    loads = pretend_to_be_a_mac(monkeypatch)
    for case in cases:
        assert case.origin == "synthetic"
        assert replay(quantlab.load(path, case.function), case).reaches(200, 1)
        native = CoreMLModel(read_package(path), case.function, "ane", reads_plan=False)
        assert replay(native, case).reaches(60, 1)
    functions = ["negated", "project"] if kind == ("two_functions",) else [""]
    assert loads == [(str(path), "CPU_AND_NE", function) for function in functions]


@pytest.mark.filterwarnings("ignore:.*has no metadata.json")
def test_a_compiled_model_goes_to_coreml_as_it_is(shared, tmp_path, monkeypatch):
    path = shared / "models/compiled/tiny_flexible_multifunction.mlmodelc"
    cases = stored(path, tmp_path)
    loads = pretend_to_be_a_mac(monkeypatch)
    for case in cases:
        assert replay(CoreMLModel(read_package(path), case.function, "cpu"), case).reaches(40, 1)
    assert loads == [(str(path), "CPU_ONLY", case.function) for case in cases]


def test_stored_outputs_are_those_of_the_stored_inputs(tmp_path):
    (case,) = stored(feature_packages.package("plain"), tmp_path)
    x, y = case.calls[0].inputs["x"].array(), case.calls[0].outputs["y"]
    assert x.std() > 0.3
    np.testing.assert_allclose(y.values, (x @ feature_packages.WEIGHT.T)[0], rtol=1e-5)


def test_a_state_carries_over_from_call_to_call(tmp_path, monkeypatch):
    path = step_decoders.step_decoder(
        tmp_path / "m.mlpackage", write="slice", store="stacked state"
    )
    (case,) = stored(path, tmp_path)
    expected = step_decoders.expected_logits([0, 1, 2])
    for call, logits in zip(case.calls, expected, strict=True):
        (kept,) = call.outputs.values()
        np.testing.assert_allclose(kept.values, logits[kept.positions], atol=0.02)
    pretend_to_be_a_mac(monkeypatch)
    model = CoreMLModel(read_package(path))
    assert replay(model, case).reaches(40, 1)
    assert replay(model, case).reaches(40, 1)


@pytest.mark.slow
def test_a_large_call_is_stored_small(tmp_path):
    shape = (4, 512, 1024)
    path = build(tmp_path / "m.mlpackage", lambda x: mb.tanh(x=x, name="y"), [(shape, "fp32")])
    (case,) = stored(path, tmp_path)
    x, y = case.calls[0].inputs["x"].array(), case.calls[0].outputs["y"]
    assert (tmp_path / "cases.zip").stat().st_size < 600_000
    assert (x.shape, y.size) == (shape, x.size)
    assert y.positions.max() > 0.99 * x.size
    np.testing.assert_allclose(y.values, np.tanh(x).reshape(-1)[y.positions], atol=1e-6)


def test_only_inputs_that_do_not_compress_are_cut():
    mask = np.triu(np.full((512, 512), -3e4, np.float16), 1)
    noise = normal(1500, 384)
    kept = small_inputs({"mask": mask, "noise": noise})
    np.testing.assert_array_equal(kept["mask"].array(), mask)
    rows = kept["noise"].values.size // 384
    assert 500 < rows < 700
    np.testing.assert_array_equal(kept["noise"].array()[rows : 2 * rows], noise[:rows])


@given(st.lists(st.integers(0, 5), max_size=3), st.sampled_from(["f2", "f4", "i4", "?"]))
def test_small_inputs_are_kept_exactly(shape, dtype):
    array = np.asarray(np.random.default_rng(0).integers(9, size=shape)).astype(dtype)
    np.testing.assert_array_equal(small_inputs({"x": array})["x"].array(), array, strict=True)


def test_the_written_slots_of_an_empty_cache_are_among_the_kept_values():
    cache = np.zeros((4096, 512), np.float32)
    cache[7] = 1
    kept = small_outputs({"cache": cache}, np.random.default_rng(0))["cache"]
    assert kept.values.sum() == 512


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("mixed_pipeline", "cannot run its stage 'scale'"),
        ("lacking", r"uses ops that quantlab cannot run: linear \(1x\)\.$"),
        ("large", "would take too long to run; `quantlab verify` makes them"),
    ],
)
def test_what_cannot_be_run_is_said_and_still_gets_digests(kind, reason, tmp_path, monkeypatch):
    if kind == "lacking":
        monkeypatch.delitem(OPS, "linear")
    if kind == "large":
        monkeypatch.setattr(recording, "_SYNTHETIC_COST", 300 * feature_packages.WEIGHT.size)
    path = feature_packages.package(kind if kind in feature_packages.KINDS else "plain")
    with pytest.warns(QuantlabWarning, match=f"no cases were stored for {path.name}, .*{reason}"):
        store_cases(tmp_path / "cases.zip", read_package(path))
    found = read_cases(tmp_path / "cases.zip")
    assert not found.cases[0].calls
    assert feature_packages.SPEC in found.digests[path.name]


def test_a_second_kind_of_input_is_tried_where_the_first_gives_nan(tmp_path):
    path = build(tmp_path / "m.mlpackage", lambda x: mb.sqrt(x=x), [((9,), "fp32")])
    (case,) = stored(path, tmp_path)
    assert case.calls[0].inputs["x"].values.min() > 0


def test_damaged_newer_and_pickled_cases_are_refused(tmp_path):
    stored(feature_packages.package("plain"), tmp_path)
    path = tmp_path / "cases.zip"
    whole = path.read_bytes()
    with np.load(path) as archive:
        arrays = dict(archive)

    def refused(message, **changes):
        if changes:
            with path.open("wb") as file:
                np.savez(file, **arrays | changes)
        with pytest.raises(InputError, match=message):
            read_cases(path)

    for length in range(0, len(whole), 97):
        path.write_bytes(whole[:length])
        refused("is damaged")
    index = json.loads(arrays["index"].tobytes())
    newer = json.dumps(index | {"format_version": 2}).encode()
    refused("format version 2.*upgrade", index=np.frombuffer(newer, np.uint8))
    refused("is damaged.*pickle", **{"0": np.array([print], object)})
    index["cases"][0]["calls"][0]["inputs"]["x"][0] = [10**6, 10**6]
    refused("past the limit", index=np.frombuffer(json.dumps(index).encode(), np.uint8))
