"""Raise a package to the opset that its schemes need, and apply the rules to its sites."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from quantlab.mil.package import Package
from quantlab.mil.parts import joined
from quantlab.mil.upgrade import upgrade
from quantlab.mil.validate import validate_program
from quantlab.support import progress
from quantlab.support.errors import InputError, warn
from quantlab.weights.plan import (
    OVERRIDE,
    Plan,
    Rule,
    apply_rules,
    bytes_besides,
    changes,
    check_values,
)
from quantlab.weights.rotation import rotated
from quantlab.weights.schemes import Scheme
from quantlab.weights.sites import MIN_ELEMENTS, Site, Survey
from quantlab.weights.sites.parts import part_name, survey_parts
from quantlab.weights.sites.stored import literal_bytes


@dataclass(frozen=True)
class SitePartition:
    """A package at the opset that it will be written in. Rules gave `fixed` sites their scheme;
    `free` ones are the other weights, some of which have a rule in `limits` for the search."""

    package: Package
    survey: Survey
    fixed: Plan
    free: tuple[Site, ...]
    limits: Mapping[Site, Rule]

    def options(self, site: Site, schemes: Sequence[Scheme]) -> Sequence[Scheme]:
        """What a free site may take: `schemes`, unless its rule lists others."""
        return (self.limits[site].schemes if site in self.limits else ()) or schemes

    def uniform(self, scheme: Scheme) -> Plan:
        return {**dict.fromkeys(self.free, scheme), **self.fixed}

    @property
    def unplanned_bytes(self) -> int:
        """The most that the weight files hold apart from the free and the fixed sites."""
        sites = [*self.free, *self.fixed]
        return sum(bytes_besides(part, sites) for part in self.package.parts.values())


def prepare(
    package: Package,
    schemes: Sequence[Scheme],
    rules: Sequence[Rule],
    os: int | None,
    protect: bool = True,
) -> SitePartition:
    """Check that the free sites can take any of `schemes`, and raise the opset as far as needed.

    With `protect`, and unless a rule asks, no fixed table or router is quantized and no site grows.
    """
    package = raised_to(package, os or package.os)
    prepared = divide(package, rules, protect)
    asked = [(site, scheme) for site in prepared.free for scheme in prepared.options(site, schemes)]
    asked += prepared.fixed.items()
    wanted = [pair for site, scheme in asked for pair in changes({site: scheme}).items()]
    for site, scheme in {(site, s.largest_value): (site, s) for site, s in wanted}.values():
        check_values(site, scheme)
    needs = {scheme.min_os(site.dtype): scheme for site, scheme in wanted}
    needed = max(needs, default=package.os)
    if os is not None and os < needed:
        raise InputError(
            f"{needs[needed].name} needs iOS {needed}, but the target is iOS {os}; raise the "
            "target OS, or use a per-channel 8-bit scheme, which needs iOS 16."
        )
    if os is None and package.os < needed:
        warn(
            f"{needs[needed].name} needs iOS {needed}, so the package is raised from iOS "
            f"{package.os} to iOS {needed}."
        )
    _tell_of_unplanned(prepared)
    upgraded = _upgraded(package, needed) if needed > package.os else package
    return prepared if upgraded is package else divide(upgraded, rules, protect)


def with_rotation(prepared: SitePartition, rules: Sequence[Rule], protect: bool) -> SitePartition:
    """The same model, with the weights rotated that may get codes."""
    sites = [*prepared.free, *(s for s, to in changes(prepared.fixed).items() if to.has_codes)]
    new = divide(rotated(prepared.package, sites), rules, protect)
    # The rotation's matrix takes bytes, but is none of the model's weights.
    return replace(new, survey=replace(new.survey, weight_count=prepared.survey.weight_count))


def raised_to(package: Package, os: int) -> Package:
    """Upgrade the package to that OS's opset and validate it, before any long work."""
    if os < package.os:
        raise InputError(
            f"{package.path.name} needs iOS {package.os} and cannot be lowered to iOS {os}; raise "
            "the target OS, or convert the model again for the older one."
        )
    upgraded = _upgraded(package, os)
    for part in upgraded.parts.values():
        validate_program(part)
    return upgraded


def _upgraded(package: Package, os: int) -> Package:
    return joined({name: upgrade(part, os) for name, part in package.parts.items()})


def divide(package: Package, rules: Sequence[Rule], protect: bool = True) -> SitePartition:
    """The package as it is, with its weights split into fixed and free ones."""
    found = survey_parts(package, protect)
    if protect:
        found = replace(found, sites=_capped(found.sites, apply_rules(found.sites, rules)))
    ruled = apply_rules(found.sites, rules)
    fixed = {site: rule.scheme for site, rule in ruled.items() if rule.scheme}
    limits = {site: rule for site, rule in ruled.items() if not (rule.scheme or rule.keeps)}
    free = tuple(s for s in found.sites if s in limits or (s.is_weight and s not in ruled))
    if not free and not ruled and not any(site.reason for site in found.sites):
        raise InputError(
            f"nothing in {package.path.name} is worth quantizing: it has no weight matrix, "
            f"convolution or embedding of {MIN_ELEMENTS:,} elements or more."
        )
    return SitePartition(package, found, fixed, free, limits)


def _capped(sites: Sequence[Site], ruled: Mapping[Site, Rule]) -> tuple[Site, ...]:
    """Each site limited to the bytes that replacing it frees, unless a rule names its schemes."""
    users = Counter((part_name(s), key) for s in sites for key in {c.key for c in s.literals})

    def capped(site: Site) -> Site:
        if site in ruled and (ruled[site].scheme or ruled[site].schemes):
            return site
        own = (c for c in site.literals if users[part_name(site), c.key] == 1)
        return replace(site, most_bytes=literal_bytes(own))

    return tuple(map(capped, sites))


def _tell_of_unplanned(prepared: SitePartition) -> None:
    planned = {*prepared.fixed, *prepared.free}
    spared = [site for site in prepared.survey.sites if site.reason and site not in planned]
    for reason, count in Counter(site.reason for site in spared).items():
        first = next(site.name for site in spared if site.reason == reason)
        more = f", and {count - 1} more like it," if count > 1 else ""
        progress.say(f"'{first}'{more} will be left alone: {reason}.")
    if not planned and not any(site.is_weight for site in prepared.survey.sites):
        warn(f"no weight is quantized, as all are fixed tables or routers; to do so, {OVERRIDE}.")
    others = [s for s in prepared.survey.sites if s.roles == ("other",) and s not in planned]
    if sum(site.layout.size for site in others) > prepared.survey.weight_count / 10:
        largest = max(others, key=lambda site: site.layout.size)
        warn(
            f"over a tenth of the model is left as it is, in constants such as '{largest.name}' "
            "that no op uses as a weight; a rule with `role: other` quantizes them."
        )
