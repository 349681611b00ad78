"""Encoded audio and images, which stay on disk until they are needed."""

import io
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, TypeVar
from unicodedata import normalize

from quantlab.support import progress
from quantlab.support.errors import InputError, first_line
from quantlab.support.files import user_path
from quantlab.support.text_file import is_lfs_pointer
from quantlab.tasks.data.columns import Fields, Row, option_for
from quantlab.tasks.data.folders import files_under, walk
from quantlab.tasks.data.hub import open_split
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.data.tables import is_table, read_table

Entry = TypeVar("Entry")
Item = TypeVar("Item")
Finder = Callable[[Path, str], Path | None]

_FAULTS_SHOWN = 20
_METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
_SPLIT_FOLDERS = ("train", "val", "valid", "validation", "dev", "test")
_SHARD_SUFFIXES = (".parquet", ".arrow")


class MediaError(InputError):
    """One file cannot be used. The message is a clause that names it."""


@dataclass(frozen=True)
class Media:
    """`name` goes into results, and `where` into messages."""

    name: str
    where: str
    stream: Callable[[], IO[bytes]]

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            stream = self.stream()
        except FileNotFoundError as error:
            raise MediaError(f"{self.where} does not exist") from error
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or first_line(error)
            raise MediaError(f"{self.where} cannot be read ({reason})") from error
        with stream:
            if not (opening := stream.read(64)):
                raise MediaError(f"{self.where} is empty")
            if is_lfs_pointer(opening):
                raise MediaError(f"{self.where} is a Git LFS pointer (run `git lfs pull`)")
            stream.seek(0)
            yield stream


class Listing:
    """The rows of a manifest or a repository. Bytes that come inside them are kept in a temporary
    file for as long as any is in use. `classes` names the numbers in each column of classes."""

    def __init__(
        self, name: str, rows: Iterator[Row], root: Path, classes: Mapping[str, Sequence[str]]
    ) -> None:
        self.name, self.rows, self.root, self.classes = name, rows, root, classes
        self.column: str | None = None

    def media(self, row: Row, field: str, find: Finder | None = None) -> Media:
        """A cell holds a path, bytes, or both as `datasets` stores them."""
        cell, self.column = row.cells[field], row.columns.get(field)
        if isinstance(cell, Mapping):
            path, content = cell.get("path"), cell.get("bytes")
        else:
            path, content = (None, cell) if isinstance(cell, bytes) else (cell, None)
        if isinstance(content, bytes):
            name = Path(path).name if path else row.where.rpartition(", ")[2]
            return Media(name, f"{row.where} ({name})" if path else row.where, self._keep(content))
        if not isinstance(path, str) or not path.strip():
            raise MediaError(f"{row.where} has no {field} file (check {option_for(field)})")
        if "://" in path:
            return Media(Path(path).name, f"{path} ({row.where})", self._keep(_fetch(path, row)))
        files = [self.root / user_path(name) for name in spellings(path.strip())]
        # Unlike Path.exists, this takes an overlong name.
        file = next(filter(os.path.exists, files), files[0])
        media = from_file((find and find(self.root, path.strip())) or file, self.root)
        return Media(media.name, f"{media.where} ({row.where})", media.stream)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _keep(self, content: bytes) -> Callable[[], IO[bytes]]:
        try:
            offset = self._file.tell()
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot keep the data in a temporary file ({error.strerror}); set `rows` to "
                "read less, or TMPDIR to a larger disk."
            ) from error
        size = len(content)
        return lambda: io.BytesIO(os.pread(self._file.fileno(), size, offset))


def is_repository(source: DataSource) -> bool:
    """Whether `open_split` reads it: it is on the hub, in memory, or a folder of shards."""
    if source.kind != "folder":
        return source.kind in ("hub", "memory")
    if source.split is not None or source.config is not None or source.streaming:
        return True
    return any(file.suffix.lower() in _SHARD_SUFFIXES for file in walk(source.path))


def find_manifest(source: DataSource) -> Path | None:
    """Find the table that lists a source's files."""
    if source.kind == "file":
        return source.path if is_table(source.path) else None
    if source.kind != "folder" or source.split or source.config or source.streaming:
        return None
    return next((source.path / name for name in _METADATA if (source.path / name).is_file()), None)


def open_listing(source: DataSource, purpose: Purpose, fields: Fields) -> Listing | None:
    """None if the source is plain files."""
    if manifest := find_manifest(source):
        return Listing(source.name, read_table(source, fields, manifest), manifest.parent, {})
    if is_repository(source):
        split = open_split(source, purpose)
        return Listing(split.name, split.rows(fields), split.root, split.classes)
    return None


def listed_files(source: DataSource, suffixes: Sequence[str]) -> tuple[list[Path], Path]:
    """The files of a source that has no table, and the folder that their names start from."""
    source.refuse_options("split", "config", "streaming", "column", "columns")
    if source.kind == "file":
        return [source.path], source.path.parent
    # Reading several splits as one would score the calibration samples.
    splits = [name for name in _SPLIT_FOLDERS if (source.path / name).is_dir()]
    if len(splits) > 1:
        raise InputError(
            f"the data {source.data} holds the splits {', '.join(splits)}; give one of them, "
            f"such as {source.path / splits[-1]}."
        )
    return files_under(source.path, suffixes), source.path


def from_file(file: Path, root: Path) -> Media:
    name = file.relative_to(root).as_posix() if file.is_relative_to(root) else file.name
    absolute = file.absolute()
    return Media(name, str(file), lambda: absolute.open("rb"))


def spellings(path: str) -> list[str]:
    """List a path as written, with forward slashes, and in both Unicode normal forms."""
    turned = path.replace("\\", "/")
    return list(dict.fromkeys([path, turned, normalize("NFC", turned), normalize("NFD", turned)]))


def checked(
    source: DataSource, entries: Iterable[Entry], check: Callable[[Entry], Item], kind: str
) -> list[Item]:
    """Apply `check` to each entry, and raise one error that lists all those that fail."""
    items, faults = [], []
    total = len(entries) if isinstance(entries, Sequence) else None
    with progress.stage(f"Checking {source.name}", total) as advance:
        for entry in entries:
            try:
                items.append(check(entry))
            except MediaError as error:
                faults.append(str(error))
            advance()
        if faults:
            listing = "".join(f"\n  {fault}" for fault in faults[:_FAULTS_SHOWN])
            if len(faults) > _FAULTS_SHOWN:
                listing += f"\n  and {len(faults) - _FAULTS_SHOWN} more"
            raise InputError(
                f"{len(faults)} of the {len(faults) + len(items)} {kind} in {source.data} cannot "
                f"be used; repair or remove each:{listing}"
            )
    if not items:
        raise InputError(f"the data {source.data} holds no {kind}.")
    return items


def _fetch(address: str, row: Row) -> bytes:
    """Download a file that a streamed repository names by its address on the hub."""
    if not address.startswith("hf://"):
        raise MediaError(f"{address} ({row.where}) is not a local file (download it first)")
    from huggingface_hub import HfFileSystem

    try:
        return HfFileSystem().read_bytes(address)
    except Exception as error:  # Its HTTP library's, among others.
        raise MediaError(f"{address} cannot be read ({first_line(error)})") from error
