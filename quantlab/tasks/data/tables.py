"""Read the rows of a JSON Lines, CSV or Parquet file, for text, manifests and pairs alike."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from quantlab.support.errors import InputError, first_line
from quantlab.support.text_file import read_text_file
from quantlab.tasks.data.columns import Fields, Row, keyed_rows
from quantlab.tasks.data.delimited import read_delimited
from quantlab.tasks.data.source import DataSource


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _READERS


def read_table(source: DataSource, fields: Fields, path: Path | None = None) -> Iterator[Row]:
    """Read the source's file, or its manifest at `path`."""
    source.refuse_options("split", "config", "streaming")
    path = path or source.path
    return islice(_READERS[path.suffix.lower()](path, fields.given(source)), source.rows)


def _read_json(path: Path, fields: Fields) -> Iterator[Row]:
    text = read_text_file(path)
    try:
        whole = json.loads(text) if text.lstrip().startswith("[") else None
    except (ValueError, RecursionError):
        whole = None  # Read by lines instead, so that an error has a line number.
    if whole is not None:
        return keyed_rows(enumerate(whole, 1), fields, str(path), "item")
    return keyed_rows(_json_lines(text, path), fields, str(path), "line")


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

    try:
        # Use small batches, as a row may hold a recording.
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=64)
        records = (record for batch in batches for record in batch.to_pylist())
        yield from keyed_rows(enumerate(records, 1), fields, str(path))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {first_line(error)}.") from error


_READERS = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
}
