"""The goal of a search: the best plan of a size, the smallest of a quality, or a Pareto front."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quantlab.search.space import Space
from quantlab.support.errors import InputError
from quantlab.tasks import TASKS, FromTasks
from quantlab.tasks.metrics import CHANGE, SCORE, LimitKind

if TYPE_CHECKING:
    from quantlab.tasks.task import Task

LIMITS = FromTasks(lambda entry: entry.limits)
"""The metrics that a search may limit."""


class BudgetError(InputError):
    """No plan fits."""


@dataclass(frozen=True)
class Limit:
    """`bound` is the most that the column `metric` may be or, if it `is_floor`, the least."""

    metric: str
    bound: float
    is_floor: bool = False

    def __str__(self) -> str:
        return f"{self.metric} {'at or above' if self.is_floor else 'within'} {self.bound:g}"

    @property
    def own_score(self) -> str | None:
        """The name of the score that is limited, if it is one of a pipeline's."""
        return self.metric.partition(".")[2] if self.metric.startswith((SCORE, CHANGE)) else None

    def excess(self, figure: float) -> float:
        """Above zero if the figure breaks the limit."""
        return self.bound - figure if self.is_floor else figure - self.bound

    @property
    def needs_transcripts(self) -> bool:
        return self._kind.needs_transcripts

    @property
    def _kind(self) -> LimitKind:
        if self.own_score is None:
            return LIMITS[self.metric]
        return LimitKind("", is_paired=self.metric.startswith(CHANGE), needs_transcripts=True)

    def check(self, task: "Task") -> None:
        """Raise unless the task reports this metric. Limits need KL as the objective."""
        if self.own_score is not None:
            return  # Only running the pipeline tells, so it checks this itself.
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
        by the worse end of its interval. An unpaired one mostly shows how the samples differ.
        """
        stem, dot, name = self.metric.partition(".")
        end = metrics.get(f"{stem}_{'low' if self.is_floor else 'high'}{dot}{name}")
        figure = end if self._kind.is_paired and end is not None else metrics[self.metric]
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
            side = "at least" if self.limit.is_floor else "at most"
            return f"the smallest package with {self.limit.metric} {side} {self.limit.bound:g}"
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
