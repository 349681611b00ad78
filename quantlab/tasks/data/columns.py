"""Match a table's columns to the fields that a reader needs, such as `audio` and `text`."""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from quantlab.support.errors import InputError, nearest, unknown
from quantlab.tasks.data.source import DataSource

Key = TypeVar("Key", str, int)

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_SURROGATE = re.compile("[\ud800-\udfff]")


class ColumnError(InputError):
    """The table has no column for a field that is needed."""


@dataclass(frozen=True)
class Row:
    """A row's cells by field, without the fields that have no column. `where` names the row in
    messages. `columns` holds each field's column name, if the columns have names."""

    where: str
    cells: Mapping[str, Any]
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def text(self, field: str) -> str | None:
        value = self.cells.get(field)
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
    """

    usual: Mapping[str, Sequence[str]]
    required: Sequence[str]
    guess: Callable[[Mapping[Any, Any]], Mapping[str, Any]] = lambda row: {}
    chosen: Mapping[str, str | int] = dataclasses.field(default_factory=dict)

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
        return replace(self, chosen=chosen)

    @property
    def is_positional(self) -> bool:
        return any(isinstance(column, int) for column in self.chosen.values())

    def by_name(self, names: Mapping[Key, str]) -> dict[str, Key]:
        """Map each field to the key of the column that has one of its names."""
        keys = {_plain(name): key for key, name in reversed(list(names.items()))}
        exact = {name: key for key, name in names.items()}
        found = {}
        for field, column in self.chosen.items():
            if (key := exact.get(str(column), keys.get(_plain(str(column))))) is not None:
                found[field] = key
        for field, usual in self.usual.items():
            free = [keys[n] for n in map(_plain, usual) if n in keys]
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
    """Return a finite number or None. Text may use a decimal point or a decimal comma."""
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = float(value.replace(",", "."))
    if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
        return float(value)
    return None


def with_unused(found: Mapping[str, Key], more: Mapping[str, Key]) -> dict[str, Key]:
    """Add the fields of `more`, unless `found` already has the field or uses its column."""
    return {field: key for field, key in more.items() if key not in found.values()} | dict(found)


def choose_columns(row: Mapping[str, Any], fields: Fields, where: str) -> dict[str, str]:
    """Map each field to a column, in a table whose rows have keys."""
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
    if missing := fields.missing(found):
        raise ColumnError(
            f"cannot tell which column of {where} is the {missing[0]}; set "
            f"{option_for(missing[0])} to one of {list(row)}."
        )
    return found


def keyed_rows(
    records: Iterable[tuple[int, Any]], fields: Fields, where: str, unit: str = "row"
) -> Iterator[Row]:
    """Turn numbered records into rows. A record that is not an object is the row's text."""
    columns: dict[str, str] = {}
    for number, record in records:
        place = f"{where}, {unit} {number}"
        if not isinstance(record, Mapping):
            if list(fields.required) != ["text"]:
                raise ColumnError(f"{place}: expected an object with {', '.join(fields.required)}.")
            yield Row(place, {"text": record})
            continue
        columns = columns or choose_columns(record, fields, where)
        if columns[fields.required[0]] not in record:
            raise InputError(f"{place}: there is no '{columns[fields.required[0]]}'.")
        if record.keys() - columns.values() and len(columns) < len(fields.usual):
            # In JSON, a key such as `offset` may be on some lines only.
            columns = with_unused(columns, fields.by_name({name: name for name in record}))
        yield Row(place, {field: record.get(name) for field, name in columns.items()}, columns)


def _plain(name: str) -> str:
    """Normalize a name, so that `Sentence 1`, `sentence_1` and `sentence1` are equal."""
    return re.sub(r"[\s_-]+", "", name).casefold()
