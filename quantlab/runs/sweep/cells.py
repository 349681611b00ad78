"""What running a cell and previewing one have in common."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantlab.mil.parts import file_names
from quantlab.runs import folder
from quantlab.runs.experiment import Experiment, set_up
from quantlab.runs.recipe import RecipeFile
from quantlab.runs.reports import tables
from quantlab.support import cache
from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError
from quantlab.support.trust import trusting

# Models and data count by their content, so that files may move.
_PATHS: Any = {
    "model": True,
    "tokenizer": True,
    "calibration": {"data"},
    "evaluate": {"data"},
    "search": {"storage"},
}


@contextmanager
def checked_experiment(loaded: RecipeFile, out: Path, force: bool) -> Iterator[Experiment]:
    """All that a run into `out` needs, opened and checked. Nothing is written there."""
    recipe, source = loaded.recipe, loaded.document.path
    with trusting(recipe.trust_remote_code), cache.session():
        folder.check_folder(out, recipe, source, force)
        experiment = set_up(loaded)
        folder.check_folder(out, recipe, source, force, file_names(experiment.source))
        yield experiment


def identity_of(experiment: Experiment) -> str:
    """Of a cell's recipe, its inputs' content, and the libraries that run it."""
    data = (experiment.calibration, experiment.search_samples, experiment.evaluation)
    return fingerprint(
        experiment.recipe.model_dump(mode="json", exclude=_PATHS),
        experiment.digests,
        [each and (each.name, each.digest) for each in data],
        tables.version_columns(),
    )


def with_own_study(loaded: RecipeFile, name: str) -> RecipeFile:
    """Cells that keep their studies in one database need a name each."""
    search = loaded.recipe.search
    if search is None or search.storage is None:
        return loaded
    search = search.model_copy(update={"study": f"{search.study}/{name}"})
    return replace(loaded, recipe=loaded.recipe.model_copy(update={"search": search}))


def failed_cells(errors: Mapping[str, str], total: int, rest: str = "") -> InputError:
    """One line for each distinct fault, with the cells that have it."""
    cells: dict[str, list[str]] = {}
    for name, error in errors.items():
        cells.setdefault(error, []).append(name)
    lines = [
        f"\n  {names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {error}"
        for error, names in cells.items()
    ]
    return InputError(f"{len(errors)} of the sweep's {total} cells failed.{rest}{''.join(lines)}")
