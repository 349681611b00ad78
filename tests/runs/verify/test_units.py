"""Where Core ML runs a package, and what is left when it crashes or hangs."""

import gc
import json
import multiprocessing
import os
import time
import warnings
import weakref
from pathlib import Path

import coreml_stand_in
import feature_packages
import numpy as np
import pytest
from coreml_stand_in import pretend_to_be_a_mac

from quantlab.mil.read import read_package
from quantlab.runs.verify import units
from quantlab.runs.verify.child import Child, CrashError, HangError, child_process
from quantlab.runtime.compute_plan import cost_shares
from quantlab.runtime.coreml import CoreMLModel, loaded, why_no_coreml
from quantlab.support.errors import InputError, QuantlabWarning
from quantlab.support.files import check_package_out

pytestmark = pytest.mark.slow


def verified(cli, path):
    status, output, errors = cli("verify", path, "--json")
    return status, json.loads(output), errors


def test_each_device_gets_its_share_of_the_cost(cli, monkeypatch):
    pretend_to_be_a_mac(monkeypatch)
    status, found, errors = verified(cli, feature_packages.package("pipeline"))
    assert (status, "warning" in errors) == (0, False)
    # Two `linear` ops at 100 each, and an `add` at 1.
    assert found["coreml_ane_share_ane"] == pytest.approx(200 / 201)
    assert found["coreml_ane_share_cpu"] == pytest.approx(1 / 201)
    assert (found["coreml_ane_share_gpu"], found["coreml_cpu_share_cpu"]) == (0, 1)
    assert not any(column.endswith("_warning") for column in found)


@pytest.mark.parametrize(("target", "warned"), [(None, "gpu ane"), ("ane", "gpu ane all")])
def test_a_small_share_is_a_warning(target, warned, cli, monkeypatch, tmp_path):
    path = feature_packages.copy_of("ranged", tmp_path)
    spec = feature_packages.read_spec(path)
    record = {"format_version": 1, "recipe": {"target": {"compute": target}}}
    spec.description.metadata.userDefined["quantlab.provenance"] = json.dumps(record)
    feature_packages.write_spec(path, spec)
    pretend_to_be_a_mac(monkeypatch, accelerated=())
    status, found, errors = verified(cli, path)
    assert status == 0
    assert [c.split("_")[1] for c in found if c.endswith("_warning")] == warned.split()
    assert "only 0% of the cost of ranged.mlpackage for the Neural Engine (CPU 100%)" in errors
    assert "reshapeFrequency" in found["coreml_ane_warning"]


def test_a_function_with_no_plan_gets_no_share(cli, monkeypatch):
    pretend_to_be_a_mac(monkeypatch)
    status, found, _ = verified(cli, feature_packages.package("two_functions"))
    assert status == 0
    assert [c for c in found if c.startswith("coreml_ane_share_ane")] == [
        "coreml_ane_share_ane.two_functions.negated"
    ]
    assert "Where function 'project'" in found["coreml_ane_warning"]
    assert found["coreml_ane_warning"] in found["not_checked"]


def test_a_virtual_mac_is_never_asked_for_its_neural_engine(cli, monkeypatch):
    loads = pretend_to_be_a_mac(monkeypatch, is_virtual=True)
    status, found, _ = verified(cli, feature_packages.package("plain"))
    assert (status, [unit for _, unit, _ in loads]) == (0, ["CPU_ONLY", "CPU_AND_GPU"])
    assert "Core ML on ane: this Mac has no Neural Engine." in found["not_checked"]
    assert not any(column.startswith(("coreml_ane", "coreml_all")) for column in found)


def test_scoring_warns_if_the_named_device_does_little(monkeypatch):
    package, inputs = read_package(feature_packages.package("plain")), {"x": np.ones((1, 8))}
    pretend_to_be_a_mac(monkeypatch, accelerated=())
    with pytest.warns(QuantlabWarning, match="only 0% .* for the Neural Engine"):
        CoreMLModel(package, unit="ane").predict(inputs)
    with warnings.catch_warnings(action="error", category=QuantlabWarning):
        CoreMLModel(package, unit="all").predict(inputs)
        pretend_to_be_a_mac(monkeypatch)
        CoreMLModel(package, unit="ane").predict(inputs)


def test_the_last_inputs_outlive_the_model(monkeypatch):
    loads = pretend_to_be_a_mac(monkeypatch)
    CoreMLModel(read_package(feature_packages.package("plain"))).predict({"x": np.ones((1, 8))})
    gc.collect()
    assert [held().tolist() for held in loads.lent] == [[[1] * 8]]


def test_a_model_is_freed_before_its_child_is_killed(cli, monkeypatch):
    """Only then does coremltools delete its compiled copy."""
    models = []

    def tracked(*arguments):
        models.append(weakref.ref(model := loaded(*arguments)))
        return model

    path = feature_packages.package("stateful")
    pretend_to_be_a_mac(monkeypatch)
    monkeypatch.setattr("quantlab.runtime.coreml.loaded", tracked)
    gc.disable()
    try:
        verified(cli, path)
        assert [model() for model in models] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize(("macos", "runs"), [("15.7", False), ("16.0", True), ("26.1", True)])
def test_macos_26_is_known_by_either_number(macos, runs, monkeypatch):
    pretend_to_be_a_mac(monkeypatch, macos)
    assert (why_no_coreml(26) is None) == runs


def test_an_old_macos_has_no_plan(monkeypatch):
    pretend_to_be_a_mac(monkeypatch, macos="14.2")
    with pytest.raises(InputError, match=r"macOS >= 14\.4"):
        cost_shares(feature_packages.package("plain"), "main", "ane")


@pytest.mark.parametrize(
    ("kind", "unit", "macos", "is_given"),
    [
        (("ranged",), "ane", "15.1", True),
        (("flexible_image", "range"), "all", "26.0", True),
        (("ranged",), "cpu", "15.1", False),
        (("ranged",), "ane", "14.6", False),
        (("enumerated",), "ane", "15.1", False),
        (("stateful",), "ane", "15.1", False),
        (("pipeline",), "ane", "15.1", False),
    ],
    ids=str,
)
def test_a_range_of_shapes_is_loaded_with_the_hint(kind, unit, macos, is_given, monkeypatch):
    package = read_package(feature_packages.package(*kind))
    loads = pretend_to_be_a_mac(monkeypatch, macos)
    loaded(package, None, unit)
    assert loads.hints == [{"reshapeFrequency": "Infrequent"} if is_given else {}]


def test_a_package_that_coreml_was_never_asked_about_does_not_load(monkeypatch):
    package = read_package(feature_packages.package("plain"))
    pretend_to_be_a_mac(monkeypatch)
    monkeypatch.setattr(coreml_stand_in.mlmodel, "_MLModelProxy", None)
    with pytest.raises(InputError, match="native library"):
        loaded(package, None, "cpu")


def test_a_hang_costs_a_unit_and_a_crash_of_the_plan_only_the_shares(cli, monkeypatch):
    def call(_, function, *arguments):
        if arguments[-1] == "gpu":
            raise HangError("gave no answer in 900 s")
        if arguments[-1] == "ane" and function is units.cost_shares:
            raise CrashError("was ended by SIGSEGV")
        return function(*arguments)

    pretend_to_be_a_mac(monkeypatch)
    monkeypatch.setattr(Child, "call", call)
    status, found, _ = verified(cli, feature_packages.package("plain"))
    assert status == 1
    assert "--timeout" in found["coreml_gpu_error"]
    assert "SIGSEGV" in found["coreml_ane_warning"]
    assert ("coreml_ane_sqnr_db" in found, "coreml_ane_share_ane" in found) == (True, False)


def test_a_child_is_kept_until_it_crashes_or_hangs(capfd):
    with child_process(timeout=120) as child:
        first = child.call(os.getpid)
        with pytest.raises(InputError, match="must end in"):
            child.call(check_package_out, Path("a.txt"), False, "")
        child.call(os.write, 1, b"noise")
        assert child.call(os.getpid) == first != os.getpid()
        with pytest.raises(CrashError, match=r"status 1, after printing .ValueError"):
            child.call(int, "x")
        assert child.call(os.getpid) != first
    with child_process(timeout=0.2) as child, pytest.raises(HangError, match=r"in 0\.2 s"):
        child.call(time.sleep, 600)
    assert not multiprocessing.active_children()
    assert capfd.readouterr() == ("", "")


def test_a_crash_leaves_an_error_and_the_next_unit_goes_on(cli, monkeypatch):
    path = feature_packages.package("plain")
    pretend_to_be_a_mac(monkeypatch)
    monkeypatch.setattr(Child, "call", coreml_stand_in.call_in_a_mac_that_aborts)
    monkeypatch.setattr("quantlab.runs.verify.check.UNITS", ["ane", "all"])
    status, found, _ = verified(cli, path)
    assert status == 1
    assert 'SIGKILL, after printing "ANECCompile() FAILED"' in found["coreml_ane_error"]
    assert (found["coreml_all_sqnr_db"] > 100, found["coreml_all_share_gpu"]) == (True, 1)
