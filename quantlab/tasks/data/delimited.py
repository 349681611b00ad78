"""Match the columns of a CSV or TSV file to fields, by name, by position or by content."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from quantlab.support.csv_file import CsvFile, filled
from quantlab.support.errors import InputError, nearest
from quantlab.tasks.data.columns import ColumnError, Fields, Row, in_doubt, option_for, with_unused


@dataclass(frozen=True)
class _Shape:
    """The rows after line `start` hold data, in `width` cells. `header` may be empty."""

    delimiter: str
    columns: Mapping[str, int]
    start: int
    width: int
    header: Sequence[str] = ()


def opening_cells(path: Path) -> set[str]:
    """Return the cells of the first rows, under every delimiter."""
    return {cell.strip() for line in CsvFile(path).opening_lines for cell in line.cells}


def read_delimited(path: Path, fields: Fields) -> Iterator[Row]:
    file = CsvFile(path)
    if not file.openings:
        return
    shape = _by_position(file, fields) if fields.is_positional else _by_name(file, fields)
    # Name a column by its position if it has no heading of its own.
    headings = [cell.strip() for cell in shape.header] + [""] * shape.width
    names = [
        n if n and n not in headings[:i] else str(i) for i, n in enumerate(headings[: shape.width])
    ]
    ahead = islice(file.below(shape.delimiter, shape.start), fields.opening if fields.review else 0)
    columns = fields.reviewed(
        {field: names[index] for field, index in shape.columns.items()},
        [dict(zip(names, line.cells, strict=False)) for line in ahead],
    )
    if missing := fields.missing(columns):
        raise in_doubt(path, missing[0], names)
    places = {field: names.index(name) for field, name in columns.items()}
    needed = 1 + max(places[field] for field in (*fields.required, *fields.chosen))
    for line in file.below(shape.delimiter, shape.start):
        where, count = f"{path}, line {line.number}", len(line.cells)
        if count < needed or filled(line.cells[shape.width :]):
            remedy = (
                "fill it in or remove it"
                if count < needed
                else f"put quotes around text that holds {shape.delimiter!r}"
            )
            raise InputError(f"{where}: the row has {count} cells, not {shape.width}; {remedy}.")
        cells = line.cells + [""] * shape.width
        yield Row(where, {field: cells[index] for field, index in places.items()}, columns)


def delimited_records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line and all its cells, by the names in the first row."""
    file = CsvFile(path)
    if (header := file.header(lambda cells: True)) is None:
        return
    names = [cell.strip() for cell in header.cells]
    if again := [name for index, name in enumerate(names) if name and name in names[:index]]:
        raise InputError(f"{path} has two columns '{again[0]}'; its first row must name each once.")
    for line in file.below(header.delimiter, header.number):
        if len(line.cells) < len(names) or filled(line.cells[len(names) :]):
            raise InputError(
                f"{path}, line {line.number}: the row has {len(line.cells)} cells, not "
                f"{len(names)}; fill it in, or put quotes around text that holds "
                f"{header.delimiter!r}."
            )
        yield line.number, {n: cell for n, cell in zip(names, line.cells, strict=False) if n}


def _by_name(file: CsvFile, fields: Fields) -> _Shape:
    def named(cells: list[str]) -> dict[str, int]:
        return fields.by_name(dict(enumerate(cells)))

    if header := file.header(lambda cells: not fields.missing(named(cells))):
        cells = header.cells
        return _Shape(header.delimiter, named(cells), header.number, len(cells), cells)
    if not fields.chosen and (shape := _by_content(file, fields)):
        return shape
    # Report the first field that the likeliest header lacks.
    rows = [line.cells for line in file.opening_lines]
    field = fields.missing(max(map(named, rows), key=len))[0]
    if field in fields.chosen:
        name = str(fields.chosen[field])
        similar = nearest(name, (cell.strip() for cells in rows for cell in cells))
        raise InputError(f"{file.path} has no column '{name}'; did you mean '{similar[:40]}'?")
    widest = max((lines[0].cells for lines in file.openings.values()), key=len)
    raise ColumnError(
        f"{file.path} has no header with a column {' or '.join(fields.usual[field][:4])}; set "
        f"{option_for(field)} to the name of the {field} column, or to its position from 0 if "
        f"there is no header. Its first row is {[cell.strip()[:30] for cell in widest]}."
    )


def _by_content(file: CsvFile, fields: Fields) -> _Shape | None:
    # Try the rarer delimiters first: a comma may be a decimal mark, or part of a sentence.
    for delimiter, lines in reversed(file.openings.items()):
        titles = next((n for n, line in enumerate(lines) if filled(line.cells) > 1), 0)
        if titles > len(body := lines[titles:]):
            continue
        guesses = [fields.guess(dict(enumerate(line.cells))) for line in body]
        # If the first row does not look like data, it is a header with unknown names.
        if not fields.missing(guesses[0]) and 2 * guesses.count(guesses[0]) > len(guesses):
            start = lines[titles - 1].number if titles else 0
            return _Shape(delimiter, guesses[0], start, len(body[0].cells))
    return None


def _by_position(file: CsvFile, fields: Fields) -> _Shape:
    """Prefer a delimiter that gives the first rows equally many cells, and enough of them."""
    columns = {field: int(column) for field, column in fields.chosen.items()}
    widths = {key: {len(line.cells) for line in lines} for key, lines in file.openings.items()}
    even = [d for d in widths if len(widths[d]) == 1 and min(widths[d]) > max(1, *columns.values())]
    first = file.openings[(even or list(widths))[0]][0]
    if fields.missing(columns):
        columns = with_unused(columns, fields.guess(dict(enumerate(first.cells))))
    if missing := fields.missing(columns):
        raise ColumnError(f"set {option_for(missing[0])} to a position in {file.path} too.")
    return _Shape(first.delimiter, columns, 0, max(len(first.cells), 1 + max(columns.values())))
