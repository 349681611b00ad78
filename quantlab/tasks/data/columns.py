"""Which column of a table plays which role."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from quantlab.support.errors import InputError, nearest, unknown
from quantlab.tasks.data.source import DataSource

Key = TypeVar("Key", str, int)

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_SURROGATE = re.compile("[\ud800-\udfff]")


class ColumnError(InputError):
    """The table has no column for a role that is needed."""


@dataclass(frozen=True)
class Row:
    """Cells by role, without the roles that have no column. `where` names the row in a message,
    and `columns` has each role's column, if they have names."""

    where: str
    cells: Mapping[str, Any]
    columns: Mapping[str, str] = field(default_factory=dict)

    def text(self, role: str) -> str | None:
        value = self.cells.get(role)
        if isinstance(value, str) and _SURROGATE.search(value):
            raise InputError(
                f"{self.where}: the text holds half of an escaped character, as when an emoji is "
                "cut in two; remove it."
            )
        if value is None or isinstance(value, str):
            return value
        raise InputError(
            f"{self.where}: expected text, but found a {type(value).__name__}; set "
            f"{option_for(role)} to a column of text."
        )

    def number(self, role: str) -> float | None:
        value = self.cells.get(role)
        if value is None or (isinstance(value, str) and not value.strip()):
            return None
        number = as_number(value)
        if number is None:
            raise InputError(
                f"{self.where}: the {role} {str(value)[:40]!r} is not a number; correct it, or "
                f"set {option_for(role)} to a column of numbers."
            )
        return number


@dataclass(frozen=True)
class Roles:
    """What a reader wants from a table.

    `usual` has each role's common column names, best first, and `chosen` the user's. `guess`
    tells roles from the cells of a row where no name does, or gives nothing if that is not safe.
    """

    usual: Mapping[str, Sequence[str]]
    required: Sequence[str]
    guess: Callable[[Mapping[Any, Any]], Mapping[str, Any]] = lambda row: {}
    chosen: Mapping[str, str | int] = field(default_factory=dict)

    def given(self, source: DataSource) -> "Roles":
        chosen = dict(source.columns or {})
        if source.column is not None and chosen.setdefault("text", source.column) != source.column:
            raise InputError("`column` and `columns.text` name different columns; remove one.")
        for role, column in chosen.items():
            if role not in self.usual:
                raise unknown("role in `columns`", role, self.usual)
            if isinstance(column, int) and column < 0:
                raise InputError(f"{option_for(role)} is {column}; positions count from 0.")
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
        """The roles that these columns' names give."""
        keys = {_plain(name): key for key, name in reversed(list(names.items()))}
        exact = {name: key for key, name in names.items()}
        found = {}
        for role, column in self.chosen.items():
            if (key := exact.get(str(column), keys.get(_plain(str(column))))) is not None:
                found[role] = key
        for role, usual in self.usual.items():
            free = [keys[n] for n in map(_plain, usual) if n in keys]
            free = [key for key in free if key not in found.values()]
            if free and role not in self.chosen:
                found[role] = free[0]
        return found

    def missing(self, found: Mapping[str, object]) -> list[str]:
        return [role for role in dict.fromkeys([*self.chosen, *self.required]) if role not in found]


def option_for(role: str) -> str:
    return "`column`" if role == "text" else f"`columns.{role}`"


def as_number(value: object) -> float | None:
    """A finite number, also from text with a decimal point or a decimal comma."""
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = float(value.replace(",", "."))
    if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
        return float(value)
    return None


def choose_columns(row: Mapping[str, Any], roles: Roles, where: str) -> dict[str, str]:
    """Each role's column in a table whose rows have keys."""
    if roles.is_positional:
        option = option_for(next(iter(roles.chosen)))
        raise InputError(f"the columns of {where} have names; set {option} to one of {list(row)}.")
    found = roles.by_name({name: name for name in row})
    for role, column in roles.chosen.items():
        if role not in found and row:
            raise InputError(
                f"{where} has no column '{column}'; did you mean '{nearest(str(column), row)}'?"
            )
    if roles.missing(found):
        guessed = roles.guess(row).items()
        found = {role: name for role, name in guessed if name not in found.values()} | found
    if missing := roles.missing(found):
        raise ColumnError(
            f"cannot tell which column of {where} is the {missing[0]}; set "
            f"{option_for(missing[0])} to one of {list(row)}."
        )
    return found


def keyed_rows(
    records: Iterable[tuple[int, Any]], roles: Roles, where: str, unit: str = "row"
) -> Iterator[Row]:
    """Numbered objects as rows. A bare value is a row's text."""
    columns: dict[str, str] = {}
    for number, record in records:
        place = f"{where}, {unit} {number}"
        if not isinstance(record, Mapping):
            if list(roles.required) != ["text"]:
                raise ColumnError(f"{place}: expected an object with {', '.join(roles.required)}.")
            yield Row(place, {"text": record})
            continue
        columns = columns or choose_columns(record, roles, where)
        if columns[roles.required[0]] not in record:
            raise InputError(f"{place}: there is no '{columns[roles.required[0]]}'.")
        if record.keys() - columns.values() and len(columns) < len(roles.usual):
            # In JSON, a key such as `offset` may be on some lines only.
            later = roles.by_name({name: name for name in record}).items()
            columns = {role: name for role, name in later if name not in columns.values()} | columns
        yield Row(place, {role: record.get(name) for role, name in columns.items()}, columns)


def _plain(name: str) -> str:
    """`Sentence 1`, `sentence_1` and `sentence1` are one name."""
    return re.sub(r"[\s_-]+", "", name).casefold()
