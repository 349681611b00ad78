"""Cache conversions and fitted codes, each under a hash of its inputs.

A name is `KIND/KEY...`. The names of one kind and key form a group, which is evicted as a whole.
Each process lists the groups that it uses in a lease, a file that it keeps locked. One file serves
all its groups, because a lock for each would exceed the limit on open files in a long sweep.
"""

import fcntl
import hashlib
import json
import math
import os
import re
import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO
from zipfile import BadZipFile

from filelock import BaseFileLock, FileLock
from platformdirs import user_cache_path

from quantlab.support.errors import InputError, first_line, writing
from quantlab.support.files import staged, user_path
from quantlab.support.scratch import clear_abandoned, discard, try_lock

DEFAULT_GIGABYTES = 20
KINDS = ("conversions", "candidates", "steps", "gradients", "sensitivity", "transcripts")
"""Eviction removes only files that are in these folders and are named by a key."""

_GROUP = re.compile(r"([0-9a-f]{24})(\.(mlpackage|npy|npz|json))?(\.lock)?")
_LEASES = "leases"
_LEASE = re.compile(r"[0-9a-f]{16}\.lease")


@dataclass(frozen=True)
class Group:
    kind: str
    paths: tuple[Path, ...]
    bytes: int
    last_used: float
    is_in_use: bool


@dataclass
class _Lease:
    """`unchecked` counts the bytes added since the cache was last measured."""

    file: BinaryIO | None
    groups: set[str] = field(default_factory=set)
    unchecked: float = math.inf


_leases: dict[Path, _Lease] = {}
_sessions: list[object] = []


def cache_root() -> Path:
    chosen = os.environ.get("QUANTLAB_CACHE")
    return user_path(chosen) if chosen else user_cache_path("quantlab")


def size_limit() -> float:
    """Return the limit in bytes."""
    given = os.environ.get("QUANTLAB_CACHE_GB") or DEFAULT_GIGABYTES
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e9
    raise InputError(f"QUANTLAB_CACHE_GB is '{given}'; give a number of gigabytes, such as 20.")


def fingerprint(*parts: object) -> str:
    """Hash JSON-like values to a short name."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """Return the entry's path. If the entry is missing, first call `make` with a path to write."""
    entry, root, limit = entry_path(name), cache_root(), size_limit()
    if entry.exists():
        return entry
    with _using(root):
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(entry.with_name(f"{entry.name}.lock")).acquire()
    with lock:
        if not entry.exists():
            with staged(entry, within=root / name.partition("/")[0]) as draft:
                make(draft)
    lease = _leases[root]
    lease.unchecked += _measure(entry)[0]
    # Measuring walks the whole cache, which is too slow to do for each small entry.
    if lease.unchecked > max(limit / 100, 1e6):
        lease.unchecked = 0
        trim(limit)
    return entry


def cache_lock(name: str) -> BaseFileLock:
    """Return a lock that a study's workers share. It is released if its holder is killed."""
    return FileLock(cache_root() / "studies" / f"{name}.lock")


def entry_path(name: str) -> Path:
    """Return an entry's path, and protect it from eviction until this process's session ends."""
    root = cache_root()
    kind, first, *_ = name.split("/")
    group = f"{kind}/{first.partition('.')[0]}"
    if root in _leases and group in _leases[root].groups:
        return root / name
    if root.is_dir() and not os.access(root, os.W_OK):
        _leases.setdefault(root, _Lease(None)).groups.add(group)
        return root / name
    with _locked(root):
        if root not in _leases:
            _leases[root] = _Lease(_new_lease(root))
        if file := _leases[root].file:
            file.write(f"{group}\n".encode())
        _leases[root].groups.add(group)
        with suppress(OSError):
            os.utime(root / kind / first)
    return root / name


@contextmanager
def reading(entry: Path) -> Iterator[Path]:
    """Turn a failure to read an entry into a message with the remedy."""
    try:
        yield entry
    except (ValueError, KeyError, EOFError, BadZipFile, FileNotFoundError) as error:
        raise InputError(
            f"the cache entry {entry} is damaged ({first_line(error).partition('. ')[0]}). Delete "
            "it or run `quantlab cache clear`, and it will be made again."
        ) from error


@contextmanager
def session() -> Iterator[None]:
    """Mark a run. When the outermost one ends, release its entries and apply the size limit."""
    _sessions.append(None)
    try:
        yield
    finally:
        _sessions.pop()
        if not _sessions:
            ended = {root: _leases.pop(root).file for root in list(_leases)}
            for file in filter(None, ended.values()):
                file.close()
            with suppress(OSError, InputError):
                if ended.get(cache_root()):
                    trim(size_limit())


def contents() -> list[Group]:
    """List the groups, least recently used first."""
    root = cache_root()
    in_use, found = _groups_in_use(root), []
    for kind in KINDS:
        paths: dict[str, list[Path]] = {}
        for path in (root / kind).glob("*"):
            if match := _GROUP.fullmatch(path.name):
                paths.setdefault(match[1], []).append(path)
        for key, own in paths.items():
            sizes, times = zip(*map(_measure, own), strict=True)
            found.append(Group(kind, tuple(own), sum(sizes), max(times), f"{kind}/{key}" in in_use))
    return sorted(found, key=lambda group: group.last_used)


def trim(limit: float) -> list[Group]:
    """Evict groups that are not in use until the rest take at most `limit` bytes, and return them.
    A limit of 0 also evicts empty groups."""
    root = cache_root()
    if not any((root / name).is_dir() for name in (*KINDS, _LEASES)):
        return []
    with _locked(root):
        for kind in KINDS:
            clear_abandoned(root / kind)
        for lease in _lease_files(root):
            if not _is_live(lease):
                lease.unlink(missing_ok=True)
        groups, evicted = contents(), []
        total = sum(group.bytes for group in groups)
        for group in groups:
            if (total > limit or not limit) and not group.is_in_use:
                for path in group.paths:
                    discard(path)
                total -= group.bytes
                evicted.append(group)
    return evicted


def _measure(path: Path) -> tuple[int, float]:
    """Return the size and modification time of a file or folder."""
    try:
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            return sum(_measure(inner)[0] for inner in path.iterdir()), status.st_mtime
    except FileNotFoundError:
        return 0, 0.0
    return status.st_size, status.st_mtime


@contextmanager
def _using(root: Path) -> Iterator[None]:
    with writing(f"the cache at {root}"):
        try:
            yield
        except OSError as error:
            raise InputError(
                f"cannot use the cache at {root}: {error.strerror}; set QUANTLAB_CACHE to "
                "a folder that you can write to."
            ) from error


@contextmanager
def _locked(root: Path) -> Iterator[None]:
    """Stop one process from evicting a group while another leases it."""
    with _using(root):
        (root / _LEASES).mkdir(parents=True, exist_ok=True)
        with FileLock(root / _LEASES / "leases.lock"):
            yield


def _new_lease(root: Path) -> BinaryIO:
    file = (root / _LEASES / f"{secrets.token_hex(8)}.lease").open("ab", buffering=0)
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def _lease_files(root: Path) -> list[Path]:
    return [path for path in (root / _LEASES).glob("*") if _LEASE.fullmatch(path.name)]


def _is_live(lease: Path) -> bool:
    with lease.open("rb") as file:
        return not try_lock(file, fcntl.LOCK_SH)


def _groups_in_use(root: Path) -> set[str]:
    groups: set[str] = set()
    for lease in _lease_files(root):
        with suppress(FileNotFoundError):
            groups.update(lease.read_text().split() if _is_live(lease) else ())
    return groups
