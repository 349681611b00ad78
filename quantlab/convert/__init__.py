"""From a Hugging Face model or a `.pt2` file to a float package, checked and cached."""

from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from quantlab import progress
from quantlab.cache import cached, file_digest, fingerprint
from quantlab.convert.source import find_source
from quantlab.errors import InputError, unknown
from quantlab.files import user_path
from quantlab.mil.package import Package
from quantlab.mil.read import read_package
from quantlab.quiet import silenced

LAYOUTS = ("prefill", "step", "stateful")
DEFAULT_LENGTH = 512
DEFAULT_OS = 18

_VERSION = 1
"""Part of the cache key: raise it when the same source would convert differently."""

_PACKAGE_SUFFIXES = (".mlpackage", ".mlmodelc", ".mlmodel", ".mil")


def is_package(model: str) -> bool:
    path = user_path(model)
    markers = ("Manifest.json", "model.mil")
    return path.suffix in _PACKAGE_SUFFIXES or any((path / name).exists() for name in markers)


def has_layouts(model: str) -> bool:
    """Whether it is a Hugging Face model, whose layout and length are for us to choose."""
    return not is_package(model) and Path(model).suffix != ".pt2"


def open_model(
    model: str, *, layout: str = "prefill", length: int = DEFAULT_LENGTH, os: int | None = None
) -> Package:
    """A package as it is, or the conversion of a hub id, a model folder or a `.pt2` file."""
    if is_package(model):
        return read_package(model)
    if not has_layouts(model):
        return _open_pt2(user_path(model), os or DEFAULT_OS)
    if layout not in LAYOUTS:
        raise unknown("layout", layout, LAYOUTS)
    if length < 2:
        raise InputError(f"a length of {length} leaves no token to predict; use 2 or more.")
    if layout == "stateful" and os is not None and os < 18:
        raise InputError(
            f"the stateful layout needs iOS 18, which brought state, but the target is iOS {os}; "
            "raise the target OS, or use the step layout."
        )
    source, os = find_source(model), os or DEFAULT_OS

    def convert(out: Path) -> None:
        with silenced():
            from quantlab.convert.causal_lm import convert_causal_lm
        convert_causal_lm(source, layout, length, os, out)

    return _converted(source.name, convert, source.name, source.digest, layout, length, os)


def _open_pt2(path: Path, os: int) -> Package:
    if not path.is_file():
        raise InputError(f"the model {path} does not exist; check the path.")

    def convert(out: Path) -> None:
        from quantlab.convert.torch_model import convert_pt2

        convert_pt2(path, os, out)

    return _converted(path.name, convert, file_digest(path), os)


def _converted(name: str, convert: Callable[[Path], None], *identity: object) -> Package:
    def make(out: Path) -> None:
        with progress.stage(f"Converting {name}"):
            convert(out)

    libraries = [version(library) for library in ("coremltools", "torch", "transformers")]
    key = fingerprint(_VERSION, libraries, *identity)
    return read_package(cached(f"conversions/{key}.mlpackage", make))
