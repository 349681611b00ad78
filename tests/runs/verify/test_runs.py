"""What a run stores and records, `quantlab verify`, and scoring through a stand-in for Core ML."""

import json
import shutil

import coremltools as ct
import feature_packages
import numpy as np
import pytest
import torch
import whisper_models
from coreml_stand_in import pretend_to_be_a_mac
from filelock import FileLock
from language_models import LENGTH, load_source, windows_of
from run_files import read_csv, weight_file, write_recipe

import quantlab
from quantlab.mil import provenance
from quantlab.mil.read import read_package
from quantlab.runs.verify import recording
from quantlab.runs.verify.cases import read_cases
from quantlab.runtime.ops import OPS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]


@pytest.fixture(scope="module")
def finished(llama, texts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    recipe = write_recipe(
        folder / "mine.yaml",
        model=llama,
        convert={"length": LENGTH},
        calibration={"data": texts / "calibration.txt", "samples": 4},
        quantize={"method": "gptq"},
        evaluate={"data": texts / "test.txt", "samples": 3},
        seed=5,
    )
    return quantlab.run(recipe, folder / "run").folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def recorded(package):
    metadata = ct.models.MLModel(str(package), skip_model_load=True).user_defined_metadata
    return json.loads(metadata["quantlab.provenance"])


def holds(package, text):
    return any(text.encode() in file.read_bytes() for file in package.rglob("*") if file.is_file())


def test_cases_are_windows_of_the_data_with_the_logits_of_the_package(finished, llama, texts):
    (case,) = read_cases(finished / "cases.zip").cases
    windows = windows_of((texts / "test.txt").read_text())[[0, 4]]
    with torch.no_grad():
        logits = load_source(llama)(windows).logits
    assert case.origin == "data"
    for call, window, expected in zip(case.calls, windows, logits, strict=True):
        kept = call.outputs["logits"]
        assert call.inputs["input_ids"].array().tolist() == [window.tolist()]
        assert 0 < np.abs(kept.values - expected.flatten().numpy()[kept.positions]).mean() < 0.05


def test_off_a_mac_verify_says_what_it_could_not_check_and_writes_nothing(run, cli):
    before = {path: path.read_bytes() for path in run.iterdir() if path.is_file()}
    status, output, errors = cli("verify", run)
    assert status == 0, errors
    checked, unchecked = output.split("Not checked:")
    assert "gives the stored outputs of model.mlpackage on 2 data call(s)" in checked
    assert "Core ML runs only on macOS" in unchecked
    assert before == {path: path.read_bytes() for path in run.iterdir() if path.is_file()}

    status, output, errors = cli("verify", run / "model.mlpackage", "--json")
    assert status == 0, errors
    assert "no cases.zip" in json.loads(output)["not_checked"][0]


def _flip_a_bit(run):
    content = bytearray(weight_file(run).read_bytes())
    content[len(content) // 2] ^= 1
    weight_file(run).write_bytes(content)


def _raise_the_format(run):
    rows = read_csv(run / "results.csv")
    (run / "results.csv").write_text(f"variant,format_version\n{rows[0]['variant']},99\n")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_flip_a_bit, "weight.bin differs"),
        (lambda run: weight_file(run).unlink(), "weight.bin is missing"),
        (lambda run: shutil.rmtree(run / "model.mlpackage"), "model.mlpackage is missing"),
        (lambda run: (run / "cases.zip").write_text("PK"), "cases.zip is damaged"),
        (_raise_the_format, "upgrade"),
        (lambda run: (shutil.rmtree(run), run.mkdir()), "holds no package"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_a_damaged_run_is_one_error(damage, message, run, cli):
    damage(run)
    status, output, errors = cli("verify", run)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors


def test_a_rerun_that_fails_while_scoring_leaves_the_earlier_run(run, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    before, recipe = files(), shutil.copy(run / "recipe.yaml", run.parent)
    monkeypatch.setattr("quantlab.runs.pipeline.score_packages", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        quantlab.run(recipe, run, overrides={"evaluate.samples": 2})
    assert files() == before


def test_an_executor_that_computes_otherwise_is_noticed(run, cli, monkeypatch):
    monkeypatch.setitem(OPS, "silu", OPS["relu"])
    status, _, errors = cli("verify", run)
    assert status == 2
    assert "no longer gives the stored outputs" in errors


def test_on_a_mac_figures_are_added_and_then_replaced(run, cli, monkeypatch):
    before = read_csv(run / "results.csv", "variant")
    loads = pretend_to_be_a_mac(monkeypatch)
    status, output, errors = cli("verify", run)
    assert status == 0, errors
    assert "Not checked" not in output
    assert [unit for _, unit, _ in loads] == ["CPU_ONLY", "CPU_AND_GPU", "CPU_AND_NE", "ALL"]
    rows = read_csv(run / "results.csv", "variant")
    for unit in ("cpu", "gpu", "ane", "all"):
        assert 40 < float(rows["quantized"][f"coreml_{unit}_sqnr_db"]) < 90
        assert float(rows["quantized"][f"coreml_{unit}_ms"]) > 0
        assert rows["float"][f"coreml_{unit}_ms"] == ""
    assert all(before[name].items() <= rows[name].items() for name in before)
    assert "macOS 15.1" in (run / "report.html").read_text()

    def overflow(unit, outputs):
        if unit == "CPU_AND_GPU":
            outputs["logits"][0, 3] = np.nan

    pretend_to_be_a_mac(monkeypatch, refused=["CPU_AND_NE"], spoil=overflow)
    status, output, _ = cli("verify", run)
    row = read_csv(run / "results.csv", "variant")["quantized"]
    assert (status, output.partition("Failed:")[2].count("Core ML")) == (1, 2)
    assert "Error compiling model" in row["coreml_ane_error"]
    assert "coreml_ane_ms" not in row
    assert float(row["coreml_gpu_sqnr_db"]) == -200
    assert float(row["coreml_all_sqnr_db"]) > 40

    with FileLock(run / ".lock"):
        status, _, errors = cli("verify", run)
    assert status == 2
    assert "another run is writing" in errors

    pretend_to_be_a_mac(monkeypatch, macos="14.6")
    status, output, _ = cli("verify", run)
    assert status == 0
    assert "needs macOS 15" in output


def test_a_run_with_no_data_leaves_a_large_model_to_verify(
    llama_package, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr(recording, "_SYNTHETIC_COST", 1e6)
    result = quantlab.run(write_recipe(tmp_path / "a.yaml", model=llama_package), tmp_path / "run")
    assert "no cases were stored" in result.rows["quantized"]["warnings"]
    pretend_to_be_a_mac(monkeypatch)
    status, output, errors = cli("verify", result.folder, "--json")
    assert status == 0, errors
    assert json.loads(output)["coreml_ane_sqnr_db"] > 40


def test_a_package_that_the_executor_cannot_run_is_still_loaded(run, cli, monkeypatch):
    monkeypatch.delitem(OPS, "linear")
    pretend_to_be_a_mac(monkeypatch)
    monkeypatch.setattr(quantlab, "load", lambda *_: None)
    status, output, errors = cli("verify", run / "model.mlpackage")
    assert status == 0, errors
    assert "Core ML on ane: it loads." in output
    assert "cannot run: linear" in output.partition("Not checked:")[2]


@pytest.mark.parametrize("layout", ["prefill", "step", "stateful"])
def test_the_coreml_backend_scores_each_layout(layout, llama, texts, tmp_path, monkeypatch, cli):
    keys = {
        "model": llama,
        "convert": {"length": LENGTH, "layout": layout},
        "target": {"compute": "ane"},
        "evaluate": {"data": texts / "test.txt", "samples": 2, "context": 6},
    }
    recipe = write_recipe(tmp_path / "a.yaml", **keys)
    expected = quantlab.run(recipe, tmp_path / "run").rows
    (case,) = read_cases(tmp_path / "run" / "cases.zip").cases
    assert (case.origin, len(case.calls)) == ("data", 2 if layout == "prefill" else 3)
    assert cli("verify", tmp_path / "run")[0] == 0

    def flatten(unit, outputs):
        outputs["logits"] *= 0

    loads = pretend_to_be_a_mac(monkeypatch)
    rows = quantlab.run(recipe, tmp_path / "run", overrides={"backend": "coreml"}).rows
    assert [unit for _, unit, _ in loads] == ["CPU_AND_NE"] * 2
    for name, row in rows.items():
        assert (row["backend"], row["precision"]) == ("coreml-ane-macos15.1", "native")
        assert row["perplexity"] == pytest.approx(expected[name]["perplexity"], rel=2e-3)

    pretend_to_be_a_mac(monkeypatch, spoil=flatten)
    options = "--data", texts / "test.txt", "--samples", 1, "--context", 4, "--json"
    package = tmp_path / "run" / "model.mlpackage"
    status, output, errors = cli("eval", package, "--backend", "coreml", *options)
    assert status == 0, errors
    assert json.loads(output)["perplexity"] == pytest.approx(256)


def test_whisper_has_cases_for_both_parts_and_decodes_through_coreml(tmp_path, cli, monkeypatch):
    recipe = write_recipe(
        tmp_path / "a.yaml",
        model=whisper_models.save_whisper(tmp_path / "whisper"),
        evaluate={"data": whisper_models.save_speech(tmp_path / "audio", 0, [0.6])},
    )
    expected = quantlab.run(recipe, tmp_path / "run").rows["quantized"]
    cases = read_cases(tmp_path / "run" / "cases.zip").cases
    assert [(c.package, c.origin, len(c.calls)) for c in cases] == [
        ("encoder.mlpackage", "data", 1),
        ("decoder.mlpackage", "data", 3),
    ]
    assert not any(holds(tmp_path / "run" / case.package, str(tmp_path)) for case in cases)
    loads = pretend_to_be_a_mac(monkeypatch)
    row = quantlab.run(recipe, tmp_path / "run", overrides={"backend": "coreml"}).rows["quantized"]
    assert len(loads) == 4
    assert row["kl"] != expected["kl"]
    assert row["kl"] == pytest.approx(expected["kl"], abs=1e-3)
    figures = json.loads(cli("verify", tmp_path / "run", "--json")[1])
    parts = figures["coreml_cpu_ms.encoder"] + figures["coreml_cpu_ms.decoder"]
    assert figures["coreml_cpu_ms"] == pytest.approx(parts)


@pytest.mark.parametrize("kind", [("classifier", "string"), ("two_functions",)], ids=str)
def test_eval_through_coreml_takes_classifiers_and_functions(kind, tmp_path, cli, monkeypatch):
    package = feature_packages.package(*kind)
    for rows in (1, 2) if kind == ("two_functions",) else (1,):
        np.savez(tmp_path / f"{rows}.npz", x=np.linspace(-9, 9, rows * 8).reshape(rows, 8))
    loads = pretend_to_be_a_mac(monkeypatch)
    options = "--data", tmp_path, "--reference", package, "--backend", "coreml", "--json"
    status, output, errors = cli("eval", package, *options, "--compute", "gpu")
    assert status == 0, errors
    assert json.loads(output)["sqnr_db"] > 100
    assert [unit for _, unit, _ in loads] == ["CPU_AND_GPU"] * len(list(tmp_path.glob("*.npz")))


def test_off_a_mac_the_backend_is_refused_before_the_model_is_opened(texts, tmp_path, cli):
    data = texts / "test.txt"
    recipe = write_recipe(
        tmp_path / "a.yaml", model="./absent", evaluate={"data": data}, backend="coreml"
    )
    for command in (
        ("run", recipe, "--out", tmp_path / "run"),
        ("eval", "./absent", "--data", data, "--backend", "coreml"),
    ):
        status, _, errors = cli(*command)
        assert status == 2
        assert "Core ML runs only on macOS" in errors
    assert not (tmp_path / "run").exists()


def test_the_package_and_the_results_record_one_provenance(finished, llama, llama_package):
    record = recorded(finished / "model.mlpackage")
    row = read_csv(finished / "results.csv", "variant")["quantized"]
    assert record["recipe"] == json.loads(row["recipe"])
    assert record["recipe"]["model"] == llama.name
    assert record["recipe"]["calibration"]["data"] == "calibration.txt"
    assert record["data_hashes"] == {
        "calibration": row["calibration_hash"],
        "evaluation": row["data_hash"],
    }
    assert record["model_hash"] == row["model_hash"] == read_package(llama_package).digest
    assert (record["revision"], record["seed"], row["seed"]) == (row["revision"], 5, "5")
    assert record["versions"]["torch"] == row["torch_version"]
    assert not holds(finished / "model.mlpackage", str(llama.parent))


def test_no_database_address_is_recorded(llama_package):
    recipe = {"search": {"storage": "postgresql://ada:secret@db.example/runs", "trials": 3}}
    record = provenance.describe(read_package(llama_package), recipe)
    assert record["recipe"] == {"search": {"trials": 3}}


def test_quantizing_again_records_its_own_provenance(finished, tmp_path, cli):
    out = tmp_path / "again.mlpackage"
    assert cli("quantize", finished / "model.mlpackage", "--scheme", "int4", "--out", out)[0] == 0
    record = recorded(out)
    assert record["recipe"]["quantize"] == {"scheme": "int4", "method": "rtn"}
    assert (record["data_hashes"], record["seed"]) == ({}, None)
    assert record["source_provenance"] == recorded(finished / "model.mlpackage")
    assert not holds(out, str(finished.parent))


def test_a_newer_provenance_is_refused(tmp_path, cli):
    path = feature_packages.copy_of("plain", tmp_path)
    spec = feature_packages.read_spec(path)
    spec.description.metadata.userDefined["quantlab.provenance"] = '{"format_version": 2}'
    feature_packages.write_spec(path, spec)
    status, _, errors = cli("verify", path)
    assert status == 2
    assert "format version 2" in errors


def test_a_converted_folder_is_found_here_and_asked_for_elsewhere(
    llama, texts, tmp_path, cli, monkeypatch
):
    out = tmp_path / "float.mlpackage"
    assert cli("convert", llama, "--length", LENGTH, "--out", out)[0] == 0
    assert not holds(out, str(llama.parent))
    command = "eval", out, "--data", texts / "test.txt", "--samples", 1
    assert cli(*command)[0] == 0
    monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path / "another machine"))
    status, _, errors = cli(*command)
    assert status == 2
    assert f"a folder named '{llama.name}'" in errors
    assert cli(*command, "--tokenizer", llama)[0] == 0
