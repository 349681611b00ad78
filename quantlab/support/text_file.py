"""Read users' text files."""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from quantlab.support.errors import InputError, first_line
from quantlab.support.file_formats import read_blocks, refuse_other_formats

LONGEST_ROW = 128 * 10**6
"""A line or a row must be held whole, so it may have only this many characters."""

_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
UTF8 = "utf-8-sig"


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(b"version https://git-lfs")


def read_text_file(path: Path) -> str:
    return "".join(read_pieces(path))


def read_pieces(path: Path) -> Iterator[str]:
    """Read UTF-8, or UTF-16 or UTF-32 with a byte-order mark, compressed or not, a piece at a time.

    Every line ending becomes LF.
    """
    blocks = read_blocks(path)
    refuse_other_formats(path, first := next(blocks, b""))
    yield from decoded(path, chain([first], blocks), encoding_of(first))


def encoding_of(opening: bytes) -> str:
    return next((name for name, marks in _MARKS.items() if opening.startswith(marks)), UTF8)


def decoded(path: Path, blocks: Iterable[bytes], encoding: str = UTF8) -> Iterator[str]:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for piece in codecs.iterdecode(blocks, encoding):
            if "\0" in piece:
                raise InputError(f"{path} holds NUL bytes, so is not UTF-8 text; save it as UTF-8.")
            yield newlines.decode(piece)
    except UnicodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text, but binary or in another encoding; save it as UTF-8."
        ) from error
    yield newlines.decode("", final=True)


def extended(text: str, pieces: Iterator[str], length: int) -> str:
    """Add pieces to `text` until it has `length` characters. It is shorter only if none is left."""
    parts, count = [text], len(text)
    while count < length and (piece := next(pieces, None)) is not None:
        parts.append(piece)
        count += len(piece)
    return "".join(parts)


def lines_of(path: Path, pieces: Iterable[str]) -> Iterator[str]:
    """The lines in the pieces of a file, each with its ending."""
    started, count = list[str](), 0
    for piece in pieces:
        *ended, rest = piece.split("\n")
        if ended:
            ended[0], started, count = "".join([*started, ended[0]]), [], 0
            yield from (f"{line}\n" for line in ended)
        started.append(rest)
        if (count := count + len(rest)) > LONGEST_ROW:
            raise InputError(
                f"{path} has a line of over {LONGEST_ROW:,} characters, which is too long to "
                "hold; break it up, or give the text as one plain file."
            )
    if count:
        yield "".join(started)


def read_json(path: Path) -> dict[str, Any]:
    text = read_text_file(path)
    try:
        content = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not JSON: {first_line(error)}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content
