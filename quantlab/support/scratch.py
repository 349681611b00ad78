"""Create scratch folders, and clean up those that a killed run left behind.

The owner locks a file in its folder. The system releases that lock even if the owner is killed.
"""

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

DRAFTS = "new"

_REPLACED = "old"
_OWNER = "owner.lock"
_NAME = re.compile(r"\.?quantlab-[0-9a-f]{16}\.tmp")


def _fresh_name() -> str:
    return f"quantlab-{secrets.token_hex(8)}.tmp"


def try_lock(file: BinaryIO, kind: int = fcntl.LOCK_EX) -> bool:
    """Lock a file until it is closed. Return False if it is already locked."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def owned_folder(parent: Path, is_hidden: bool = True) -> Iterator[Path]:
    clear_abandoned(parent)
    while True:
        folder = parent / f"{'.' * is_hidden}{_fresh_name()}"
        folder.mkdir(mode=0o700)
        if owner := _own(folder):
            break
    with owner:
        try:
            yield folder
        finally:
            _clear(folder)


def _own(folder: Path) -> BinaryIO | None:
    """Lock a new folder. Return None if another run has just cleared it as abandoned."""
    try:
        owner = (folder / _OWNER).open("ab")
    except FileNotFoundError:
        return None
    # On a file system without locks, other runs cannot lock and clear the folder either.
    with suppress(OSError):
        fcntl.flock(owner, fcntl.LOCK_EX)
    if (folder / _OWNER).exists():
        return owner
    owner.close()
    return None


def clear_abandoned(parent: Path) -> None:
    """Clear this user's scratch folders whose owners are gone."""
    names = []
    with suppress(OSError):
        names = list(filter(_NAME.fullmatch, os.listdir(parent)))  # noqa: PTH208
    for folder in (parent / name for name in names):
        with suppress(OSError):
            if not folder.is_symlink() and folder.stat().st_uid == os.getuid():
                with (folder / _OWNER).open("ab") as owner:
                    if try_lock(owner):
                        _clear(folder)


def publish(folder: Path, names: Sequence[str]) -> None:
    """Move finished drafts out of a scratch folder, replacing those of the same names beside it.

    A rename cannot replace a folder, so all old files are moved away first. Old and new files
    are never mixed, and `_settle` can tell how far an interrupted call got.
    """
    (folder / _REPLACED).mkdir()
    for name in reversed(names):
        with suppress(FileNotFoundError):
            (folder.parent / name).rename(folder / _REPLACED / name)
    for name in names:
        (folder / DRAFTS / name).rename(folder.parent / name)


def discard(path: Path) -> None:
    """Remove a file or folder, such that a kill leaves all of it or none."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(path.with_name(f".{_fresh_name()}")), ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _clear(folder: Path) -> None:
    # A folder that cannot be settled may hold the only copy of a result, so it stays.
    with suppress(OSError):
        _settle(folder)
        shutil.rmtree(folder, ignore_errors=True)


def _settle(folder: Path) -> None:
    """Finish or undo a `publish` that was cut short, without replacing anything."""
    if not ((folder / _REPLACED).is_dir() and (folder / DRAFTS).is_dir()):
        return
    moving = list((folder / DRAFTS).iterdir())
    if any(os.path.lexists(folder.parent / draft.name) for draft in moving):
        moving = list((folder / _REPLACED).iterdir())
    for path in moving:
        if not os.path.lexists(folder.parent / path.name):
            path.rename(folder.parent / path.name)
    # Mark the folder as settled, so that partly deleted files are never restored.
    (folder / _REPLACED).rename(folder / "settled")
