"""Match `quantize.plan`, a `layers.csv` or schemes by site, to the model's sites."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from quantlab.mil.package import Package
from quantlab.runs.recipe import RecipeFile
from quantlab.runs.recipe.document import fault
from quantlab.runs.reports.reading import unguarded
from quantlab.support.amounts import counted
from quantlab.support.csv_file import CsvFile, filled
from quantlab.support.errors import InputError, nearest, warn
from quantlab.support.files import user_path
from quantlab.tasks.data.columns import plain_name
from quantlab.weights.plan import KEEP
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.sites import Site
from quantlab.weights.sites.parts import survey_parts

_KEY = ("quantize", "plan")
_READ = ("name", "scheme", "shape", "role", "method")
_FAULTS_SHOWN = 5


@dataclass(frozen=True)
class _Entry:
    """A row's cells, which are empty if they are blank or have no column."""

    where: str
    name: str = ""
    scheme: str = ""
    shape: str = ""
    role: str = ""
    method: str = ""

    @property
    def is_spare_constant(self) -> bool:
        """Masks and tables differ between the layouts of a model, whose weights are the same."""
        is_float = self.scheme.lower() in ("fp16", "fp32")
        return is_float and self.role.lower().partition("+")[0] in ("mask", "table", "other")


def with_matched_plan(file: RecipeFile, package: Package) -> RecipeFile:
    """The recipe with the plan spelt out by site, so that it no longer depends on a file."""
    recipe, given = file.recipe, file.recipe.quantize.plan
    if given is None:
        return file
    sites = survey_parts(package, recipe.quantize.protect).sites
    if isinstance(given, str):
        entries = list(_rows(user_path(given)))
        plan = _matched(entries, sites, given)
        _warn_of_gaps(file, sites, plan, {entry.name for entry in entries})
    else:
        entries = [_Entry("", name, scheme) for name, scheme in given.items()]
        plan = _matched(entries, sites, file.document.origin(_KEY))
    if recipe.search and all(site.name in plan for site in sites if site.is_weight):
        raise fault(
            file.document.origin(_KEY),
            "the plan fixes every weight, so there is nothing to search; remove `search`, as by "
            "--set search=null, or clear the schemes of the sites to search.",
        )
    quantize = recipe.quantize.model_copy(update={"plan": plan})
    return replace(file, recipe=recipe.model_copy(update={"quantize": quantize}))


def _rows(path: Path) -> Iterator[_Entry]:
    if not path.is_file():
        state = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"the plan {path} {state}; give the path of a run's layers.csv.")
    file = CsvFile(path)
    header = file.header(lambda cells: {"name", "scheme"} <= {*map(plain_name, cells)})
    if header is None:
        raise InputError(
            f"the plan {path} has no header with the columns `name` and `scheme`; give a run's "
            "layers.csv, saved as CSV."
        )
    names = list(map(plain_name, header.cells))
    if twice := [name for name in _READ if names.count(name) > 1]:
        raise InputError(f"the plan {path} has two columns named `{twice[0]}`; rename one.")
    for line in file.below(header.delimiter, header.number):
        if filled(line.cells[len(names) :]):
            raise InputError(
                f"{path}, line {line.number}: the row has {len(line.cells)} cells under a header "
                f"of {len(names)}; correct it."
            )
        cells = zip(names, line.cells, strict=False)
        own = {name: unguarded(cell).strip() for name, cell in cells if name in _READ}
        yield _Entry(f"line {line.number}: ", **own)


def _matched(entries: Sequence[_Entry], sites: Sequence[Site], origin: str) -> dict[str, str]:
    """In the order of the sites. One error lists the rows that do not fit."""
    by_name, plan = {site.name: site for site in sites}, dict[str, str]()
    faults: list[str] = []
    for entry in (entry for entry in entries if entry.scheme):
        site = by_name.get(entry.name)
        try:
            if site is None or not _has_shape(site, entry.shape):
                if entry.is_spare_constant:
                    continue
                raise _mismatch(entry, by_name, len(faults) < _FAULTS_SHOWN)
            scheme = _scheme(entry, site)
            if plan.setdefault(site.name, scheme) != scheme:
                raise InputError(f"'{site.name}' has {scheme} here, and {plan[site.name]} above.")
        except InputError as error:
            faults.append(f"\n  {entry.where}{error}")
    if faults:
        more = len(faults) - _FAULTS_SHOWN
        raise InputError(
            f"{origin}: the plan does not fit the model in {counted(len(faults), 'row')}; correct "
            "or remove each, or use the model that the plan was made for:"
            + "".join(faults[:_FAULTS_SHOWN])
            + f"\n  and {more} more" * (more > 0)
        )
    if not plan:
        raise InputError(f"{origin}: the plan gives no site a scheme; fill in its `scheme` column.")
    return {name: plan[name] for name in by_name if name in plan}


def _has_shape(site: Site, written: str) -> bool:
    return not written or re.findall(r"\d+", written) == list(map(str, site.layout.shape))


def _mismatch(entry: _Entry, sites: Mapping[str, Site], is_shown: bool) -> InputError:
    """Finding the nearest name is too slow to do for every row of another model's plan."""
    if site := sites.get(entry.name):
        shape = "x".join(map(str, site.layout.shape))
        return InputError(f"'{site.name}' is {shape} in the model, not {entry.shape}.")
    if not entry.name:
        return InputError("the row has a scheme but no name.")
    guess = f"; the nearest is '{nearest(entry.name, sites)}'" if is_shown and sites else ""
    return InputError(f"the model has no site {entry.name!r}{guess}.")


def _scheme(entry: _Entry, site: Site) -> str:
    """`layers.csv` names a site that was left alone by how it is stored, which may be no scheme
    that quantlab writes, or not quite the scheme of that name."""
    text = entry.scheme.lower()
    if text == KEEP:
        return KEEP
    if text != site.scheme:
        return parse_scheme(text).name
    try:
        scheme = parse_scheme(text)
    except InputError:
        return KEEP
    is_asked = site.is_weight and site.is_stored_in(scheme)
    return scheme.name if is_asked or (entry.method and scheme.has_codes) else KEEP


def _warn_of_gaps(
    file: RecipeFile, sites: Sequence[Site], plan: Mapping[str, str], listed: set[str]
) -> None:
    """A blank scheme is how a row is handed to a search."""
    recipe = file.recipe
    covered = listed if recipe.search else plan
    if gaps := [site.name for site in sites if site.is_weight and site.name not in covered]:
        rest = "the search" if recipe.search else f"`quantize.scheme`, {recipe.quantize.scheme},"
        warn(
            f"the plan gives no scheme to {counted(len(gaps), 'weight')}, such as '{gaps[0]}'; "
            f"{rest} decides where no rule does."
        )
