"""How well a search's estimates rank the true losses, and what its trials cost.

Run it on the folder of a language model's search, with the cache that the run had.
"""

import argparse
import csv
import random
from pathlib import Path

import numpy as np
import optuna
import torch
from measuring import cost_of_call
from scipy.stats import spearmanr
from transformers import AutoModelForCausalLM

from quantlab.fitting.chain.scorer import WeightScorer
from quantlab.runs.data import load_model
from quantlab.runs.experiment import Experiment, set_up
from quantlab.runs.recipe import load_recipe
from quantlab.runs.variants import make_fitter
from quantlab.search.measure import PlanScorer
from quantlab.search.study.trials import read_trials
from quantlab.support.files import scratch_folder
from quantlab.weights.schemes import parse_scheme

PAIRS = 48
WINDOWS = 4
TRIALS = 5


def read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def measured_alone(experiment: Experiment, pairs: list[dict[str, str]]) -> list[float]:
    """Each pair's KL on windows that neither the candidates nor the estimates have seen."""
    runner, sites = (
        experiment.search.reference,
        {site.name: site for site in experiment.search.goal.space.sites},
    )
    samples, losses = experiment.search.samples.take(WINDOWS).samples, []
    with scratch_folder() as scratch:
        plain = WeightScorer(runner, runner, experiment.search.task, samples, scratch)
        scorer = PlanScorer(plain, make_fitter(experiment).candidates, sites.values())
        for pair in pairs:
            measures = scorer.measures({sites[pair["name"]]: parse_scheme(pair["scheme"])})
            losses.append(np.mean([measured["kl"] for measured in measures]))
    return losses


def rank_estimates(experiment: Experiment, folder: Path) -> None:
    table = [row for row in read(folder / "sensitivity.csv") if float(row["estimated"]) > 0]
    chosen = sorted(random.Random(0).sample(range(len(table)), PAIRS), reverse=True)
    pairs = [table[index] for index in chosen]
    measured = np.array(measured_alone(experiment, pairs))
    estimated = np.array([float(pair["estimated"]) for pair in pairs])
    usual = [
        np.median([float(row["estimated"]) for row in table if row["scheme"] == pair["scheme"]])
        for pair in pairs
    ]
    low, middle, high = np.quantile(measured / estimated, [0.1, 0.5, 0.9])
    print(f"Spearman over {PAIRS} random pairs: {spearmanr(estimated, measured)[0]:.3f}")
    print(
        f"With each scheme's level removed: {spearmanr(estimated / usual, measured / usual)[0]:.3f}"
    )
    print(f"Measured over estimated: median {middle:.2f}, deciles {low:.2f} and {high:.2f}")


def cost_trials(experiment: Experiment, folder: Path) -> None:
    """The study's first complete trials again, each followed by transformers on its samples."""
    study = optuna.load_study(study_name=None, storage=f"sqlite:///{folder / 'study.db'}")
    plans = [trial.plan for trial in read_trials(study) if trial.is_complete][: TRIALS + 1]
    row, space, samples = (
        read(folder / "results.csv")[0],
        experiment.search.goal.space,
        experiment.search.samples.samples,
    )
    model = AutoModelForCausalLM.from_pretrained(row["model"], dtype=torch.float32)
    windows = torch.randint(model.config.vocab_size, (len(samples), 1, int(row["context"])))

    @torch.inference_mode()
    def forward() -> None:
        for window in windows:
            model(window, use_cache=False)

    passes = []
    runner = experiment.search.task.runner(load_model(space.partition.package, experiment.recipe))
    with scratch_folder() as scratch:
        plain = WeightScorer(
            runner, experiment.search.reference, experiment.search.task, samples, scratch
        )
        scorer = PlanScorer(plain, make_fitter(experiment).candidates, space.sites)
        for plan in (space.plan(space.named(names)) for names in plans):
            trial = cost_of_call(lambda plan=plan: list(scorer.measures(plan)))
            passes.append(trial.cpu_seconds / cost_of_call(forward).cpu_seconds)
    first, *rest = passes
    print(f"The first trial, which also runs the float model: {first:.2f} forward passes")
    print(f"The next {len(rest)}: mean {np.mean(rest):.2f}, most {max(rest):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    experiment = set_up(load_recipe(folder / "recipe.yaml"))
    cost_trials(experiment, folder)
    rank_estimates(experiment, folder)


if __name__ == "__main__":
    main()
