"""A run's folder: who may write to it, and when running again resumes."""

import fcntl
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from quantlab.mil.package import Package
from quantlab.mil.parts import check_no_other_packages
from quantlab.mil.provenance import check_version
from quantlab.models.convert import is_package
from quantlab.runs.recipe import dump_recipe
from quantlab.runs.recipe.schema import Recipe
from quantlab.support.errors import DiskFullError, InputError, writing
from quantlab.support.filenames import ABOUT_THE_PACKAGE, ABOUT_THE_SEARCH, RECIPE, RECORD, RESULTS
from quantlab.support.files import check_apart, staged
from quantlab.support.scratch import clear_abandoned, discard, try_lock

_LONE_PACKAGE = "model.mlpackage"
_HEADER = "# Resolved by quantlab. Running this file repeats the run.\n"

_RECORD_VERSION = 1

# A rerun may change these keys and still make the same model. Models and data count by content.
_RESUMABLE = (
    "search.trials",
    "search.point",
    "search.sampler",
    "search.pruning",
    "search.heartbeat",
    "search.storage",
    "backend",
    "trust_remote_code",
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
    for model in map(Path, recipe.model_paths):
        if len(packages) > 1 and model.exists() and model.resolve() == out.resolve():
            check_apart(out, model)
    check_inputs_outside([recipe], [out / name for name in products])
    if any(is_package(str(folder)) for folder in (out, *out.resolve().parents) if folder.suffix):
        raise InputError(f"{out} is a package, or lies in one; choose a plain folder for the run.")
    if len(packages) > 1:
        check_no_other_packages(out, products)
    if not (out / RECORD).exists():
        check_unused(out, [*products, RECIPE], source, force, "run")


def check_inputs_outside(recipes: Sequence[Recipe], products: Sequence[Path]) -> None:
    inputs = {model for recipe in recipes for model in recipe.model_paths}
    inputs |= {data.data for r in recipes for data in (r.calibration, r.evaluate) if data}
    for given in (Path(name) for name in sorted(inputs) if Path(name).exists()):
        for product in products:
            if given.resolve().is_relative_to(product.resolve()):
                check_apart(product, given)


def check_unused(out: Path, products: Sequence[str], source: Path, force: bool, job: str) -> None:
    """For a folder with no record of such a `job`, whose files are therefore someone else's."""
    if (out / RECIPE).exists() and (out / RECIPE).samefile(source):
        raise InputError(
            f"the {job} would overwrite its own recipe, {source}; choose another folder."
        )
    present = [name for name in products if (out / name).exists()]
    if present and not force:
        raise InputError(f"{out / present[0]} exists and is not from a quantlab {job}; {_REMEDY}")


@contextmanager
def claimed(
    out: Path, recipe: Recipe, digests: Mapping[str, str], force: bool, packages: Sequence[str]
) -> Iterator[None]:
    """Hold the folder for one run of a resolved recipe, whose inputs have these `digests`.

    The workers of a shared study may hold it together.
    """
    made = what_is_made(recipe, digests)
    is_worker = bool(recipe.search and recipe.search.storage)
    with lock_file(out) as lock:
        with FileLock(out / ".claim.lock"):
            if try_lock(lock, fcntl.LOCK_EX):
                _begin(out, made, force, packages)
            elif is_worker and not force and try_lock(lock, fcntl.LOCK_SH):
                _check_same_run(out, made)
            else:
                raise _taken(out)
            if is_worker:
                fcntl.flock(lock, fcntl.LOCK_SH)
            # Earlier results keep their own recipe until they are replaced.
            if not (out / RESULTS).exists():
                write_recipe(out, recipe)
        yield


def write_recipe(out: Path, recipe: Recipe) -> None:
    with staged(out / RECIPE) as draft:
        draft.write_text(_HEADER + dump_recipe(recipe), encoding="utf-8")


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Hold the folder alone."""
    with lock_file(out) as lock:
        if not try_lock(lock, fcntl.LOCK_EX):
            raise _taken(out)
        yield


def what_is_made(recipe: Recipe, digests: Mapping[str, str]) -> dict[str, Any]:
    settings = _flatten(recipe.model_dump(exclude_none=True))
    made = {key: value for key, value in settings.items() if not key.startswith(_RESUMABLE)}
    # Workers may reach one database by different addresses, but its copy replaces `study.db`.
    shared = {"search.storage": True} if "search.storage" in settings else {}
    return made | shared | dict(digests)


def lock_file(out: Path) -> BinaryIO:
    """The file whose lock stands for the folder, which is made if need be."""
    try:
        with writing(out):
            out.mkdir(parents=True, exist_ok=True)
            return (out / ".lock").open("a+b")
    except DiskFullError:
        raise
    except OSError as error:
        raise InputError(
            f"cannot write to {out}: {error.strerror}; choose another folder."
        ) from error


def _taken(out: Path) -> InputError:
    return InputError(f"another run is writing to {out}; wait, or choose another folder.")


def _begin(out: Path, made: Mapping[str, Any], force: bool, packages: Sequence[str]) -> None:
    # A package that a killed run set aside must not come back after `force` has cleared the rest.
    clear_abandoned(out)
    products = _products(out, packages)
    if force:
        for name in products:
            discard(out / name)
    elif any((out / name).exists() for name in products):
        _check_same_run(out, made)
    with staged(out / RECORD) as draft:
        record = {"version": _RECORD_VERSION, "made": made, "packages": list(packages)}
        draft.write_text(json.dumps(record, indent=1))


def _products(out: Path, packages: Sequence[str]) -> list[str]:
    """What this run writes, and the packages that an earlier one wrote."""
    earlier = []
    with suppress(OSError, ValueError, KeyError, TypeError):
        recorded = json.loads((out / RECORD).read_text())["packages"]
        earlier = [path.name for path in out.glob("*.mlpackage") if path.name in recorded]
    return [*ABOUT_THE_PACKAGE, *ABOUT_THE_SEARCH, _LONE_PACKAGE, *packages, *earlier]


def _check_same_run(out: Path, made: Mapping[str, Any]) -> None:
    try:
        record = json.loads((out / RECORD).read_text())
        check_version(record["version"], _RECORD_VERSION, f"the run in {out}")
        before = dict(record["made"])
    except InputError:
        raise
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
