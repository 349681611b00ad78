"""A trial replaces the allocation only if it wins on samples that chose neither."""

import math
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from language_models import random_text
from run_files import load_study, read_csv, weight_file

import quantlab
from quantlab.runs import contest
from quantlab.search.study import race


def simulated(gains, generator, spare=99):
    """Plans whose true losses are these shares below the allocation's, on noisy samples."""
    difficulty = generator.lognormal(size=8 + spare)
    table = {
        name: (difficulty * (1 - gain + generator.normal(0, 0.03, 8 + spare))).tolist()
        for name, gain in {"allocation": 0, **dict(enumerate(gains, 1))}.items()
    }
    trials = [
        SimpleNamespace(number=n, plan=[name], losses=own[:8], loss=sum(own[:8]), is_complete=True)
        for n, (name, own) in enumerate(table.items())
    ]
    calls = []

    def scoring(chosen):
        def losses(plan):
            calls.extend((plan[0], index) for index in chosen)
            return [table[plan[0]][8 + index] for index in chosen]

        return nullcontext(losses)

    if not (field := race.entrants(trials, ["allocation"])):
        return None, calls
    count = min(spare, race.samples_wanted(field))
    return race.race(["allocation"], field, count, scoring).winner, calls


def test_luck_seldom_wins_and_costs_little():
    generator = np.random.default_rng(0)
    outcomes = [simulated([0] * 19, generator) for _ in range(200)]
    assert sum(winner is not None for winner, _ in outcomes) <= 0.05 * 200
    assert np.mean([len(calls) for _, calls in outcomes]) < 19 * 8 / 3


def test_a_real_gain_wins_and_its_rivals_never_see_the_test_samples():
    generator = np.random.default_rng(0)
    outcomes = [simulated([0] * 9 + [0.08] + [0] * 9, generator) for _ in range(40)]
    assert sum(winner == 10 for winner, _ in outcomes) >= 38
    for winner, calls in outcomes:
        assert len(set(calls)) == len(calls)
        assert winner is None or {name for name, i in calls if i < 16} == {"allocation", winner}


def test_few_samples_go_to_the_test():
    winner, calls = simulated([0.3, 0.2, 0.1], np.random.default_rng(0), spare=6)
    assert (winner, set(calls)) == (1, {(name, i) for name in (1, "allocation") for i in range(6)})


@pytest.mark.parametrize(("failing", "winner"), [("trial", None), ("allocation", 7)])
def test_a_plan_that_fails_on_new_samples_loses(failing, winner):
    def scoring(chosen):
        return nullcontext(lambda plan: [math.inf if plan == [failing] else 1.0] * len(chosen))

    trial = SimpleNamespace(number=7, plan=["trial"], losses=[1.0] * 8)
    assert race.race(["allocation"], [trial], 16, scoring).winner == winner


@pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")
def test_a_better_trial_is_written_once_it_is_tested(recipe, misled, tmp_path, monkeypatch):
    (tmp_path / "long.txt").write_text(random_text(5, 60))
    overrides = misled | {"calibration.data": tmp_path / "long.txt", "search.samples": 6}
    scorer, seen = contest.plan_scorer, {}

    def watched(recipe, problem, candidates, samples, scratch):
        for data in (problem.calibration.samples, problem.samples.samples):
            assert not {s.digest for s in samples} & {s.digest for s in data}
        seen.update(dict.fromkeys(samples))
        return scorer(recipe, problem, candidates, samples, scratch)

    monkeypatch.setattr(contest, "plan_scorer", watched)
    result = quantlab.run(recipe, tmp_path / "run", overrides=overrides)
    study, rows = load_study(result.folder), result.rows
    assert len(seen) == 3 + 12
    assert "beat the allocation" in rows["quantized"]["choice"]
    assert rows["allocation"]["kl_over_winner_low"] > 0
    layers = read_csv(result.folder / "layers.csv", "name")
    plan = [layers[name]["scheme"] for name in study.user_attrs["sites"]]
    assert plan == study.trials[study.user_attrs["race"]["winner"]].user_attrs["plan"]

    written = weight_file(result.folder).read_bytes()
    monkeypatch.setattr(contest, "plan_scorer", None)
    quantlab.run(recipe, tmp_path / "run", overrides=overrides)
    assert weight_file(result.folder).read_bytes() == written

    monkeypatch.setattr(contest, "plan_scorer", watched)
    seen.clear()
    held = {"evaluate": {"data": "held-out", "samples": 4, "examples": 0}}
    scored = quantlab.run(recipe, tmp_path / "run", overrides=overrides | held).samples
    assert len(seen) == 3 + 12
    assert not {sample.name for sample in seen} & {row["sample"] for row in scored}


@pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")
def test_a_trial_that_cannot_be_tested_is_not_written(recipe, misled, tmp_path):
    result = quantlab.run(recipe, tmp_path / "run", overrides=misled)
    assert result.rows["quantized"]["kl"] == result.rows["allocation"]["kl"]
    assert any("too few unused samples" in warning for warning in result.warnings)
