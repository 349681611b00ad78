"""The goal of a search: the best plan of a size, the smallest of a quality, or a Pareto front."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quantlab.search.space import Space
from quantlab.support.errors import InputError
from quantlab.tasks import TASKS, FromTasks

if TYPE_CHECKING:
    from quantlab.tasks.task import Task

LIMITS = FromTasks(lambda entry: entry.limits)
"""The metrics that a search may limit."""


class BudgetError(InputError):
    """No plan fits."""


@dataclass(frozen=True)
class Limit:
    metric: str
    most: float

    @property
    def needs_transcripts(self) -> bool:
        return LIMITS[self.metric].needs_transcripts

    def check(self, task: "Task") -> None:
        """Raise unless the task reports this metric. Limits need KL as the objective."""
        offered = TASKS[task.name].limits if task.objective == "kl" else {}
        if not offered:
            raise InputError(
                f"the {task.name} task has no {self.metric} to limit; give a budget of size, or "
                "set `search.pareto: true` and choose a point."
            )
        if self.metric not in offered:
            raise InputError(
                f"the {task.name} task has no {self.metric}; limit one of {', '.join(offered)}."
            )

    def judged(self, metrics: Mapping[str, Any]) -> float:
        """The figure that must stay within the limit.

        Picking the smallest passing plan overfits the search samples, so a paired metric is judged
        by the top of its interval. An unpaired interval mostly shows how the samples differ.
        """
        high = metrics.get(f"{self.metric}_high") if LIMITS[self.metric].is_paired else None
        figure = metrics[self.metric] if high is None else high
        assert isinstance(figure, float | int)
        return figure


@dataclass(frozen=True)
class Goal:
    """Plans are sought from `low` to `high` bytes. Under a budget, the two are equal."""

    space: Space
    low: int
    high: int
    limit: Limit | None = None
    is_front: bool = False

    @property
    def is_budget(self) -> bool:
        return self.limit is None and not self.is_front

    def describe(self) -> str:
        low, high = self.space.bits(self.low), self.space.bits(self.high)
        if self.limit:
            return f"the smallest package with {self.limit.metric} at most {self.limit.most:g}"
        if self.is_front:
            return f"the Pareto front from {low:.2f} to {high:.2f} bits per weight"
        return f"the best package within {high:.2f} bits per weight ({self.high / 1e6:.2f} MB)"


def within_size(space: Space, size: int) -> Goal:
    _check_fits(space, size)
    return Goal(space, size, size)


def within_limit(space: Space, limit: Limit) -> Goal:
    return Goal(space, space.smallest_bytes, space.largest_bytes, limit)


def front_between(space: Space, low: int, high: int) -> Goal:
    _check_fits(space, high)
    high = min(high, space.largest_bytes)
    return Goal(space, min(max(low, space.smallest_bytes), high), high, is_front=True)


def _check_fits(space: Space, size: int) -> None:
    if (smallest := space.smallest_bytes) > size:
        raise BudgetError(
            f"the budget is below the smallest plan, which takes "
            f"{math.ceil(1000 * space.bits(smallest)) / 1000} bits per weight "
            f"({math.ceil(smallest / 1000) / 1000} megabytes); raise the budget, or allow smaller "
            "schemes."
        )
