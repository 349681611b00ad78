"""The commands as Python functions. Each imports what it needs when it runs, as a command does."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantlab.support import cache
from quantlab.support.errors import InputError, writing
from quantlab.support.progress import shown

if TYPE_CHECKING:
    from quantlab.fitting.chain.steps import OwnMethods
    from quantlab.runs.pipeline import Result


def run(
    recipe: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    methods: "OwnMethods | None" = None,
    force: bool = False,
    progress: bool = False,
) -> "Result":
    """Run a recipe into the folder `out`, by default `runs/<its name>`.

    `recipe` is a file, the name of a shipped recipe, or a dictionary of a recipe's keys.
    `overrides` maps dotted keys, such as `search.trials`, to values. In both, `data` may be a list
    of samples or a `datasets.Dataset`. `methods` gives functions of a `Layer` names that
    `quantize.method` may list. Running into the same folder again resumes; `force` replaces a run
    that another recipe made.

    For a sweep, the result's `rows` are by `<cell's folder>/<variant>`, and its `package` is the
    sweep's folder. `force` then replaces only the cells that are unfinished or have changed.
    """
    from quantlab.runs.recipe.python_data import with_samples
    from quantlab.runs.recipe.sweeps import load_sweep
    from quantlab.runs.sweep import run_sweep

    if not isinstance(recipe, str | PathLike | Mapping):
        raise InputError(
            f"the recipe is of the type {type(recipe).__name__}; give a path, a name or a "
            "dictionary."
        )
    with _job(progress):
        keys = with_samples(recipe) if isinstance(recipe, Mapping) else recipe
        return run_sweep(load_sweep(keys, with_samples(overrides or {}, True), methods), out, force)


@contextmanager
def _job(progress: bool) -> Iterator[None]:
    with shown() if progress else nullcontext(), cache.session(), writing("quantlab's files"):
        yield
