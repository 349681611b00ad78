"""A plan gives every site a scheme. Apply rules to make one, then size it and check it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from quantlab.mil.blobs import ALIGNMENT
from quantlab.mil.package import Package
from quantlab.mil.write import superseded
from quantlab.support.errors import InputError, nearest, warn
from quantlab.weights.schemes import Scheme
from quantlab.weights.schemes.affine import Affine
from quantlab.weights.schemes.half import Half
from quantlab.weights.schemes.targets import why_unsuited
from quantlab.weights.sites import Site
from quantlab.weights.sites.stored import literal_bytes

Plan = Mapping[Site, Scheme]
"""The scheme asked for each site. A site that is absent stays as it is."""

KEEP = "keep"
"""In place of a scheme's name, leaves a site as it is stored."""

OVERRIDE = "name them in a rule, or pass --no-protect (`quantize.protect: false`)"


@dataclass(frozen=True)
class Rule:
    """Gives `scheme` to the sites that have `role` and whose names match the glob `name`.

    With no `scheme`, a search chooses for them: among `schemes` if there are any, and the same for
    all of them if `tie`. If it `keeps` them, they stay as they are stored. `origin` says where the
    rule was written, for messages.
    """

    scheme: Scheme | None
    role: str | None = None
    name: str | None = None
    origin: str = "a rule"
    schemes: tuple[Scheme, ...] = ()
    tie: bool = False
    keeps: bool = False

    def matches(self, site: Site) -> bool:
        has_role = self.role is None or self.role in site.roles
        return has_role and (self.name is None or fnmatchcase(site.name, self.name))


def apply_rules(sites: Sequence[Site], rules: Sequence[Rule]) -> dict[Site, Rule]:
    """The last rule that matches each site. Sites that no rule matches are left out."""
    ruled: dict[Site, Rule] = {}
    for rule in rules:
        matched = [site for site in sites if rule.matches(site)]
        if not matched:
            raise _matches_nothing(rule, sites)
        ruled.update(dict.fromkeys(matched, rule))
    return ruled


def _matches_nothing(rule: Rule, sites: Sequence[Site]) -> InputError:
    if not sites:
        return InputError(f"{rule.origin}: the model has no site, so nothing is worth quantizing.")
    with_role = [site for site in sites if rule.role is None or rule.role in site.roles]
    if rule.name is None or not with_role:
        present = dict.fromkeys(role for site in sites for role in site.roles)
        return InputError(
            f"{rule.origin}: no site has the role '{rule.role}'; this model has "
            f"{', '.join(present)}."
        )
    # Compare the pattern with the best-fitting stretch of each name, not with the whole of it.
    core = rule.name.strip("*")
    stretches = {
        site.name[start : start + len(core)]: site.name
        for site in reversed(with_role)
        for start in range(max(1, len(site.name) - len(core) + 1))
    }
    among = f" with the role '{rule.role}'" if rule.role else ""
    return InputError(
        f"{rule.origin}: the pattern '{rule.name}' matches no site{among}; the nearest name is "
        f"'{stretches[nearest(core, stretches)]}'. A pattern must match the whole name; use * "
        "for the rest."
    )


def changes(plan: Plan) -> dict[Site, Scheme]:
    """Each site's scheme after fallbacks, without the sites that stay as they are stored."""
    fitted = {site: scheme.fitted(site.layout) for site, scheme in plan.items()}
    return {site: scheme for site, scheme in fitted.items() if not stays(site, scheme)}


def stays(site: Site, fitted: Scheme) -> bool:
    return site.is_stored_in(fitted) or would_grow(site, fitted)


def would_grow(site: Site, scheme: Scheme) -> bool:
    """Whether the scheme needs more bytes than the site may take."""
    fitted = scheme.fitted(site.layout)
    if site.most_bytes is None or site.is_stored_in(fitted):
        return False
    size = fitted.stored_bytes(site.layout, site.dtype, max(site.os, fitted.min_os(site.dtype)))
    # Constant zero points are shared again, so they cost no more than they did.
    is_symmetric = isinstance(fitted, Affine) and fitted.symmetric
    return size > (site.stored_bytes if is_symmetric else site.most_bytes)


def site_bytes(site: Site, scheme: Scheme) -> int:
    fitted = scheme.fitted(site.layout)
    if stays(site, fitted):
        return site.stored_bytes
    return fitted.stored_bytes(site.layout, site.dtype, site.os)


def bytes_besides(package: Package, sites: Sequence[Site]) -> int:
    """The most that the weight file holds apart from these sites."""
    gone = {op for site in sites for op in site.ops}
    for function in package.functions:
        gone |= superseded(function, gone)
    ops = (op for function in package.functions for op in function.ops if op not in gone)
    return ALIGNMENT + literal_bytes(constant for op in ops for constant in op.literals())


def note(site: Site, plan: Plan) -> str:
    """Why a site does not simply get the scheme that was asked for, if it does not."""
    if site not in plan and site.is_weight:
        return "kept as stored: the plan says so"
    if site not in plan:
        return f"left alone: {site.reason or 'not a weight'}, and no rule asks for it"
    if would_grow(site, plan[site]):
        return f"kept as stored: {plan[site].name} would make it larger"
    asked, fitted = plan[site], plan[site].fitted(site.layout)
    notes = []
    if fitted != asked:
        notes.append(f"{asked.name} does not divide {_channels(site, asked)}")
    if site.is_compressed:
        notes.append("kept as stored" if site.is_stored_in(fitted) else f"was {site.scheme}")
    return "; ".join(notes)


def check_values(site: Site, scheme: Scheme) -> None:
    """Refuse a site that holds values which the scheme cannot store."""
    values = site.values().reshape(-1)
    # Without their sign, floats order as their bits do, with infinity and NaN on top.
    bits = values.view(f"uint{values.itemsize * 8}")
    magnitude = np.iinfo(bits.dtype).max >> 1
    chunks = (bits[start : start + 2**18] for start in range(0, bits.size, 2**18))
    largest = max((chunk & magnitude).max() for chunk in chunks).view(values.dtype)
    if not np.isfinite(largest):
        raise InputError(
            f"the site '{site.name}' holds {'NaN' if np.isnan(largest) else 'inf'}, so it cannot "
            f"be quantized. {'Fix the model' if site.is_weight else 'Leave it out of the rules'}."
        )
    if float(largest) > scheme.largest_value:
        raise InputError(
            f"the site '{site.name}' reaches {largest:.6g}, past {scheme.name}'s range; use "
            "another scheme."
        )


def warn_of_surprises(plan: Plan, compute: str | None) -> None:
    changed = changes(plan)
    kept = [site for site, scheme in plan.items() if would_grow(site, scheme)]
    _warn_of_fallbacks({site: scheme for site, scheme in plan.items() if site not in kept})
    if kept:
        warn(
            f"{len(kept)} site(s) are kept as stored, as the scheme would make them larger "
            f"('{kept[0].name}' is {kept[0].scheme}, not {plan[kept[0]].name}); to change them all "
            f"the same, {OVERRIDE}."
        )
    if asked := [site for site in changed if site.reason and _harms(site, changed[site])]:
        warn(
            f"a rule quantizes {len(asked)} site(s) that would be left alone: '{asked[0].name}' "
            f"gets {changed[asked[0]].name}, though {asked[0].reason}. If that is not meant, end "
            f"the rules with {{role: {asked[0].roles[0]}, scheme: fp16}}."
        )
    if shared := [site for site, scheme in changed.items() if _shares_scales(site, scheme)]:
        warn(
            f"{len(shared)} stack(s) of matrices, such as '{shared[0].name}', cannot have a scale "
            "for each matrix and output before iOS 18, so small ones lose bits; target iOS 18."
        )
    if again := [site for site in changed if site.is_compressed]:
        warn(
            f"{len(again)} site(s) are already quantized ('{again[0].name}' is {again[0].scheme}) "
            "and are requantized, so the errors add up; start from the float model if you have it."
        )
    if plan and not changed and not kept:
        warn("every weight is already stored in the scheme asked for, so none was changed.")
    if bloated := [site for site, scheme in changed.items() if _outgrows_half(site, scheme)]:
        warn(
            f"{len(bloated)} site(s) take more bytes than they would in fp16 ('{bloated[0].name}' "
            f"under {changed[bloated[0]].name}); give them a larger group or block, or int8."
        )
    for reason in dict.fromkeys(why_unsuited(scheme, compute) for scheme in changed.values()):
        if reason:
            warn(reason)


def _warn_of_fallbacks(plan: Plan) -> None:
    refitted = [site for site, asked in plan.items() if asked.fitted(site.layout) != asked]
    for size, axis, remedy in (
        ("block", "inputs", "a smaller block or one scale per channel"),
        ("group", "outputs", "another group size or one table"),
        ("vector", "outputs", "a table of single values"),
    ):
        if sites := [site for site in refitted if _divider(plan[site]) == size]:
            site, asked = sites[0], plan[sites[0]]
            warn(
                f"the {size} size does not divide the {axis} of {len(sites)} site(s), which get "
                f"{remedy}: '{site.name}' has {_channels(site, asked)} and gets "
                f"{asked.fitted(site.layout).name}."
            )


def _divider(scheme: Scheme) -> str:
    return "block" if scheme.block else "vector" if scheme.width > 1 else "group"


def _channels(site: Site, scheme: Scheme) -> str:
    """The channels that a scheme's block or group must divide."""
    layout = site.layout
    groups = f" in {layout.groups} groups" if layout.groups > 1 else ""
    return f"{layout.inputs} inputs" if scheme.block else f"{layout.rows} outputs{groups}"


def _harms(site: Site, scheme: Scheme) -> bool:
    return scheme.bits < 8 if site.roles[0] == "router" else scheme.has_codes


def _shares_scales(site: Site, scheme: Scheme) -> bool:
    return site.is_stack and not site.layout.stacked and isinstance(scheme, Affine)


def _outgrows_half(site: Site, scheme: Scheme) -> bool:
    return site_bytes(site, scheme) > Half().stored_bytes(site.layout, site.dtype, site.os)
