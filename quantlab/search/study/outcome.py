"""From a finished study to the plan to write, and the uniform plan to hold against it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantlab.search.goal import Goal, Limit
from quantlab.search.space import Choices
from quantlab.search.study.proposals import passes
from quantlab.search.study.trials import TrialRecord, pareto_front
from quantlab.support.errors import InputError

_GROWTH = 1.05
"""The first step in size after a written package fails its limit. Each further one is doubled."""


@dataclass(frozen=True)
class Confirmation:
    """A written package's figure that the limit applies to, and its loss."""

    judged: float
    loss: float


def winner(goal: Goal, trials: Sequence[TrialRecord], point: int | None) -> TrialRecord:
    """The best trial or, of a front, the point asked for, else the middle one."""
    front = pareto_front(trials)
    if not front:
        raise InputError("no trial was measured to its end; raise `search.trials`.")
    if point is None:
        return front[len(front) // 2] if goal.is_front else front[-1]
    # A point that more trials have pushed off the front can still be written.
    if chosen := [trial for trial in trials if trial.number == point and trial.is_complete]:
        return chosen[0]
    points = ", ".join(str(trial.number) for trial in front)
    raise InputError(f"the study has no point {point}; set `search.point` to one of {points}.")


def smallest_confirmed(
    goal: Goal,
    limit: Limit,
    losses: np.ndarray,
    trials: Sequence[TrialRecord],
    confirm: Callable[[Choices], Confirmation],
) -> tuple[Choices, Confirmation]:
    """The smallest plan found whose written package keeps the limit."""
    space = goal.space
    passing = min((t for t in trials if passes(t, limit)), key=lambda t: t.bytes, default=None)
    for choices in dict.fromkeys(_ladder(goal, losses, trials, passing)):
        if (found := confirm(choices)).judged <= limit.most:
            break
    else:
        raise InputError(
            f"no plan keeps {limit.metric} within {limit.most:g}: the largest, of "
            f"{space.bits(space.total_bytes(choices)):.2f} bits per weight, gives "
            f"{found.judged:.4g} on the search's samples; loosen the limit, or allow larger "
            "schemes."
        )
    if passing and passing.plan == space.names(choices) and found.loss < 0.99 * passing.loss:
        # The full method beats the candidates. Try the smallest plan that a like gain would save.
        gain = found.loss / passing.loss
        hopeful = next(t for t in pareto_front(trials) if t.loss * gain <= passing.loss)
        if hopeful.bytes < passing.bytes:
            smaller = space.named(hopeful.plan or ())
            if (again := confirm(smaller)).judged <= limit.most:
                return smaller, again
    return choices, found


def _ladder(
    goal: Goal, losses: np.ndarray, trials: Sequence[TrialRecord], passing: TrialRecord | None
) -> Iterator[Choices]:
    if passing:
        yield goal.space.named(passing.plan or ())
    size = passing.bytes if passing else max((t.target or 0 for t in trials), default=0)
    size, growth = max(size, goal.low), _GROWTH
    while (size := round(size * growth)) < goal.high:
        yield goal.space.allocation(losses, size)
        growth *= growth
    yield goal.space.allocation(losses, goal.high)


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
