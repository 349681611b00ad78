"""`evaluate.sets`: rows, reports and sweeps with several sets."""

import numpy as np
import pytest
from builders import normal
from report_folders import result, sections, write_run
from run_files import read_csv, write_recipe

import quantlab
from quantlab.runs.recipe import load_recipe

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")


@pytest.fixture
def sets(overflowing, tmp_path):
    (tmp_path / "other").mkdir()
    for seed in range(4):
        np.savez(tmp_path / f"other/{seed}.npz", x=normal(4, 128, seed=20 + seed))
    return {"test": str(overflowing / "test"), "007": {"data": "other", "samples": 3}}


def rewritten(recipe, **keys):
    return write_recipe(recipe, **load_recipe(recipe).document.data | keys)


@pytest.mark.slow
def test_each_set_scores_as_it_does_alone(small_recipe, sets, cli, tmp_path):
    recipe = rewritten(small_recipe(baselines=["int4"]), evaluate={"sets": sets, "samples": 2})
    status, output, errors = cli("run", recipe, "--out", tmp_path / "run")
    assert status == 0, errors
    assert "007: sqnr_db" in output
    rows = {(r["variant"], r["set"]): r for r in read_csv(tmp_path / "run/results.csv")}
    assert list(rows) == [(v, s) for v in ("float", "quantized", "int4") for s in sets]
    samples = [(r["variant"], r["set"]) for r in read_csv(tmp_path / "run/samples.csv")]
    for name, (data, count) in {"test": (sets["test"], 2), "007": (tmp_path / "other", 3)}.items():
        overrides = {"evaluate": {"data": data, "samples": count}}
        alone = quantlab.run(recipe, tmp_path / name, overrides=overrides).rows
        assert "set" not in alone["float"]
        for variant in ("quantized", "int4"):
            assert float(rows[variant, name]["sqnr_db"]) == pytest.approx(alone[variant]["sqnr_db"])
            assert rows[variant, name]["data_hash"] == alone[variant]["data_hash"]
            assert samples.count((variant, name)) == count
    assert {"on-007", "worst-samples-of-test"} <= sections(tmp_path / "run/report.html").keys()
    again = quantlab.run(tmp_path / "run/recipe.yaml", tmp_path / "again").rows
    assert again["quantized/007"]["data_hash"] == rows["quantized", "007"]["data_hash"]


@pytest.mark.slow
def test_a_sweep_has_every_set_and_reruns_when_one_changes(small_recipe, sets, tmp_path):
    keys = {"evaluate": {"sets": sets}, "quantize": {"scheme": ["int4", "int8"]}}
    recipe, out = rewritten(small_recipe(), **keys), tmp_path / "sweep"
    before = quantlab.run(recipe, out).rows
    assert len(before) == 2 * 2 * 2
    assert "on each set share one protocol" in sections(out / "report.html")["summary"]
    np.savez(tmp_path / "other/0.npz", x=normal(4, 128, seed=99))
    after = quantlab.run(recipe, out).rows
    for name, is_same in {"test": True, "007": False}.items():
        key = f"scheme=int4/quantized/{name}"
        assert (before[key]["sqnr_db"] == after[key]["sqnr_db"]) == is_same


@pytest.mark.slow
def test_overlap_names_its_set(small_recipe, sets, overflowing, tmp_path):
    sets["seen"] = str(overflowing / "calibration")
    recipe = small_recipe(calibration=True, quantize={"method": "gptq"})
    warnings = quantlab.run(rewritten(recipe, evaluate={"sets": sets}), tmp_path / "run").warnings
    (warning,) = (warning for warning in warnings if "overlap" in warning)
    assert "100% of what is scored in the set seen" in warning


def scored(folder, **kls):
    rows = [
        result(variant, 4.0, kl * (variant != "float"), set=name, data_hash=name)
        for variant in ("float", "quantized")
        for name, kl in kls.items()
    ]
    return write_run(folder, {"results": rows})


def test_the_report_gives_the_mean_and_the_worst_set(cli, tmp_path):
    assert cli("report", scored(tmp_path / "a", wiki=0.02, **{"<b>": 0.08}))[0] == 0
    page = sections(tmp_path / "a/report.html")
    assert "Mean KL 0.0500 Over 2 sets Worst KL 0.0800 On <b>" in page["verdict"]
    assert "+2.00%" in page["on-wiki"]
    assert "+8.00%" not in page["on-wiki"]


def test_runs_are_compared_set_by_set(cli, tmp_path):
    a, b = scored(tmp_path / "a", wiki=0.02, code=0.08), scored(tmp_path / "b", wiki=0.1, code=0.3)
    assert cli("report", a, b, "--out", tmp_path / "all.html")[::2] == (0, "")
    rows = read_csv(tmp_path / "all.csv")
    found = {(row["set"], row["protocol"], row["protocol_differs"]) for row in rows}
    assert found == {("wiki", "1", ""), ("code", "2", "")}
    assert "b 4.00 0.200 0.300 code" in sections(tmp_path / "all.html")["summary"]

    other = write_run(tmp_path / "c", {"results": [result("quantized", 4.0, 0.1, set="code")]})
    errors = cli("report", a, other, "--out", tmp_path / "all.html")[2]
    assert "protocol of c differs from that of a in data_hash (123e45, not code)" in errors


@pytest.mark.parametrize(
    ("evaluate", "message"),
    [
        ({"sets": {"a": "pydoc-test"}, "data": "pydoc-test"}, "either `data` or `sets`"),
        ({"sets": {}}, "at least 1 item"),
        ({"sets": {"a": {"data": "pydoc-test", "sample": 1}}}, r"sets\.a\.sample\).*'samples'"),
        ({"sets": {"a": {"samples": 1}}}, "evaluate.sets.a.data=VALUE"),
        ({"sets": {"a": "gone.txt"}}, r"sets\.a\.data.*gone.txt does not exist"),
        ({"sets": {" ": "pydoc-test"}}, "a space"),
        ({"sets": {"a": "held-out", "b": {"data": "held-out", "samples": 1}}}, "keep one"),
    ],
)
def test_bad_sets_are_refused(evaluate, message, tmp_path):
    with pytest.raises(quantlab.InputError, match=message):
        load_recipe(write_recipe(tmp_path / "r.yaml", model="a/b", evaluate=evaluate))
