"""Choose the plans to write: one uniform plan, or a search's winner and its comparisons."""

from collections.abc import Sequence
from pathlib import Path

from quantlab.runs import folder
from quantlab.runs.contest import contest
from quantlab.runs.data import load_model
from quantlab.runs.experiment import Experiment
from quantlab.runs.finals import Entry, hold_finals
from quantlab.runs.recipe.schema import Recipe
from quantlab.runs.search import FinishedSearch, write_study
from quantlab.runs.variants import ChosenPlan
from quantlab.search.goal import Limit
from quantlab.search.space import Choices
from quantlab.search.study.outcome import (
    nearest_allocation,
    nearest_uniform,
    plans_to_confirm,
    point_of,
    smaller_plan,
    smallest_passing,
)
from quantlab.search.study.parameters import ALLOCATION
from quantlab.search.study.trials import TrialRecord
from quantlab.support import filenames, progress
from quantlab.support.errors import InputError, warn
from quantlab.support.files import scratch_folder
from quantlab.tasks.runner import release_constants
from quantlab.tasks.score import score
from quantlab.weights.plan import warn_of_surprises

_FROM_CANDIDATES = {"built": "from cached candidates"}
_BY_THE_METHOD = {"built": "by the full method"}


def choose_plans(
    experiment: Experiment, search: FinishedSearch | None, out: Path
) -> dict[str, ChosenPlan]:
    """By variant. The plan `quantized` becomes the run's package."""
    method = next(iter(experiment.model.chains))
    plans = (
        _searched(experiment.recipe, search, out)
        if search
        else {"quantized": ChosenPlan(experiment.uniform_plan, method)}
    )
    warn_of_surprises(plans["quantized"].plan, experiment.recipe.target.compute)
    return plans


def _searched(recipe: Recipe, search: FinishedSearch, out: Path) -> dict[str, ChosenPlan]:
    goal, space, fitter = search.problem.goal, search.problem.goal.space, search.fitter
    columns: dict[str, object] = {
        **(_FROM_CANDIDATES if fitter.is_single_pass else _BY_THE_METHOD),
        "goal": goal.describe(),
    }
    if not any(trial.is_complete for trial in search.trials):
        raise InputError("no trial was measured to its end; raise `search.trials`.")
    if goal.limit:
        trials = _trusted(recipe, search, goal.limit)
        choices, columns["confirmed"] = _smallest_confirmed(recipe, search, goal.limit, trials)
    elif goal.is_front:
        choices, columns["choice"] = _point(recipe, search)
    else:
        choices, columns["choice"] = _within_budget(recipe, search)
    size = goal.high if goal.is_budget else space.total_bytes(choices)
    entry, plain = Entry(choices), Entry(space.allocation(search.losses, size))
    if _has_finals(search, entry != plain):
        entry, columns["choice"] = hold_finals(recipe, search, plain.choices, choices, out)
    elif goal.is_budget:
        (out / filenames.FINALS).unlink(missing_ok=True)
    write_study(search, entry.choices, out)
    plans = {
        "quantized": ChosenPlan(space.plan(entry.choices), fitter.method, columns, entry.settings)
    }
    if goal.is_budget and not fitter.is_single_pass and entry != plain:
        plans["plain"] = ChosenPlan(space.plan(plain.choices), fitter.method, _BY_THE_METHOD)
    compared = {
        "winner": entry.choices,
        "allocation": plain.choices,
        "uniform": nearest_uniform(goal, search.trials, size),
    }
    return plans | {
        name: ChosenPlan(space.plan(own), None, _FROM_CANDIDATES)
        for name, own in compared.items()
        if own is not None
    }


def _has_finals(search: FinishedSearch, has_trial_won: bool) -> bool:
    """A trial that won as candidates must also win as the package that would be written."""
    asked, is_single_pass = search.problem.config.finals, search.fitter.is_single_pass
    if asked and is_single_pass:
        warn("`search.finals` is ignored, as the trials are already built by the whole method.")
    return search.problem.goal.is_budget and not is_single_pass and bool(asked or has_trial_won)


def _within_budget(recipe: Recipe, search: FinishedSearch) -> tuple[Choices, str]:
    """The allocation, unless a trial proves better; and why."""
    space, trials = search.problem.goal.space, search.trials
    allocation = space.allocation(search.losses, search.problem.goal.high)
    verdict = contest(recipe, search, trials, allocation)
    if verdict.winner is None:
        return allocation, verdict.reason
    best = next(trial for trial in trials if trial.number == verdict.winner)
    if best.origin.startswith("uniform"):
        warn(f"no trial beat the plan {best.origin}, so that is the one written.")
    return space.named(best.plan or ()), verdict.reason


def _point(recipe: Recipe, search: FinishedSearch) -> tuple[Choices, str]:
    """A point that the recipe names is written untested."""
    asked, trials = search.problem.config.point, search.trials
    point = point_of(trials, asked)
    if asked is None and not _holds_up(recipe, search, point):
        point = nearest_allocation(trials, point.bytes) or point
    progress.say(f"Writing point {point.number} of the front; `search.point` picks another.")
    return search.problem.goal.space.named(point.plan or ()), f"point {point.number} of the front"


def _trusted(recipe: Recipe, search: FinishedSearch, limit: Limit) -> list[TrialRecord]:
    """The allocations, and the smallest trial that keeps the limit if it holds up."""
    trials = search.trials
    best = smallest_passing(trials, limit)
    proven = [best.number] if best and _holds_up(recipe, search, best) else []
    return [trial for trial in trials if trial.origin == ALLOCATION or trial.number in proven]


def _holds_up(recipe: Recipe, search: FinishedSearch, trial: TrialRecord) -> bool:
    """Whether a trial is the allocation of its size, or beats that on new samples."""
    space = search.problem.goal.space
    allocation = space.allocation(search.losses, trial.bytes)
    if trial.origin == ALLOCATION or trial.plan == space.names(allocation):
        return True
    return contest(recipe, search, [trial], allocation).winner is not None


def _smallest_confirmed(
    recipe: Recipe, search: FinishedSearch, limit: Limit, trials: Sequence[TrialRecord]
) -> tuple[Choices, float]:
    """The smallest plan found whose written package keeps the limit, and its figure."""
    goal, space = search.problem.goal, search.problem.goal.space
    for choices in dict.fromkeys(plans_to_confirm(goal, limit, search.losses, trials)):
        figure, loss = _confirm(recipe, search, limit, choices)
        if limit.excess(figure) <= 0:
            break
    else:
        raise InputError(
            f"no plan keeps {limit}: the largest, of "
            f"{space.bits(space.total_bytes(choices)):.2f} bits per weight, gives {figure:.4g} on "
            "the search samples; loosen the limit, or allow larger schemes."
        )
    if smaller := smaller_plan(goal, limit, trials, choices, loss):
        again, _ = _confirm(recipe, search, limit, smaller)
        if limit.excess(again) <= 0:
            return smaller, again
    return choices, figure


def _confirm(
    recipe: Recipe, search: FinishedSearch, limit: Limit, choices: Choices
) -> tuple[float, float]:
    """Fit, write and score a plan on the search samples. Gives the limit's figure and the loss."""
    problem, space = search.problem, search.problem.goal.space
    variant = search.fitter.fit(space.plan(choices), search.fitter.method)
    with scratch_folder() as scratch:
        place = folder.model_path(scratch / "confirm", variant.package)
        package = variant.write(place, recipe.quantize.unsigned_codes)
        runners = {"": problem.task.runner(load_model(package, recipe))}
        metrics = score(problem.task, runners, problem.reference, problem.samples)[""]
        release_constants(problem.reference)
    figure, bits = limit.judged(metrics), space.bits(space.total_bytes(choices))
    progress.say(f"Written at {bits:.3f} bits per weight: {limit.metric} {figure:.4g}")
    return figure, float(metrics[problem.task.objective] or 0)
