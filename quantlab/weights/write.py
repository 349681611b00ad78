"""Write a package with each site stored as its plan says."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from quantlab.mil.insert import twin_ops
from quantlab.mil.package import Package
from quantlab.mil.write import Replacement, StoredConstant, write_package
from quantlab.support import progress
from quantlab.support.errors import warn
from quantlab.weights.plan import Plan, changes
from quantlab.weights.schemes import Codes, Scheme
from quantlab.weights.schemes.affine import as_unsigned
from quantlab.weights.sites import Site
from quantlab.weights.spoilt import spoilt


def rounded(site: Site, scheme: Scheme) -> Codes:
    """A site's codes with no calibration."""
    return scheme.encode(site.matrix(), scheme.groups(site.layout))


def write_plan(
    package: Package,
    plan: Plan,
    out: Path,
    codes: Callable[[Site, Scheme], Codes] = rounded,
    metadata: Mapping[str, str] | None = None,
    extra: Sequence[Replacement] = (),
    unsigned_codes: bool = False,
    edited: Package | None = None,
) -> Package:
    """Write the package with each site stored as planned, and return it as read back.

    `extra` replaces constants that are not sites. Several packages go in the folder `out`.
    `unsigned_codes` avoids signed codes before iOS 18, which some devices are reported to misread.
    `edited` is written in the package's place: a copy with more ops, and all of its constants.
    """
    changed = changes(plan)
    losses: dict[str, list[str]] = {}
    with progress.stage(f"Writing {out.name}", len(changed)) as advance:

        def build(site: Site, scheme: Scheme) -> StoredConstant:
            encoded = codes(site, scheme)
            for loss, remedy in spoilt(site, scheme, encoded):
                losses.setdefault(loss, []).append(f"'{site.name}' gets {scheme.name}; {remedy}")
            stored = scheme.store(encoded, site.layout, site.dtype, site.os)
            advance()
            return as_unsigned(stored) if unsigned_codes else stored

        replacements = [
            Replacement(site.ops, partial(build, site, s)) for site, s in changed.items()
        ]
        replacements += extra
        if edited is not None:
            twins = twin_ops(package, edited)
            replacements = [Replacement([twins[op] for op in r.ops], r.build) for r in replacements]
        written = write_package(edited or package, out, replacements, metadata)
    for loss, cases in losses.items():
        warn(f"{len(cases)} weight(s) are {loss}: {cases[0]}.")
    return written
