"""Read the rows of a JSON, CSV or Parquet file, for text, manifests and pairs alike."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from quantlab.support.errors import InputError, first_line
from quantlab.support.file_formats import COMPRESSED_SUFFIXES, inner_suffix, read_bytes
from quantlab.support.text_file import read_text_file
from quantlab.tasks.data.chats import is_chat
from quantlab.tasks.data.columns import Fields, Row, keyed_rows, with_notation
from quantlab.tasks.data.delimited import read_delimited
from quantlab.tasks.data.plain import AS_IT_IS, RAW, looks_delimited, looks_like_json
from quantlab.tasks.data.source import DataSource

Reader = Callable[[Path, Fields], Iterator[Row]]


def is_table(path: Path) -> bool:
    return _reader(path) is not None


@contextmanager
def naming_content(path: Path) -> Iterator[None]:
    """If a file with the name of a text is faulted as a table, say why it was read as one."""
    try:
        yield
    except InputError as error:
        if inner_suffix(path) in _READERS or (reader := _reader(path)) is _read_parquet:
            raise
        kind = "JSON" if reader is _read_json else "a table"
        raise InputError(f"{error} The file holds {kind}; if not, {AS_IT_IS}.") from error


def read_table(source: DataSource, fields: Fields, path: Path | None = None) -> Iterator[Row]:
    """Read the source's file, or its manifest at `path`."""
    source.refuse_options("split", "config", "streaming")
    path = path or source.path
    reader = _reader(path)
    assert reader is not None
    return islice(with_notation(partial(reader, path, fields.given(source))), source.rows)


def _reader(path: Path) -> Reader | None:
    """Content decides before the name does. A fault is left for whatever then reads the file."""
    suffix = inner_suffix(path)
    if not path.is_file():  # A pipe can be read only once.
        return _READERS.get(suffix)
    with suppress(InputError):
        if read_bytes(path, 5) == b"PAR1\x15":
            return _read_parquet
        if suffix != RAW and _READERS.get(suffix) is not _read_json:
            if looks_like_json(text := read_text_file(path)):
                return _read_json
            if suffix not in _READERS and looks_delimited(text):
                return read_delimited
    return _READERS.get(suffix)


def _read_json(path: Path, fields: Fields) -> Iterator[Row]:
    text = read_text_file(path)
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):
        # Read by lines instead, so that an error has a line number.
        return keyed_rows(_json_lines(text, path), fields, str(path), "line")
    if isinstance(whole, list) and not (is_chat(whole) and fields.required == ["text"]):
        return keyed_rows(enumerate(whole, 1), fields, str(path), "item")
    return keyed_rows([(1, whole)], fields, str(path), "line")


def _json_lines(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{path}, line {number}: this is not JSON; each line must be one object."
                ) from error


def _read_parquet(path: Path, fields: Fields) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    read_bytes(path, 0)  # It names a pointer as such.
    file = io.BytesIO(read_bytes(path)) if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    try:
        # Use small batches, as a row may hold a recording.
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=64)
        records = (record for batch in batches for record in batch.to_pylist())
        yield from keyed_rows(enumerate(records, 1), fields, str(path))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {first_line(error)}.") from error


_READERS: dict[str, Reader] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
}
