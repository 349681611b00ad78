"""`--out`, for the commands that write a package."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantlab.support.errors import InputError
from quantlab.support.files import (
    check_apart,
    check_package_out,
    lies_in,
    staged_together,
    user_path,
)

if TYPE_CHECKING:
    from quantlab.mil.package import Package

_HOW_TO_FORCE = "replace it with --force"


def checked_output(out: Path, model: str, force: bool, has_parts: bool = False) -> Path:
    from quantlab.mil.parts import packages_in
    from quantlab.models.convert import holds_packages

    out, source = user_path(out), user_path(model)
    # A package may go in a Hugging Face model's folder, where it replaces nothing of the model's.
    if source.exists():
        is_checkpoint = (source / "config.json").exists() and not holds_packages(model)
        check_apart(out, source / "config.json" if is_checkpoint else source)
    if not has_parts:
        check_package_out(out, force, _HOW_TO_FORCE)
    elif out.suffix == ".mlpackage" or out.is_file():
        raise InputError(
            f"{model} is a model of several packages, so --out must be a folder for them, such as "
            f"{out.with_suffix('') if out.suffix else 'a new one'}."
        )
    else:
        for package in packages_in(out).values():
            if package.suffix == ".mlpackage":
                check_package_out(package, force, _HOW_TO_FORCE)
    return out


def open_for_writing(model: str, out: Path, force: bool, **options: Any) -> "tuple[Package, Path]":
    """The float model, and a place that it may be written to."""
    from quantlab.mil.parts import check_no_other_packages, file_names
    from quantlab.models.convert import PACKAGE_SUFFIXES, SWIFT, has_parts, open_model

    if options.get("layout") == SWIFT and out.suffix not in PACKAGE_SUFFIXES:
        out /= "model.mlpackage"
    out = checked_output(out, model, force, has_parts(model, options.get("task")))
    package = open_model(model, **options)
    if len(package.parts) > 1:
        check_no_other_packages(out, file_names(package))
    return package, out


@contextmanager
def runtime_files(package: "Package", out: Path) -> Iterator[dict[str, str]]:
    """Yield the metadata to write a package with, and then put beside it what its runtime needs.

    Only the files that were written with the package at `out` are replaced, even under --force.
    """
    with _files_of_parts(package, out), _tokenizer(package, out) as metadata:
        yield metadata


@contextmanager
def _files_of_parts(package: "Package", out: Path) -> Iterator[None]:
    """Copy what lies beside the packages of a folder. A runtime's tokenizer is `_tokenizer`'s."""
    from quantlab.mil.part_files import META, files_beside, holds
    from quantlab.mil.parts import packages_in, read_model
    from quantlab.mil.provenance import RUNTIME
    from quantlab.support.filenames import TOKENIZER

    skipped = TOKENIZER if RUNTIME in package.metadata else ()
    files = {n: data for n, data in files_beside(package, package).items() if n not in skipped}
    for name, data in files.items():
        is_renewed = name == META and packages_in(out).keys() == package.parts.keys()
        if os.path.lexists(out / name) and not (is_renewed or holds(out / name, data)):
            raise InputError(
                f"the model has a {name}, but {out / name} is another file; choose a folder "
                "without it."
            )
    yield
    if files:
        with staged_together(out) as draft:
            for name, data in files_beside(package, read_model(out)).items():
                if name in files:
                    (draft / name).write_bytes(data)


@contextmanager
def _tokenizer(package: "Package", out: Path) -> Iterator[dict[str, str]]:
    from quantlab.mil.provenance import RUNTIME

    if RUNTIME not in package.metadata:
        yield {}
        return
    from quantlab.support.filenames import TOKENIZER
    from quantlab.tasks.tokenizer_files import tokenizer_files

    files = tokenizer_files(package)
    folder = out if len(package.parts) > 1 else out.parent
    if (others := files.in_the_way(folder)) and not _has_folder_alone(out, folder):
        raise InputError(
            f"{package.metadata[RUNTIME]} needs the tokenizer's files beside the package, but "
            f"{folder / others[0]} is another file; choose a folder without it."
        )
    yield files.metadata
    with staged_together(folder) as draft:
        files.write(draft, [n for n in TOKENIZER if n not in others and (folder / n).exists()])
    for name in set(others) - files.contents.keys():
        (folder / name).unlink()


def _has_folder_alone(out: Path, folder: Path) -> bool:
    """Whether a folder's tokenizer was written with the model at `out`, and serves no other."""
    from quantlab.mil.parts import packages_in, read_model
    from quantlab.models.convert import holds_packages
    from quantlab.tasks.tokenizer import own_folder

    with suppress(InputError):
        is_alone = all(lies_in(path, out) for path in packages_in(folder).values())
        return holds_packages(str(folder)) and is_alone and bool(own_folder(read_model(out)))
    return False
