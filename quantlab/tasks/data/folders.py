"""List the files in a folder of data, in the same order on every machine."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from quantlab.support.errors import InputError

AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".caf"),
    # These cannot be decoded. They are listed so that they are reported, not skipped.
    *(".m4a", ".aac", ".wma"),
)
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif"),
    # Pillow may not decode these. They are listed so that they are reported, not skipped.
    *(".heic", ".heif"),
)


def is_hidden(name: str) -> bool:
    # macOS leaves a `._` twin of each file on other file systems, and `__MACOSX` in archives.
    return name.startswith(".") or name == "__MACOSX"


def in_order(files: Iterable[Path]) -> list[Path]:
    """Sort files, with `2.npz` before `10.npz`."""
    return sorted(files, key=lambda f: (_padded(f.parent.as_posix()), _padded(f.name), f))


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    return in_order(file for file in walk(folder) if file.suffix.lower() in suffixes)


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield every file that is not hidden, at any depth. Follow links unless they form a cycle."""
    if (real := folder.resolve()) in above:
        return
    try:
        with os.scandir(folder) as listing:
            entries = [entry for entry in listing if not is_hidden(entry.name)]
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}.") from error
    for entry in entries:
        if entry.is_dir():
            yield from walk(Path(entry.path), above | {real})
        else:
            yield Path(entry.path)


def _padded(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)
