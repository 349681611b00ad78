"""Limits on quality, and Pareto fronts."""

import json
import math
from dataclasses import replace

import pytest
from run_files import load_study, read_csv, weight_file

import quantlab
from quantlab.runs.variants import Fitter, Rounding

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]


@pytest.fixture
def on_the_searchs_samples(texts, tmp_path):
    """Calibration takes the outer two of six windows, and the evaluation the search's four."""
    text = (texts / "calibration.txt").read_text()
    (tmp_path / "six.txt").write_text(text[:192])
    (tmp_path / "inner.txt").write_text(text[32:160])
    return {
        "calibration": {"data": tmp_path / "six.txt", "samples": 2},
        "search.samples": 4,
        "evaluate.data": tmp_path / "inner.txt",
    }


@pytest.mark.parametrize(("metric", "most"), [("kl", 0.01), ("perplexity_ratio", 1.02)])
def test_a_limit_holds_on_the_written_package_and_nothing_smaller_passed(
    recipe, on_the_searchs_samples, cli, tmp_path, metric, most
):
    overrides = on_the_searchs_samples | {"search.budget": {metric: most}, "search.trials": 10}
    # A random model's perplexity can fall by chance in lut3, and then no plan fails the limit.
    overrides["search.schemes"] = ["lut2-g16", "int4-b32", "lut6-g16", "int8"]
    result = quantlab.run(recipe, tmp_path / "run", overrides=overrides)
    row, trials = result.rows["quantized"], read_csv(result.folder / "trials.csv")
    reference = json.loads(recipe.read_text())["model"]
    data = tmp_path / "inner.txt"
    scored = json.loads(
        cli("eval", result.package, "--data", data, "--reference", reference, "--json")[1]
    )
    assert scored[metric] <= scored[f"{metric}_high"] <= most
    assert row["confirmed"] == pytest.approx(scored[f"{metric}_high"], rel=1e-5)
    smaller = [t for t in trials if float(t["bits_per_weight"]) < row["bits_per_weight"] - 0.01]
    assert all(float(trial[f"judged_{metric}"]) > most for trial in smaller)
    assert max(float(t["bits_per_weight"]) for t in smaller) > 0.96 * row["bits_per_weight"]


def test_a_package_that_fails_its_limit_gives_way_to_a_larger_one(recipe, tmp_path, monkeypatch):
    overrides = {"search.budget": {"kl": 0.01}, "search.trials": 8}
    overrides["quantize.method"] = ["upstream", "gptq"]

    def rounded_instead(fitter, plan, method, *_, fit=Fitter.fit):
        variant = fit(fitter, plan, None)
        return replace(variant, source=Rounding()) if method else variant

    monkeypatch.setattr(Fitter, "fit", rounded_instead)
    result = quantlab.run(recipe, tmp_path / "run", overrides=overrides)
    trials = read_csv(result.folder / "trials.csv")
    passed = min(float(t["bits_per_weight"]) for t in trials if float(t["judged_kl"]) <= 0.01)
    assert result.rows["quantized"]["bits_per_weight"] > passed + 0.1
    assert result.rows["quantized"]["confirmed"] <= 0.01


def test_a_limit_that_no_plan_keeps_is_an_error_and_writes_no_package(recipe, tmp_path):
    overrides = {"search.budget": {"kl": 1e-9}, "search.schemes": ["int4", "int8"]}
    with pytest.raises(quantlab.InputError, match=r"no plan keeps kl within 1e-09: the largest"):
        quantlab.run(recipe, tmp_path / "run", overrides=overrides)
    assert not weight_file(tmp_path / "run").exists()


def test_a_limit_that_fails_on_the_evaluation_data_is_warned_of(recipe, texts, tmp_path):
    """Trials see only text that the model finds easier than the evaluation's."""
    windows = [(texts / "test.txt").read_text()[i : i + 32] for i in range(0, 320, 32)]
    scored = quantlab.run(recipe, tmp_path / "plain", overrides={"search": None}).samples
    nll = [sample["nll"] for sample in scored if sample["variant"] == "float"]
    easy, hard = (windows[nll.index(pick(nll))] for pick in (min, max))
    (tmp_path / "easy.txt").write_text((texts / "calibration.txt").read_text()[:32] + easy)
    (tmp_path / "hard.txt").write_text(hard)
    overrides = {
        "calibration": {"data": tmp_path / "easy.txt", "samples": 1},
        "evaluate.data": tmp_path / "hard.txt",
        "search.budget": {"perplexity": math.exp((min(nll) + max(nll)) / 2)},
        "search.schemes": ["int8", "fp16"],
    }
    result = quantlab.run(recipe, tmp_path / "run", overrides=overrides)
    assert any("on the evaluation data" in warning for warning in result.warnings)


def test_a_front_is_optunas_and_any_point_can_be_written(recipe, tmp_path):
    out, search = tmp_path / "run", {"pareto": {"bits_per_weight": [4.5, 8]}, "trials": 14}
    quantlab.run(recipe, out, overrides={"search": search})
    front, study = read_csv(out / "pareto.csv"), load_study(out)
    assert {(float(row["kl"]), float(row["bits_per_weight"])) for row in front} == {
        tuple(float(f"{value:.9g}") for value in trial.values) for trial in study.best_trials
    }
    sizes = [float(row["bits_per_weight"]) for row in front]
    assert (sizes == sorted(sizes), len(sizes) >= 5) == (True, True)
    assert sizes[0] <= 4.5 < 7.9 < sizes[-1] <= 8
    assert [row["written"] for row in front].count("True") == 1

    for point in (front[0], front[-1]):
        chosen = search | {"point": int(point["point"])}
        row = quantlab.run(recipe, out, overrides={"search": chosen}).rows["quantized"]
        assert row["bits_per_weight"] == pytest.approx(float(point["bits_per_weight"]), abs=0.01)
        assert read_csv(out / "pareto.csv", "point")[point["point"]]["written"] == "True"
    assert len(load_study(out).trials) == 14

    written = weight_file(out).read_bytes()
    with pytest.raises(quantlab.InputError, match=rf"no point 99; .* one of {front[0]['point']}, "):
        quantlab.run(recipe, out, overrides={"search": search | {"point": 99}})
    assert (weight_file(out).read_bytes(), (out / "results.csv").exists()) == (written, True)


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"trials": 3}, "either a `budget`"),
        ({"budget": {"kl": 1}, "pareto": True}, "either a `budget`"),
        ({"budget": {"kl": 1, "megabytes": 1}}, "or one limit on quality"),
        ({"budget": {"wer": 5}}, "causal-lm task has no wer; limit one of kl, perplexity"),
        ({"budget": {"perplexity_ratio": 0.02}}, "greater than 1"),
        ({"budget": {"kl": 1}, "point": 1}, "needs `pareto`"),
        ({"budget": {"kl": 1}, "sampler": "tep"}, "did you mean 'tpe'"),
        ({"pareto": {"bits_per_weight": [7, 4]}}, "smaller size first"),
        ({"pareto": {"bits_per_weight": [1, 2]}}, "below the smallest plan"),
    ],
)
def test_a_goal_that_makes_no_sense_is_refused_before_any_work(recipe, tmp_path, search, message):
    with pytest.raises(quantlab.InputError, match=message):
        quantlab.run(recipe, tmp_path / "run", overrides={"search": search})
    assert not (tmp_path / "run").exists()
