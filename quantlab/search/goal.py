"""What a search is after: the best plan of a size, the smallest of a quality, or a front."""

import math
from dataclasses import dataclass

from quantlab.search.space import Space
from quantlab.support.errors import InputError
from quantlab.tasks.task import Metrics

LIMITS = {
    "kl": None,
    "perplexity": "causal-lm",
    "perplexity_ratio": "causal-lm",
    "wer": "speech",
    "wer_change": "speech",
}
"""The metrics that may be limited, with the task that has each. Several tasks have KL."""

_UNPAIRED = ("perplexity", "wer")


class BudgetError(InputError):
    """No plan fits."""


@dataclass(frozen=True)
class Limit:
    metric: str
    most: float

    @property
    def needs_transcripts(self) -> bool:
        return LIMITS[self.metric] == "speech"

    def judged(self, metrics: Metrics) -> float:
        """The figure that must stay within the limit.

        The smallest of many plans to pass is likely a lucky one, so a paired metric counts at the
        top of its interval. The others' intervals show how the samples differ, not the plans.
        """
        high = None if self.metric in _UNPAIRED else metrics.get(f"{self.metric}_high")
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
