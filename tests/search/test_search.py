import gc
import json
import re
import signal
import subprocess
import sys
from wsgiref.util import setup_testing_defaults

import numpy as np
import pytest
import torch
from run_files import load_study, read_csv, weight_file

import quantlab
from quantlab.search.measure import PlanScorer
from quantlab.tasks.task import NonFiniteOutputError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]


def test_the_search_fills_the_budget_and_beats_the_uniform_plan(recipe, tmp_path):
    result = quantlab.run(recipe, tmp_path / "run")
    searched, uniform = result.rows["quantized"], result.rows["uniform"]
    assert 6.1 < searched["bits_per_weight"] <= 6.2
    assert uniform["bits_per_weight"] <= 6.2
    assert "int8" not in uniform["schemes"]
    assert searched["kl"] < 0.8 * uniform["kl"]

    study, trials = load_study(result.folder), read_csv(result.folder / "trials.csv")
    assert float(trials[0]["kl"]) == pytest.approx(study.best_value)
    assert [(row["origin"], row["state"]) for row in trials] == [
        ("allocation", "COMPLETE"),
        *((f"uniform {name}", "PRUNED") for name in ("int4-b32", "int4-b64", "lut4-g16")),
    ]
    assert all(3 <= int(row["samples"]) < 6 for row in trials[1:])
    assert set(study.trials[0].params.values()) == {"allocation", 1.0}
    assert 10 <= len(study.trials[0].params) <= 20
    best = dict(zip(study.user_attrs["sites"], study.best_trial.user_attrs["plan"], strict=True))
    for name, row in read_csv(result.folder / "layers.csv", "name").items():
        assert row["scheme"] == best[name]


def test_results_compare_the_winner_with_its_starts_on_paired_samples(recipe, tmp_path):
    overrides = {"quantize.method": ["upstream", "gptq"], "search.trials": 12}
    result = quantlab.run(recipe, tmp_path / "run", overrides=overrides)
    rows = result.rows
    assert list(rows) == ["float", "quantized", "winner", "allocation", "uniform"]
    assert (rows["quantized"]["method"], rows["winner"]["method"]) == ("upstream+gptq", "gptq")
    assert rows["quantized"]["schemes"] == rows["winner"]["schemes"]
    assert rows["quantized"]["kl"] != rows["winner"]["kl"]
    assert rows["uniform"]["schemes"] == "int4-b32"
    kl = {
        name: np.array([s["kl"] for s in result.samples if s["variant"] == name]) for name in rows
    }
    for name in ("allocation", "uniform"):
        row, gaps = rows[name], kl[name] - kl["winner"]
        assert row["built"] == "from cached candidates"
        assert row["kl_over_winner"] == pytest.approx(gaps.mean())
        width = row["kl_over_winner_high"] - row["kl_over_winner_low"]
        assert width == pytest.approx(3.92 * gaps.std() / len(gaps) ** 0.5, rel=0.15)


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


KILLED_IN_A_TRIAL = """
import os, signal, sys, optuna, quantlab
record = optuna.Trial.set_user_attr
def record_and_die(trial, key, value):
    record(trial, key, value)
    if (trial.number, key) == (10, "plan"):
        os.kill(os.getpid(), signal.SIGKILL)
optuna.Trial.set_user_attr = record_and_die
quantlab.run(*sys.argv[1:], overrides={"search.trials": 12})
"""


def test_a_killed_search_resumes_as_if_it_had_never_stopped(recipe, tmp_path):
    out, more = tmp_path / "run", {"search.trials": 20}
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_A_TRIAL, recipe, out], check=False)
    assert killed.returncode == -signal.SIGKILL
    before = load_study(out).trials
    assert [trial.state.is_finished() for trial in before] == [True] * 10 + [False]

    quantlab.run(recipe, out, overrides=more)
    done = [trial for trial in load_study(out).trials if trial.state.name != "FAIL"]
    assert len({tuple(trial.params.values()) for trial in done}) == len(done) == 20
    assert done[:10] == before[:10]
    assert done[10].params == before[10].params
    quantlab.run(recipe, out, overrides=more)
    assert len(load_study(out).trials) == 21

    unbroken = quantlab.run(recipe, tmp_path / "unbroken", overrides=more).folder
    assert [t.params for t in load_study(unbroken).trials] == [t.params for t in done]
    assert weight_file(unbroken).read_bytes() == weight_file(out).read_bytes()


@pytest.mark.parametrize(
    "change",
    [
        {"search.schemes": ["int4", "int8"]},
        {"search.space": "sites"},
        {"search.budget.bits_per_weight": 7},
        {"quantize.rules": [{"role": "mlp", "tie": True}]},
    ],
)
def test_a_study_is_not_resumed_in_another_space(recipe, tmp_path, change):
    quantlab.run(recipe, tmp_path / "run", overrides={"search.trials": 1, "evaluate": None})
    with pytest.raises(quantlab.InputError, match=f"another {next(iter(change))}"):
        quantlab.run(recipe, tmp_path / "run", overrides=change)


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


@pytest.mark.parametrize("is_raised", [True, False])
def test_a_trial_that_gives_nan_fails_alone(recipe, tmp_path, monkeypatch, is_raised):
    measure, mixed = PlanScorer.measures, []

    def fail_once(scorer, plan):
        if len(set(plan.values())) > 1 and not mixed:
            mixed.append(plan)
            if is_raised:
                raise NonFiniteOutputError("the kl is nan.")
            return iter([{"kl": float("nan")}])
        return measure(scorer, plan)

    monkeypatch.setattr(PlanScorer, "measures", fail_once)
    trials = read_csv(quantlab.run(recipe, tmp_path / "run").folder / "trials.csv")
    assert [row["state"] == "FAIL" for row in trials] == [True, *[False] * 4]
    assert trials[0]["error"] == "the kl is nan."


def test_rules_narrow_and_tie_sites(recipe, tmp_path):
    rules = [
        {"role": "attention", "schemes": ["uint4", "uint8"]},
        {"role": "mlp", "tie": True},
        {"name": "*layers_1_mlp_down*", "scheme": "int8"},
    ]
    overrides = {"quantize.rules": rules, "search.trials": 10, "search.budget.bits_per_weight": 6.6}
    result = quantlab.run(recipe, tmp_path / "run", overrides=overrides)
    assert result.rows["quantized"]["bits_per_weight"] <= 6.6
    study, layers = load_study(result.folder), read_csv(result.folder / "layers.csv", "name")
    names = study.user_attrs["sites"]
    assert [layers[name]["scheme"] for name in layers.keys() - names] == ["int8"]
    for trial in study.trials:
        by_role = {}
        for name, scheme in zip(names, trial.user_attrs["plan"], strict=True):
            by_role.setdefault(layers[name]["role"], set()).add(scheme)
        assert by_role["attention"] <= {"uint4", "uint8"}
        assert len(by_role["mlp"]) == 1
        assert not (by_role["mlp"] | by_role["embedding+head"]) & {"uint4", "uint8"}


def test_a_repeated_plan_is_not_measured_again(recipe, tmp_path, monkeypatch):
    measure, measured = PlanScorer.measures, []
    monkeypatch.setattr(
        PlanScorer, "measures", lambda scorer, plan: measured.append(plan) or measure(scorer, plan)
    )
    rules = [{"name": "*", "tie": True}]
    overrides = {"quantize.rules": rules, "search.trials": 9, "search.probes": False}
    trials = load_study(quantlab.run(recipe, tmp_path / "run", overrides=overrides).folder).trials
    assert len(trials) == 9
    assert len(measured) == len({tuple(t.user_attrs["plan"]) for t in trials}) == 4


@pytest.mark.parametrize("sampler", ["random", "nsga2", "gp"])
def test_every_sampler_keeps_the_budget(recipe, tmp_path, sampler):
    overrides = {"search.sampler": sampler, "search.trials": 10, "search.pruning": False}
    result = quantlab.run(recipe, tmp_path / "run", overrides=overrides | {"evaluate": None})
    trials = load_study(result.folder).trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 10
    assert len({tuple(trial.params.values()) for trial in trials}) == 10
    assert max(trial.user_attrs["bits_per_weight"] for trial in trials) <= 6.2


def test_the_plain_space_has_a_parameter_per_site(recipe, tmp_path):
    overrides = {"search.space": "sites", "search.trials": 10}
    result = quantlab.run(recipe, tmp_path / "run", overrides=overrides)
    study, layers = load_study(result.folder), read_csv(result.folder / "layers.csv", "name")
    assert study.best_params == {name: row["scheme"] for name, row in layers.items()}
    over = [trial for trial in study.trials if trial.user_attrs["bits_per_weight"] > 6.2]
    assert over
    assert all(t.state.name == "PRUNED" and "losses" not in t.user_attrs for t in over)
    assert result.rows["quantized"]["bits_per_weight"] <= 6.2


def test_memory_and_scratch_stay_flat_over_fifty_trials(recipe, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    measure, seen = PlanScorer.measures, []

    def watch(scorer, plan):
        files = sum(path.stat().st_size for path in scratch.rglob("*.pt"))
        seen.append((files, tensor_bytes() if len(seen) % 20 == 5 else None))
        return measure(scorer, plan)

    def tensor_bytes():
        return sum(o.nbytes for o in gc.get_objects() if type(o) is torch.Tensor)

    monkeypatch.setattr(PlanScorer, "measures", watch)
    overrides = {"search.trials": 50, "search.probes": False, "search.sampler": "random"}
    quantlab.run(recipe, tmp_path / "run", overrides=overrides | {"evaluate": None})
    assert len({files for files, _ in seen[1:]}) == 1
    first, *later = (held for _, held in seen if held is not None)
    assert later
    assert max(later) <= 1.05 * first
    assert not list(scratch.rglob("*.pt"))


def test_the_dashboard_shows_the_study(recipe, tmp_path):
    from optuna_dashboard import wsgi

    app = wsgi(f"sqlite:///{quantlab.run(recipe, tmp_path / 'run').folder}/study.db")
    request = {"PATH_INFO": "/api/studies/1"}
    setup_testing_defaults(request)
    shown = json.loads(b"".join(app(request, lambda *_: None)))
    assert (shown["name"], len(shown["trials"])) == ("quantlab", 4)
    assert {"plan", "role:mlp", "depth:1/4"} <= {p["name"] for p in shown["union_search_space"]}
