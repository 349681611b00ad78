"""What the released commit stored (see make_archive.py) opens, reports, verifies and resumes."""

import json
from pathlib import Path

import numpy as np
import pytest
from run_files import load_study, read_csv, weight_file

import quantlab

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning"),
    pytest.mark.usefixtures("stored"),
]

SEARCHES = ["search", "image", "embedding", "speech"]
CELLS = ["sweep/method=rtn", "sweep/method=gptq"]
SCORES = ("perplexity", "accuracy", "spearman", "wer")


@pytest.mark.parametrize("name", [*SEARCHES, *CELLS, "ios17"])
def test_a_run_verifies_and_reports(cli, name):
    folder = Path("runs", name)
    status, output, errors = cli("verify", folder, "--json")
    assert status == 0, errors
    assert any("executor" in line for line in json.loads(output)["checked"])
    (folder / "report.html").unlink()
    assert cli("report", folder)[0] == 0
    bits = float(read_csv(folder / "results.csv", "variant")["quantized"]["bits_per_weight"])
    assert f"{bits:.2f}" in (folder / "report.html").read_text()


def test_a_comparison_keeps_every_row_and_column(cli):
    assert cli("report", "runs", "--out", "all.html")[0] == 0
    compared = read_csv(Path("all.csv"))
    for row in read_csv(Path("runs/search/results.csv")):
        (found,) = (r for r in compared if (r["run"], r["variant"]) == ("search", row["variant"]))
        assert {key: found[key] for key in row} == row


@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_resumes_with_its_trials_and_its_scores(name):
    folder = Path("runs", name)
    trials, before = load_study(folder).trials, read_csv(folder / "results.csv", "variant")
    more = {"search.trials": len(trials) + 1}
    rows = quantlab.run(f"{name}.yaml", folder, overrides=more).rows
    *kept, added = load_study(folder).trials
    assert (kept, added.state.is_finished()) == (trials, True)
    assert rows.keys() == before.keys()
    assert before["quantized"].keys() <= read_csv(folder / "results.csv")[0].keys()
    (metric,) = (key for key in SCORES if key in rows["float"])
    assert rows["float"][metric] == pytest.approx(float(before["float"][metric]), rel=1e-4)
    assert rows["uniform"]["kl" if "kl" in rows["uniform"] else "cosine"] == pytest.approx(
        float(before["uniform"]["kl" if "kl" in rows["uniform"] else "cosine"]), rel=0.1
    )


def test_a_sweep_resumes_and_takes_a_new_value():
    before = {f"{r['run']}/{r['variant']}": r for r in read_csv(Path("runs/sweep/results.csv"))}
    methods = {"sweep.quantize.method": ["rtn", "gptq", ["fisher", "gptq"]]}
    rows = quantlab.run("sweep.yaml", "runs/sweep", overrides=methods).rows
    assert len(rows) == len(before) + 2
    for name, row in before.items():
        assert rows[name]["perplexity"] == pytest.approx(float(row["perplexity"]), rel=1e-3)
        assert rows[name]["weight_bytes"] == int(row["weight_bytes"])


@pytest.mark.parametrize("name", ["sweep/method=rtn", "ios17"])
def test_a_resolved_recipe_repeats_its_rounded_weights(name):
    again = quantlab.run(f"runs/{name}/recipe.yaml", "again").folder
    assert weight_file(again).read_bytes() == weight_file(Path("runs", name)).read_bytes()


def test_a_package_runs_and_passes_its_provenance_on(cli):
    tokens = {"input_ids": np.arange(32, dtype=np.int32)[None]}
    exact, rounded = (
        quantlab.load(f"{name}.mlpackage").predict(tokens)["logits"] for name in ("float", "int8")
    )
    assert np.abs(rounded - exact).max() < 0.05 * np.abs(exact).max()
    assert cli("verify", "int8.mlpackage")[0] == 0
    assert cli("quantize", "int8.mlpackage", "--scheme", "int4", "--out", "int4.mlpackage")[0] == 0
    model = Path("int4.mlpackage/Data/com.apple.CoreML/model.mlmodel").read_bytes()
    assert b'"source_provenance": {"format_version": 1' in model
