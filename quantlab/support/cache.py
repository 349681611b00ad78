"""Cache conversions and fitted codes, each under a hash of its inputs.

A name is `KIND/KEY...`. The names of one kind and key form a group, which is evicted as a whole.
Each process lists the groups that it uses in a lease, a file that it keeps locked. One file serves
all its groups, because a lock for each would exceed the limit on open files in a long sweep.

Beside each entry lies its seal. That is empty while the entry is being made, and then holds a hash
of its files. It also tells quantlab's entries from whatever else the folder holds.
"""

import fcntl
import hashlib
import json
import os
import re
import secrets
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO
from zipfile import BadZipFile

from filelock import BaseFileLock, FileLock
from platformdirs import user_cache_path

from quantlab.support.errors import InputError, first_line, warn, writing
from quantlab.support.files import staged, user_path
from quantlab.support.scratch import clear_abandoned, discard, try_lock

DEFAULT_GIGABYTES = 20
KINDS = (
    "conversions",
    "candidates",
    "steps",
    "gradients",
    "activations",
    "sensitivity",
    "transcripts",
    "checks",
    "texts",
    "progress",
)

_KEY = re.compile(r"[0-9a-f]{24}")
_SEAL, _LOCK = ".quantlab", ".lock"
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
    """The cache is measured when the bytes that this process has `added` reach `next_check`."""

    file: BinaryIO | None
    groups: set[str] = field(default_factory=set)
    added: int = 0
    next_check: float = 0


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
    """Return the entry's path. If the entry is missing or damaged, first call `make` with a path
    to write."""
    entry, root, limit = entry_path(name), cache_root(), size_limit()
    if is_cached(name):
        return entry
    kind, seal = name.partition("/")[0], Path(f"{entry}{_SEAL}")
    with _using(root):
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{entry}{_LOCK}").acquire()
    with lock:
        if not is_cached(name):
            # An empty seal is left by a run that was stopped, which is no damage.
            if _size(seal) if seal.exists() else entry.exists():
                warn(
                    f"an entry of the cache in {root / kind} is damaged, or has no checksum as an "
                    "earlier quantlab wrote it, so it is made again."
                )
            with _using(root):
                seal.write_bytes(b"")
                discard(entry)
            with staged(entry, within=root / kind) as draft:
                make(draft)
            with _using(root):
                seal.write_bytes(_checksum(name, entry))
    lease = _leases[root]
    lease.added += _size(entry)
    # Measuring walks the whole cache, which is too slow to do for each small entry. Once a run's
    # own entries pass the limit, it has little left to evict, so it measures ever more seldom.
    if lease.added >= lease.next_check:
        lease.next_check = lease.added + max(limit / 100, 1e6, (lease.added - limit) / 2)
        trim(limit)
    return entry


def forget(name: str) -> None:
    """Remove an entry of a group's folder, and the folder if that empties it."""
    entry = entry_path(name)
    with _using(cache_root()):
        for suffix in ("", _LOCK, _SEAL):
            discard(Path(f"{entry}{suffix}"))
    with suppress(OSError):
        entry.parent.rmdir()


def is_cached(name: str) -> bool:
    """Whether the entry is there, with exactly the content that it was made with."""
    entry = entry_path(name)
    try:
        return Path(f"{entry}{_SEAL}").read_bytes() == _checksum(name, entry)
    except OSError:
        return False


def _checksum(name: str, entry: Path) -> bytes:
    """Leaves out hidden files, which Finder adds to any folder that it shows."""
    files = [p for p in entry.rglob("[!.]*") if not p.is_dir()] if entry.is_dir() else [entry]
    return fingerprint(name, {str(f.relative_to(entry)): file_digest(f) for f in files}).encode()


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
    """Give the remedy if an entry that was sound when it was checked now cannot be read."""
    try:
        yield entry
    except (ValueError, KeyError, EOFError, BadZipFile, FileNotFoundError) as error:
        raise InputError(
            f"the cache entry {entry} is damaged ({first_line(error).partition('. ')[0]}). Run "
            "the command again; if that does not help, run `quantlab cache clear`."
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
        paths: dict[str, list[Path]] = defaultdict(list)
        for path in _own_files(root / kind):
            paths[path.name.partition(".")[0]].append(path)
        keys = {path.name.partition(".")[0] for path in (root / kind).glob("*")}
        for key in filter(_KEY.fullmatch, keys):
            if own := paths[key] or _own_files(root / kind / key):
                size = sum(_size(path) for path in own if path.suffix != _SEAL)
                used = max(map(_time, [*own, root / kind / key]))
                found.append(Group(kind, tuple(own), size, used, f"{kind}/{key}" in in_use))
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
                if (folder := group.paths[0].parent).name != group.kind:
                    with suppress(OSError):
                        folder.rmdir()
                total -= group.bytes
                evicted.append(group)
    return evicted


def _own_files(folder: Path) -> list[Path]:
    """The entries that quantlab made in a folder, each followed by its lock and its seal.

    An entry of an earlier quantlab has no seal, and is known by its empty lock.
    """
    files = set(folder.glob("*"))
    locks = {file for file in files if file.suffix == _LOCK and not _size(file)}
    marks = locks | {file for file in files if file.suffix == _SEAL}
    stems = sorted({mark.stem for mark in marks})
    own = (folder / f"{stem}{suffix}" for stem in stems for suffix in ("", _LOCK, _SEAL))
    return [path for path in own if path in files]


def _size(path: Path) -> int:
    """Of a file or folder. Another process may remove it meanwhile."""
    try:
        status = path.lstat()
        return sum(map(_size, path.iterdir())) if stat.S_ISDIR(status.st_mode) else status.st_size
    except FileNotFoundError:
        return 0


def _time(path: Path) -> float:
    try:
        return path.lstat().st_mtime
    except FileNotFoundError:
        return 0.0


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
