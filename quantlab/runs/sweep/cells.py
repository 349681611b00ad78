"""What running a cell and previewing one have in common."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from quantlab.runs.experiment import Experiment
from quantlab.runs.recipe import RecipeFile
from quantlab.runs.reports import tables
from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError

# Models and data count by their content, so that files may move. `memory` changes no result.
# The keys of a pipeline need not count, as its cells are always run.
_PATHS: Any = {
    "memory": True,
    "model": True,
    "tokenizer": True,
    "calibration": {"data", "mix"},
    "evaluate": {"data", "sets", "harness", "examples"},
    "search": {
        "storage": True,
        "finals": True,
        "budget": {"score", "score_change", "at_most", "at_least"},
    },
    "pipeline": True,
    # These count only where they are set, so that other cells keep their identity.
    "quantize": {
        "activations": True,
        "plan": True,
        "rotate": True,
        "shrinkage": True,
        "rules": {"__all__": {"activations"}},
    },
    "baselines": {"__all__": {"activations"}},
}


def identity_of(experiment: Experiment) -> str:
    """A digest of a cell's recipe, its inputs' content, and the libraries that run it."""
    sets, section = dict(experiment.sets), experiment.recipe.evaluate
    data = [sets.pop(use, None) for use in ("calibration", "search", "evaluation")]
    own, search = experiment.recipe.quantize, experiment.recipe.search
    whole = experiment.recipe.model_dump(
        mode="json",
        include={"quantize", "baselines"},
        exclude={"quantize": {"rotate", "shrinkage"}},
    )
    return fingerprint(
        experiment.recipe.model_dump(mode="json", exclude=_PATHS),
        experiment.digests,
        [each and (each.name, each.digest) for each in data],
        tables.version_columns(),
        *((use, each.name, each.digest) for use, each in sets.items()),
        *experiment.harness_digests,
        *(() if section is None or section.examples is None else [section.examples]),
        *([whole] if own.activations or own.plan else ()),
        *(["shrinkage"] if own.shrinkage else ()),
        *(["rotate"] if own.rotate else ()),
        *([("finals", search.finals)] if search and search.finals else ()),
    )


def runs_own_code(experiment: Experiment) -> bool:
    """A user's own method or pipeline may have changed in any way, so its cell is always run."""
    steps = (step for chain in experiment.model.chains.values() for step in chain)
    return experiment.recipe.pipeline is not None or not all(step.identity for step in steps)


def with_own_study(file: RecipeFile, name: str) -> RecipeFile:
    """Cells that keep their studies in one database need a name each."""
    search = file.recipe.search
    if search is None or search.storage is None:
        return file
    search = search.model_copy(update={"study": f"{search.study}/{name}"})
    return replace(file, recipe=file.recipe.model_copy(update={"search": search}))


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
