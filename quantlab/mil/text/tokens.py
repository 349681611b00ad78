"""A program's text cut into tokens, and the way back from a token to its line and column."""

import codecs
import re
from itertools import islice

from quantlab.support.errors import InputError

END = ""
"""The token that follows the last one."""

# A tensor type and a row of numbers are one token each, since they are most of a program.
# No alternative can fail after scanning past the start of another like it, so time is linear.
_TOKEN = re.compile(
    r"""\s*+(
        tensor\s*+<\s*+\w++\s*+,\s*+\[[\d?,\s]*+\]\s*+>
      | [A-Za-z_][\w@]*+
      | "(?:[^"\\\n]++|\\.)*+"?
      | \[\s*+[-+\w][-+.,\w\s]*+\]
      | ->
      | [-+\d][-+.\w]*+
      | \S
      | \Z
    )""",
    re.ASCII | re.VERBOSE,
)
_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)"')
_ESCAPE = re.compile(rb"\\(x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|[0-3][0-7]{2}|.)")
_SIMPLE_ESCAPES = dict(zip(b"\"'\\/?0abfnrtv", b"\"'\\/?\0\a\b\f\n\r\t\v", strict=True))


class Source:
    """`tokens` ends with `END`. A place in the text is the index of a token."""

    def __init__(self, text: str | bytes, name: str) -> None:
        self.name = name
        self.text = (text if isinstance(text, str) else self._decode(text)).removeprefix("\ufeff")
        self.tokens: list[str] = _TOKEN.findall(self.text)

    def error(self, at: int, problem: str) -> InputError:
        # Offsets are found again here, as keeping them would slow every sound text.
        match = next(islice(_TOKEN.finditer(self.text), at, None))
        return self._error_after(self.text[: match.start(1)], problem)

    def _error_after(self, before: str, problem: str) -> InputError:
        line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
        return InputError(f"{self.name}, line {line}, column {column}: {problem}")

    def _decode(self, data: bytes) -> str:
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = "utf-16" if is_wide else "utf-8"
        try:
            return data.decode(encoding)
        except UnicodeDecodeError as error:
            raise self._error_after(
                data[: error.start].decode(encoding, "replace"),
                f"this is not {encoding.upper()} text; the file is damaged or of another kind.",
            ) from error


def unquote(token: str) -> str:
    """What a string token holds. Raises ValueError for any other token."""
    match = _STRING.fullmatch(token)
    if match is None:
        raise ValueError(f"{shown(token)} is not a string in closed quotes")
    try:
        return _ESCAPE.sub(_unescape, match[1].encode()).decode()
    except UnicodeError as error:
        raise ValueError(f"the string {shown(token)} is not valid Unicode") from error


def shown(token: str) -> str:
    """A token as a message quotes it."""
    return repr(token if len(token) <= 40 else f"{token[:40]}...")


def _unescape(match: re.Match[bytes]) -> bytes:
    escape = match[1]
    if len(escape) == 1:
        if escape[0] not in _SIMPLE_ESCAPES:
            raise ValueError(f"a string has the unknown escape \\{escape.decode(errors='replace')}")
        return bytes([_SIMPLE_ESCAPES[escape[0]]])
    if escape.startswith(b"u"):
        return chr(int(escape[1:], 16)).encode()
    return bytes([int(escape[1:], 16) if escape.startswith(b"x") else int(escape, 8)])
