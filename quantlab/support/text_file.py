"""Read users' text files."""

import json
from pathlib import Path
from typing import Any

from quantlab.support.errors import InputError, first_line


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(b"version https://git-lfs")


def read_text_file(path: Path) -> str:
    """Read UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Every line ending becomes LF."""
    from charset_normalizer import from_bytes

    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    # The default options would guess a legacy encoding, even for some valid UTF-8.
    found = from_bytes(
        data, cp_isolation=["utf_8", "utf_16", "utf_32"], threshold=100, preemptive_behaviour=False
    ).best()
    if found is None:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8.")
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
