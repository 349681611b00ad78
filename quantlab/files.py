"""Files as users save them, and outputs that appear whole and never at the cost of an input."""

import codecs
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from quantlab.errors import InputError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def user_path(path: str | Path) -> Path:
    """With `~` expanded. An unknown user's `~name` is an ordinary name, as it is in a shell."""
    with suppress(RuntimeError):
        return Path(path).expanduser()
    return Path(path)


def read_text_file(path: Path) -> str:
    """A file's text, less its byte-order mark and with every line ending in a newline alone."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    encoding = next(
        (name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8-sig"
    )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is not UTF-8 text; save it as UTF-8."
        ) from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so is not UTF-8 text; save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text_file(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not JSON; mend it.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object; mend it.")
    return content


def check_package_out(out: Path, force: bool, how_to_force: str) -> None:
    """Refuse a path that Core ML would not take for a package, or that is in use."""
    if out.suffix != ".mlpackage":
        raise InputError(f"the output {out} must end in .mlpackage, as Core ML goes by the name.")
    if out.exists() and not force:
        raise InputError(f"{out} already exists; choose another path, or {how_to_force}.")


def check_apart(out: Path, source: Path) -> None:
    """Refuse an output that is the input, lies inside it, or holds it."""
    target, origin = out.resolve(), source.resolve()
    if target.is_relative_to(origin) or origin.is_relative_to(target):
        raise InputError(f"the output {out} overlaps the input {source}; choose another path.")


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yield a path at which to build a file or folder; it replaces `out` if nothing is raised."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}.", suffix=".tmp", dir=out.parent))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}; choose another path.") from error
    try:
        draft = scratch / out.name
        yield draft
        if draft.is_dir() and out.exists():
            # A rename cannot replace a folder, so the old one steps aside first.
            out.rename(scratch / f"{out.name}.old")
        draft.replace(out)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
