"""What a source holds, judged by its file names or its first row."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal

from quantlab.data.audio import find_manifest, is_recording, manifest_roles
from quantlab.data.columns import Roles, Row
from quantlab.data.folders import walk
from quantlab.data.hub import open_split
from quantlab.data.images import IMAGE_SUFFIXES, IMAGES
from quantlab.data.media import is_repository
from quantlab.data.named import definition_of
from quantlab.data.pairs import PAIRS
from quantlab.data.sound import AUDIO_SUFFIXES
from quantlab.data.source import DataSource
from quantlab.data.tables import is_table, read_table
from quantlab.data.tensors import npz_files
from quantlab.errors import InputError

Kind = Literal["tensors", "audio", "images", "pairs", "text"]

_BY_SUFFIX: dict[str, Kind] = {
    **dict.fromkeys(AUDIO_SUFFIXES, "audio"),
    **dict.fromkeys(IMAGE_SUFFIXES, "images"),
}
_BY_ROLE: dict[str, Kind] = {"audio": "audio", "image": "images", "first": "pairs"}
_BY_FEATURE: dict[str, Kind] = {"Audio": "audio", "Image": "images"}


def holds(source: DataSource) -> Kind:
    """A source that is nothing else counts as text, whose reader then names any fault."""
    if source.kind == "named":
        return definition_of(source.data)["holds"]
    if npz_files(source):
        return "tensors"
    for role in source.columns or {}:
        if role in _BY_ROLE:
            return _BY_ROLE[role]
    if source.kind == "file":
        if is_table(source.path):
            return _of_table(source, partial(read_table, source))
        return _BY_SUFFIX.get(source.path.suffix.lower(), "text")
    if is_repository(source):
        return _of_repository(source)
    if (manifest := find_manifest(source)) and _of_table(
        source, partial(read_table, source, path=manifest)
    ) == "audio":
        return "audio"
    suffixes = [file.suffix.lower() for file in walk(source.path)]
    media = Counter(_BY_SUFFIX[suffix] for suffix in suffixes if suffix in _BY_SUFFIX)
    if "audio" in media and 2 * media["audio"] >= media["images"]:
        return "audio"
    tables = sum(suffix in (".csv", ".tsv", ".json", ".jsonl") for suffix in suffixes)
    if media["images"] > tables:
        return "images"
    return _of_repository(source) if tables else "text"


def _of_repository(source: DataSource) -> Kind:
    try:
        # A stream needs no download, and any split will do.
        split = open_split(replace(source, streaming=True, rows=1), None)
    except InputError:
        return "text"
    for feature in (split.records.features or {}).values():
        if kind := _BY_FEATURE.get(type(feature).__name__):
            return kind
    return _of_table(source, split.rows)


def _of_table(source: DataSource, rows: Callable[[Roles], Iterator[Row]]) -> Kind:
    root = source.path if source.kind == "folder" else source.path.parent
    with suppress(InputError, StopIteration):
        cell = next(rows(manifest_roles(root))).cells["audio"]
        if is_recording(cell, root) and _suffix_kind(cell) != "images":
            return "audio"
    with suppress(InputError, StopIteration):
        if _suffix_kind(next(rows(IMAGES)).cells["image"]) == "images":
            return "images"
    with suppress(InputError, StopIteration):
        next(rows(PAIRS))
        return "pairs"
    return "text"


def _suffix_kind(cell: object) -> Kind | None:
    """A column named `path` or `file` may hold anything; the file's name tells."""
    path = cell.get("path") if isinstance(cell, Mapping) else cell
    return _BY_SUFFIX.get("." + str(path).strip().lower().rpartition(".")[2])
