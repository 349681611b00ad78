"""Read users' text files."""

import json
from pathlib import Path
from typing import Any

from quantlab.support.errors import InputError, first_line
from quantlab.support.file_formats import OPENING_BYTES, read_bytes, refuse_other_formats


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(b"version https://git-lfs")


def read_text_file(path: Path) -> str:
    """Read UTF-8, or UTF-16 or UTF-32 with a byte-order mark, compressed or not.

    Every line ending becomes LF.
    """
    from charset_normalizer import from_bytes

    if path.is_file():  # This spares reading a large archive. A pipe can be read only once.
        refuse_other_formats(path, read_bytes(path, OPENING_BYTES))
    refuse_other_formats(path, data := read_bytes(path))
    # The default options would guess a legacy encoding, even for some valid UTF-8.
    found = from_bytes(
        data, cp_isolation=["utf_8", "utf_16", "utf_32"], threshold=100, preemptive_behaviour=False
    ).best()
    if found is None:
        raise InputError(
            f"{path} is not UTF-8 text, but binary or in another encoding; save it as UTF-8."
        )
    if "\0" in (text := str(found)):
        raise InputError(f"{path} holds NUL bytes, so is not UTF-8 text; save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    text = read_text_file(path)
    try:
        content = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not JSON: {first_line(error)}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content
