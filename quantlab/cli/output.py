"""Checks of `--out` for the commands that write a package."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantlab.support.errors import InputError
from quantlab.support.files import check_apart, check_package_out, user_path

if TYPE_CHECKING:
    from quantlab.mil.package import Package

_HOW_TO_FORCE = "replace it with --force"


def checked_output(out: Path, model: str, force: bool, has_parts: bool = False) -> Path:
    from quantlab.mil.parts import packages_in

    out, source = user_path(out), user_path(model)
    # A package may go in a Hugging Face model's folder, where it replaces nothing of the model's.
    if source.exists():
        check_apart(out, source / "config.json" if (source / "config.json").exists() else source)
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
    from quantlab.models.convert import has_parts, open_model

    out = checked_output(out, model, force, has_parts(model, options.get("task")))
    package = open_model(model, **options)
    if len(package.parts) > 1:
        check_no_other_packages(out, file_names(package))
    return package, out
