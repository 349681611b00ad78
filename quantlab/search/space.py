"""The plans that a search may choose among, and the budget that they must fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantlab.errors import InputError
from quantlab.plan import Plan, changes, site_bytes
from quantlab.quantize import Prepared
from quantlab.schemes import Scheme
from quantlab.sites import Site


class BudgetError(InputError):
    """No plan fits."""


@dataclass(frozen=True)
class Space:
    """A plan is an index into `schemes` for each free site. `sizes` is [sites, schemes], in
    bytes; `other_bytes` is all else that the file holds."""

    prepared: Prepared
    schemes: Sequence[Scheme]
    sizes: np.ndarray
    other_bytes: int
    budget_bytes: int

    @property
    def sites(self) -> Sequence[Site]:
        return self.prepared.free

    def plan(self, choices: Sequence[int]) -> Plan:
        chosen = {site: self.schemes[i] for site, i in zip(self.sites, choices, strict=True)}
        return {**chosen, **self.prepared.fixed}

    def total_bytes(self, choices: Sequence[int]) -> int:
        return self.other_bytes + int(self.sizes[np.arange(len(self.sites)), list(choices)].sum())

    def uniform_plans(self) -> dict[str, list[int]]:
        """The plans that give all free sites one scheme, and fit."""
        plans = {scheme.name: [i] * len(self.sites) for i, scheme in enumerate(self.schemes)}
        return {name: p for name, p in plans.items() if self.total_bytes(p) <= self.budget_bytes}

    def candidates(self) -> dict[Site, list[Scheme]]:
        """Every scheme that some plan would store a site in."""
        wanted: dict[Site, list[Scheme]] = {}
        for scheme in self.schemes:
            for site, fitted in changes(self.prepared.uniform(scheme)).items():
                if fitted not in wanted.setdefault(site, []):
                    wanted[site].append(fitted)
        return wanted


def make_space(
    prepared: Prepared,
    schemes: Sequence[Scheme],
    *,
    bits_per_weight: float | None = None,
    megabytes: float | None = None,
) -> Space:
    """The space under one of the two budgets, which at least one plan must fit."""
    if not prepared.free:
        raise InputError(
            "the rules fix every weight, so there is nothing to search; remove `search`."
        )
    sizes = np.array([[site_bytes(site, scheme) for scheme in schemes] for site in prepared.free])
    other = prepared.unplanned_bytes
    other += sum(site_bytes(site, scheme) for site, scheme in prepared.fixed.items())
    count = prepared.survey.weight_count
    budget = int(bits_per_weight * count / 8 if bits_per_weight else (megabytes or 0) * 1e6)
    smallest = other + int(sizes.min(axis=1).sum())
    if smallest > budget:
        raise BudgetError(
            f"the budget is below the smallest plan, which takes "
            f"{math.ceil(8000 * smallest / count) / 1000} bits per weight "
            f"({math.ceil(smallest / 1000) / 1000} megabytes); raise the budget, or allow smaller "
            "schemes."
        )
    return Space(prepared, schemes, sizes, other, budget)
