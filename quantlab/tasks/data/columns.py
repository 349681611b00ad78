"""Match a table's columns to the fields that a reader needs, such as `audio` and `text`."""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache
from itertools import chain, islice
from typing import Any, TypeVar

from quantlab.support.errors import InputError, nearest, unknown
from quantlab.support.notation import Notation, doubtful_mark, readings
from quantlab.tasks.data.source import DataSource

Key = TypeVar("Key", str, int)

Opening = Mapping[str, Sequence[Any]]
"""The cells of a table's first rows, by column."""

_OPENING_ROWS = 100
_SURROGATE = re.compile("[\ud800-\udfff]")


class ColumnError(InputError):
    """The table has no column for a field that is needed."""


@dataclass(frozen=True)
class Row:
    """A row's cells by field, without the fields that have no column. `where` names the row in
    messages. `columns` holds each field's column name, if the columns have names. `notation`
    tells how a field's numbers are written."""

    where: str
    cells: Mapping[str, Any]
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    notation: Callable[[str], Notation] = lambda field: Notation(())

    def text(self, field: str, part: object = None) -> str | None:
        """The field's cell, or the given part of it, if that is text."""
        value = self.cells.get(field) if part is None else part
        if isinstance(value, str) and _SURROGATE.search(value):
            raise InputError(
                f"{self.where}: the text holds half of an escaped character, as when an emoji is "
                "cut in two; remove it."
            )
        if value is None or isinstance(value, str):
            return value
        raise InputError(
            f"{self.where}: expected text, but found a {type(value).__name__}; set "
            f"{option_for(field)} to a column of text."
        )

    def number(self, field: str) -> float | None:
        value = self.cells.get(field)
        if value is None or (isinstance(value, str) and not value.strip()):
            return None
        if isinstance(value, str) and doubtful_mark(value):
            return self.notation(field).settle(value, f"{self.where}: the {field}")
        number = as_number(value)
        if number is None:
            raise InputError(
                f"{self.where}: the {field} {str(value)[:40]!r} is not a number; correct it, or "
                f"set {option_for(field)} to a column of numbers."
            )
        return number


@dataclass(frozen=True)
class Fields:
    """The fields that a reader needs from a table.

    `usual` holds each field's common column names, best first, and `chosen` the user's choices.
    `guess` finds fields from a row's cells when names do not. It leaves out any that it doubts.
    `review` corrects the columns so found by the first `opening` rows, and drops any in doubt.
    """

    usual: Mapping[str, Sequence[str]]
    required: Sequence[str]
    guess: Callable[[Mapping[Any, Any]], Mapping[str, Any]] = lambda row: {}
    chosen: Mapping[str, str | int] = dataclasses.field(default_factory=dict)
    review: Callable[[dict[str, str], Opening], dict[str, str]] | None = None
    opening: int = _OPENING_ROWS

    def given(self, source: DataSource) -> "Fields":
        chosen = dict(source.columns or {})
        if source.column is not None and chosen.setdefault("text", source.column) != source.column:
            raise InputError("`column` and `columns.text` name different columns; remove one.")
        for field, column in chosen.items():
            if field not in self.usual:
                raise unknown("field in `columns`", field, self.usual)
            if isinstance(column, int) and column < 0:
                raise InputError(f"{option_for(field)} is {column}; positions count from 0.")
        if len({type(column) for column in chosen.values()}) > 1:
            raise InputError(
                "`columns` mixes names and positions; give names if the file has a header, and "
                "positions if it has none."
            )
        return replace(self, chosen=chosen, opening=min(source.rows or self.opening, self.opening))

    def reviewed(self, found: dict[str, str], rows: Sequence[Mapping[str, Any]]) -> dict[str, str]:
        """The user's choices are never overruled."""
        if self.review is None or self.chosen.keys() >= {*self.required}:
            return found
        opening = {name: [row.get(name) for row in rows] for name in dict.fromkeys(chain(*rows))}
        own = {field: name for field, name in found.items() if field in self.chosen}
        return self.review(found, opening) | own

    @property
    def is_positional(self) -> bool:
        return any(isinstance(column, int) for column in self.chosen.values())

    def by_name(self, names: Mapping[Key, str]) -> dict[str, Key]:
        """Map each field to the key of the column that has one of its names."""
        keys = {plain_name(name): key for key, name in reversed(list(names.items()))}
        exact = {name: key for key, name in names.items()}
        found = {}
        for field, column in self.chosen.items():
            if (key := exact.get(str(column), keys.get(plain_name(str(column))))) is not None:
                found[field] = key
        for field, usual in self.usual.items():
            free = [keys[n] for n in map(plain_name, usual) if n in keys]
            free = [key for key in free if key not in found.values()]
            if free and field not in self.chosen:
                found[field] = free[0]
        return found

    def missing(self, found: Mapping[str, object]) -> list[str]:
        return [
            field for field in dict.fromkeys([*self.chosen, *self.required]) if field not in found
        ]


def option_for(field: str) -> str:
    return "`column`" if field == "text" else f"`columns.{field}`"


def as_number(value: object) -> float | None:
    """Return a finite number or None. A mark that may be a decimal mark is taken for one."""
    if isinstance(value, str):
        value = min(readings(value).values(), key=abs, default=None)
    elif isinstance(value, Decimal):
        value = float(value)
    if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
        return float(value)
    return None


def with_notation(read: Callable[[], Iterator[Row]]) -> Iterator[Row]:
    """The rows of `read`. It is called again if a number's meaning depends on its column."""

    @cache
    def notation(field: str) -> Notation:
        cells: list[str] = []
        with suppress(InputError):  # The rows that are used get their own errors.
            cells.extend(str(row.cells.get(field)).strip() for row in read())
        # Beside 250, as not beside 4, the number 1.125 may well be over a thousand.
        has_large = any(len(cell) > 1 and cell.isdecimal() for cell in cells)
        return Notation(cells, assumed="" if has_large else ".")

    return (Row(row.where, row.cells, row.columns, notation) for row in read())


def in_doubt(where: object, field: str, columns: Iterable[str]) -> ColumnError:
    return ColumnError(
        f"cannot tell which column of {where} is the {field}; set {option_for(field)} to one of "
        f"{list(columns)}."
    )


def with_unused(found: Mapping[str, Key], more: Mapping[str, Key]) -> dict[str, Key]:
    """Add the fields of `more`, unless `found` already has the field or uses its column."""
    return {field: key for field, key in more.items() if key not in found.values()} | dict(found)


def choose_columns(rows: Sequence[Mapping[str, Any]], fields: Fields, where: str) -> dict[str, str]:
    """Map each field to a column, given the first rows of a table whose rows have keys."""
    row = rows[0]
    if fields.is_positional:
        option = option_for(next(iter(fields.chosen)))
        raise InputError(f"the columns of {where} have names; set {option} to one of {list(row)}.")
    found = fields.by_name({name: name for name in row})
    for field, column in fields.chosen.items():
        if field not in found and row:
            raise InputError(
                f"{where} has no column '{column}'; did you mean '{nearest(str(column), row)}'?"
            )
    if fields.missing(found):
        found = with_unused(found, fields.guess(row))
    if missing := fields.missing(found := fields.reviewed(found, rows)):
        raise in_doubt(where, missing[0], dict.fromkeys(chain(*rows)))
    return found


def keyed_rows(
    records: Iterable[tuple[int, Any]], fields: Fields, where: str, unit: str = "row"
) -> Iterator[Row]:
    """Turn numbered records into rows. A record that is not an object is the row's text."""
    columns: dict[str, str] = {}
    records, seen = iter(records), set[str]()
    ahead = list(islice(records, fields.opening if fields.review else 0))
    opening = [record for _, record in ahead if isinstance(record, Mapping)]
    for number, record in chain(ahead, records):
        place = f"{where}, {unit} {number}"
        if not isinstance(record, Mapping):
            if list(fields.required) != ["text"]:
                raise ColumnError(f"{place}: expected an object with {', '.join(fields.required)}.")
            yield Row(place, {"text": record})
            continue
        columns = columns or choose_columns(opening or [record], fields, where)
        if columns[fields.required[0]] not in record:
            raise InputError(f"{place}: there is no '{columns[fields.required[0]]}'.")
        if not record.keys() <= seen:
            # In JSON, a key such as `offset` may be on some lines only.
            seen |= record.keys()
            columns = with_unused(columns, fields.by_name({name: name for name in record}))
        yield Row(place, {field: record.get(name) for field, name in columns.items()}, columns)


def plain_name(name: str) -> str:
    """Normalize a name, so that `Sentence 1`, `sentence_1` and `sentence1` are equal."""
    return re.sub(r"[\s_-]+", "", name).casefold()
