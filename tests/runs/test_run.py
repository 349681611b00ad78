"""`quantlab run` and `quantlab eval` on a tiny language model."""

import json
import shutil

import numpy as np
import pytest
import torch
from builders import decoded_by_coremltools
from filelock import FileLock
from language_models import LENGTH, load_source, windows_of
from run_files import read_csv, weight_file, write_recipe

import quantlab
from quantlab.mil.read import read_package
from quantlab.weights.sites import survey

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]


@pytest.fixture
def recipe(llama_package, texts, tmp_path):
    def write(**keys):
        defaults = {"model": llama_package, "evaluate": {"data": texts / "test.txt"}}
        return write_recipe(tmp_path / "mine.yaml", **defaults | keys)

    return write


@pytest.fixture
def gptq(texts):
    return {
        "calibration": {"data": texts / "calibration.txt"},
        "quantize": {"scheme": "int4-b32", "method": "gptq"},
    }


def test_scores_equal_transformers_given_the_written_weights(
    llama, texts, recipe, gptq, cli, tmp_path
):
    out = tmp_path / "run"
    path = recipe(model=llama, convert={"length": LENGTH}, **gptq)
    status, output, errors = cli("run", path, "--out", out, "--set", "evaluate.samples=4")
    assert status == 0, errors
    assert "warning" not in errors
    assert "perplexity" in output

    source, quantized = load_source(llama), load_source(llama)
    decoded = decoded_by_coremltools(out / "model.mlpackage")
    windows = windows_of((texts / "test.txt").read_text())[[0, 3, 6, 9]]
    with torch.no_grad():
        for name, parameter in quantized.named_parameters():
            if parameter.ndim == 2:
                parameter.copy_(torch.tensor(decoded[name.replace(".", "_")]))
        p, q = (model(windows, labels=windows) for model in (source, quantized))
    log_p, log_q = (result.logits[:, :-1].log_softmax(-1) for result in (p, q))
    rows = read_csv(out / "results.csv", "variant")
    assert list(rows) == ["float", "quantized"]
    assert float(rows["float"]["perplexity"]) == pytest.approx(p.loss.exp().item(), rel=1e-3)
    assert (float(rows["float"]["kl"]), float(rows["float"]["top1"])) == (0, 1)
    expected = {
        "perplexity": q.loss.exp(),
        "perplexity_ratio": (q.loss - p.loss).exp(),
        "kl": (log_p.exp() * (log_p - log_q)).sum(-1).mean(),
        "top1": (log_p.argmax(-1) == log_q.argmax(-1)).float().mean(),
    }
    row = rows["quantized"]
    for metric, value in expected.items():
        assert float(row[metric]) == pytest.approx(value.item(), rel=1e-3), metric
        assert float(row[f"{metric}_low"]) < float(row[metric]) < float(row[f"{metric}_high"])
    protocol = [row[key] for key in ("unit", "context", "stride", "tokens", "samples", "data")]
    assert protocol == ["token", "32", "32", "124", "4", "test.txt"]
    assert int(row["weight_bytes"]) == weight_file(out).stat().st_size
    assert str(tmp_path.parent) not in (out / "results.csv").read_text()
    assert {layer["method"] for layer in read_csv(out / "layers.csv")} == {"gptq"}

    reference = ("--reference", llama, "--samples", 4, "--json")
    status, output, _ = cli(
        "eval", out / "model.mlpackage", "--data", texts / "test.txt", *reference
    )
    scored = json.loads(output)
    for key in ("weight_bytes", "bits_per_weight", *expected, "kl_low", "tokens"):
        assert scored[key] == pytest.approx(float(row[key]))


def test_gptq_beats_rounding(recipe, gptq, tmp_path):
    calibrated = quantlab.run(recipe(**gptq), tmp_path / "gptq")
    plain = quantlab.run(recipe(quantize={"scheme": "int4-b32"}), tmp_path / "rtn")
    assert calibrated.rows["quantized"]["weight_bytes"] == plain.rows["quantized"]["weight_bytes"]
    assert calibrated.rows["quantized"]["kl"] < 0.7 * plain.rows["quantized"]["kl"]


def test_the_resolved_recipe_repeats_the_run_from_an_empty_cache(
    recipe, gptq, tmp_path, monkeypatch
):
    first = quantlab.run(recipe(**gptq), tmp_path / "first")
    monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    second = quantlab.run(first.folder / "recipe.yaml")
    assert weight_file(second.folder).read_bytes() == weight_file(first.folder).read_bytes()
    for name in ("results.csv", "layers.csv", "recipe.yaml"):
        assert (tmp_path / "runs/recipe" / name).read_text() == (first.folder / name).read_text()


def test_the_last_matching_rule_wins_and_layers_show_the_plan(recipe, llama_package, tmp_path):
    rules = [
        {"role": "head", "scheme": "uint8"},
        {"role": "mlp", "scheme": "int4-b48"},
        {"name": "*layers_0_*", "scheme": "fp16"},
    ]
    result = quantlab.run(
        recipe(quantize={"scheme": "int4", "rules": rules}, evaluate=None), tmp_path / "run"
    )
    layers = read_csv(result.folder / "layers.csv", "name")
    written = {site.name: site for site in survey(read_package(result.package)).sites}
    source = decoded_by_coremltools(llama_package)
    for name, row in layers.items():
        expected = (
            "uint8"
            if "embed" in name
            else "fp16"
            if "layers_0" in name
            else "int4-b32"
            if "mlp" in name
            else "int4"
        )
        assert row["scheme"] == written[name].scheme == expected
        assert int(row["bytes"]) == written[name].stored_bytes
        if expected != "fp16":
            exact = source[name].astype(np.float64)
            ratio = np.linalg.norm(exact) / np.linalg.norm(written[name].values() - exact)
            assert float(row["weight_sqnr_db"]) == pytest.approx(20 * np.log10(ratio), abs=0.05)
    assert (
        layers["model_layers_1_mlp_up_proj_weight"]["note"] == "int4-b48 does not divide 64 inputs"
    )
    assert "perplexity" not in result.rows["quantized"]


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("int8-per-channel", "constexpr_blockwise_shift_scale"),
        ("uint8-affine", "constexpr_affine_dequantize"),
    ],
)
def test_shipped_recipes_run(name, form, llama, texts, tmp_path):
    overrides = {"model": llama, "convert.length": LENGTH, "evaluate.data": texts / "test.txt"}
    result = quantlab.run(name, tmp_path, overrides=overrides)
    assert {site.ops[0].type for site in survey(read_package(result.package)).sites} == {form}
    assert 0 < result.rows["quantized"]["kl"] < 2e-3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"quantize": {"rules": [{"name": "*layer_1_mlp*", "scheme": "fp16"}]}},
            "nearest name is 'model_layers_1_mlp",
        ),
        (
            {"quantize": {"rules": [{"role": "conv", "scheme": "fp16"}]}},
            "this model has embedding, head, attention, mlp",
        ),
        ({"target": {"os": "ios17"}}, "cannot be lowered to iOS 17"),
        ({"function": "mian"}, "did you mean 'main'"),
        ({"task": "tensors"}, "not a folder of .npz files"),
    ],
)
def test_a_fault_stops_the_run_before_anything_is_written(keys, message, recipe, cli, tmp_path):
    status, output, errors = cli("run", recipe(**keys), "--out", tmp_path / "run")
    assert (status, output, (tmp_path / "run").exists()) == (2, "", False)
    assert errors.startswith("error: ")
    assert errors.count("\n") == 1
    assert message in errors


def test_one_sentence_of_calibration_runs_with_a_warning(recipe, gptq, tmp_path):
    (tmp_path / "short.txt").write_text("One sentence.")
    for name in ("fresh", "cached"):
        result = quantlab.run(
            recipe(**gptq | {"calibration": {"data": "short.txt"}}), tmp_path / name
        )
        assert "fewer rows than layer inputs" in result.warnings[0]
        assert "13 rows, 64 inputs" in result.warnings[0]
        assert np.isfinite(result.rows["quantized"]["kl"])


def test_overlapping_data_is_recorded_even_when_windows_do_not_line_up(
    recipe, gptq, texts, tmp_path
):
    (tmp_path / "shifted.txt").write_text((texts / "calibration.txt").read_text()[11:200])
    result = quantlab.run(recipe(**gptq, evaluate={"data": "shifted.txt"}), tmp_path / "run")
    assert (
        "data overlap"
        in read_csv(result.folder / "results.csv", "variant")["quantized"]["warnings"]
    )


def test_fp16_scores_are_close_but_not_the_same(recipe, tmp_path):
    rows = quantlab.run(recipe(precision="fp16"), tmp_path / "run").rows
    assert rows["float"]["precision"] == "fp16"
    assert 0 < rows["float"]["kl"] < 1e-4


def test_a_folder_is_resumed_but_never_replaced_unasked(recipe, cli, tmp_path):
    path, out = recipe(), tmp_path / "run"
    assert cli("run", path, "--out", out)[0] == 0
    assert cli("run", path, "--out", out, "--set", "evaluate.samples=2")[0] == 0
    before = weight_file(out).read_bytes()
    status, _, errors = cli("run", path, "--out", out, "--set", "quantize.scheme=int4")
    assert (status, weight_file(out).read_bytes()) == (2, before)
    assert "another quantize.scheme" in errors
    status, _, errors = cli(
        "run", path, "--out", out, "--force", "--set", f"model={out}/model.mlpackage"
    )
    assert (status, weight_file(out).read_bytes()) == (2, before)
    assert "overlaps the input" in errors
    with FileLock(out / ".lock"):
        assert "another run is writing" in cli("run", path, "--out", out)[2]
    assert cli("run", path, "--out", out, "--set", "quantize.scheme=int4", "--force")[0] == 0
    assert len(weight_file(out).read_bytes()) < len(before)


def test_a_users_own_files_are_not_overwritten(recipe, cli, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    assert "is not from a quantlab run" in cli("run", recipe(), "--out", tmp_path)[2]
    own = shutil.copy(recipe(), tmp_path / "recipe.yaml")
    assert "overwrite its own recipe" in cli("run", own, "--out", tmp_path, "--force")[2]
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_eval_names_faults_in_its_data_and_tokenizer(llama_package, texts, cli, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    status, _, errors = cli("eval", llama_package, "--data", tmp_path / "short.txt")
    assert status == 2
    assert "10 token(s), less than one window of 32" in errors
    status, _, errors = cli(
        "eval", llama_package, "--data", texts / "test.txt", "--tokenizer", tmp_path
    )
    assert status == 2
    assert "cannot load a tokenizer" in errors


def test_a_copied_or_edited_resolved_recipe_replaces_nothing(recipe, cli, tmp_path):
    out, project = quantlab.run(recipe(), tmp_path / "run").folder, tmp_path / "project"
    project.mkdir()
    (project / "results.csv").write_text("mine")
    assert cli("run", shutil.copy(out / "recipe.yaml", project), "--out", project)[0] == 2
    assert (project / "results.csv").read_text() == "mine"
    assert cli("run", out / "recipe.yaml", "--out", out)[0] == 0
    (out / "recipe.yaml").write_text((out / "recipe.yaml").read_text().replace("int8", "int4"))
    assert "another quantize.scheme" in cli("run", out / "recipe.yaml", "--out", out)[2]
    assert "is a package" in cli("run", recipe(), "--out", out / "model.mlpackage/inner")[2]


def test_a_recipe_resumes_as_it_was_asked_but_not_with_a_key_removed(recipe, gptq, cli, tmp_path):
    command = ["run", recipe(**gptq), "--out", tmp_path / "run", "--set", "calibration.samples=99"]
    for _ in range(2):
        assert cli(*command, "--set", "target.compute=gpu")[0] == 0
    before = (tmp_path / "run/recipe.yaml").read_text()
    assert "another target.compute" in cli(*command)[2]
    assert (tmp_path / "run/recipe.yaml").read_text() == before


@pytest.mark.parametrize(("data", "overlaps"), [("calibration.txt", True), ("test.txt", False)])
def test_overlap_is_judged_across_contexts(data, overlaps, recipe, gptq, texts, tmp_path):
    overrides = {"calibration.context": 12, "evaluate.data": texts / data}
    result = quantlab.run(recipe(**gptq), tmp_path / "run", overrides=overrides)
    assert any("overlap" in warning for warning in result.warnings) == overlaps


@pytest.mark.parametrize("data", ["~nobody-at-all/a.txt", "x" * 320])
def test_an_unusable_path_is_a_fault_in_the_input(data, llama_package, cli):
    assert cli("eval", llama_package, "--data", data)[0] == 2
