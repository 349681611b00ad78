"""Read samples of any kind. The function gets each as it is, and does its own preprocessing."""

import copy
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from quantlab.support.cache import file_digest, fingerprint
from quantlab.support.errors import InputError, first_line
from quantlab.support.file_formats import inner_suffix
from quantlab.support.spool import Spool
from quantlab.support.text_file import lines_of, read_pieces
from quantlab.tasks.data.audio import Utterance, read_utterances
from quantlab.tasks.data.folders import in_order, walk
from quantlab.tasks.data.hub import open_split
from quantlab.tasks.data.media import find_manifest, is_repository
from quantlab.tasks.data.named import definition_of
from quantlab.tasks.data.sample_file import digest_of
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.data.tables import whole_rows
from quantlab.tasks.data.tensors import load_arrays

_RATE = 16_000


@dataclass(frozen=True, kw_only=True)
class Item(Sample):
    """`value` gives a new copy, so the function may change it. One that `is_scored` is run on each
    model, and any other only on the float model. `purpose` is what its source was read for."""

    value: Callable[[], Any] = field(compare=False)
    is_scored: bool = False
    purpose: Purpose = "calibration"


def read_items(source: DataSource, purpose: Purpose) -> Dataset:
    source.refuse_options("column", "columns")
    name, items = source.name, list[Item]()
    if source.kind == "named" and definition_of(source.data)["holds"] != "audio":
        raise InputError(
            f"of the named sets, a pipeline reads only those of audio; in place of {source.data}, "
            "give a file, a folder or a Hugging Face data set."
        )
    if source.kind == "memory":
        source.refuse_options("split", "config", "streaming")
        held, hashed = enumerate(islice(source.held.items, source.rows)), cache(_content)
        items = [
            _item(f"index {i}", _digest(own, hashed), partial(_copy, own, i)) for i, own in held
        ]
    elif source.kind == "named" or _is_librispeech(source):
        items = list(map(_spoken, read_utterances(source, "evaluation").utterances))
    elif not _is_text(source) and (manifest := find_manifest(source)):
        source.refuse_options("split", "config", "streaming")
        rows = islice(whole_rows(manifest), source.rows)
        items = _spooled((place, _with_files(row, manifest.parent)) for place, row in rows)
    elif is_repository(source):
        split = open_split(source, purpose)
        name, items = split.name, _spooled((f"row {n}", r) for n, r in enumerate(split.read(), 1))
    else:
        source.refuse_options("split", "config", "streaming")
        items = _of_files(source)
    if not items:
        raise InputError(f"the data {source.data} holds no samples.")
    is_scored = purpose == "evaluation"
    return Dataset(name, [replace(own, is_scored=is_scored, purpose=purpose) for own in items])


def _item(name: str, digest: str, value: Callable[[], Any]) -> Item:
    return Item(name, digest, dict, value=value)


def _copy(value: Any, index: int) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception as error:  # An object's own code may raise anything.
        raise InputError(
            f"the sample at index {index} cannot be copied ({first_line(error)}), and the pipeline "
            "needs it afresh each time; give plain values, such as a path in place of an open file."
        ) from error


def _is_text(source: DataSource) -> bool:
    """Prompts with commas can look like a table, so here the file's name decides."""
    return source.kind == "file" and inner_suffix(source.path) == ".txt"


def _is_librispeech(source: DataSource) -> bool:
    return source.kind == "folder" and any(f.name.endswith(".trans.txt") for f in walk(source.path))


def _spoken(utterance: Utterance) -> Item:
    def value() -> dict[str, Any]:
        audio = {"array": utterance.load(_RATE), "sampling_rate": _RATE}
        return {"audio": audio, "text": utterance.transcript}

    return _item(utterance.name, fingerprint(utterance.digest, utterance.transcript), value)


def _of_files(source: DataSource) -> list[Item]:
    if _is_text(source):
        lines = enumerate(lines_of(source.path, read_pieces(source.path)), 1)
        filled = ((f"line {n}", line.removesuffix("\n")) for n, line in lines if line.strip())
        return _spooled(islice(filled, source.rows))
    root = source.path if source.kind == "folder" else source.path.parent
    files = in_order(walk(root)) if source.kind == "folder" else [source.path]
    return [
        _item(file.relative_to(root).as_posix(), _content(file), partial(_opened, file))
        for file in files[: source.rows]
    ]


def _opened(file: Path) -> Any:
    try:
        return load_arrays(file) if file.suffix.lower() == ".npz" else file.absolute()
    except InputError as error:
        raise InputError(f"{file}: {error}") from error


def _content(file: Path) -> str:
    try:
        return file_digest(file)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}.") from error


def _with_files(row: Any, root: Path) -> Any:
    """The function does not know where the table is, so a file's name becomes its path."""

    def resolved(cell: Any) -> Any:
        return (root / cell).absolute() if _names_file(cell, root) else cell

    return {key: resolved(cell) for key, cell in row.items()} if isinstance(row, dict) else row


def _names_file(cell: Any, root: Path) -> bool:
    is_name = isinstance(cell, str) and os.path.splitext(cell)[1][1:].isalnum()  # noqa: PTH122
    # Unlike Path.is_file, this takes an overlong name.
    return (is_name or isinstance(cell, Path)) and os.path.isfile(root / cell)  # noqa: PTH113


def _digest(sample: Any, hashed: Callable[[Path], str]) -> str:
    """A file that is the sample, or one of its parts, counts by its content. Many may share it."""

    def content(cell: Any) -> Any:
        return hashed(Path(cell)) if _names_file(cell, Path()) else cell

    if type(sample) is dict:
        return digest_of({key: content(cell) for key, cell in sample.items()})
    is_row = type(sample) in (list, tuple)
    return digest_of(type(sample)(map(content, sample)) if is_row else content(sample))


def _spooled(rows: Iterable[tuple[str, Any]]) -> list[Item]:
    """Rows may hold recordings, so they wait on disk."""
    places, hashed = list[tuple[str, str, int]](), cache(_content)

    def blocks() -> Iterator[bytes]:
        for name, row in rows:
            block = pickle.dumps(row)
            places.append((name, _digest(row, hashed), len(block)))
            yield block

    def read(start: int, count: int) -> Any:
        return pickle.loads(spool.read(start, count))

    spool, items, start = Spool(blocks()), [], 0
    for name, digest, count in places:
        items.append(_item(name, digest, partial(read, start, count)))
        start += count
    return items
