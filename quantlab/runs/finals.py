"""A search's finals: a few packages that are built by the full method, and raced.

The study's trials are put together from candidates, which know nothing of `upstream`, `distill` or
each other. Here every entry is the package that would be written, so Optuna can also vary the
methods' settings.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import optuna

from quantlab.fitting.chain.run import ChainResult
from quantlab.fitting.methods.settings import Settings, ranges
from quantlab.runs.contest import finite_losses, samples_raced, untested
from quantlab.runs.recipe.schema import Recipe
from quantlab.runs.reports import search_tables, tables
from quantlab.runs.search import FinishedSearch, weight_scorer
from quantlab.search.space import Choices
from quantlab.search.study import race
from quantlab.search.study.parameters import ALLOCATION, SAMPLED
from quantlab.search.study.trials import TrialRecord, read_trials
from quantlab.support import filenames, progress
from quantlab.support.errors import QuantlabWarning, recorded_warnings
from quantlab.support.files import scratch_folder
from quantlab.tasks.data.samples import Sample

_DEPTH, _DEPTH_RANGE = "depth", (0.25, 4.0)
"""The factor on the last site's estimated losses over that on the first's. Later layers can make
up for the errors of earlier ones, which the estimates leave out."""

_RANDOM_ENTRIES = 4


@dataclass(frozen=True)
class Entry:
    choices: Choices
    settings: Settings = Settings()  # noqa: RUF009


def hold_finals(
    recipe: Recipe, search: FinishedSearch, allocation: Choices, winner: Choices, out: Path
) -> tuple[Entry, str]:
    """The entry to write, and why. `winner` is the plan that the study's own race left."""
    problem, space = search.problem, search.problem.goal.space
    limits = ranges(search.fitter.method_names) | {_DEPTH: _DEPTH_RANGE}
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_ENTRIES, seed=recipe.seed % 2**32)
    study, built = optuna.create_study(sampler=sampler), dict[str, tuple[Entry, ChainResult]]()
    given = {ALLOCATION: allocation} | ({"study": winner} if winner != allocation else {})
    origins = [*given, *[SAMPLED] * problem.config.finals]
    with _scoring(recipe, search, built, problem.samples.samples) as losses:
        for origin in origins:
            if origin == ALLOCATION:
                study.enqueue_trial(dict.fromkeys(limits, 1.0))
            trial = study.ask()
            progress.say(f"Final {trial.number + 1} of {len(origins)}")
            entry = Entry(winner) if origin == "study" else _suggested(trial, limits, search)
            built[name := str(trial.number)] = entry, _build(search, entry)
            own, size = losses([name]), space.total_bytes(entry.choices)
            found = {"origin": origin, "plan": [name], "losses": own, "bytes": size}
            for key, value in found.items():
                trial.set_user_attr(key, value)
            study.tell(trial, fmean(own))
    trials = read_trials(study)
    verdict = _raced(recipe, search, allocation, race.entrants(trials, ["0"]), built)
    written = verdict.winner or 0
    plans = [space.names(entry.choices) for entry, _ in built.values()]
    rows = search_tables.final_rows(space, trials, plans, problem.task.objective, written)
    tables.write_csv(out / filenames.FINALS, rows)
    return built[str(written)][0], verdict.reason


def _suggested(
    trial: optuna.Trial, limits: dict[str, tuple[float, float]], search: FinishedSearch
) -> Entry:
    values = {name: trial.suggest_float(name, *ends, log=True) for name, ends in limits.items()}
    goal, tilt = search.problem.goal, values.pop(_DEPTH)
    factors = tilt ** np.linspace(0, 1, len(search.losses))[:, None]
    return Entry(goal.space.allocation(search.losses * factors, goal.high), Settings(**values))


def _build(search: FinishedSearch, entry: Entry) -> ChainResult:
    """The entry that is written is built again from the cache, and gives its warnings then."""
    plan = search.problem.goal.space.plan(entry.choices)
    with recorded_warnings(), warnings.catch_warnings(action="ignore", category=QuantlabWarning):
        return search.fitter.chain(plan, search.fitter.method, entry.settings)


def _raced(
    recipe: Recipe,
    search: FinishedSearch,
    allocation: Choices,
    field: Sequence[TrialRecord],
    built: dict[str, tuple[Entry, ChainResult]],
) -> race.Verdict:
    """On samples that the study's own race did not see."""
    if not field:
        return race.Verdict(None, "the allocation, as no final scored better")
    seen, wanted = samples_raced(search, allocation), race.samples_wanted(field)
    digests = {sample.digest for sample in seen}
    spare = [s for s in search.problem.spare(len(seen) + wanted) if s.digest not in digests]
    if len(spare := spare[:wanted]) < race.FEWEST_SAMPLES:
        return untested("final", field[0])

    def scoring(chosen: range) -> race.Scorer:
        return _scoring(recipe, search, built, [spare[index] for index in chosen])

    with progress.stage("Racing the finals on new samples"):
        return race.race(["0"], field, len(spare), scoring, "final")


@contextmanager
def _scoring(
    recipe: Recipe,
    search: FinishedSearch,
    built: dict[str, tuple[Entry, ChainResult]],
    samples: Sequence[Sample],
) -> Iterator[Callable[[race.Names], Sequence[float]]]:
    """An entry's name is its number."""
    device = search.problem.reference.model.device

    def losses(names: race.Names) -> Sequence[float]:
        return finite_losses(scorer.losses(built[names[0]][1].state.weights(device)), len(samples))

    with scratch_folder() as scratch:
        scorer = weight_scorer(recipe, search.problem, samples, scratch)
        yield losses
