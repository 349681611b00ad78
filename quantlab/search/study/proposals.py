"""What to try next. It follows from the trials so far, so any worker can carry a study on."""

from collections.abc import Iterator, Sequence

import numpy as np

from quantlab.search.goal import Goal, Limit
from quantlab.search.study.parameters import ALLOCATION, Proposal, uniform_origin
from quantlab.search.study.trials import TrialRecord

_FRONT_SHARES = (0.5, 0.0, 1.0, 0.25, 0.75)
"""Where a front's first allocations lie in its range, ordered so that a few already span it."""

_CLOSE = 1.02
"""Bisection stops when the sizes that pass and fail are within this ratio."""


def propose(goal: Goal, losses: np.ndarray, trials: Sequence[TrialRecord]) -> Proposal:
    """Exact allocations, then the uniform plans, then the sampler. `losses` is [sites, schemes]."""
    space, tried = goal.space, {(trial.origin, trial.target) for trial in trials}
    high, sampled = goal.high, None
    sizes = [round(goal.low * (goal.high / goal.low) ** share) for share in _FRONT_SHARES]
    if goal.limit:
        failing, passing = _bracket(goal, goal.limit, trials)
        sizes = list(_bisection(goal, failing, passing))
        high = passing or goal.high
        sampled = round(high / _CLOSE)
    for size in sizes:
        if (ALLOCATION, size) not in tried:
            return Proposal(ALLOCATION, size, space.allocation(losses, size))
    low = goal.low if goal.is_front else 0
    by_size = sorted(space.uniform_plans().items(), key=lambda item: -space.total_bytes(item[1]))
    for name, plan in by_size:
        origin, size = uniform_origin(name), space.total_bytes(plan)
        if low <= size <= high and (origin, size) not in tried:
            return Proposal(origin, size, plan)
    return Proposal(size=sampled)


def passes(trial: TrialRecord, limit: Limit) -> bool:
    return trial.is_complete and trial.judged is not None and limit.excess(trial.judged) <= 0


def _bracket(
    goal: Goal, limit: Limit, trials: Sequence[TrialRecord]
) -> tuple[int | None, int | None]:
    """The smallest size that passes, and the largest below it whose allocation fails."""
    passing = min((t.bytes for t in trials if passes(t, limit)), default=None)
    ended = (t for t in trials if t.origin == ALLOCATION and t.state.is_finished())
    failed = (t.target for t in ended if t.target and not passes(t, limit))
    return max((size for size in failed if size <= (passing or goal.high)), default=None), passing


def _bisection(goal: Goal, failing: int | None, passing: int | None) -> Iterator[int]:
    low, high = failing or goal.low, passing or goal.high
    if high > _CLOSE * low:
        yield round((low * high) ** 0.5)
    elif passing is None or failing is None:
        yield high if passing is None else low
