"""Race a finished study's best trials against the allocation, and keep the verdict in the study."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial

from quantlab.runs.recipe.schema import Recipe
from quantlab.runs.search import FinishedSearch, plan_scorer
from quantlab.search.space import Choices
from quantlab.search.study import race
from quantlab.search.study.objective import PLAN_FAULTS
from quantlab.search.study.race import Names, Verdict
from quantlab.search.study.trials import TrialRecord
from quantlab.support import progress
from quantlab.support.cache import fingerprint
from quantlab.support.errors import warn
from quantlab.support.files import scratch_folder
from quantlab.tasks.data.samples import Sample

_ATTRIBUTE = "race"
_VERSION = 1


def contest(
    recipe: Recipe, search: FinishedSearch, trials: Sequence[TrialRecord], allocation: Choices
) -> Verdict:
    """Nothing is read or run unless one of `trials` scored better than the allocation."""
    names, study = search.problem.goal.space.names(allocation), search.store.study
    if not (field := race.entrants(trials, names)):
        return Verdict(None, "the allocation, as no trial scored better")
    if any(trial.plan == names and trial.error for trial in search.trials):
        return Verdict(field[0].number, f"trial {field[0].number}, as the allocation failed")
    # A resumed run may hold out samples that an earlier race was decided on.
    held = [recipe.held_out.samples] if recipe.held_out else []
    key = fingerprint(_VERSION, names, [(trial.number, trial.losses) for trial in field], *held)
    if (stored := study.user_attrs.get(_ATTRIBUTE, {})).get("key") == key:
        return Verdict(stored["winner"], stored["reason"])
    spare = search.problem.spare(race.samples_wanted(field))
    if len(spare) < race.FEWEST_SAMPLES:
        return untested("trial", field[0])
    with progress.stage("Racing the best trials on new samples"):
        verdict = race.race(names, field, len(spare), partial(_scoring, recipe, search, spare))
    study.set_user_attr(_ATTRIBUTE, {"key": key, **asdict(verdict)})
    return verdict


def untested(noun: str, best: TrialRecord) -> Verdict:
    warn(
        f"{noun} {best.number} scored better than the allocation, but too few unused samples are "
        "left to tell that from luck, so it is not written; give more calibration data, or lower "
        "`calibration.samples`."
    )
    return Verdict(None, f"the allocation, as no samples were left to test the {noun}s on")


def samples_raced(search: FinishedSearch, allocation: Choices) -> Sequence[Sample]:
    """All that a race of the study's trials may have read."""
    field = race.entrants(search.trials, search.problem.goal.space.names(allocation))
    return search.problem.spare(race.samples_wanted(field)) if field else ()


def finite_losses(losses: Iterable[float], count: int) -> Sequence[float]:
    """A plan that overflows or gives NaN has infinite losses."""
    try:
        found = list(losses)
    except PLAN_FAULTS:
        found = [math.nan]
    return found if math.isfinite(sum(found)) else [math.inf] * count


@contextmanager
def _scoring(
    recipe: Recipe, search: FinishedSearch, spare: Sequence[Sample], chosen: range
) -> Iterator[Callable[[Names], Sequence[float]]]:
    problem, space = search.problem, search.problem.goal.space
    samples = [spare[index] for index in chosen]

    def each_loss(names: Names) -> Iterator[float]:
        yield from map(problem.task.loss, scorer.measures(space.plan(space.named(names))))

    with scratch_folder() as scratch:
        scorer = plan_scorer(recipe, problem, search.fitter.candidates, samples, scratch)
        yield lambda names: finite_losses(each_loss(names), len(samples))
