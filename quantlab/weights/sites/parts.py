"""The sites of a model that may have several packages, each named after its part."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from quantlab.mil.package import Package
from quantlab.mil.program import Function, Op
from quantlab.weights.sites import Site, Survey, survey
from quantlab.weights.sites.graph import MOVES, readers
from quantlab.weights.sites.uses import ATTENTION

_SEPARATOR = "/"


def survey_parts(package: Package, protect: bool = True) -> Survey:
    """Packages share no storage, so each is surveyed alone."""
    if len(package.parts) == 1:
        return survey(package, protect)
    sites, count = [], 0
    surveys = {name: survey(part, protect) for name, part in package.parts.items()}
    every = (site for found in surveys.values() for site in found.sites)
    tables = {site.layout.rows for site in every if "embedding" in site.roles}
    for name, part in package.parts.items():
        found = surveys[name]
        others = [function for function in package.functions if function not in part.functions]
        # Seen alone, the products that make a decoder's cross-attention keys have no such role.
        keys = {op for function in part.functions for op in _key_makers(function, others)}
        is_head = protect and _is_head(found.sites, tables)
        for site in found.sites:
            makes_keys = site.is_weight and keys.issuperset(use.op for use in site.uses)
            roles = ("attention",) if makes_keys else ("head",) * is_head + site.roles
            sites.append(replace(site, name=in_part(name, site.name), roles=roles))
        count += found.weight_count
    return Survey(tuple(sites), count)


def in_part(part: str, name: str) -> str:
    """A site's name, or a pattern for it, within a part."""
    return f"{part}{_SEPARATOR}{name}"


def part_name(site: Site) -> str:
    """Empty for a model of one package."""
    part, separator, _ = site.name.partition(_SEPARATOR)
    return part if separator else ""


def _is_head(sites: Sequence[Site], tables: Collection[int]) -> bool:
    """Seen alone, a head of 1x1 convolutions is no more than that. It has an embedding's rows."""
    is_convolved = all(site.roles == ("conv",) for site in sites)
    return is_convolved and sum(site.layout.rows for site in sites) in tables


def _key_makers(function: Function, others: Sequence[Function]) -> Iterator[Op]:
    """The ops whose results are only moved before another part attends to them."""
    names = {name for name in function.block.outputs if _is_attended_to(others, name)}
    for op in reversed(function.ops):
        if not names.isdisjoint(op.outputs):
            if op.type in (*MOVES, "stack"):
                names.update(op.reads())
            else:
                yield op


def _is_attended_to(functions: Sequence[Function], name: str) -> bool:
    found = (op for f in functions if name in f.inputs for op, _ in readers(f, [name], MOVES))
    return any(op.type in (ATTENTION, "matmul") for op in found)
