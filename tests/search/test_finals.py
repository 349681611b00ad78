"""Packages that are built by the full method, with other settings, and raced."""

from functools import partial

import pytest
from language_models import random_text
from run_files import read_csv, weight_file

import quantlab
from quantlab.fitting.methods import upstream
from quantlab.runs import contest, finals

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]


@pytest.fixture
def long(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path / "cache"))
    (tmp_path / "long.txt").write_text(random_text(5, 70))
    return {
        "calibration.data": tmp_path / "long.txt",
        "quantize.method": ["fisher", "upstream", "gptq"],
        "search.samples": 6,
        "search.schemes": ["lut4-g16", "int8"],
        "search.probes": False,
        "evaluate.examples": 0,
    }


def test_a_trial_must_win_again_by_the_full_method_on_other_samples(
    recipe, misled, long, tmp_path, monkeypatch
):
    seen = {contest: set(), finals: set()}

    def watched(module, scorer, *arguments):
        seen[module].update(sample.digest for sample in arguments[-2])
        return scorer(*arguments)

    for module, name in ((contest, "plan_scorer"), (finals, "weight_scorer")):
        monkeypatch.setattr(module, name, partial(watched, module, getattr(module, name)))
    schemes = {"search.schemes": ["lut2-g16", "lut4-g16"]}
    result = quantlab.run(recipe, tmp_path / "run", overrides=misled | long | schemes)
    assert (len(seen[contest]), len(seen[finals])) == (12, 6 + 12)
    assert not seen[contest] & seen[finals]
    ours, plain = result.rows["quantized"], result.rows["plain"]
    assert ours["choice"].startswith("final 1, which beat the allocation")
    assert plain["method"] == ours["method"]
    assert plain["kl_over_winner"] == pytest.approx(plain["kl"] - ours["kl"], rel=1e-3)
    assert plain["kl_over_winner_low"] > 0
    table = read_csv(result.folder / "finals.csv")
    assert [(r["origin"], r["written"]) for r in table] == [
        ("allocation", "False"),
        ("study", "True"),
    ]
    assert "the allocation by the same method" in (result.folder / "report.html").read_text()


def test_a_poor_default_is_found_and_replaced(recipe, long, tmp_path, monkeypatch):
    def harmful(layer, correct=upstream.correct):
        return layer.with_weight(correct(layer).weight * (1 + 0.05 * (layer.settings.damping == 1)))

    monkeypatch.setattr(upstream, "correct", harmful)
    monkeypatch.setattr("quantlab.fitting.chain.run._or_candidates", lambda *given: given[-1])
    overrides = long | {"search.trials": 1, "search.finals": 2, "search.budget.bits_per_weight": 12}
    result = quantlab.run(recipe, tmp_path / "run", overrides=overrides)
    table = read_csv(result.folder / "finals.csv")
    assert [row["origin"] for row in table] == ["allocation", "sampled", "sampled"]
    assert {"damping", "coupling", "correction", "depth", "rate"} - table[0].keys() == {"rate"}
    assert table[0]["written"] == "False"
    steps = [row for row in read_csv(result.folder / "steps.csv") if "upstream" in row["step"]]
    assert {row["variant"]: row["kept"] for row in steps} == {"quantized": "True", "plain": "False"}
    assert result.rows["plain"]["kl_over_winner_low"] > 0
    again = quantlab.run(result.folder / "recipe.yaml", tmp_path / "again")
    assert weight_file(again.folder).read_bytes() == weight_file(result.folder).read_bytes()

    result = quantlab.run(recipe, tmp_path / "run", overrides=overrides | {"search.finals": 0})
    assert "plain" not in result.rows
    assert not (result.folder / "finals.csv").exists()


def test_finals_need_a_size_and_a_chain(recipe, tmp_path):
    overrides = {"search.finals": 1, "search.trials": 1, "search.probes": False}
    with pytest.raises(quantlab.InputError, match="`finals` need a budget"):
        quantlab.run(recipe, tmp_path / "run", overrides=overrides | {"search.budget": {"kl": 0.1}})
    result = quantlab.run(recipe, tmp_path / "run", overrides=overrides)
    assert any("`search.finals` is ignored" in warning for warning in result.warnings)


def test_a_chain_of_the_candidates_own_step_is_not_fitted_twice(
    recipe, long, tmp_path, monkeypatch
):
    monkeypatch.setattr("quantlab.fitting.chain.run._fit_layer", None)
    overrides = long | {"quantize.method": ["fisher", "gptq"], "search.trials": 1}
    result = quantlab.run(recipe, tmp_path / "run", overrides=overrides)
    assert result.rows["quantized"]["kl"] == result.rows["winner"]["kl"]
    plain, fitted = read_csv(result.folder / "steps.csv")
    assert (fitted["step"], fitted["kept"]) == ("fisher+gptq", "True")
    assert float(fitted["kl"]) < float(plain["kl"])


def test_trials_with_and_without_shrinkage_never_share_a_study(recipe, long, tmp_path):
    storage = {"search.storage": f"sqlite:///{tmp_path}/shared.db", "search.trials": 1}
    overrides = long | storage | {"quantize.method": ["fisher", "gptq"]}
    quantlab.run(recipe, tmp_path / "run", overrides=overrides)
    for folder, cause in (("run", r"another quantize\.shrinkage"), ("other", "the method")):
        with pytest.raises(quantlab.InputError, match=cause):
            quantlab.run(
                recipe, tmp_path / folder, overrides=overrides | {"quantize.shrinkage": False}
            )
