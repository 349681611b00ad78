"""Recognize a file by its first bytes, whatever its name, and undo its compression."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from quantlab.support.errors import InputError, first_line

OPENING_BYTES = 512
BLOCK = 2**20
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4")


def _arrow_stream(codec: str, file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, codec)


_COMPRESSIONS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd": partial(_arrow_stream, "zstd"),
    rb"\x04\x22\x4d\x18": partial(_arrow_stream, "lz4"),
}
_POINTERS = {
    rb"(\xef\xbb\xbf)?version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    rb"[./]*(git/)?annex/objects/": "a git-annex pointer; run `git annex get`",
}
_EXPORT = "save its content as plain text or CSV"
_NOT_TEXT = {
    rb"\s*%PDF-\d": f"a PDF file; {_EXPORT}",
    rb"%!PS": f"a PostScript file; {_EXPORT}",
    rb"(\xef\xbb\xbf)?\s*\{\\rtf": f"in Rich Text Format (RTF); {_EXPORT}",
    rb"\xd0\xcf\x11\xe0|PK\x03\x04.{26,}(\[Content_Types\]|_rels/|docProps/|word/|xl/|mimetype)": (
        f"an office document, such as Word's or Excel's, or an e-book; {_EXPORT}"
    ),
    rb"PK(\x03\x04|\x05\x06)": "a zip archive; unpack it, and give a file from it",
    rb".{257}ustar(\0|  \0)": "a tar archive; unpack it, and give a file from it",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive; unpack it, and give a file from it",
    b"|".join([*_COMPRESSIONS, rb"\x1f\x9d"]): "compressed twice, or with `compress`; unpack it",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.{,8}[\0\x80-\xff]|II\*\0|MM\0\*|RIFF.{4}WEBP|BM.{4}\0{4}"
    rb"|P[1-6]\n(#[^\n]*\n)*\d+ \d+\n": "an image; give a file of text",
    rb"RIFF.{4}(WAVE|AVI )|fLaC[\0\x80]|OggS\0|ID3[\x02-\x04]|\0.{3}ftyp": (
        "audio, video or a photograph; give a file of text"
    ),
    rb"PAR1\x15": "a Parquet table; give a file of text",
    rb"ARROW1\0|\xff{4}": "an Arrow table; save it as Parquet",
    rb"SQLite format 3\0": "an SQLite database; export its table as CSV",
    rb"\x93NUMPY|\x89HDF|\x80[\x02-\x05]": "a NumPy, HDF5 or pickle file; give a file of text",
}


def _look_up(table: dict[bytes, Any], opening: bytes) -> Any:
    return next((v for pattern, v in table.items() if re.match(pattern, opening, re.DOTALL)), None)


def read_blocks(path: Path, size: int = BLOCK) -> Iterator[bytes]:
    """A file's bytes after decompression, `size` at a time. A pointer is refused."""
    try:
        with path.open("rb") as file:
            opening = file.peek(OPENING_BYTES)
            if pointer := _look_up(_POINTERS, opening):
                raise InputError(f"{path} is not the file itself, but {pointer}.")
            if (unpack := _look_up(_COMPRESSIONS, opening)) is None:
                yield from iter(partial(file.read, size), b"")
                return
            try:
                yield from iter(partial(unpack(file).read, size), b"")
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise InputError(
                    f"{path} is compressed, but damaged or cut short ({first_line(error)}); get "
                    "it again."
                ) from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error


def read_bytes(path: Path, count: int) -> bytes:
    """The first `count` bytes that `read_blocks` gives."""
    return next(read_blocks(path, count), b"")


def read_stored(path: Path, start: int, count: int) -> bytes:
    """Some of a file's bytes as they are stored, with no decompression."""
    try:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(count)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error


def is_compressed(opening: bytes) -> bool:
    return _look_up(_COMPRESSIONS, opening) is not None


def refuse_other_formats(path: Path, opening: bytes) -> None:
    """Raise if a file that starts so is in a format that is known not to be plain text."""
    if found := _look_up(_NOT_TEXT, opening[:OPENING_BYTES]):
        raise InputError(f"{path} is not UTF-8 text, but {found}.")


def inner_suffix(path: Path) -> str:
    """`.jsonl` for both `a.JSONL` and `a.jsonl.gz`."""
    is_packed = path.suffix.lower() in COMPRESSED_SUFFIXES
    return (Path(path.stem) if is_packed else path).suffix.lower()
