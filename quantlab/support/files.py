"""Files as users save them, and outputs that appear whole and never at the cost of an input."""

import codecs
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from quantlab.support.errors import InputError, writing
from quantlab.support.scratch import DRAFTS, owned_folder, publish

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


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(b"version https://git-lfs")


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
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} nests too deeply or has too long a number; mend it.") from error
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
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """An empty temporary folder. If this run is killed, a later one removes it."""
    parent = parent or Path(tempfile.gettempdir())
    with writing(parent), owned_folder(parent, is_hidden=False) as folder:
        (folder / "files").mkdir()
        yield folder / "files"


@contextmanager
def staged(out: Path, within: Path | None = None) -> Iterator[Path]:
    """Yield a path at which to build a file or folder; it replaces `out` if nothing is raised.

    It is built beside `out`, or `within` another folder of the same disk.
    """
    with _drafts(out, out.parent, within or out.parent) as drafts:
        draft = drafts / out.name
        yield draft
        if draft.is_dir() and out.exists():
            assert within is None
            publish(drafts.parent, [out.name])
        else:
            draft.replace(out)


@contextmanager
def staged_together(out: Path) -> Iterator[Path]:
    """Yield an empty folder. What is built there moves into `out` once all of it is whole."""
    if not out.exists():
        with staged(out) as draft:
            draft.mkdir()
            yield draft
        return
    with _drafts(out, out, out) as drafts:
        yield drafts
        publish(drafts.parent, sorted(path.name for path in drafts.iterdir()))


@contextmanager
def _drafts(out: Path, parent: Path, within: Path) -> Iterator[Path]:
    with writing(out), ExitStack() as stack:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            drafts = stack.enter_context(owned_folder(within)) / DRAFTS
        except OSError as error:
            file = next((path for path in out.parents if os.path.isfile(path)), None)  # noqa: PTH113
            cause = f"{file} is a file, not a folder" if file else error.strerror
            raise InputError(f"cannot write {out}: {cause}; choose another path.") from error
        drafts.mkdir()
        yield drafts
