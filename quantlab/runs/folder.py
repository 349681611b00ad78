"""A run's folder: who may write to it, and when running again resumes."""

import fcntl
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from quantlab.mil.package import Package
from quantlab.mil.parts import check_no_other_packages
from quantlab.models.convert import is_package
from quantlab.runs.recipe import dump_recipe
from quantlab.runs.recipe.first_defaults import ADDED_KEYS
from quantlab.runs.recipe.schema import Recipe
from quantlab.runs.record import REMEDY, RunRecord, read_record
from quantlab.support import filenames
from quantlab.support.cache import fingerprint
from quantlab.support.errors import DiskFullError, InputError, warn, writing
from quantlab.support.filenames import RECIPE, RESULTS, STUDY
from quantlab.support.files import check_apart, is_same, lies_in, staged
from quantlab.support.scratch import clear_abandoned, discard, try_lock
from quantlab.tasks.data.in_memory import InMemory

_HEADER = "# Resolved by quantlab, in format 2. Running this file repeats the run.\n"


# A rerun may change these keys and still make the same model. Models and data count by content.
_RESUMABLE = (
    "search.trials",
    "search.finals",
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
    "memory",
    "task",
    "pipeline",
    "tokenizer",
    "model",
    "calibration.data",
    "calibration.mix",
)


def model_path(out: Path, package: Package) -> Path:
    """Where a model goes in a folder: several packages lie in the folder itself."""
    return out if len(package.parts) > 1 else out / "model.mlpackage"


def outputs_of(recipe: Recipe, packages: Sequence[str] = ()) -> list[str]:
    """The names of the files that a run may write."""
    search = recipe.search
    is_written = {
        filenames.SAMPLES: recipe.evaluate and recipe.evaluate.each,
        filenames.GENERATIONS: recipe.evaluate and recipe.evaluate.examples != 0,
        filenames.STEPS: recipe.calibrated_method or recipe.quantize.activations,
        filenames.ACTIVATIONS: recipe.quantize.activations,
        filenames.REPAIRS: recipe.repairs,
        filenames.FINALS: search and search.budget and not search.limit,
        filenames.PARETO: search and (search.pareto or search.limit),
    } | dict.fromkeys((filenames.TRIALS, filenames.SENSITIVITY, STUDY), search)
    names = (*filenames.ABOUT_THE_PACKAGE, *filenames.ABOUT_THE_SEARCH)
    return [*(name for name in names if is_written.get(name, True)), *packages, RECIPE]


def check_folder(
    out: Path, recipe: Recipe, source: Path, force: bool, outputs: Sequence[str]
) -> None:
    """Refuse a folder in which writing `outputs` would replace an input or a user's file."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; choose a folder for the run.")
    if any(is_package(str(folder)) for folder in (out, *out.resolve().parents) if folder.suffix):
        raise InputError(f"{out} is a package, or lies in one; choose a plain folder for the run.")
    # Another worker records a file before it writes it, so look before reading the record.
    present = [name for name in outputs if os.path.lexists(out / name)]
    record = read_record(out, force)
    own = [*record.as_found(out).files, *{RESULTS}.intersection(record.files)]
    has_parts = sum(name.endswith(".mlpackage") for name in outputs) > 1
    for model in map(Path, recipe.model_paths):
        if has_parts and is_same(model, out):
            check_apart(out, model)
    check_inputs_outside([recipe], [out / name for name in (*outputs, *own)])
    if has_parts:
        check_no_other_packages(out, [*outputs, *own])
    check_unused(out, [name for name in present if name not in own], source, force, "run")


def check_inputs_outside(recipes: Sequence[Recipe], outputs: Sequence[Path]) -> None:
    inputs = {model for recipe in recipes for model in recipe.model_paths}
    inputs |= {source.data for recipe in recipes for source in recipe.sources}
    inputs |= {plan for recipe in recipes if isinstance(plan := recipe.quantize.plan, str)}
    for given in (Path(name) for name in sorted(inputs) if Path(name).exists()):
        for output in outputs:
            if lies_in(given, output):
                check_apart(output, given)


def check_unused(out: Path, names: Sequence[str], source: Path, force: bool, job: str) -> None:
    """A file with one of these names is not from an earlier `job`, so only `force` replaces it."""
    if RECIPE in names and lies_in(source, out / RECIPE):
        raise InputError(
            f"the {job} would overwrite its own recipe, {source}; choose another folder."
        )
    present = [name for name in names if os.path.lexists(out / name)]
    if present and not force:
        others = f" (nor is {', '.join(present[1:])})" if present[1:] else ""
        raise InputError(
            f"{out / present[0]} exists and is not from a quantlab {job}{others}; {REMEDY}"
        )
    for name in present:
        warn(f"--force replaces {name}, which was in the folder and is not from a quantlab {job}.")


@contextmanager
def claimed(
    out: Path, recipe: Recipe, record: RunRecord, force: bool, aliases: Sequence[Mapping[str, Any]]
) -> Iterator[None]:
    """Hold the folder for one run of a resolved recipe. Workers of a study may hold it together.

    An earlier run resumes if it made what `record` says, or one of the `aliases` of that.
    """
    known_as = [record.made, *aliases]
    is_worker = bool(recipe.search and recipe.search.storage)
    with lock_file(out) as lock:
        with FileLock(out / ".claim.lock"):
            if try_lock(lock, fcntl.LOCK_EX):
                _begin(out, record, force, known_as)
            elif is_worker and not force and try_lock(lock, fcntl.LOCK_SH):
                _check_same_run(out, known_as)
            else:
                raise _taken(out)
            if is_worker:
                fcntl.flock(lock, fcntl.LOCK_SH)
            keep_samples(out, [recipe])
            # Earlier results keep their own recipe until they are replaced.
            if not (out / RESULTS).exists():
                write_recipe(out, recipe)
        yield


def keep_samples(out: Path, recipes: Sequence[Recipe]) -> None:
    """Put the samples that were given in Python where `recipe.yaml` says that they are."""
    for data in {source.data for recipe in recipes for source in recipe.sources}:
        if isinstance(data, InMemory):
            data.keep_in(out)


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
    keys = recipe.model_dump(exclude_none=True)
    if recipe.quantize.plan:
        keys["quantize"]["plan"] = fingerprint(recipe.quantize.plan)
    settings = _flatten(keys)
    made = {
        key: value
        for key, value in settings.items()
        if not key.startswith(_RESUMABLE) and (key, value) not in ADDED_KEYS.items()
    }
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


def _begin(
    out: Path, record: RunRecord, force: bool, known_as: Sequence[Mapping[str, Any]]
) -> None:
    # A package that a killed run set aside must not come back after `force` has cleared the rest.
    clear_abandoned(out)
    earlier = read_record(out, force)
    own = earlier.as_found(out).files
    if force:
        # A file that is in the way stays until it is replaced, but a study is opened in place.
        in_the_way = {STUDY}.intersection(record.files)
        for name in in_the_way.union(own) - {RECIPE}:
            discard(out / name)
            if name == STUDY:
                discard(out / f"{STUDY}-journal")
    elif {*own} - {RECIPE}:
        _check_same_run(out, known_as)
    if RESULTS in earlier.files and RESULTS not in own and (out / RESULTS).exists():
        aside = next(p for n in count(1) if not (p := out / f"results-{n}.csv.old").exists())
        (out / RESULTS).rename(aside)
        warn(f"{RESULTS} is damaged or is not the run's own, so it was moved to {aside.name}.")
    kept = [] if force else own
    # `quantlab report` may write a report meanwhile. Other outputs are recorded once they are made.
    early = {RECIPE, filenames.REPORT, *filenames.ABOUT_THE_SEARCH}.intersection(record.files)
    replace(record, files=sorted({*kept, *early}), copies=earlier.copies).write(out)


def _check_same_run(out: Path, known_as: Sequence[Mapping[str, Any]]) -> None:
    before = read_record(out).made
    differences = (
        sorted(key for key in {*before, *made} if before.get(key) != made.get(key))
        for made in known_as
    )
    if changed := min(differences, key=len):
        raise InputError(f"{out} holds a run with another {', '.join(changed)}; {REMEDY}")


def _flatten(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in section.items():
        flat |= (
            _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
