"""Weight files: a header, then for each blob a record and its data, each aligned to 64 bytes."""

import mmap
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from quantlab.mil.dtypes import DType
from quantlab.support.errors import InputError
from quantlab.support.text_file import is_lfs_pointer

ALIGNMENT = 64
MODEL_PATH = "@model_path/"
WEIGHT_FILE = f"{MODEL_PATH}weights/weight.bin"

_SNAPSHOTS = [f"{kind}--*/snapshots" for kind in ("models", "datasets", "spaces")]
_VERSION = 2
_SENTINEL = 0xDEADBEEF
_HEADER = struct.Struct("<II56x")  # blob count, version
_RECORD = struct.Struct("<IIQQQ32x")  # sentinel, dtype, byte size, data offset, padding bits


def footprint(byte_count: int) -> int:
    """The most that a blob of this size adds to a weight file."""
    return _RECORD.size + _aligned(byte_count)


def _aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


def inside(root: Path, relative: str) -> Path:
    """The file that `relative` names under `root`. A path or link that leads out is refused,
    except a link that the Hugging Face cache made, which is returned unresolved."""
    try:
        given = root / relative
        path, place = given.resolve(), given.parent.resolve() / given.name
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{root} refers to {relative!r}, which is not a usable path.") from error
    if path.is_relative_to(root.resolve()):
        return path
    if place.is_relative_to(root.resolve()) and _is_cache_link(place):
        return place
    raise InputError(
        f"'{relative}' leads outside {root}. A model must hold its own files; if they are links "
        "that you trust, copy the model with `cp -RL`."
    )


def _is_cache_link(link: Path) -> bool:
    """Whether a file of a hub repository's snapshot is a link into that repository's `blobs`.

    The blob may itself be a link, into the store that the cache's repositories share.
    """
    snapshots = (p for p in link.parents if any(map(p.match, _SNAPSHOTS)))
    if (folder := next(snapshots, None)) is None or not link.is_symlink():
        return False
    blob, own, shared = link.parent / link.readlink(), *(p / "blobs" for p in folder.parents[:2])
    holder = blob.resolve().parent
    return blob.parent.resolve() == own and (holder == own or holder.parent == shared)


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if is_lfs_pointer(start):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`.")


def read_fetched(path: Path) -> bytes:
    data = path.read_bytes()
    refuse_lfs_pointer(path, data)
    return data


def is_fetched(path: Path) -> bool:
    """Whether a weight file is there, and is neither empty nor a Git LFS pointer."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file:
        return not is_lfs_pointer(file.read(_HEADER.size))


class BlobFile:
    """One weight file, memory-mapped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise InputError(f"the weight file {path} is missing; copy the whole model again.")
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
            refuse_lfs_pointer(path, header)
            if len(header) < _HEADER.size:
                raise self._cut_off(_HEADER.size, len(header))
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.size = len(self._data)
        self.count, version = _HEADER.unpack(header)
        if version != _VERSION:
            raise InputError(f"{path} is not a Core ML weight file: its version is {version}.")

    def raw(self, offset: int, dtype: DType, count: int) -> np.ndarray:
        """The bytes of the blob whose record is at `offset`, checked against its declared type."""
        code, size, start, _ = self.record(offset)
        if code != dtype.blob or size != dtype.byte_count(count):
            raise InputError(
                f"the blob at offset {offset} of {self.path} does not hold {count} {dtype.name} "
                "values, as the program says; the weights may belong to another model."
            )
        return np.frombuffer(self._data, np.uint8, size, start)

    def record(self, offset: int) -> tuple[int, int, int, int]:
        """A blob's dtype code, byte size, data offset and padding bits (junk before iOS 18)."""
        if offset + _RECORD.size > self.size:
            raise self._cut_off(offset + _RECORD.size, self.size)
        sentinel, code, size, start, padding = _RECORD.unpack_from(self._data, offset)
        if sentinel != _SENTINEL:
            raise InputError(
                f"{self.path} has no blob at offset {offset}; it is damaged or belongs to "
                "another model."
            )
        if start + size > self.size:
            raise self._cut_off(start + size, self.size)
        return code, size, start, padding

    def _cut_off(self, needed: int, size: int) -> InputError:
        return InputError(
            f"{self.path} is cut off, or a blob lies outside it: it has {size:,} bytes and the "
            f"program needs {needed:,}. Copy or download the model again."
        )


class BlobStore:
    """The weight files of one model, opened on first use. `root` stands for `@model_path`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files: dict[str, BlobFile] = {}

    def file(self, name: str) -> BlobFile:
        if name not in self.files:
            self.files[name] = BlobFile(self.path(name))
        return self.files[name]

    def path(self, name: str) -> Path:
        if not name.startswith(MODEL_PATH):
            raise InputError(
                f"the weight file '{name}' lies outside the model: its path must start with "
                f"{MODEL_PATH}."
            )
        return inside(self.root, name.removeprefix(MODEL_PATH))


class BlobWriter:
    """Appends blobs to an open file. `finish` completes the header."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.count = 0
        file.write(_HEADER.pack(0, _VERSION))

    def append(self, stream: np.ndarray, dtype: DType, count: int) -> int:
        """Write the packed bytes of `count` elements, and return the offset of their record."""
        end = self._file.tell()
        offset = _aligned(end)
        padding_bits = stream.size * 8 - count * dtype.bits
        record = _RECORD.pack(_SENTINEL, dtype.blob, stream.size, offset + ALIGNMENT, padding_bits)
        self._file.write(bytes(offset - end) + record)
        self._file.write(stream.data)
        self.count += 1
        return offset

    def finish(self) -> None:
        self._file.seek(0)
        self._file.write(_HEADER.pack(self.count, _VERSION))
