"""Choose the plan to write from a finished study, and the uniform plan to compare it with."""

from collections.abc import Iterator, Sequence

import numpy as np

from quantlab.search.goal import Goal, Limit
from quantlab.search.space import Choices
from quantlab.search.study.parameters import ALLOCATION
from quantlab.search.study.proposals import passes
from quantlab.search.study.trials import TrialRecord, pareto_front
from quantlab.support.errors import InputError

_GROWTH = 1.05
"""The first step in size after a written package fails its limit. Each further one is doubled."""


def point_of(trials: Sequence[TrialRecord], point: int | None) -> TrialRecord:
    """The point of the front that is asked for, or else the middle one."""
    front = pareto_front(trials)
    if point is None:
        return front[len(front) // 2]
    # A point that more trials have pushed off the front can still be written.
    if chosen := [trial for trial in trials if trial.number == point and trial.is_complete]:
        return chosen[0]
    points = ", ".join(str(trial.number) for trial in front)
    raise InputError(f"the study has no point {point}; set `search.point` to one of {points}.")


def nearest_allocation(trials: Sequence[TrialRecord], size: int) -> TrialRecord | None:
    """Of the allocations that were measured, on the front if any is."""
    on_front = {trial.number for trial in pareto_front(trials)}
    own = [trial for trial in trials if trial.origin == ALLOCATION and trial.is_complete]
    return min(own, key=lambda t: (t.number not in on_front, abs(t.bytes - size)), default=None)


def plans_to_confirm(
    goal: Goal, limit: Limit, losses: np.ndarray, trials: Sequence[TrialRecord]
) -> Iterator[Choices]:
    """The smallest plan that passed the limit in a trial, then ever larger allocations."""
    if passing := smallest_passing(trials, limit):
        yield goal.space.named(passing.plan or ())
    size = passing.bytes if passing else max((t.target or 0 for t in trials), default=0)
    size, growth = max(size, goal.low), _GROWTH
    while (size := round(size * growth)) < goal.high:
        yield goal.space.allocation(losses, size)
        growth *= growth
    yield goal.space.allocation(losses, goal.high)


def smaller_plan(
    goal: Goal, limit: Limit, trials: Sequence[TrialRecord], confirmed: Choices, loss: float
) -> Choices | None:
    """If the full method's `loss` is below the trial's, the smallest plan that would pass with the
    same gain."""
    passing = smallest_passing(trials, limit)
    if not passing or passing.plan != goal.space.names(confirmed) or loss >= 0.99 * passing.loss:
        return None
    gain = loss / passing.loss
    smaller = next(t for t in pareto_front(trials) if t.loss * gain <= passing.loss)
    return goal.space.named(smaller.plan or ()) if smaller.bytes < passing.bytes else None


def smallest_passing(trials: Sequence[TrialRecord], limit: Limit) -> TrialRecord | None:
    return min((t for t in trials if passes(t, limit)), key=lambda t: t.bytes, default=None)


def nearest_uniform(goal: Goal, trials: Sequence[TrialRecord], size: int) -> Choices | None:
    """Of those that fit a budget, if there is one, and are not known to fail."""
    space = goal.space
    failed = [trial.plan for trial in trials if trial.error]
    plans = [
        plan
        for plan in space.uniform_plans().values()
        if space.names(plan) not in failed
        and not (goal.is_budget and space.total_bytes(plan) > size)
    ]
    return min(plans, key=lambda plan: abs(space.total_bytes(plan) - size), default=None)
