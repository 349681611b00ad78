"""Read the rows of a Hugging Face data set, on the hub or in a folder, or of Python samples."""

import codecs
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

from quantlab.support import progress
from quantlab.support.errors import InputError, first_line, unknown, warn
from quantlab.support.file_formats import BLOCK, read_blocks, read_bytes
from quantlab.support.hub import split_revision
from quantlab.support.quiet import silenced
from quantlab.tasks.data.body import LONG_TEXT
from quantlab.tasks.data.columns import Fields, Row, keyed_rows, with_notation
from quantlab.tasks.data.in_memory import class_names, undecoded
from quantlab.tasks.data.plain import check_plain
from quantlab.tasks.data.records import records_of
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.data.tables import parquet_records

STREAMED_ROWS = 10_000
"""The default of `rows` for a stream, which may have no end."""

_CHUNK = 16
_SPLITS = {"calibration": ("train", "validation"), "evaluation": ("test", "validation")}


@dataclass(frozen=True)
class Split:
    """`records` is a `datasets` data set whose audio and images are left encoded.

    `shards`, if any, have the same rows. They are read instead, as `datasets` holds a whole file.
    """

    source: DataSource
    name: str
    records: Any
    shards: Sequence[Path] = ()

    def rows(self, fields: Fields) -> Iterator[Row]:
        """Read a few rows at a time, so that a stream is never held in memory."""
        given, where = fields.given(self.source), self.source.data
        return with_notation(lambda: keyed_rows(enumerate(self.read(), 1), given, where))

    @property
    def classes(self) -> dict[str, list[str]]:
        """The names of the classes in each column of class numbers."""
        return class_names(self.records.features)

    @property
    def root(self) -> Path:
        """Where the paths in its cells start from."""
        return self.source.path

    def read(self) -> Iterator[Mapping[str, Any]]:
        """The records as they are stored, with every column."""
        source = self.source
        left = source.rows or (STREAMED_ROWS if source.streaming else sys.maxsize)
        features, stored = (
            self.records.features,
            chain.from_iterable(map(parquet_records, self.shards)),
        )
        decoded = (features.decode_example(record) for record in stored)
        stream = decoded if self.shards else iter(self.records)
        while left:
            with _loading(source):
                chunk = list(map(_unpacked, islice(stream, min(left, _CHUNK))))
            if not chunk:
                return
            left -= len(chunk)
            yield from chunk
        with _loading(source):
            is_cut = source.rows is None and next(stream, None) is not None
        if is_cut:
            warn(
                f"only the first {STREAMED_ROWS:,} rows of {source.data} are read; set `rows` to "
                "change that."
            )


class _HeldSplit(Split):
    """`records` are the `Held` samples."""

    def rows(self, fields: Fields) -> Iterator[Row]:
        given = fields.given(self.source)
        return with_notation(lambda: keyed_rows(records_of(self.source), given, self.name, "index"))

    @property
    def classes(self) -> dict[str, list[str]]:
        return dict(self.records.classes)

    @property
    def root(self) -> Path:
        return self.records.root


def open_split(source: DataSource, purpose: Purpose | None) -> Split:
    """Open the split that suits the purpose, or the first one if there is no purpose."""
    if source.kind == "memory":
        return _HeldSplit(source, source.name, source.held)
    purpose = source.split_for or purpose
    with progress.stage(f"Opening {source.data}") if purpose else nullcontext(), _loading(source):
        builder = _builder(source, purpose)
        files = builder.config.data_files  # None for a set that was found in the cache, offline.
        split = _choose_split([*map(str, files or builder.info.splits)], source, purpose)
        if files:  # The builder would fetch every split, whichever it is asked for.
            builder.config.data_files = type(files)({split: files[split]})
        if source.kind == "folder":
            for file in filter(Path.is_file, map(Path, files[split])):
                read_bytes(file, 0)  # It names a pointer as such.
                if builder.name == "text":
                    check_plain(file)
                if builder.name in ("text", "json"):
                    _check_streams(file, builder.name == "json")
        records = _records(builder, split, source)
        for column, feature in undecoded(records.features or {}).items():
            records = records.cast_column(column, feature)
        has_shards = source.kind == "folder" and builder.name == "parquet"
        shards = _plain_shards(files[split], records.features) if has_shards else ()
    name = ":".join(part for part in (source.name, source.config, split) if part)
    return Split(source, name, records, shards)


def _check_streams(file: Path, is_json: bool) -> None:
    """`datasets` holds a whole line in memory, and a whole JSON array."""
    is_array = is_json and read_bytes(file, 4).removeprefix(codecs.BOM_UTF8).startswith(b"[")
    for index, block in enumerate(read_blocks(file)):
        if not is_array and (b"\n" in block or b"\r" in block):
            return
        if index * BLOCK > LONG_TEXT:
            raise InputError(
                f"{file} is one {'array' if is_array else 'line'} of over {LONG_TEXT // 10**6} MB, "
                "which is too much to read from a folder; give the file itself as `data`."
            )


def _plain_shards(files: Sequence[str], features: Any) -> Sequence[Path]:
    """The Parquet files, if their rows need no conversion to be those that `datasets` gives."""
    import datasets
    from pyarrow import ArrowException, parquet

    paths = list(map(Path, files))
    with suppress(ArrowException, OSError):
        own = (datasets.Features.from_arrow_schema(parquet.read_schema(path)) for path in paths)
        if all(found == features for found in own):
            return paths
    return ()


def _records(builder: Any, split: str, source: DataSource) -> Any:
    """Stream the split, unless all of it is needed from the hub, where a copy saves downloads."""
    with suppress(NotImplementedError):  # Tables in a tar archive cannot be streamed.
        stream = builder.as_streaming_dataset(split)
        if source.kind == "folder" or source.streaming or source.rows:
            return stream
        # Loose audio files and archives need torchcodec, unless they are declared undecoded.
        if media := undecoded(features := stream.features or {}):
            features.update(media)
            builder.info.features = builder.config.features = features
    if source.streaming:
        raise InputError(f"the files of {source.data} cannot be streamed; remove `streaming`.")
    builder.download_and_prepare(verification_mode="no_checks")  # The check is for every split.
    return builder.as_dataset(split)


def _builder(source: DataSource, purpose: Purpose | None) -> Any:
    """`datasets` would take one prepared split for the whole set and, offline, one revision for
    another. So each request has a folder of its own in the cache."""
    import datasets

    path, revision = split_revision(source.data)
    if source.kind == "folder":
        path = str(source.path.resolve())
        if (source.path / datasets.config.DATASET_STATE_JSON_FILENAME).exists():
            raise InputError(f"{source.data} was made by `save_to_disk`; save it as Parquet.")
    request = quote(f"{source.split or purpose}@{revision or ''}", safe="@")
    own = Path(datasets.config.HF_DATASETS_CACHE, "quantlab", request)
    try:
        return datasets.load_dataset_builder(
            path, source.config, revision=revision, cache_dir=str(own)
        )
    except (ConnectionError, ValueError):
        # Offline, use a whole set that is already prepared.
        if (
            revision
            or (whole := datasets.load_dataset_builder(path, source.config)).config.data_files
        ):
            raise
        return whole


def _unpacked(record: dict[str, Any]) -> dict[str, Any]:
    """A stream gives only the address of a file in an archive, as `zip://a.wav::b.zip`."""
    from datasets.utils.file_utils import xopen

    for cell in record.values():
        if (
            isinstance(cell, dict)
            and cell.get("bytes", b"") is None
            and "::" in str(cell.get("path"))
        ):
            with xopen(cell["path"], "rb") as file:
                cell.update(bytes=file.read(), path=cell["path"].split("::")[0].split("://")[-1])
    return record


@contextmanager
def _loading(source: DataSource) -> Iterator[None]:
    try:
        with silenced():
            yield
    except InputError:
        raise
    except Exception as error:  # datasets raises many kinds, its HTTP library's included.
        hint = " It is not a local path; check the name and the network." * (source.kind == "hub")
        raise InputError(
            f"cannot load the data set {source.data} ({first_line(error)}).{hint}"
        ) from error


def _choose_split(splits: list[str], source: DataSource, purpose: Purpose | None) -> str:
    if source.split is not None:
        if source.split not in splits:
            raise unknown("split", source.split, splits)
        return source.split
    if purpose is None:
        return splits[0]
    usual = [name for name in _SPLITS[purpose] if name in splits]
    if not usual and len(splits) != 1:
        raise InputError(f"{source.data} has the splits {splits}; set `split` to one of them.")
    return (usual or splits)[0]
