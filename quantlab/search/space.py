"""The plans that a search may choose among."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantlab.search.allocate import allocate
from quantlab.support.errors import InputError
from quantlab.weights.plan import Plan, changes, site_bytes
from quantlab.weights.prepare import SitePartition
from quantlab.weights.schemes import Scheme
from quantlab.weights.sites import Site

Choices = tuple[int, ...]
"""A plan, as an index into a space's schemes for each of its sites."""


@dataclass(frozen=True)
class Space:
    """The sites of a group, given by index, take one scheme. Most groups hold one site.

    `sizes` is [sites, schemes], in bytes, and `other_bytes` all else that the file holds.
    `nearest` is [sites, schemes] too: the scheme itself, or the closest that a rule allows.
    """

    partition: SitePartition
    schemes: Sequence[Scheme]
    groups: Sequence[Sequence[int]]
    nearest: np.ndarray
    sizes: np.ndarray
    other_bytes: int

    @property
    def sites(self) -> Sequence[Site]:
        return self.partition.free

    @property
    def smallest_bytes(self) -> int:
        return self.other_bytes + int(self._by_group(self.sizes).min(axis=1).sum())

    @property
    def largest_bytes(self) -> int:
        return self.other_bytes + int(self._by_group(self.sizes).max(axis=1).sum())

    def bits(self, size: int) -> float:
        return 8 * size / self.partition.survey.weight_count

    def bytes_at(self, bits_per_weight: float) -> int:
        return int(bits_per_weight * self.partition.survey.weight_count / 8)

    def allowed(self, site: int) -> list[int]:
        return np.unique(self.nearest[site]).tolist()

    def plan(self, choices: Choices) -> Plan:
        chosen = {site: self.schemes[i] for site, i in zip(self.sites, choices, strict=True)}
        return {**chosen, **self.partition.fixed}

    def names(self, choices: Choices) -> list[str]:
        return [self.schemes[index].name for index in choices]

    def named(self, names: Sequence[str]) -> Choices:
        return tuple(map([scheme.name for scheme in self.schemes].index, names))

    def total_bytes(self, choices: Choices) -> int:
        return self.other_bytes + int(self.sizes[np.arange(len(self.sites)), list(choices)].sum())

    def from_groups(self, chosen: Sequence[int]) -> Choices:
        choices = np.empty(len(self.sites), np.int64)
        for group, scheme in zip(self.groups, chosen, strict=True):
            choices[list(group)] = self.nearest[group[0], scheme]
        return tuple(choices.tolist())

    def allocation(self, losses: np.ndarray, size: int) -> Choices:
        """The plan of at most `size` bytes with the least sum of [sites, schemes] `losses`."""
        room = max(size, self.smallest_bytes) - self.other_bytes
        chosen = allocate(self._by_group(losses), self._by_group(self.sizes), room)
        return self.from_groups(chosen.tolist())

    def uniform_plans(self) -> dict[str, Choices]:
        """For each scheme, the plan that gives it to all the sites that may take it."""
        plans: dict[Choices, str] = {}
        for index, scheme in enumerate(self.schemes):
            if (self.nearest[:, index] == index).any():
                plans.setdefault(tuple(self.nearest[:, index].tolist()), scheme.name)
        return {name: plan for plan, name in plans.items()}

    def candidates(self) -> dict[Site, list[Scheme]]:
        """Every scheme that some plan would store a site in."""
        pairs = [(s, self.schemes[i]) for n, s in enumerate(self.sites) for i in self.allowed(n)]
        wanted: dict[Site, list[Scheme]] = {}
        for site, scheme in (*pairs, *self.partition.fixed.items()):
            for fitted in changes({site: scheme}).values():
                if fitted not in wanted.setdefault(site, []):
                    wanted[site].append(fitted)
        return wanted

    def _by_group(self, table: np.ndarray) -> np.ndarray:
        """A scheme that a rule bars stands for its nearest, so the knapsack needs no mask."""
        legal = np.take_along_axis(table, self.nearest, axis=1)
        return np.stack([legal[list(group)].sum(axis=0) for group in self.groups])


def make_space(partition: SitePartition, schemes: Sequence[Scheme]) -> Space:
    """`schemes` are for the sites whose rules list none. For a site that a scheme would make
    larger, that scheme stands for the site as it is stored."""
    sites = partition.free
    if not sites and not partition.fixed:
        raise InputError("every weight is a fixed table or a router; remove `search`.")
    if not sites:
        raise InputError(
            "the rules fix every weight, so there is nothing to search; remove `search`."
        )
    options = [partition.options(site, schemes) for site in sites]
    every = list(dict.fromkeys([*schemes, *(scheme for own in options for scheme in own)]))
    sizes = np.array([[site_bytes(site, scheme) for scheme in every] for site in sites])
    tied: dict[object, list[int]] = {}
    for index, site in enumerate(sites):
        rule = partition.limits.get(site)
        tied.setdefault(rule if rule and rule.tie else site, []).append(index)
    nearest = np.empty_like(sizes)
    for group in tied.values():
        allowed = np.array([every.index(scheme) for scheme in options[group[0]]])
        total = sizes[group].sum(axis=0)
        closest = allowed[np.abs(total[:, None] - total[allowed]).argmin(axis=1)]
        closest[allowed] = allowed
        nearest[group] = closest
    other = partition.unplanned_bytes
    other += sum(site_bytes(site, scheme) for site, scheme in partition.fixed.items())
    return Space(partition, every, list(tied.values()), nearest, sizes, other)
