"""The two ways in which a trial's parameters stand for a plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from quantlab.search.goal import Goal
from quantlab.search.space import Choices
from quantlab.search.study.knobs import find_knobs, scaled

if TYPE_CHECKING:
    from optuna import Trial

ALLOCATION = "allocation"
SAMPLED = "sampled"


@dataclass(frozen=True)
class Proposal:
    """What a trial is to try: a given plan or, without one, whatever the sampler draws.

    `size` is the bytes that it may take, where these are not left to the sampler.
    """

    origin: str = SAMPLED
    size: int | None = None
    choices: Choices | None = None


def uniform_origin(scheme: str) -> str:
    return f"uniform {scheme}"


class Parameters(Protocol):
    """Made from a goal, and from losses as [samples, sites, schemes]."""

    def fixed_by(self, proposal: Proposal) -> Mapping[str, Any]:
        """The parameters that the sampler must not choose."""

    def choose(self, trial: "Trial") -> Choices: ...


class Knobs:
    """Multipliers on the losses. The allocation is solved again for each, so every plan fits."""

    def __init__(self, goal: Goal, losses: np.ndarray) -> None:
        self._goal, self._space, self._mean = goal, goal.space, losses.mean(axis=0)
        middle = goal.space.allocation(self._mean, int((goal.low * goal.high) ** 0.5))
        self._knobs = find_knobs(goal.space.sites, losses, np.array(middle))
        self._uniform = {uniform_origin(k): plan for k, plan in goal.space.uniform_plans().items()}
        self._range = goal.space.bits(goal.low), goal.space.bits(goal.high)

    def fixed_by(self, proposal: Proposal) -> Mapping[str, Any]:
        fixed: dict[str, Any] = {"plan": ALLOCATION}
        if proposal.choices is not None:
            fixed = {"plan": proposal.origin} | {knob.name: 1.0 for knob in self._knobs}
        if proposal.size is not None and not self._goal.is_budget:
            fixed["most_bits_per_weight"] = float(
                np.clip(self._space.bits(proposal.size), *self._range)
            )
        return fixed

    def choose(self, trial: "Trial") -> Choices:
        # A uniform trial has the knobs too, as samplers learn only from what all trials share.
        kind = trial.suggest_categorical("plan", [ALLOCATION, *self._uniform])
        factors = [trial.suggest_float(k.name, 1 / k.reach, k.reach, log=True) for k in self._knobs]
        size = self._goal.high
        if not self._goal.is_budget:
            bits = trial.suggest_float("most_bits_per_weight", *self._range, log=True)
            size = round(size * bits / self._range[1])
        if kind in self._uniform:
            return self._uniform[kind]
        return self._space.allocation(scaled(self._mean, self._knobs, factors), size)


class PerSite:
    """A scheme for each site, or for each set of tied sites. A plan may pass the budget."""

    def __init__(self, goal: Goal, losses: np.ndarray) -> None:
        self._space = goal.space
        self._first = {self._name(group[0], len(group)): group[0] for group in goal.space.groups}

    def fixed_by(self, proposal: Proposal) -> Mapping[str, Any]:
        if proposal.choices is None:
            return {}
        names = self._space.names(proposal.choices)
        return {name: names[site] for name, site in self._first.items()}

    def choose(self, trial: "Trial") -> Choices:
        space = self._space
        names = [
            trial.suggest_categorical(name, space.names(tuple(space.allowed(site))))
            for name, site in self._first.items()
        ]
        return space.from_groups(space.named(names))

    def _name(self, site: int, count: int) -> str:
        return self._space.sites[site].name + (f" and {count - 1} tied" if count > 1 else "")


SPACES: dict[str, Callable[[Goal, np.ndarray], Parameters]] = {"knobs": Knobs, "sites": PerSite}
