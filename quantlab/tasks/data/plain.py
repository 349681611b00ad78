"""Tell plain text from the JSON, tables, markup and binary data that also decode as text."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from quantlab.support.csv_file import filled
from quantlab.support.errors import InputError
from quantlab.support.file_formats import inner_suffix, read_bytes, refuse_other_formats
from quantlab.support.text_file import extended, read_pieces
from quantlab.tasks.data.columns import plain_name
from quantlab.tasks.data.prose import is_metadata

RAW = ".raw"
"""A text file with this suffix is read as it is, even if it holds JSON, a table or markup."""
AS_IT_IS = f"give a copy whose name ends in {RAW} to read it as it is"

_JUDGED = 2**18
_LONGEST_ATOM = 16
"""JSON that is cut inside a word such as `false`, or an escape, fails this near to its end."""
_JSON_OBJECT = re.compile(r'\s*(\[\s*)*\{\s*"[^"\n]*"\s*:')
_JSON_LIST = re.compile(r'\s*\[\s*["\[\d]')
_MARKUP = re.compile(
    r"\s*(<!--.{,2000}?-->\s*)?<(!doctype\s+html|html[\s>]|\?xml\s|svg\s)", re.I | re.S
)
_CONTROL = re.compile("[\x01-\x08\x0e-\x1a\x1c-\x1f\x7f\ufffd]")
_HEADINGS = {"id", "text", "label", "score", "content", "sentence", "sentence1", "sentencea", "url"}
_ROWS_JUDGED = 50


def read_plain(path: Path) -> Iterator[str]:
    """The pieces of a file that is to be taken as it is. Its start is judged at once."""
    pieces = read_pieces(path)
    _refuse_unless_plain(path, opening := opening_of(pieces))
    return chain([opening], pieces)


def opening_of(pieces: Iterator[str]) -> str:
    """Enough of a text to judge it by."""
    return extended("", pieces, _JUDGED)


def check_plain(path: Path) -> None:
    """Judge, by its start, a file that `datasets` is to read as lines of UTF-8."""
    refuse_other_formats(path, start := read_bytes(path, _JUDGED))
    _refuse_unless_plain(path, start.decode("utf-8-sig", "ignore"))


def _refuse_unless_plain(path: Path, text: str) -> None:
    opening = text[:_JUDGED]
    if inner_suffix(path) == RAW:
        return
    if _MARKUP.match(opening):
        kind = "HTML or XML markup"
    elif len(_CONTROL.findall(opening)) > len(opening) / 10:
        kind = "binary data"
    elif looks_like_json(text):
        kind = "JSON"
    elif looks_delimited(text):
        kind = "a table"
    else:
        return
    remedy = "give the file itself" if kind in ("JSON", "a table") else "save its text alone"
    raise InputError(f"{path} holds {kind}, not plain text; {remedy}, or {AS_IT_IS}.")


def looks_like_json(text: str) -> bool:
    """True of JSON that is cut short, and false of prose that opens with a piece of JSON."""
    has_objects = bool(_JSON_OBJECT.match(text))
    if not has_objects and not _JSON_LIST.match(text):
        return False
    is_only_opening = len(text) >= _JUDGED
    try:
        _, end = json.JSONDecoder().raw_decode(text := text.lstrip())
    except json.JSONDecodeError as error:
        runs_out = error.msg.startswith("Unterminated") or len(text) - error.pos < _LONGEST_ATOM
        return has_objects or (is_only_opening and runs_out)
    except (ValueError, RecursionError):
        return has_objects
    rest = text[end:].lstrip(", \t\n")
    return not rest or (has_objects and rest[0] == text[0])


def looks_delimited(text: str) -> bool:
    """Whether text under another name is a table: its first rows have equally many cells, and
    either a usual heading or a whole column of ids, numbers or labels."""
    for delimiter in "\t,;|":
        reader = csv.reader(io.StringIO(text[:_JUDGED]), delimiter=delimiter)
        with suppress(csv.Error):
            opening = list(islice(filter(filled, reader), _ROWS_JUDGED))
            width = max(widths := [len(row) for row in opening], key=widths.count, default=0)
            rows = [row for row in opening if len(row) == width and filled(row) > 1]
            # Allow for a title, and for a few rows that are damaged.
            if len(rows) < max(2, 0.9 * (len(opening) - 1)):
                continue
            # In prose a space follows each comma.
            is_prose = delimiter != "\t" and all(row[1].startswith(" ") for row in rows)
            if len(_HEADINGS & {*map(plain_name, rows[0])}) > is_prose:
                return True
            if not is_prose and len(rows) > 4 and any(map(is_metadata, zip(*rows, strict=True))):
                return True
    return False
