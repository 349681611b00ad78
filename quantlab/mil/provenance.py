"""Record in a package how it was made. Packages are shipped, so the record holds no local path
and no database address."""

import json
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from quantlab.mil.package import Package
from quantlab.support.cache import cache_root, fingerprint
from quantlab.support.errors import InputError, warn
from quantlab.support.files import staged, user_path

FORMAT_VERSION = 1
KEY = "quantlab.provenance"

RUNTIME = "quantlab.runtime"
"""Names the runtime that a package is laid out for, which needs the tokenizer's files beside it."""

TOKENIZER_KEY = "quantlab.tokenizer"
"""Holds a digest of the tokenizer's files that were written beside a package."""

HUB_NAME = "co.huggingface.exporters.name"
"""Names the repository in which swift-transformers looks for a tokenizer."""

_SOURCE = "quantlab.source"
_REVISION = "quantlab.revision"
_FOLDER = "folder:"
"""Marks a source that is a folder's name. No hub id has a colon."""

_LIBRARIES = ("quantlab", "numpy", "torch", "coremltools", "transformers", "optuna")


def describe(
    source: Package, recipe: Mapping[str, Any], data_hashes: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """The record of quantizing `source`. It has no time in it, so equal runs write equal files."""
    record = {
        "format_version": FORMAT_VERSION,
        "recipe": _without_places(recipe),
        "revision": source.metadata.get(_REVISION),
        "model_hash": source.digest,
        "data_hashes": dict(data_hashes or {}),
        "seed": recipe.get("seed"),
        "versions": {name: version(name) for name in _LIBRARIES},
    }
    if KEY in source.metadata:
        record["source_provenance"] = _parsed(source.metadata[KEY])
    return record


def as_metadata(source: Package, record: Mapping[str, Any]) -> dict[str, str]:
    """Metadata to write over that of `source`. The record is one value, and replaces any other."""
    return without_folder(source) | {KEY: json.dumps(record)}


def quantize_metadata(
    source: Package, model: str, os: int, repair: bool, options: Mapping[str, object]
) -> dict[str, str]:
    """For plain rounding, which is recorded as the recipe that does the same."""
    path = user_path(model)
    recipe = {
        "model": str(path.resolve()) if path.exists() else model,
        "target": {"os": f"ios{os}"},
        **({"repair": True} if repair else {}),
        "quantize": {**options, "method": "rtn"},
    }
    return as_metadata(source, describe(source, recipe))


def read_provenance(package: Package) -> dict[str, Any] | None:
    if KEY not in package.metadata:
        return None
    record = _parsed(package.metadata[KEY])
    if not isinstance(record, dict):
        raise InputError(f"the provenance in {package.path} is damaged; copy the package again.")
    check_version(record.get("format_version"), FORMAT_VERSION, f"the provenance in {package.path}")
    return record


def check_version(found: object, known: int, what: str) -> None:
    """Refuse a stored format that is newer than the one that this quantlab writes."""
    if not str(found).isdecimal():
        raise InputError(f"{what} has no format version, so is damaged or not quantlab's.")
    if int(str(found)) > known:
        raise InputError(
            f"{what} has format version {found}, but this quantlab reads up to {known}; upgrade it."
        )


def without_folder(source: Package) -> dict[str, str]:
    """Metadata that cuts the path of a converted folder to its name. The path is noted in the
    cache, where `source_of` finds it."""
    folder = Path(source.metadata.get(_SOURCE, ""))
    if not folder.is_absolute():
        return {}
    name = _FOLDER + folder.name
    # Writing a package needs no cache; `source_of` says so if it misses the note.
    with suppress(InputError, OSError), staged(_note(name, source)) as draft:
        draft.write_bytes(bytes(folder))
    return {_SOURCE: name}


def source_of(package: Package) -> str | None:
    """The hub id or the folder that a package was converted from, which has its tokenizer."""
    name = package.metadata.get(_SOURCE)
    if name is None or not name.startswith(_FOLDER):
        return name
    with suppress(OSError):
        folder = Path(_note(name, package).read_text("utf-8", "surrogateescape"))
        if _FOLDER + folder.name == name and folder.is_dir():
            return str(folder)
    warn(
        f"{package.path.name} was converted from a folder named '{name.removeprefix(_FOLDER)}', "
        "whose place is not known here; give it as `tokenizer` or --tokenizer."
    )
    return None


def _note(name: str, package: Package) -> Path:
    return cache_root() / "sources" / f"{fingerprint(name, package.metadata.get(_REVISION))}.txt"


def _without_places(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_places(item) for key, item in value.items() if key != "storage"}
    if isinstance(value, list | tuple):
        return [_without_places(item) for item in value]
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
