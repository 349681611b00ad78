"""Read the rows of a Hugging Face data set, on the hub or in a local folder."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

from quantlab.support import progress
from quantlab.support.errors import InputError, first_line, unknown, warn
from quantlab.support.quiet import silenced
from quantlab.tasks.data.columns import Fields, Row, keyed_rows
from quantlab.tasks.data.source import DataSource, Purpose

STREAMED_ROWS = 10_000
"""The default of `rows` for a stream, which may have no end."""

_CHUNK = 16
_SPLITS = {"calibration": ("train", "validation"), "evaluation": ("test", "validation")}


@dataclass(frozen=True)
class Split:
    """`records` is a `datasets` data set whose audio and images are left encoded."""

    source: DataSource
    name: str
    records: Any

    def rows(self, fields: Fields) -> Iterator[Row]:
        """Read a few rows at a time, so that a stream is never held in memory."""
        return keyed_rows(enumerate(self._read(), 1), fields.given(self.source), self.source.data)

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
    """Open the split that suits the purpose, or the first one if there is no purpose."""
    with progress.stage(f"Opening {source.data}") if purpose else nullcontext(), _loading(source):
        splits = _load(source)
        split = _choose_split(list(splits), source, purpose)
        records = splits[split]
        for column, feature in _undecoded(records.features or {}).items():
            records = records.cast_column(column, feature)
    name = ":".join(part for part in (source.name, source.config, split) if part)
    return Split(source, name, records)


def _load(source: DataSource) -> Any:
    import datasets

    path = str(source.path.resolve()) if source.kind == "folder" else source.data
    try:
        return datasets.load_dataset(path, source.config, streaming=source.streaming)
    except datasets.exceptions.DatasetGenerationError as error:
        if not isinstance(error.__cause__, ImportError):
            raise
    # Loose audio files and archives need torchcodec, unless their columns are declared undecoded.
    builder = datasets.load_dataset_builder(path, source.config)
    features = next(iter(builder.as_streaming_dataset().values())).features
    features.update(_undecoded(features))
    builder.info.features = builder.config.features = features
    builder.download_and_prepare()
    return builder.as_dataset()


def _undecoded(features: Mapping[str, Any]) -> dict[str, Any]:
    """Return a type for each audio or image column that passes on its paths and bytes."""
    import datasets

    class Audio(datasets.Audio):
        def encode_example(self, value: Any) -> Any:
            """The base class imports torchcodec here, even for a cell that is already encoded."""
            if not isinstance(value, Mapping):
                value = {"bytes" if isinstance(value, bytes) else "path": value}
            return {"bytes": value.get("bytes"), "path": value.get("path")}

    return {
        column: (Audio if isinstance(kind, datasets.Audio) else datasets.Image)(decode=False)
        for column, kind in features.items()
        if isinstance(kind, datasets.Audio | datasets.Image)
    }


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
