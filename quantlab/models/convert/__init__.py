"""Convert a Hugging Face model or a `.pt2` file to a float package, and cache it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from quantlab.mil.package import Package
from quantlab.mil.parts import joined, packages_in, read_model
from quantlab.mil.read import read_package
from quantlab.models.convert.checkpoint import stored_shapes
from quantlab.models.convert.forecast import LIBRARIES, Forecast, Sizes, memory_errors
from quantlab.models.convert.source import Source, find_source
from quantlab.support import progress
from quantlab.support.cache import cached, file_digest, fingerprint, is_cached, reading
from quantlab.support.errors import InputError, unknown, warn
from quantlab.support.files import user_path
from quantlab.support.heap import releasing_freed
from quantlab.support.memory import require
from quantlab.support.quiet import silenced

SWIFT, WHISPERKIT = RUNTIMES = ("swift-transformers", "whisperkit")
"""The layouts that a Swift library loads."""

LAYOUTS = ("prefill", "step", "stateful", SWIFT)
"""Those of a language model."""

EVERY_LAYOUT = (*LAYOUTS, WHISPERKIT)
DEFAULT_LENGTH = 512
DEFAULT_OS = 18

_OLDEST_OS = {"stateful": 18, SWIFT: 18, WHISPERKIT: 16}

_VERSION = 1
"""Part of the cache key: raise it when the same source would convert differently."""

PACKAGE_SUFFIXES = (".mlpackage", ".mlmodelc", ".mlmodel", ".mil")

FIXED_LENGTH = "quantlab.fixed_length"
"""The metadata of a model that would not convert with a flexible length."""


class ConversionError(InputError):
    """torch or coremltools failed on a model."""

    def __init__(self, reason: str, name: str = "the model") -> None:
        super().__init__(
            f"{name} does not convert to Core ML ({reason}). Convert it yourself with "
            "coremltools, and give quantlab the package."
        )
        self.reason = reason


@dataclass(frozen=True)
class Converter:
    """`place` names a function of `(job, *options)`, and `options` gives the defaults.

    Raise `version` when the same source would convert differently. With `has_parts`, the
    function writes a folder of packages.
    """

    place: str
    task: str
    options: Mapping[str, str | int | None]
    version: int = 1
    has_parts: bool = False


CONVERTERS = {
    "causal-lm": Converter(
        "causal_lm:convert_causal_lm", "causal-lm", {"layout": LAYOUTS[0], "length": DEFAULT_LENGTH}
    ),
    "whisper": Converter("whisper:convert_whisper", "speech", {}, has_parts=True),
    WHISPERKIT: Converter("whisperkit:convert_whisperkit", "speech", {}, has_parts=True),
    "ctc": Converter("ctc:convert_ctc", "speech", {"length": None}),
    "embedding": Converter("embedding:convert_embedding", "embedding", {"length": None}),
    "image": Converter("image:convert_image", "image", {}),
    **{
        task: Converter("general:convert_general", task, {"length": None})
        for task in ("text-classification", "text-to-text", "general")
    },
}


def is_package(model: str) -> bool:
    path = user_path(model)
    markers = ("Manifest.json", "model.mil")
    return path.suffix in PACKAGE_SUFFIXES or any((path / name).exists() for name in markers)


def holds_packages(model: str) -> bool:
    """A folder with safetensors counts as a Hugging Face model, even if it holds packages."""
    path = user_path(model)
    return bool(packages_in(path)) and not any(path.glob("model*.safetensors"))


def has_parts(model: str, task: str | None = None) -> bool:
    """Whether the model has several packages. This does not convert it."""
    if is_hugging_face(model):
        return CONVERTERS[find_source(model, task).kind].has_parts
    return len(packages_in(user_path(model))) > 1


def is_hugging_face(model: str | Mapping[str, str]) -> bool:
    """Whether the model is a hub id or a model folder, which quantlab must convert."""
    return isinstance(model, str) and not (
        is_package(model) or holds_packages(model) or Path(model).suffix == ".pt2"
    )


def pinned(model: str) -> str:
    """A hub model's name as `id@commit`. Any other name is returned as it is."""
    if not is_hugging_face(model) or user_path(model).exists():
        return model
    return find_source(model).pinned


def open_model(
    model: str | Mapping[str, str],
    *,
    layout: str | None = None,
    length: int | None = None,
    os: int | None = None,
    task: str | None = None,
    is_task_implied: bool = False,
    fused_attention: bool = False,
) -> Package:
    """Read a package, or convert a hub id, a model folder or a `.pt2` file.

    A model of several packages is a folder of them, or a mapping from part names to paths.
    A `task` lets the conversion leave out a head or tower, unless only the data implied it.
    With `fused_attention`, a conversion for iOS 18 or later writes attention as one op.
    """
    if not isinstance(model, str):
        return joined({n: _open_part(n, path, os, fused_attention) for n, path in model.items()})
    if is_package(model):
        return read_package(model)
    if holds_packages(model):
        return read_model(user_path(model))
    if not is_hugging_face(model):
        return _open_pt2(model, os, fused_attention)
    plan = _plan(model, layout, length, os, task, is_task_implied, fused_attention)
    source, converter = plan.source, CONVERTERS[plan.kind]

    def convert(out: Path) -> None:
        plan.sizes.require(plan.length)
        with silenced():
            from quantlab.models.convert.pretrained import Job

            function = resolve_name(f"{__name__}.{converter.place}")
        runtime = layout if layout in RUNTIMES else None
        job = Job(source, converter.task, plan.os, out, fused_attention, runtime)
        try:
            function(job, *plan.options.values())
        except ConversionError as error:
            raise ConversionError(error.reason, source.title) from error.__cause__

    package = _converted(source.name, convert, plan.entry)
    # The cache may hold a conversion for which a task was given.
    if lacks := package.metadata.get("quantlab.lacks"):
        source.check_may_lack(lacks)
        warn(f"{source.title} is converted for the {converter.task} task, without its {lacks}.")
    if FIXED_LENGTH in package.metadata:
        warn(
            f"{source.title} does not convert with a flexible length, so its inputs are padded or "
            "cut to a fixed one; `convert.length` or --length chooses it."
        )
    return package


def tensor_shapes(model: str) -> dict[str, tuple[int, ...]]:
    """The name and shape of each tensor in a Hugging Face model's checkpoint."""
    return stored_shapes(find_source(model).folder)


def forecast_conversion(model: str, **options: Any) -> Forecast:
    """What it costs to convert a Hugging Face model with the options of `open_model`."""
    plan = _plan(model, **options)
    return plan.sizes.forecast(plan.length)


def is_converted(model: str | Mapping[str, str], **options: Any) -> bool:
    """Whether `open_model` would convert nothing, as the model is a package or is in the cache."""
    if not isinstance(model, str):
        return all(is_converted(part, **options) for part in model.values())
    if is_hugging_face(model):
        return is_cached(_plan(model, **options).entry)
    if is_package(model) or holds_packages(model):
        return True
    return is_cached(_pt2_entry(model, options.get("os"), options.get("fused_attention", False)))


@dataclass(frozen=True)
class _Plan:
    """The conversion of a Hugging Face model, with the defaults of its options filled in.
    `kind` names its converter."""

    source: Source
    kind: str
    options: Mapping[str, Any]
    os: int
    fused_attention: bool

    @property
    def length(self) -> int | None:
        return self.options.get("length")

    @property
    def sizes(self) -> Sizes:
        return Sizes(
            self.source, self.options.get("layout"), self.fused_attention and self.os >= 18
        )

    @property
    def entry(self) -> str:
        source, converter = self.source, CONVERTERS[self.kind]
        kind: tuple[object, ...] = (self.kind, converter.version)
        if kind == ("causal-lm", 1):
            kind = ()  # Existing cache entries of this version have keys without either value.
        identity = source.name, source.digest, *self.options.values(), self.os, *kind
        suffix = "" if converter.has_parts else ".mlpackage"
        return _entry((*identity, *source.further_digests), self.fused_attention) + suffix


def _plan(
    model: str,
    layout: str | None = None,
    length: int | None = None,
    os: int | None = None,
    task: str | None = None,
    is_task_implied: bool = False,
    fused_attention: bool = False,
) -> _Plan:
    _check_options(layout, length, os)
    source = find_source(model, task, is_task_implied)
    kind = source.kind
    if layout == WHISPERKIT:
        if kind != "whisper":
            raise InputError(f"the {layout} layout is for Whisper, and {model} is not that model.")
        kind, layout = WHISPERKIT, None
    defaults, given = CONVERTERS[kind].options, {"layout": layout, "length": length}
    for key, value in given.items():
        if value is not None and key not in defaults:
            other = f", or use the layout {WHISPERKIT}" * ((kind, key) == ("whisper", "layout"))
            raise InputError(
                f"{model} uses the '{kind}' converter, which has no {key} option; "
                f"remove `convert.{key}` or --{key}{other}."
            )
    options = {key: given[key] or default for key, default in defaults.items()}
    return _Plan(source, kind, options, os or DEFAULT_OS, fused_attention)


def check_fusing(fused_attention: bool, os: int) -> None:
    if fused_attention and os < 18:
        warn(f"iOS {os} has no fused attention, so it is spelled out; target iOS 18 or later.")


def _open_part(name: str, path: str, os: int | None, fused_attention: bool) -> Package:
    if not is_package(path) and Path(path).suffix != ".pt2":
        raise InputError(f"the part '{name}', {path}, must be one package or a .pt2 file.")
    return open_model(path, os=os, fused_attention=fused_attention)


def _check_options(layout: str | None, length: int | None, os: int | None) -> None:
    if layout is not None and layout not in EVERY_LAYOUT:
        raise unknown("layout", layout, EVERY_LAYOUT)
    if length is not None and length < 2:
        raise InputError(f"a length of {length} leaves no token to predict; use 2 or more.")
    if layout == SWIFT and length == 2:
        raise InputError(f"{SWIFT} takes a range of two lengths for a fixed one; use 3 or more.")
    if os is not None and os < (oldest := _OLDEST_OS.get(layout or "", 0)):
        raise InputError(
            f"the {layout} layout needs iOS {oldest} or later, but the target is iOS {os}; "
            f"raise the target OS{', or use the step layout' * (layout != WHISPERKIT)}."
        )


def _open_pt2(model: str, os: int | None, fused_attention: bool) -> Package:
    path = user_path(model)

    def convert(out: Path) -> None:
        # The file is loaded whole, and its weights are then copied in fp16.
        require(LIBRARIES + 1.5 * path.stat().st_size, f"converting {path.name}")
        from quantlab.models.convert.torch_model import convert_pt2

        convert_pt2(path, os or DEFAULT_OS, out, fused_attention)

    return _converted(path.name, convert, _pt2_entry(model, os, fused_attention))


def _pt2_entry(model: str, os: int | None, fused_attention: bool) -> str:
    if not (path := user_path(model)).is_file():
        raise InputError(f"the model {path} does not exist; check the path.")
    return _entry((file_digest(path), os or DEFAULT_OS), fused_attention) + ".mlpackage"


def _entry(identity: tuple[object, ...], fused_attention: bool) -> str:
    libraries = [version(library) for library in ("coremltools", "torch", "transformers")]
    key = fingerprint(_VERSION, libraries, *identity, *([] if fused_attention else ["spelled out"]))
    return f"conversions/{key}"


def _converted(name: str, convert: Callable[[Path], None], entry: str) -> Package:
    def make(out: Path) -> None:
        with progress.stage(f"Converting {name}"), memory_errors(name), releasing_freed():
            convert(out)

    with reading(cached(entry, make)) as path:
        return read_model(path)
