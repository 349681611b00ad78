"""A run deletes and replaces only what a run wrote, and names whatever else --force replaces."""

import json
import os
import shutil
from functools import partial

import pytest
from run_files import read_csv, weight_file

from quantlab.support import filenames

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")

UNWRITTEN = (*filenames.ABOUT_THE_SEARCH, "samples.csv", "steps.csv", "repairs.csv", "notes.txt")
MINE = "sample,name,number,step,point,op\n1,2,3,4,5,6\n"


def plant(folder, names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).write_text(MINE)


def are_kept(folder, names):
    return all((folder / name).read_text() == MINE for name in names)


@pytest.mark.slow
def test_files_that_the_recipe_does_not_write_are_never_touched(small_recipe, cli, tmp_path):
    plant(out := tmp_path / "out", UNWRITTEN)
    for flags in ([], [], ["--force"], ["--force", "--set", "quantize.scheme=int4"]):
        status, _, errors = cli("run", small_recipe(), "--out", out, *flags)
        assert status == 0, errors
        assert are_kept(out, UNWRITTEN)
    assert cli("report", out)[0] == 0


@pytest.mark.parametrize("has_run", [False, True])
def test_a_file_in_the_way_is_named_before_it_is_replaced(has_run, small_recipe, cli, tmp_path):
    out, names = tmp_path / "out", ["samples.csv", "layers.csv", "report.html"]
    if has_run:
        assert cli("run", small_recipe(), "--out", out)[0] == 0
    plant(out, names)
    status, _, errors = cli("run", small_recipe(evaluate=True), "--out", out)
    assert status != 0
    assert all(name in errors for name in names)
    assert are_kept(out, names)
    status, _, errors = cli("run", small_recipe(evaluate=True), "--out", out, "--force")
    assert status == 0
    assert all(f"--force replaces {name}" in errors for name in names)
    assert len(read_csv(out / "samples.csv")) == 6


@pytest.mark.slow
def test_a_table_of_the_run_goes_with_its_package(small_recipe, cli, tmp_path):
    out = tmp_path / "out"
    assert cli("run", small_recipe(evaluate=True), "--out", out)[0] == 0
    saved_again = (out / "samples.csv").read_text().replace(",", ";")
    (out / "samples.csv").write_text(saved_again, encoding="utf-8-sig")
    assert cli("run", small_recipe(), "--out", out)[0] == 0
    assert not (out / "samples.csv").exists()
    (out / "samples.csv").write_text(saved_again)
    assert cli("run", small_recipe(), "--out", out, "--force")[0] == 0
    assert (out / "samples.csv").read_text() == saved_again


@pytest.mark.slow
def test_a_record_of_format_1_claims_only_what_such_a_run_wrote(small_recipe, cli, tmp_path):
    out = tmp_path / "out"
    old = {"quantize": {"protect": False, "negative_scales": True, "shrinkage": False}}
    assert cli("run", small_recipe(**old), "--out", out)[0] == 0
    made = json.loads((out / ".run.json").read_text())["made"]
    record = json.dumps({"version": 1, "made": made, "packages": ["model.mlpackage"]})
    plant(out, UNWRITTEN)
    for flags in ([], ["--force"]):
        (out / ".run.json").write_text(record)
        status, _, errors = cli("run", small_recipe(), "--out", out, *flags)
        assert status == 0, errors
        assert are_kept(out, UNWRITTEN)


def test_a_record_cannot_claim_other_files(small_recipe, cli, tmp_path):
    out = tmp_path / "out"
    assert cli("run", small_recipe(), "--out", out)[0] == 0
    plant(tmp_path, ["beside.mlpackage", "out/notes.txt"])
    record = json.loads((out / ".run.json").read_text())
    record["files"] += ["../beside.mlpackage", "notes.txt", str(tmp_path / "beside.mlpackage")]
    (out / ".run.json").write_text(json.dumps(record))
    assert cli("run", small_recipe(), "--out", out, "--force")[0] == 0
    assert are_kept(tmp_path, ["beside.mlpackage", "out/notes.txt"])


@pytest.mark.slow
def test_a_sweep_keeps_a_users_table(small_recipe, cli, tmp_path):
    out, recipe = tmp_path / "out", small_recipe(quantize={"scheme": ["int8", "int4"]})
    assert cli("run", recipe, "--out", out)[0] == 0
    plant(out, ["results.csv"])
    status, _, errors = cli("run", recipe, "--out", out)
    assert (status != 0, "results.csv" in errors, are_kept(out, ["results.csv"])) == (True,) * 3


@pytest.mark.parametrize("command", ["quantize", "convert", "run"])
def test_the_input_is_safe_on_a_disk_that_ignores_case(
    command, overflowing, small_recipe, cli, tmp_path, monkeypatch
):
    source = shutil.copytree(overflowing / "model.mlpackage", tmp_path / "Out/model.mlpackage")
    before = weight_file(source.parent).read_bytes()

    def ignoring_case(function, path, *arguments, **options):
        if isinstance(path, str | os.PathLike):
            path = str(path).replace(f"{tmp_path}/out", f"{tmp_path}/Out")
        return function(path, *arguments, **options)

    for name in ("stat", "access"):
        monkeypatch.setattr(os, name, partial(ignoring_case, getattr(os, name)))
    arguments = {
        "quantize": [source, "--scheme", "int8", "--out", tmp_path / "out/model.mlpackage"],
        "convert": [source, "--out", tmp_path / "out/model.mlpackage/inside.mlpackage"],
        "run": [small_recipe(model=source), "--out", tmp_path / "out"],
    }
    status, _, errors = cli(command, *arguments[command], "--force")
    assert status != 0
    assert "overlaps the input" in errors
    assert weight_file(source.parent).read_bytes() == before


def test_a_users_recipe_or_package_under_a_recorded_name_stays(
    overflowing, small_recipe, cli, tmp_path
):
    out = tmp_path / "out"
    assert cli("run", small_recipe(), "--out", out)[0] == 0
    shutil.copy(small_recipe(), out / "recipe.yaml")
    assert "its own recipe" in cli("run", out / "recipe.yaml", "--out", out, "--force")[2]
    (out / "recipe.yaml").unlink()
    shutil.rmtree(out / "model.mlpackage")
    shutil.copytree(overflowing / "model.mlpackage", out / "model.mlpackage")
    assert "model.mlpackage exists and is not from" in cli("run", small_recipe(), "--out", out)[2]


def test_a_report_on_a_stopped_run_does_not_block_it(small_recipe, cli, tmp_path, monkeypatch):
    out = tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr("quantlab.runs.pipeline.choose_plans", None)
        with pytest.raises(TypeError):
            cli("run", small_recipe(), "--out", out)
    assert cli("report", out)[0] == 0
    assert cli("run", small_recipe(), "--out", out)[0] == 0


def test_a_sweep_knows_its_table_of_failures_and_reads_no_other(small_recipe, cli, tmp_path):
    out, recipe = tmp_path / "out", small_recipe(quantize={"scheme": ["int8", "int4"]})
    plant(out, UNWRITTEN)
    assert cli("run", recipe, "--out", out)[0] == 0
    (out / "results.csv").write_text("run,variant,error\nscheme=int4,failed,too small\n")
    assert cli("run", recipe, "--out", out)[0] == 0
    assert are_kept(out, UNWRITTEN)
