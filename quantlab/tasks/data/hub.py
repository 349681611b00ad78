"""Rows of a Hugging Face data set, on the hub or in a local folder."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

from quantlab.support import progress
from quantlab.support.errors import InputError, first_line, unknown, warn
from quantlab.support.quiet import silenced
from quantlab.tasks.data.columns import Roles, Row, keyed_rows
from quantlab.tasks.data.source import DataSource, Purpose

STREAMED_ROWS = 10_000
"""How many rows are read from a stream, which may have no end, unless `rows` says."""

_CHUNK = 16
_SPLITS = {"calibration": ("train", "validation"), "evaluation": ("test", "validation")}


@dataclass(frozen=True)
class Split:
    """`records` is a `datasets` data set whose audio and images are left encoded."""

    source: DataSource
    name: str
    records: Any

    def rows(self, roles: Roles) -> Iterator[Row]:
        """A few at a time, so that a stream is never in memory."""
        return keyed_rows(enumerate(self._read(), 1), roles.given(self.source), self.source.data)

    @property
    def classes(self) -> dict[str, list[str]]:
        """The names of the classes in each column of class numbers."""
        features = (self.records.features or {}).items()
        return {column: kind.names for column, kind in features if hasattr(kind, "int2str")}

    def _read(self) -> Iterator[Mapping[str, Any]]:
        source = self.source
        left = source.rows or (STREAMED_ROWS if source.streaming else len(self.records))
        stream = iter(self.records)
        while left:
            with _loading(source):
                chunk = list(islice(stream, min(left, _CHUNK)))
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


def open_split(source: DataSource, purpose: Purpose | None) -> Split:
    """With no purpose, any split will do."""
    with progress.stage(f"Opening {source.data}") if purpose else nullcontext(), _loading(source):
        from datasets import load_dataset

        path = str(source.path.resolve()) if source.kind == "folder" else source.data
        splits = load_dataset(path, source.config, streaming=source.streaming)
        split = _choose_split(list(splits), source, purpose)
        records = _encoded(splits[split])
    name = ":".join(part for part in (source.name, source.config, split) if part)
    return Split(source, name, records)


def _encoded(records: Any) -> Any:
    """Decoding audio would need torchcodec."""
    from datasets import Audio, Image

    for column, feature in dict(records.features or {}).items():
        if isinstance(feature, Audio | Image):
            records = records.cast_column(column, type(feature)(decode=False))
    return records


def _as_stored(feature: object, cell: Any) -> Any:
    """In a repository of loose files or archives, `datasets` imports torchcodec just to do this."""
    if isinstance(cell, Mapping):
        return {"bytes": cell.get("bytes"), "path": cell.get("path")}
    return (
        {"bytes": cell, "path": None} if isinstance(cell, bytes) else {"bytes": None, "path": cell}
    )


@contextmanager
def _loading(source: DataSource) -> Iterator[None]:
    from unittest.mock import patch

    try:
        with silenced(), patch("datasets.Audio.encode_example", _as_stored):
            yield
    except InputError:
        raise
    except Exception as error:  # datasets raises many kinds, its HTTP library's included.
        where = (
            ""
            if source.kind == "folder"
            else " It is no path here; check the name and the network."
        )
        raise InputError(
            f"cannot load the data set {source.data} ({first_line(error)}).{where}"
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
