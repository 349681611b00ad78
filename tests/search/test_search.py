import re
import signal
import subprocess
import sys

import optuna
import pytest
from run_files import read_csv, weight_file, write_recipe

import quantlab
from quantlab.search.measure import PlanBench
from quantlab.tasks.task import NonFiniteOutputError

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")


@pytest.fixture
def recipe(llama_package, texts, tmp_path):
    return write_recipe(
        tmp_path / "search.yaml",
        model=llama_package,
        calibration={"data": texts / "calibration.txt", "samples": 16},
        quantize={"method": "gptq"},
        search={"budget": {"bits_per_weight": 6.2}, "trials": 4},
        evaluate={"data": texts / "test.txt"},
    )


def load_study(folder):
    return optuna.load_study(study_name=None, storage=f"sqlite:///{folder}/study.db")


def test_the_search_fills_the_budget_and_beats_the_uniform_plan(recipe, tmp_path):
    result = quantlab.run(recipe, tmp_path / "run")
    searched, uniform = result.rows["quantized"], result.rows["uniform"]
    assert 6.1 < searched["bits_per_weight"] <= 6.2
    assert uniform["bits_per_weight"] <= 6.2
    assert "int8" not in uniform["schemes"]
    assert searched["kl"] < 0.8 * uniform["kl"]

    study, trials = load_study(result.folder), read_csv(result.folder / "trials.csv")
    assert [float(row["kl"]) for row in trials] == pytest.approx([t.value for t in study.trials])
    assert len(trials) == 4
    assert set(study.trials[0].params.values()) == {1.0}
    assert 10 <= len(study.trials[0].params) <= 20
    best = dict(zip(study.user_attrs["sites"], study.best_trial.user_attrs["plan"], strict=True))
    for name, row in read_csv(result.folder / "layers.csv", "name").items():
        assert row["scheme"] == best[name]


def test_a_trials_loss_is_that_of_the_written_package_on_unseen_samples(recipe, texts, tmp_path):
    """Of three windows, calibration takes the outer two, which leaves the middle one."""
    text = (texts / "calibration.txt").read_text()
    (tmp_path / "three.txt").write_text(text[:96])
    (tmp_path / "middle.txt").write_text(text[32:64])
    overrides = {
        "calibration": {"data": tmp_path / "three.txt", "samples": 2},
        "evaluate.data": tmp_path / "middle.txt",
    }
    result = quantlab.run(recipe, tmp_path / "run", overrides=overrides)
    assert result.rows["quantized"]["kl"] == pytest.approx(
        load_study(result.folder).best_value, rel=1e-5
    )
    assert any("overlap" in warning for warning in result.warnings)


def test_rules_targets_and_megabytes_shape_the_space(recipe, tmp_path):
    overrides = {
        "quantize": {"rules": [{"role": "embedding", "scheme": "uint8"}]},
        "target.compute": "ane",
        "search.budget": {"megabytes": 0.08},
    }
    result = quantlab.run(recipe, tmp_path / "run", overrides=overrides)
    schemes = [row["scheme"] for row in read_csv(result.folder / "layers.csv")]
    assert (schemes[0], set(schemes[1:])) == ("uint8", {"lut4-g16", "lut6-g16"})
    assert 76_000 < weight_file(result.folder).stat().st_size <= 80_000


def test_a_budget_that_is_too_small_gives_the_smallest_that_works(recipe, cli, tmp_path):
    status, _, errors = cli(
        "run", recipe, "--out", tmp_path / "run", "--set", "search.budget.bits_per_weight=3"
    )
    assert (status, (tmp_path / "run").exists()) == (2, False)
    smallest = float(re.search(r"takes ([\d.]+) bits per weight", errors)[1])
    result = quantlab.run(
        recipe, tmp_path / "run", overrides={"search.budget.bits_per_weight": smallest}
    )
    assert smallest - 0.01 < result.rows["quantized"]["bits_per_weight"] <= smallest


KILLED_IN_THE_THIRD_TRIAL = """
import os, signal, sys, optuna, quantlab
record = optuna.Trial.set_user_attr
def record_and_die(trial, key, value):
    record(trial, key, value)
    if (trial.number, key) == (2, "plan"):
        os.kill(os.getpid(), signal.SIGKILL)
optuna.Trial.set_user_attr = record_and_die
quantlab.run(*sys.argv[1:])
"""


def test_a_killed_search_resumes_with_no_trial_lost_or_repeated(recipe, tmp_path):
    out = tmp_path / "run"
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_IN_THE_THIRD_TRIAL, recipe, out], check=False
    )
    assert killed.returncode == -signal.SIGKILL
    before = load_study(out).trials
    assert [trial.state.name for trial in before] == ["COMPLETE", "COMPLETE", "RUNNING"]

    quantlab.run(recipe, out, overrides={"search.trials": 8})
    done = [trial for trial in load_study(out).trials if trial.state.name == "COMPLETE"]
    assert len({tuple(trial.params.values()) for trial in done}) == len(done) == 8
    assert done[:2] == before[:2]
    assert done[2].params == before[2].params
    quantlab.run(recipe, out, overrides={"search.trials": 8})
    assert len(load_study(out).trials) == 9


def test_a_study_is_not_resumed_on_other_data(recipe, texts, tmp_path):
    data = tmp_path / "data.txt"
    data.write_text((texts / "calibration.txt").read_text())
    quantlab.run(recipe, tmp_path / "run", overrides={"calibration.data": data})
    data.write_text(data.read_text()[::-1])
    with pytest.raises(quantlab.InputError, match="another calibration data"):
        quantlab.run(recipe, tmp_path / "run", overrides={"calibration.data": data})
    quantlab.run(recipe, tmp_path / "other", overrides={"calibration.data": data})
    (tmp_path / "run/study.db").replace(tmp_path / "other/study.db")
    with pytest.raises(quantlab.InputError, match="this has changed: the data"):
        quantlab.run(recipe, tmp_path / "other", overrides={"calibration.data": data})


def test_a_trial_that_gives_nan_fails_alone(recipe, tmp_path, monkeypatch):
    measure, mixed = PlanBench.loss, []

    def fail_once(bench, plan):
        if len(set(plan.values())) > 1 and not mixed:
            mixed.append(plan)
            raise NonFiniteOutputError("the logits hold NaN")
        return measure(bench, plan)

    monkeypatch.setattr(PlanBench, "loss", fail_once)
    trials = read_csv(quantlab.run(recipe, tmp_path / "run").folder / "trials.csv")
    assert [row["state"] for row in trials] == ["FAIL", *["COMPLETE"] * 4]
    assert trials[0]["error"] == "the logits hold NaN"
