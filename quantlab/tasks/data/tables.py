"""Read the rows of a JSON, CSV or Parquet file, for text, manifests and pairs alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from quantlab.support.errors import InputError, first_line
from quantlab.support.file_formats import (
    BLOCK,
    COMPRESSED_SUFFIXES,
    inner_suffix,
    read_blocks,
    read_bytes,
)
from quantlab.support.spool import Spool
from quantlab.support.text_file import read_pieces
from quantlab.tasks.data.columns import Fields, Row, keyed_rows, with_notation
from quantlab.tasks.data.delimited import delimited_records, read_delimited
from quantlab.tasks.data.json_rows import json_records, read_json_rows
from quantlab.tasks.data.plain import AS_IT_IS, RAW, looks_delimited, looks_like_json, opening_of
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
        kind = "JSON" if reader is read_json_rows else "a table"
        raise InputError(f"{error} The file holds {kind}; if not, {AS_IT_IS}.") from error


def read_table(source: DataSource, fields: Fields, path: Path | None = None) -> Iterator[Row]:
    """Read the source's file, or its manifest at `path`."""
    source.refuse_options("split", "config", "streaming")
    path = path or source.path
    reader = _reader(path)
    assert reader is not None
    return islice(with_notation(partial(reader, path, fields.given(source))), source.rows)


def whole_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row of a table with all its columns, after a name such as `line 2`."""
    reader = _reader(path)
    if reader is read_json_rows:
        records, unit = json_records(path)
    elif reader is read_delimited:
        records, unit = delimited_records(path), "line"
    else:
        records, unit = enumerate(parquet_records(path), 1), "row"
    return ((f"{unit} {number}", record) for number, record in records)


def _reader(path: Path) -> Reader | None:
    """Content decides before the name does. A fault is left for whatever then reads the file."""
    suffix = inner_suffix(path)
    if not path.is_file():  # A pipe can be read only once.
        return _READERS.get(suffix)
    with suppress(InputError):
        if read_bytes(path, 5) == b"PAR1\x15":
            return _read_parquet
        if suffix != RAW and _READERS.get(suffix) is not read_json_rows:
            if looks_like_json(text := opening_of(read_pieces(path))):
                return read_json_rows
            if suffix not in _READERS and looks_delimited(text):
                return read_delimited
    return _READERS.get(suffix)


def _read_parquet(path: Path, fields: Fields) -> Iterator[Row]:
    return keyed_rows(enumerate(parquet_records(path), 1), fields, str(path))


def parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    read_bytes(path, 0)  # It names a pointer as such.
    unpacked = Spool(read_blocks(path)) if path.suffix.lower() in COMPRESSED_SUFFIXES else None
    try:
        # By default a whole row group is read at once, and that may be the whole file.
        file = pyarrow.parquet.ParquetFile(
            unpacked.file if unpacked else path, buffer_size=BLOCK, pre_buffer=False
        )
        # Use small batches, as a row may hold a recording.
        for batch in file.iter_batches(batch_size=64, use_threads=False):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {first_line(error)}.") from error


_READERS: dict[str, Reader] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".json": read_json_rows,
    ".jsonl": read_json_rows,
    ".ndjson": read_json_rows,
    ".parquet": _read_parquet,
}
