"""A run's folder: who may write to it, and when running again resumes."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from quantlab.convert import is_package
from quantlab.errors import InputError
from quantlab.files import check_apart, staged
from quantlab.mil.package import Package
from quantlab.mil.parts import check_no_other_packages
from quantlab.recipe import dump_recipe
from quantlab.recipe.schema import Recipe

RECIPE = "recipe.yaml"
RESULTS = "results.csv"
SAMPLES = "samples.csv"
STEPS = "steps.csv"
LAYERS = "layers.csv"
TRIALS = "trials.csv"
STUDY = "study.db"

_TABLES = (RESULTS, SAMPLES, LAYERS, STEPS, TRIALS, STUDY)
_LONE_PACKAGE = "model.mlpackage"
_HEADER = "# Resolved by quantlab. Running this file repeats the run.\n"

_RECORD = ".run.json"
"""Marks a folder as a run's, and says what it made. Users copy and edit `recipe.yaml`."""

_RECORD_VERSION = 1

# A rerun may change these keys and still make the same model. Models and data count by content.
_RESUMABLE = (
    "search.trials",
    "evaluate",
    "baselines",
    "device",
    "task",
    "tokenizer",
    "model",
    "calibration.data",
)

_REMEDY = "choose another folder, or replace it with --force."


def model_path(out: Path, package: Package) -> Path:
    """Where a model goes in a folder: several packages lie in the folder itself."""
    return out if len(package.parts) > 1 else out / _LONE_PACKAGE


def check_folder(
    out: Path, recipe: Recipe, source: Path, force: bool, packages: Sequence[str] = ()
) -> None:
    """Refuse a folder in which the run would replace an input, or a file that no run made.

    `packages` are the names of those to be written, once they are known.
    """
    products = _products(out, packages)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; choose a folder for the run.")
    data = [section.data for section in (recipe.calibration, recipe.evaluate) if section]
    for given in (Path(name) for name in [*recipe.model_paths, *data] if Path(name).exists()):
        if len(packages) > 1 and given.resolve() == out.resolve() and str(given) not in data:
            check_apart(out, given)
        for product in (out / name for name in products):
            if given.resolve().is_relative_to(product.resolve()):
                check_apart(product, given)
    if any(is_package(str(folder)) for folder in (out, *out.resolve().parents) if folder.suffix):
        raise InputError(f"{out} is a package, or lies in one; choose a plain folder for the run.")
    if len(packages) > 1:
        check_no_other_packages(out, products)
    if (out / _RECORD).exists():
        return
    if (out / RECIPE).exists() and (out / RECIPE).samefile(source):
        raise InputError(
            f"the run would overwrite its own recipe, {source}; choose another folder."
        )
    present = [name for name in (*products, RECIPE) if (out / name).exists()]
    if present and not force:
        raise InputError(f"{out / present[0]} exists and is not from a quantlab run; {_REMEDY}")


@contextmanager
def claimed(
    out: Path, recipe: Recipe, digests: Mapping[str, str], force: bool, packages: Sequence[str]
) -> Iterator[None]:
    """Hold the folder for one run of a resolved recipe, whose inputs have these `digests`."""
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
    settings = _flatten(recipe.model_dump(exclude_none=True))
    made = {key: value for key, value in settings.items() if not key.startswith(_RESUMABLE)}
    made |= digests
    with lock:
        products = _products(out, packages)
        if not force and any((out / name).exists() for name in products):
            _check_same_run(out, made)
        for path in (out / name for name in products if force):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        with staged(out / _RECORD) as draft:
            record = {"version": _RECORD_VERSION, "made": made, "packages": list(packages)}
            draft.write_text(json.dumps(record, indent=1))
        with staged(out / RECIPE) as draft:
            draft.write_text(_HEADER + dump_recipe(recipe), encoding="utf-8")
        yield


def _products(out: Path, packages: Sequence[str]) -> list[str]:
    """What this run writes, and the packages that an earlier one wrote."""
    earlier = []
    with suppress(OSError, ValueError, KeyError, TypeError):
        recorded = json.loads((out / _RECORD).read_text())["packages"]
        earlier = [path.name for path in out.glob("*.mlpackage") if path.name in recorded]
    return [*_TABLES, _LONE_PACKAGE, *packages, *earlier]


def _check_same_run(out: Path, made: Mapping[str, Any]) -> None:
    try:
        before = dict(json.loads((out / _RECORD).read_text())["made"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"the record of the run in {out} is damaged; {_REMEDY}") from error
    if changed := sorted(key for key in {*before, *made} if before.get(key) != made.get(key)):
        raise InputError(f"{out} holds a run with another {', '.join(changed)}; {_REMEDY}")


def _flatten(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in section.items():
        flat |= (
            _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
