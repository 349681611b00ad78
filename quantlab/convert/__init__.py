"""From a Hugging Face model to a float package, checked against its source and cached."""

from importlib.metadata import version
from pathlib import Path

from quantlab import progress
from quantlab.cache import cached, fingerprint
from quantlab.convert.source import Source, find_source
from quantlab.errors import InputError, unknown
from quantlab.mil.package import Package
from quantlab.mil.read import read_package
from quantlab.quiet import silenced

LAYOUTS = ("prefill", "step", "stateful")
DEFAULT_LENGTH = 512
DEFAULT_OS = 18

_VERSION = 1
"""Part of the cache key: raise it when the same source would convert differently."""

_PACKAGE_SUFFIXES = (".mlpackage", ".mlmodelc", ".mlmodel")


def is_package(model: str) -> bool:
    path = Path(model).expanduser()
    markers = ("Manifest.json", "model.mil")
    return path.suffix in _PACKAGE_SUFFIXES or any((path / name).exists() for name in markers)


def open_model(
    model: str, *, layout: str = "prefill", length: int = DEFAULT_LENGTH, os: int | None = None
) -> Package:
    """A package as it is, or the conversion of a hub id or a model folder."""
    if is_package(model):
        return read_package(model)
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
    libraries = [version(name) for name in ("coremltools", "torch", "transformers")]
    key = fingerprint(_VERSION, libraries, source.name, source.digest, layout, length, os)
    return read_package(
        cached(
            f"conversions/{key}.mlpackage", lambda out: _convert(source, layout, length, os, out)
        )
    )


def _convert(source: Source, layout: str, length: int, os: int, out: Path) -> None:
    with progress.stage(f"Converting {source.name}"):
        with silenced():
            from quantlab.convert.causal_lm import convert_causal_lm
        convert_causal_lm(source, layout, length, os, out)
