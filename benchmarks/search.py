"""How well a search's estimates rank the true losses, and what its trials cost.

Run it on the folder of a language model's search, with the threads and cache that the run had.
"""

import argparse
import csv
import random
from pathlib import Path

import numpy as np
from methods import window_seconds
from scipy.stats import spearmanr

from quantlab.experiment import Experiment, set_up
from quantlab.files import scratch_folder
from quantlab.fitting.bench import Bench
from quantlab.recipe import load_recipe
from quantlab.schemes import parse_scheme
from quantlab.search.measure import PlanBench
from quantlab.variants import Builder

PAIRS = 48
WINDOWS = 4


def read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def measured_alone(experiment: Experiment, pairs: list[dict[str, str]]) -> list[float]:
    """Each pair's KL on windows that neither the candidates nor the estimates have seen."""
    runner, sites = experiment.reference, {site.name: site for site in experiment.space.sites}
    samples, losses = experiment.held_out.take(WINDOWS).samples, []
    with scratch_folder() as scratch:
        plain = Bench(runner, runner, experiment.task, samples, scratch)
        bench = PlanBench(plain, Builder(experiment).candidates, sites.values())
        for pair in pairs:
            measures = bench.measures({sites[pair["name"]]: parse_scheme(pair["scheme"])})
            losses.append(np.mean([measured["kl"] for measured in measures]))
    return losses


def rank_estimates(folder: Path) -> None:
    table = [row for row in read(folder / "sensitivity.csv") if float(row["estimated"]) > 0]
    chosen = sorted(random.Random(0).sample(range(len(table)), PAIRS), reverse=True)
    pairs = [table[index] for index in chosen]
    measured = np.array(measured_alone(set_up(load_recipe(folder / "recipe.yaml")), pairs))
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


def cost_trials(folder: Path) -> None:
    row = read(folder / "results.csv")[0]
    window = window_seconds(row["model"], int(row["context"]))
    # The first trial also runs the float model, once for the whole study.
    first, *trials = (trial for trial in read(folder / "trials.csv") if trial["cpu_seconds"])
    count = int(first["samples"])
    passes = [float(trial["cpu_seconds"]) / (window * count) for trial in trials]
    whole = [cost for cost, t in zip(passes, trials, strict=True) if int(t["samples"]) == count]
    print(f"A forward pass over the {count} samples: {window * count:.1f} CPU s")
    print(f"The first trial: {float(first['cpu_seconds']) / (window * count):.2f} passes")
    print(f"The other {len(passes)}: mean {np.mean(passes):.2f} passes, most {max(passes):.2f}")
    if whole:
        print(f"The {len(whole)} of them that were not pruned: mean {np.mean(whole):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    cost_trials(folder)
    rank_estimates(folder)


if __name__ == "__main__":
    main()
