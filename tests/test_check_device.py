"""scripts/check_device.py, off a Mac and with the stand-in for Core ML."""

import importlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from builders import decoded_by_coremltools
from coreml_stand_in import pretend_to_be_a_mac

from quantlab.mil.constexpr import constant_value
from quantlab.mil.pairs import OPERANDS
from quantlab.mil.validate import validate
from quantlab.models.convert import CONVERTERS, LAYOUTS
from quantlab.models.inspect.activations import count_inputs
from quantlab.runs.verify.child import Child, CrashError, HangError
from quantlab.support.errors import InputError
from quantlab.weights.schemes import SCHEMES
from quantlab.weights.schemes.half import Half

pytestmark = pytest.mark.slow


@pytest.fixture
def script(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("check_device")


@pytest.fixture
def subjects(script):
    return importlib.import_module("device_packages").subjects


@pytest.fixture
def checked(script, capsys):
    """The exit status, the table's cells by package, and all that was printed."""

    def call(*arguments):
        status, output = script.main(arguments), capsys.readouterr().out
        lines = [line.split("|")[1:-1] for line in output.splitlines() if line.startswith("|")]
        return status, {n.strip(): [c.strip() for c in cells] for n, *cells in lines[2:]}, output

    return call


def written(script, *only):
    return {row.name: row for row in script.write_packages(only)}


def operands(row, parameter):
    (function,) = row.package.functions
    ops = [op for op in function.ops if op.type.startswith("constexpr_")]
    return [constant_value(function, op.argument(parameter)) for op in ops]


def test_packages_with_pairs_round_every_kind_of_op(script):
    rows = written(script, "activations, iOS 17")
    assert list(rows) == ["int8 activations, iOS 17", "uint8 activations, iOS 17"]
    for row in rows.values():
        counts = count_inputs(row.package.functions)
        assert counts == {"conv": (2, 2)} | dict.fromkeys(OPERANDS.keys() - {"conv"}, (1, 1))


def test_the_registries_decide_what_is_written(subjects, monkeypatch):
    class Other(Half):
        name = "other"
        families = (name,)

    monkeypatch.setitem(SCHEMES, Other, None)
    names = [subject.name for subject in subjects()]
    assert max(Counter(names).values()) == 1
    assert {"other", "int4-b32", "uint4-b32-float", "lut3-g16", "lut4, iOS 16"} <= set(names)
    assert "lut3, iOS 16" not in names
    assert {f"{layout} layout, fused attention" for layout in LAYOUTS} <= set(names)
    assert {f"{kind} model" for kind in CONVERTERS} - set(names) == {"causal-lm model"}


def test_off_a_mac_it_writes_and_runs_none(checked):
    status, cells, output = checked("--only", "lut2-g16")
    assert (status, cells) == (0, {})
    assert "Wrote 1 package(s) to runs/check-device, and ran none" in output
    assert [path.name for path in Path("runs/check-device").iterdir()] == ["lut2-g16.mlpackage"]
    with pytest.raises(InputError, match="no package has 'lut5'"):
        checked("--only", "lut5")


def test_each_choice_is_really_made(script):
    rows = written(script, "uint4-sym-b32", "int8, iOS 16", "int8, stacked", "repaired", "shapes")
    for row in rows.values():
        validate(row.package)
    plain, negated = rows["uint4-sym-b32"], rows["uint4-sym-b32, negative scales"]
    assert {(s < 0).mean() for s in operands(plain, "scale")} == {0}
    assert {(s < 0).mean() for s in operands(negated, "scale")} == {0.5}
    for pair in (plain, negated), (rows["int8, iOS 16"], rows["int8, iOS 16, unsigned"]):
        first, second = (decoded_by_coremltools(row.package.path) for row in pair)
        np.testing.assert_equal(first, second)
    for name, dtype in (("int8, iOS 16", np.int8), ("int8, iOS 16, unsigned", np.uint8)):
        assert {codes.dtype.type for codes in operands(rows[name], "quantized_data")} == {dtype}
    assert [s.shape for s in operands(rows["int8, stacked experts"], "scale")] == [(4, 1, 256)]
    for name in ("range of shapes", "enumerated shapes"):
        assert [call.inputs["x"].shape[1] for call in rows[name].case.calls] == [256, 64, 1024]


def test_attention_is_written_both_ways(script):
    rows = [row for name, row in written(script, "prefill").items() if "rotated" not in name]
    kinds = [{op.type for op in row.package.functions[0].ops} for row in rows]
    assert ["scaled_dot_product_attention" in ops for ops in kinds] == [False, True]


def test_wrong_numbers_a_refusal_and_a_crash_each_cost_one_cell(checked, monkeypatch):
    def spoil(unit, outputs):
        if unit == "CPU_AND_GPU":
            outputs["y"] = outputs["y"] / 2

    def call(_, function, *arguments):
        if arguments[-1] == "ane" and "range" in str(arguments[0]):
            raise CrashError(f"was ended by SIGABRT in {Path.home()}/work")
        return function(*arguments)

    pretend_to_be_a_mac(monkeypatch, refused=["ALL"], spoil=spoil)
    monkeypatch.setattr(Child, "call", call)
    status, cells, output = checked("--only", "shapes", "iOS 26")
    assert status == 1
    assert output.startswith("macOS 15.1")
    assert cells["int8, iOS 26"] == ["not run [1]"] * 4
    cpu, gpu, ane, every = cells["range of shapes"]
    assert cpu.endswith(" dB, CPU 100%")
    assert float(cpu.split()[0]) > 50
    assert gpu.startswith("FAILED: 6 dB, GPU 9")
    assert (ane, every) == ("FAILED: crashed [2]", "FAILED: refused [3]")
    assert " dB, ANE 9" in cells["enumerated shapes"][2]
    assert "1. a package for iOS 26 needs macOS 26" in output
    assert "2. the process was ended by SIGABRT in ~/work" in output
    assert "Of 8 run(s) in Core ML, 5 failed." in output


def test_a_virtual_mac_passes_without_its_neural_engine(checked, monkeypatch):
    pretend_to_be_a_mac(monkeypatch, is_virtual=True)
    status, cells, output = checked("--only", "enumerated", "--units", "cpu", "all")
    assert (status, cells["enumerated shapes"][1]) == (0, "not run [1]")
    assert "1. this Mac has no Neural Engine" in output


def test_a_unit_that_keeps_hanging_is_given_up(script, monkeypatch):
    def hang(*_):
        raise HangError("gave no answer")

    (row,) = script.write_packages(["enumerated"])
    rows = [script.Row(row.name, row.package, row.case) for _ in range(5)]
    pretend_to_be_a_mac(monkeypatch)
    monkeypatch.setattr(Child, "call", hang)
    script.run_unit(rows, "ane", 1)
    assert [row.cells["ane"].text for row in rows] == ["hung"] * 3 + ["not run"] * 2


def test_an_interrupted_check_prints_what_it_has(script, monkeypatch, capsys):
    def interrupt(unit, _):
        if unit == "CPU_AND_GPU":
            raise KeyboardInterrupt

    pretend_to_be_a_mac(monkeypatch, spoil=interrupt)
    with pytest.raises(KeyboardInterrupt):
        script.main(["--only", "enumerated"])
    assert " dB, CPU 100% | not run | not run | not run |" in capsys.readouterr().out
