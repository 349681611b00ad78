"""One column of text from a JSON Lines, CSV or Parquet file."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from quantlab.errors import InputError, first_line, nearest
from quantlab.files import read_text_file

TEXT_COLUMNS = ("text", "content", "document", "sentence")

_DELIMITERS = (",", ";", "\t", "|")
_HEADER_SEARCH = 20
"""How many rows down a header may be, under a title or notes."""


def choose_column(row: Mapping[str, Any], wanted: str | int | None, where: str) -> str:
    """The column asked for, or one with a usual name for text, or the only one of strings."""
    names = {name.strip().casefold(): name for name in row}
    if isinstance(wanted, int):
        raise InputError(f"the columns of {where} have names; set `column` to one of {list(row)}.")
    for name in [wanted] if wanted is not None else TEXT_COLUMNS:
        if name in row or name.casefold() in names:
            return name if name in row else names[name.casefold()]
    if wanted is not None and row:
        raise InputError(
            f"{where} has no column '{wanted}'; did you mean '{nearest(wanted, row)}'?"
        )
    strings = [name for name, value in row.items() if isinstance(value, str)]
    if len(strings) != 1:
        raise InputError(
            f"cannot tell which column of {where} is the text; set `column` to one of {list(row)}."
        )
    return strings[0]


def column_of(
    rows: Iterable[tuple[int, Any]], wanted: str | int | None, where: str, unit: str = "row"
) -> Iterator[str]:
    """The text of each numbered row. A null is a row with no text, and is skipped."""
    column = None
    for number, row in rows:
        value = row
        if isinstance(row, Mapping):
            column = column or choose_column(row, wanted, where)
            if column not in row:
                raise InputError(f"{where}, {unit} {number}: there is no '{column}'.")
            value = row[column]
        if isinstance(value, str):
            yield value
        elif value is not None:
            raise InputError(
                f"{where}, {unit} {number}: expected text, but found a {type(value).__name__}; "
                "set `column` to a column of text."
            )


def read_json_lines(path: Path, column: str | int | None) -> Iterator[str]:
    def rows() -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(read_text_file(path).split("\n"), 1):
            if line.strip():
                try:
                    yield number, json.loads(line)
                except (ValueError, RecursionError) as error:
                    raise InputError(
                        f"{path}, line {number}: this is not JSON; each line must be one object."
                    ) from error

    return column_of(rows(), column, str(path), "line")


def read_parquet(path: Path, column: str | int | None) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from column_of(enumerate(rows, 1), column, str(path))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {first_line(error)}.") from error


def read_csv(path: Path, column: str | int | None) -> Iterator[str]:
    text = read_text_file(path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if isinstance(column, int):
        delimiter, index, header_line, width = _headless_delimiter(text), column, 0, None
    else:
        delimiter, index, header_line, width = _find_header(text, column, path)
    # Spaces after the header's delimiters show that those in the rows are padding too.
    is_padded = (
        header_line > 0 and f"{delimiter} " in text.split("\n", header_line)[header_line - 1]
    )
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=is_padded
    )
    try:
        for row in reader:
            if reader.line_num <= header_line or not any(cell.strip() for cell in row):
                continue
            width = width or len(row)
            if len(row) <= index or any(cell.strip() for cell in row[width:]):
                raise InputError(
                    f"{path}, line {reader.line_num}: the row has {len(row)} cells, not "
                    f"{max(width, index + 1)}; put quotes around text that holds {delimiter!r}."
                )
            yield row[index]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: bad quoting ({error}).") from error


def _first_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter)
    for _, row in zip(range(_HEADER_SEARCH), reader, strict=False):
        yield reader.line_num, row


def _find_header(text: str, column: str | None, path: Path) -> tuple[str, int, int, int]:
    """The delimiter, the text's column, the header's line, and the number of columns."""
    wanted = [column.casefold()] if column is not None else TEXT_COLUMNS
    delimiters = ("\t",) if path.suffix.lower() == ".tsv" else _DELIMITERS
    found = []
    for delimiter in delimiters:
        for line, row in _first_rows(text, delimiter):
            names = [cell.strip().casefold() for cell in row]
            if index := [names.index(name) for name in wanted if name in names]:
                found.append((delimiter, index[0], line, len(row)))
    if not found:
        looked_for = f"'{column}'" if column is not None else " or ".join(TEXT_COLUMNS)
        raise InputError(
            f"{path} has no header with a column {looked_for}; set `column` to the name of the "
            "text's column, or to its position from 0 if there is no header."
        )
    return min(found, key=lambda header: (header[2], -header[3]))


def _headless_delimiter(text: str) -> str:
    """The first delimiter that cuts the opening rows into equally many cells."""
    for delimiter in _DELIMITERS:
        widths = {len(row) for _, row in _first_rows(text, delimiter) if row}
        if len(widths) == 1 and widths != {1}:
            return delimiter
    return ","
