"""The recipe that stores a model's weights as the inspected one stores its own."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from quantlab.models.inspect.report import Report, Weight, named, wrapped
from quantlab.support.amounts import counted
from quantlab.support.errors import InputError
from quantlab.weights.plan import Rule
from quantlab.weights.schemes import Scheme, parse_scheme
from quantlab.weights.sites import MIN_ELEMENTS, Site
from quantlab.weights.sites.roles import ROLES

_ADDED_BY_COREMLTOOLS = re.compile(r"(?:_quantized|_palettized|_sparsified)+$")
_ACCIDENTS = {
    "table": "rotary tables",
    "router": "routers",
    "mask": "masks",
    "other": "constants that are no weights",
}

Wanted = Mapping[Site, Scheme]


def write_recipe(report: Report) -> str:
    # A constant that a cut-off text never uses has no role to go by.
    weights = {
        w.site: w for w in report.weights if w.site and (w.site.uses or not report.truncated)
    }
    wanted = {site: _writable(weight.scheme) for site, weight in weights.items()}
    weighted = [site for site in wanted if site.is_weight] or [s for s in wanted if s.reason]
    if not weighted:
        cause = (
            "a torch graph does not say how Core ML stores its weights"
            if report.format == "torch graph"
            else f"it shows no weight of {MIN_ELEMENTS:,} elements or more"
        )
        raise InputError(f"no recipe follows from {report.source}: {cause}. Leave out --recipe.")
    default = _commonest(weighted, wanted)
    rules = _rules(wanted, default)
    written = {site: scheme for site, scheme in wanted.items() if not _is_untouched(site, scheme)}
    os = max(report.os or 0, *(scheme.min_os(site.dtype) for site, scheme in written.items()))
    name = Path(report.source).name
    lines = _comment(f"How {name} stores its weights. For a float model of yours:")
    lines.append("#   quantlab run THIS_FILE --set model=MODEL")
    for caveat in _caveats(report, list(weights.values()), rules):
        lines += _comment(caveat)
    lines += [f"target: {{os: ios{os}}}", "quantize:", f"  scheme: {default.name}"]
    if rules:
        lines.append("  rules:")
    for rule in rules:
        assert rule.scheme
        selector = f"role: {rule.role}" if rule.role else f"name: {json.dumps(rule.name)}"
        matched = [site for site in wanted if rule.matches(site)]
        if rule.scheme.has_codes and not any(site.is_weight for site in matched):
            is_fixed = matched[0].reason and matched[0].roles[0] == "table"
            noun = "fixed tables" if is_fixed else _ACCIDENTS[matched[0].roles[0]]
            lines += _comment(
                f"Probably an accident: this quantizes {noun} "
                f"({len(matched)} here). Delete the rule to leave them in float.",
                "    ",
            )
        lines.append(f"    - {{{selector}, scheme: {rule.scheme.name}}}")
    return "\n".join(lines) + "\n"


def _writable(name: str) -> Scheme:
    """The scheme of that name, or the nearest that quantlab writes."""
    with suppress(InputError):
        return parse_scheme(name)
    if name.endswith("-sparse"):
        return _writable(name.removesuffix("-sparse"))
    if match := re.fullmatch(r"int([48])-offset(-.+)?", name):
        return parse_scheme(f"uint{match[1]}{match[2] or ''}")
    if name.startswith("fp"):
        return parse_scheme("fp16")
    palette = re.match(r"lut[123468]\b(-g[1-9]\d*)?", name)
    return parse_scheme(palette[0] if palette else "int8")


def _is_untouched(site: Site, scheme: Scheme) -> bool:
    return not site.is_weight and site.scheme == site.dtype.name and not scheme.has_codes


def _is_met(site: Site, given: Scheme | None, wanted: Wanted) -> bool:
    if given is None:
        return _is_untouched(site, wanted[site])
    return site.name_under(given) == site.name_under(wanted[site])


def _commonest(sites: Sequence[Site], wanted: Wanted) -> Scheme:
    """The scheme that suits the most of these sites, and of those the most elements."""

    def reach(scheme: Scheme) -> tuple[int, int]:
        met = [site.layout.size for site in sites if _is_met(site, scheme, wanted)]
        return len(met), sum(met)

    return max({wanted[site].name: wanted[site] for site in sites}.values(), key=reach)


def _rules(wanted: Wanted, default: Scheme) -> list[Rule]:
    """Rules by role, as those carry over to other models, then by name for what they miss."""
    given: dict[Site, Scheme | None] = {s: default if s.is_weight else None for s in wanted}
    rules = []

    def add(rule: Rule) -> None:
        rules.append(rule)
        given.update({site: rule.scheme for site in wanted if rule.matches(site)})

    for role in ROLES:
        if sites := [site for site in wanted if role in site.roles]:
            scheme = _commonest(sites, wanted)
            before = sum(_is_met(site, given[site], wanted) for site in sites)
            after = sum(_is_met(site, scheme, wanted) for site in sites)
            # A role's rule must not reach a constant that is to be left alone.
            if after > before and not any(_is_untouched(site, wanted[site]) for site in sites):
                add(Rule(scheme, role=role))
    # A pattern can catch longer names too; their own rules come later, and win.
    for site in sorted(wanted, key=lambda s: (len(_pattern(s).rstrip("*")), -len(s.name))):
        if not _is_met(site, given[site], wanted):
            add(Rule(wanted[site], name=_pattern(site)))
    return rules


def _pattern(site: Site) -> str:
    """Matches the site's name both before coremltools compressed it and after."""
    return _ADDED_BY_COREMLTOOLS.sub("*", site.name)


def _caveats(report: Report, weights: Sequence[Weight], rules: Sequence[Rule]) -> Iterator[str]:
    if report.truncated:
        yield "The dump is incomplete, so this covers only the weights that it shows."
    sites = {w.site: w for w in weights if w.site}
    changed = [w for s, w in sites.items() if s.is_weight or w.scheme != s.dtype.name]
    for name, count in Counter(weight.scheme for weight in changed).items():
        if (nearest := _writable(name).name) != name:
            kind = " (pruning)" if "sparse" in name else ""
            yield (
                f"NOT EXACT: quantlab cannot write {name}{kind} yet, the scheme of "
                f"{counted(count, 'weight')}; {nearest} stands in for it."
            )
    if odd := [weight.name for weight in weights if not weight.has_own_scales]:
        yield (
            f"NOT EXACT: the scales of {counted(len(odd), 'weight')} ({named(odd)}) are one for "
            "the tensor, or lie along another axis; quantlab gives each output channel its own."
        )
    if report.unlisted:
        yield (
            f"NOT EXACT: {counted(report.unlisted, 'compressed constant')} of one axis, or of "
            f"fewer than {MIN_ELEMENTS:,} elements, will stay in float."
        )
    if "quantize" in report.ops or "dequantize" in report.ops:
        yield (
            "NOT EXACT: the model quantizes activations, whose ranges come from data. To do so, "
            "add `activations: int8` under `quantize`, and `calibration`."
        )
    for scheme, other in {w.scheme: w.alternative for w in weights if w.alternative}.items():
        yield f"The dump has lost its types, so {scheme} may as well be {other}."
    if any(site.is_compressed for site in sites):
        yield "Which method chose the codes cannot be told; this recipe uses no calibration."
    if rules:
        yield "A rule that matches nothing is an error: delete any that your model does not need."


def _comment(text: str, indent: str = "") -> list[str]:
    return wrapped(text, f"{indent}# ", f"{indent}# ")
