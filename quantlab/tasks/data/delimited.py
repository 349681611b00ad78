"""Rows of a CSV or TSV file, as spreadsheets and scripts save them."""

import csv
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from quantlab.support.errors import InputError, nearest
from quantlab.support.files import read_text_file
from quantlab.tasks.data.columns import ColumnError, Roles, Row, option_for

_DELIMITERS = (",", ";", "\t", "|")
_OPENING_ROWS = 20
"""How many rows down a header may be, under a title or notes."""


@dataclass(frozen=True)
class _Shape:
    """The rows after line `start` hold data, in `width` cells."""

    delimiter: str
    columns: Mapping[str, int]
    start: int
    width: int


def opening_cells(path: Path) -> set[str]:
    """Those of the first rows, under every delimiter."""
    openings = _openings(path, read_text_file(path)).values()
    return {cell.strip() for rows in openings for _, cells in rows for cell in cells}


def read_delimited(path: Path, roles: Roles) -> Iterator[Row]:
    text = read_text_file(path)
    openings = _openings(path, text)
    if not openings:
        return
    shape = None if roles.is_positional else _with_header(openings, roles)
    shape = shape or _without_header(openings, roles)
    if shape is None:
        raise _no_columns(path, openings, roles)
    delimiter = shape.delimiter
    # Spaces after the header's delimiters show that those in the rows are padding too.
    is_padded = shape.start > 0 and f"{delimiter} " in text.split("\n", shape.start)[-2:][0]
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=is_padded,
        quoting=_quoting(text, delimiter),
    )
    needed = 1 + max(shape.columns[role] for role in (*roles.required, *roles.chosen))
    try:
        for cells in reader:
            if reader.line_num <= shape.start or not _filled(cells):
                continue
            where = f"{path}, line {reader.line_num}"
            if len(cells) < needed or _filled(cells[shape.width :]):
                remedy = (
                    "fill it in or remove it"
                    if len(cells) < needed
                    else f"put quotes around text that holds {delimiter!r}"
                )
                raise InputError(
                    f"{where}: the row has {len(cells)} cells, not {max(shape.width, needed)}; "
                    f"{remedy}."
                )
            cells += [""] * shape.width
            yield Row(where, {role: cells[index] for role, index in shape.columns.items()})
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: bad quoting ({error}).") from error


_Opening = list[tuple[int, list[str]]]


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _quoting(text: str, delimiter: str) -> Literal[0, 3]:
    """Files cut by tabs or bars, such as Common Voice's and LJSpeech's, often use no quoting, and
    then a quotation mark is part of the text."""
    if delimiter in ",;" or '"' not in text:
        return csv.QUOTE_MINIMAL
    widths = {line.count(delimiter) for line in text.split("\n") if line.strip()}
    if len(widths) != 1 or widths == {0}:
        return csv.QUOTE_MINIMAL
    try:
        rows = list(csv.reader(io.StringIO(text), delimiter=delimiter, strict=True))
    except csv.Error:
        return csv.QUOTE_NONE
    # Where every line is a whole row, a quoted cell that spans lines has swallowed rows.
    spans_lines = any("\n" in cell for row in rows for cell in row)
    return csv.QUOTE_NONE if spans_lines else csv.QUOTE_MINIMAL


def _openings(path: Path, text: str) -> dict[str, _Opening]:
    """By each delimiter that finds any."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiters = ("\t",) if path.suffix.lower() == ".tsv" else _DELIMITERS
    return {delimiter: rows for delimiter in delimiters if (rows := _opening(text, delimiter))}


def _opening(text: str, delimiter: str) -> _Opening:
    """The first rows that are not blank, each with the line on which it ends."""
    quoting = _quoting(text, delimiter)
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, quoting=quoting
    )
    rows = ((reader.line_num, cells) for cells in reader if _filled(cells))
    return list(islice(rows, _OPENING_ROWS))


def _with_header(openings: Mapping[str, _Opening], roles: Roles) -> _Shape | None:
    shapes = [
        _Shape(delimiter, columns, line, len(cells))
        for delimiter, rows in openings.items()
        for line, cells in rows
        if not roles.missing(columns := roles.by_name(dict(enumerate(cells))))
    ]
    return min(shapes, key=lambda shape: (shape.start, -shape.width), default=None)


def _without_header(openings: Mapping[str, _Opening], roles: Roles) -> _Shape | None:
    if roles.is_positional:
        return _by_position(openings, roles)
    if roles.chosen:
        return None
    # The rarer delimiters go first: a comma may be a decimal one, or part of a sentence.
    for delimiter, rows in reversed(list(openings.items())):
        titles = next((n for n, (_, cells) in enumerate(rows) if _filled(cells) > 1), 0)
        if not (body := rows[titles:]) or titles > len(body):
            continue
        guesses = [roles.guess(dict(enumerate(cells))) for _, cells in body]
        # The first row must be data too, or it is a header with names that nobody knows.
        if not roles.missing(guesses[0]) and 2 * guesses.count(guesses[0]) > len(guesses):
            return _Shape(
                delimiter, guesses[0], rows[titles - 1][0] if titles else 0, len(body[0][1])
            )
    return None


def _by_position(openings: Mapping[str, _Opening], roles: Roles) -> _Shape | None:
    """Cut by a delimiter that gives the opening rows equally many cells, and enough of them."""
    columns = {role: int(column) for role, column in roles.chosen.items()}
    widths = {key: {len(cells) for _, cells in rows} for key, rows in openings.items()}
    even = [d for d in widths if len(widths[d]) == 1 and min(widths[d]) > max(1, *columns.values())]
    delimiter = (even or list(openings))[0]
    first = openings[delimiter][0][1]
    if roles.missing(columns):
        guessed = roles.guess(dict(enumerate(first))).items()
        columns = {role: at for role, at in guessed if at not in columns.values()} | columns
    width = max(len(first), 1 + max(columns.values()))
    return None if roles.missing(columns) else _Shape(delimiter, columns, 0, width)


def _no_columns(path: Path, openings: Mapping[str, _Opening], roles: Roles) -> InputError:
    """Names the first role that the likeliest header lacks."""
    if roles.is_positional:
        role = roles.missing(roles.chosen)[0]
        return ColumnError(f"set {option_for(role)} to a position in {path} too.")
    rows = [cells for rows in openings.values() for _, cells in rows]
    header = max(rows, key=lambda cells: len(roles.by_name(dict(enumerate(cells)))))
    role = roles.missing(roles.by_name(dict(enumerate(header))))[0]
    if role in roles.chosen:
        name = str(roles.chosen[role])
        similar = nearest(name, (cell.strip() for cells in rows for cell in cells))
        return InputError(f"{path} has no column '{name}'; did you mean '{similar[:40]}'?")
    return ColumnError(
        f"{path} has no header with a column {' or '.join(roles.usual[role][:4])}; set "
        f"{option_for(role)} to the name of the {role} column, or to its position from 0 if "
        "there is no header."
    )
