"""The sensitivity table, and all that a search keeps so as not to compute it twice."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
from run_files import read_csv
from scipy import stats

import quantlab
from quantlab.fitting.chain.scorer import WeightScorer
from quantlab.runs.experiment import set_up
from quantlab.runs.recipe import load_recipe
from quantlab.runs.variants import make_fitter
from quantlab.runtime.executor import Execution
from quantlab.search import sensitivity
from quantlab.search.measure import PlanScorer
from quantlab.search.study.objective import is_behind
from quantlab.weights.schemes import parse_scheme

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]


def test_a_probe_is_the_loss_of_a_package_with_that_site_alone(recipe, texts, tmp_path):
    four = tmp_path / "four.txt"
    four.write_text((texts / "calibration.txt").read_text()[:160])
    overrides = {"calibration": {"data": four, "samples": 4}, "quantize.method": "rtn"}
    folder = quantlab.run(recipe, tmp_path / "run", overrides=overrides).folder
    table = read_csv(folder / "sensitivity.csv")
    assert len({(row["name"], row["scheme"]) for row in table}) == len(table) == 15 * 7
    probed = [row for row in table if row["measured"]]
    assert sum(row["scheme"] == "lut3-g16" for row in probed) >= 4
    assert all(float(row["loss"]) == pytest.approx(float(row["measured"])) for row in probed)

    text, probe = four.read_text(), probed[-1]
    (tmp_path / "seen.txt").write_text(text[64:96])  # The one search sample.
    rules = [{"name": probe["name"], "scheme": probe["scheme"]}]
    alone = {"search": None, "quantize": {"scheme": "fp16", "rules": rules}}
    alone["evaluate.data"] = tmp_path / "seen.txt"
    written = quantlab.run(recipe, tmp_path / "alone", overrides=alone).rows["quantized"]
    assert float(probe["measured"]) == pytest.approx(written["kl"], rel=1e-4)


@pytest.mark.parametrize(("probed", "others"), [(2, 2), (0.4, 1)])
def test_outliers_and_low_bits_are_probed_and_corrected(probed, others):
    sites = [SimpleNamespace(layout=SimpleNamespace(size=100))] * 10
    space = SimpleNamespace(sites=sites, schemes=[*map(parse_scheme, ("lut2", "int4", "int8"))])
    estimates = np.outer([*range(1, 10), 500], [16, 1, 0.01])
    pairs = sensitivity.doubtful(space, estimates)
    assert sorted(pairs) == [(3, 0), (5, 0), (7, 0), (9, 0), (9, 1)]
    measured = np.full_like(estimates, np.nan)
    for pair in pairs:
        measured[pair] = estimates[pair] * (5 if pair[0] == 9 else probed)
    expected = np.array([[others, 1, 1]] * 9 + [[5, 5, 1]], float)
    expected[[3, 5, 7], 0] = probed
    assert sensitivity.corrections(space, estimates, measured) == pytest.approx(expected)


def test_a_new_budget_or_target_computes_nothing_again(recipe, tmp_path, monkeypatch):
    first = quantlab.run(recipe, tmp_path / "first").folder
    monkeypatch.setattr("quantlab.search.sensitivity.estimate_losses", None)
    monkeypatch.setattr("quantlab.search.sensitivity.PlanScorer", lambda *_: None)
    monkeypatch.setattr("quantlab.fitting.chain.layers.site_statistics", None)
    overrides = {"search.budget": {"megabytes": 0.07}, "target.compute": "ane"}
    second = quantlab.run(recipe, tmp_path / "second", overrides=overrides).folder
    whole = read_csv(first / "sensitivity.csv")
    assert read_csv(second / "sensitivity.csv") == [r for r in whole if "-b" not in r["scheme"]]


def test_skipping_an_unchanged_prefix_changes_no_loss(recipe, tmp_path, monkeypatch):
    experiment = set_up(load_recipe(recipe, {"quantize.method": "rtn"}))
    problem, candidates = experiment.search, make_fitter(experiment).candidates
    space, runner = problem.goal.space, problem.reference
    candidates.build(space.candidates())
    scorer = WeightScorer(runner, runner, problem.task, problem.samples.samples[:2], tmp_path)
    steps, run = [], Execution._run
    monkeypatch.setattr(Execution, "_run", lambda *given: steps.append(None) or run(*given))

    def measured(on, choices):
        steps.clear()
        return list(on.measures(space.plan(tuple(choices)))), len(steps)

    kept, generator = PlanScorer(scorer, candidates, space.sites), random.Random(0)
    choices, shares = [0] * len(space.sites), {}
    measured(kept, choices)
    for site in [*generator.sample(range(len(choices)), len(choices)), 14]:
        choices[site] = (choices[site] + generator.randrange(1, 7)) % 7
        fast, ran = measured(kept, choices)
        plain, all_steps = measured(PlanScorer(scorer, candidates, space.sites), choices)
        assert fast == plain
        shares[site] = ran / all_steps
    assert shares[0] == 1
    assert shares[14] < 0.25


def test_an_allocation_under_rules_is_the_best_of_all_plans(recipe):
    rules = [
        {"name": "*", "scheme": "int8"},
        {"name": "*layers_0_mlp*", "tie": True},
        {"name": "*layers_1_mlp*", "schemes": ["lut2", "int8"]},
    ]
    overrides = {"quantize.rules": rules, "search.schemes": ["int4", "lut6", "fp16"]}
    overrides["search.budget.bits_per_weight"] = 9
    space = set_up(load_recipe(recipe, overrides)).search.goal.space
    legal = [(t, t, t, *rest) for t in range(3) for rest in itertools.product((3, 4), repeat=3)]
    generator = np.random.default_rng(0)
    for size in np.linspace(space.smallest_bytes, space.largest_bytes, 20).astype(int):
        losses = generator.random(space.sizes.shape)
        fitting = [plan for plan in legal if space.total_bytes(plan) <= size]
        best = min(fitting, key=lambda plan: losses[range(6), plan].sum())
        assert space.allocation(losses, size) == best


def test_pruning_is_a_paired_t_test():
    generator, verdicts = np.random.default_rng(0), []
    for count in generator.integers(3, 8, 200):
        rival = generator.lognormal(size=8)
        losses = rival[:count] + generator.normal(0.005, 0.01, count)
        gaps = losses - rival[:count]
        t = gaps.mean() / gaps.std(ddof=1) * count**0.5
        verdicts.append(is_behind(losses, rival))
        assert verdicts[-1] == (t > stats.t.ppf(0.9, count - 1))
    assert 40 < sum(verdicts) < 160
