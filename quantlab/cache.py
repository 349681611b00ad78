"""The cache of conversions and search candidates. Entries are named by all that they depend on."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from quantlab.errors import InputError
from quantlab.files import staged, user_path


def cache_root() -> Path:
    chosen = os.environ.get("QUANTLAB_CACHE")
    return user_path(chosen) if chosen else user_cache_path("quantlab")


def fingerprint(*parts: object) -> str:
    """A short name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """The entry `name`. If there is none, `make` writes it at the path that it is given."""
    entry = cache_root() / name
    if entry.exists():
        return entry
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot use the cache at {cache_root()}: {error.strerror}; set QUANTLAB_CACHE to "
            "a folder that you can write to."
        ) from error
    with FileLock(entry.with_name(f"{entry.name}.lock")):
        if not entry.exists():
            with staged(entry) as draft:
                make(draft)
    return entry
