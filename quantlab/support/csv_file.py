"""Read a CSV or TSV file as spreadsheets and scripts save it.

The caller knows which columns it needs, so the header decides the delimiter. A statistical sniffer
often picks the wrong one when the cells hold prose or a title stands above the header.
"""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from quantlab.support.errors import InputError
from quantlab.support.file_formats import inner_suffix
from quantlab.support.text_file import LONGEST_ROW, lines_of, read_pieces

_OPENING_ROWS = 20
"""The header must be among this many rows that are not blank."""


@dataclass(frozen=True)
class Line:
    """A row that ends on line `number`, split at `delimiter`."""

    delimiter: str
    number: int
    cells: list[str]


class CsvFile:
    """`openings` holds the first rows as each delimiter splits them. A blank file has none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._piped = None if path.is_file() else list(read_pieces(path))  # It can be read once.
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
        delimiters = "\t" if inner_suffix(path) == ".tsv" else ",;\t|"
        self._quoting = {delimiter: _quoting(self._read, delimiter) for delimiter in delimiters}
        self.openings = {
            delimiter: lines
            for delimiter in delimiters
            if (lines := list(islice(self._lines(delimiter, True, False), _OPENING_ROWS)))
        }

    @property
    def opening_lines(self) -> list[Line]:
        return [line for lines in self.openings.values() for line in lines]

    def header(self, is_header: Callable[[list[str]], bool]) -> Line | None:
        """Find the first row that passes the test, under the delimiter that gives most cells."""
        found = (line for line in self.opening_lines if is_header(line.cells))
        return min(found, key=lambda line: (line.number, -len(line.cells)), default=None)

    def below(self, delimiter: str, start: int) -> Iterator[Line]:
        """Yield the rows after line `start` that are not blank."""
        # If the header has spaces after its delimiters, those in the rows are padding too.
        is_padded = start > 0 and f"{delimiter} " in next(islice(self._read(), start - 1, None), "")
        return (line for line in self._lines(delimiter, is_padded, True) if line.number > start)

    def _read(self) -> Iterator[str]:
        return lines_of(self.path, self._piped or read_pieces(self.path))

    def _lines(self, delimiter: str, is_padded: bool, is_strict: bool) -> Iterator[Line]:
        reader = csv.reader(
            self._read(),
            delimiter=delimiter,
            strict=is_strict,
            skipinitialspace=is_padded,
            quoting=self._quoting[delimiter],
        )
        try:
            yield from (Line(delimiter, reader.line_num, row) for row in reader if filled(row))
        except csv.Error as error:
            raise InputError(
                f"{self.path}, line {reader.line_num}: bad quoting ({error})."
            ) from error


def filled(cells: list[str]) -> int:
    """Count the cells that are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def _quoting(read: Callable[[], Iterator[str]], delimiter: str) -> Literal[0, 3]:
    """Files split by tabs or bars, such as Common Voice's and LJSpeech's, often use no quoting.
    A quotation mark in them is part of the text."""
    if delimiter in ",;":
        return csv.QUOTE_MINIMAL
    widths, has_quotes = set[int](), False
    for line in filter(str.strip, read()):
        widths.add(line.count(delimiter))
        if len(widths) > 1 or 0 in widths:
            return csv.QUOTE_MINIMAL
        has_quotes = has_quotes or '"' in line
    # Every line is a whole row here, so one that cannot be read alone has an unpaired quote.
    try:
        for line in read() if has_quotes else ():
            if '"' in line:
                next(csv.reader([line], delimiter=delimiter, strict=True))
    except csv.Error:
        return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL
