"""What a source holds, judged by its file names or its first row."""

import io
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from PIL import Image

from quantlab.support.errors import InputError
from quantlab.support.file_formats import inner_suffix
from quantlab.tasks.data.audio import find_recording, manifest_fields
from quantlab.tasks.data.columns import Fields, Row
from quantlab.tasks.data.delimited import opening_cells
from quantlab.tasks.data.folders import AUDIO_SUFFIXES, IMAGE_SUFFIXES, walk
from quantlab.tasks.data.hub import open_split
from quantlab.tasks.data.images import IMAGES
from quantlab.tasks.data.media import find_manifest, is_repository
from quantlab.tasks.data.named import definition_of
from quantlab.tasks.data.pairs import PAIRS
from quantlab.tasks.data.records import is_inputs
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.data.tables import read_table
from quantlab.tasks.data.tensors import npz_files

Kind = Literal["tensors", "audio", "images", "pairs", "labelled", "text"]

_BY_SUFFIX: dict[str, Kind] = {
    **dict.fromkeys(AUDIO_SUFFIXES, "audio"),
    **dict.fromkeys(IMAGE_SUFFIXES, "images"),
}
_BY_FIELD: dict[str, Kind] = {"audio": "audio", "image": "images", "first": "pairs"}
_BY_FEATURE: dict[str, Kind] = {"Audio": "audio", "Image": "images"}


def holds(source: DataSource) -> Kind:
    """A source that is nothing else counts as text, whose reader then names any fault."""
    if source.kind == "reserved":
        return "text"
    if source.kind == "named":
        return definition_of(source.data)["holds"]
    if npz_files(source) or (source.kind == "memory" and is_inputs(source.held.items[0])):
        return "tensors"
    for field in source.columns or {}:
        if field in _BY_FIELD:
            return _BY_FIELD[field]
    if source.kind == "memory":
        split = open_split(source, None)
        return _of_table(split.rows, split.root)
    if manifest := find_manifest(source):
        kind = _of_table(partial(read_table, source, path=manifest), manifest.parent)
        return "audio" if kind == "text" and _lists_recordings(manifest) else kind
    if source.kind == "file":
        return _BY_SUFFIX.get(source.path.suffix.lower(), "text")
    if is_repository(source):
        return _of_repository(source)
    suffixes = [inner_suffix(file) for file in walk(source.path)]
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
    return _of_table(split.rows, source.path)


def _of_table(rows: Callable[[Fields], Iterator[Row]], root: Path) -> Kind:
    for fields in (manifest_fields(root), IMAGES):
        with suppress(InputError, StopIteration):
            if kind := _of_cell(next(rows(fields)).cells[fields.required[0]], root):
                return kind
    with suppress(InputError, StopIteration):
        next(rows(PAIRS))
        return "pairs"
    return "text"


def _of_cell(cell: object, root: Path) -> Kind | None:
    """A column named `path` or `file` may hold anything."""
    if isinstance(cell, Mapping):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        with suppress(OSError), Image.open(io.BytesIO(cell)):
            return "images"
        return "audio"
    if not isinstance(cell, str):
        return None
    suffix = Path(cell.strip()).suffix.lower()
    return "audio" if find_recording(root, cell.strip()) else _BY_SUFFIX.get(suffix)


def _lists_recordings(table: Path) -> bool:
    """A manifest with unknown column names goes to the reader that can say which key it needs."""
    if inner_suffix(table) not in (".csv", ".tsv"):
        return False
    return any(find_recording(table.parent, cell) for cell in opening_cells(table))
