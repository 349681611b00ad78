"""Read a JSON file a row at a time, whether it has one on each line or one array of them."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from quantlab.support.errors import InputError
from quantlab.support.text_file import LONGEST_ROW, extended, lines_of, read_pieces
from quantlab.tasks.data.chats import is_chat
from quantlab.tasks.data.columns import Fields, Row, keyed_rows

_SHORT = 2**21
"""A file of fewer characters is parsed in one call."""

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[ \t\n]*")


def read_json_rows(path: Path, fields: Fields) -> Iterator[Row]:
    records, unit = json_records(path, reads_chats=fields.required == ["text"])
    return keyed_rows(records, fields, str(path), unit)


def json_records(path: Path, reads_chats: bool = False) -> tuple[Iterable[tuple[int, Any]], str]:
    """The numbered records, and what the numbers count. An array may be one chat's messages."""

    def is_one_row(items: list[Any]) -> bool:
        return reads_chats and is_chat(items)

    pieces = read_pieces(path)
    text, limit = extended("", pieces, _SHORT), _SHORT
    if len(text) >= _SHORT and _value_at(text, 0) is None:
        if text.lstrip().startswith("["):
            start = text.index("[") + 1
            if not is_one_row([(_value_at(text, start) or [None])[0]]):
                return _items(path, text[start:], pieces), "item"
        text, limit = extended(text, pieces, LONGEST_ROW), LONGEST_ROW
    found = _value_at(text, 0)
    if found and found[1] == len(text) >= limit:  # Only what follows tells if there are more rows.
        text += next(filter(str.strip, pieces), "")
    if found is None or text[found[1] :].strip():
        # If this is not JSON at all, the error then has a line number.
        return _lines(path, chain([text], pieces)), "line"
    if isinstance(whole := found[0], list) and not is_one_row(whole):
        return enumerate(whole, 1), "item"
    return [(1, whole)], "line"


def _value_at(text: str, start: int) -> tuple[Any, int] | None:
    """The next value, and where whatever follows it starts. None if it is damaged or cut short."""
    with suppress(ValueError, RecursionError):
        value, end = _DECODER.raw_decode(text, _after_space(text, start))
        return value, _after_space(text, end)
    return None


def _after_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    assert space is not None
    return space.end()


def _lines(path: Path, pieces: Iterable[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines_of(path, pieces), 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{path}, line {number}: this is not JSON; each line must be one object."
                ) from error


def _items(path: Path, text: str, pieces: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """The items of an array, whose opening bracket came just before `text`."""
    start = 0
    for number in count(1):
        while not (found := _value_at(text, start)) or not text.startswith((",", "]"), found[1]):
            left = len(text) - start
            text, start = extended(text[start:], pieces, 2 * left + 1), 0
            if len(text) == left or left > LONGEST_ROW:
                raise InputError(
                    f"{path}, item {number}: this is not JSON, is cut short, or has over "
                    f"{LONGEST_ROW:,} characters; correct it."
                )
        yield number, found[0]
        start = found[1] + 1
        if text[found[1]] == "]":
            break
    if any(map(str.strip, chain([text[start:]], pieces))):
        raise InputError(f"{path} goes on after its array of rows; save one object on each line.")
