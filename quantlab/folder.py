"""A run's folder: who may write to it, and when running again resumes."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from quantlab.convert import is_package
from quantlab.errors import InputError
from quantlab.files import check_apart, read_text_file, staged
from quantlab.recipe import dump_recipe
from quantlab.recipe.document import Document
from quantlab.recipe.schema import Recipe

PACKAGE = "model.mlpackage"
RECIPE = "recipe.yaml"
RESULTS = "results.csv"
LAYERS = "layers.csv"
TRIALS = "trials.csv"
STUDY = "study.db"

_PRODUCTS = (RESULTS, LAYERS, PACKAGE, TRIALS, STUDY)
_HEADER = "# Resolved by quantlab. Running this file repeats the run.\n"

# A rerun may change these, since it would still be making the same model.
_RESUMABLE = ("search.trials", "evaluate", "device", "task", "tokenizer")


def check_folder(out: Path, recipe: Recipe, source: Path, force: bool) -> None:
    """Refuse a folder in which the run would replace an input, or anything else unasked."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; choose a folder for the run.")
    data = [section.data for section in (recipe.calibration, recipe.evaluate) if section]
    for given in filter(lambda name: Path(name).exists(), [recipe.model, *data]):
        for product in (out / name for name in _PRODUCTS):
            # A run may lie in a model's or a data set's folder, but never in a package.
            if is_package(given) or Path(given).resolve().is_relative_to(product.resolve()):
                check_apart(product, Path(given))
    is_ours = (out / RECIPE).is_file() and read_text_file(out / RECIPE).startswith(_HEADER)
    if not is_ours and (out / RECIPE).exists() and (out / RECIPE).samefile(source):
        raise InputError(
            f"the run would overwrite its own recipe, {source}; choose another folder."
        )
    present = [name for name in (*_PRODUCTS, RECIPE) if (out / name).exists()]
    if force or not present:
        return
    remedy = "choose another folder, or replace it with --force."
    if not is_ours:
        raise InputError(f"{out / present[0]} exists and is not from a quantlab run; {remedy}")
    if present != [RECIPE] and (changed := _changed_keys(Document(out / RECIPE).data, recipe)):
        raise InputError(f"{out} holds a run with another {', '.join(changed)}; {remedy}")


@contextmanager
def claimed(out: Path, recipe: Recipe, source: Path, force: bool) -> Iterator[None]:
    """Hold the folder for one run, and record the recipe in it."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = FileLock(out / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise InputError(
            f"another run is writing to {out}; wait, or choose another folder."
        ) from error
    except OSError as error:
        raise InputError(
            f"cannot write to {out}: {error.strerror}; choose another folder."
        ) from error
    with lock:
        check_folder(out, recipe, source, force)
        for path in (out / name for name in _PRODUCTS if force):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        with staged(out / RECIPE) as draft:
            draft.write_text(_HEADER + dump_recipe(recipe), encoding="utf-8")
        yield


def _changed_keys(stored: dict[str, Any], recipe: Recipe) -> list[str]:
    """Where the recipe contradicts the stored one, in which all defaults are filled in."""
    before, after = _flatten(stored), _flatten(recipe.model_dump(exclude_none=True))
    optional = {"search", "calibration"}
    dropped = [key for key in optional if key in stored and getattr(recipe, key) is None]
    differing = [key for key in after if before.get(key) != after[key]]
    return [key for key in sorted(dropped) + differing if not key.startswith(_RESUMABLE)]


def _flatten(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in section.items():
        flat |= (
            _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
