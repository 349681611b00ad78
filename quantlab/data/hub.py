"""Rows of a Hugging Face data set, on the hub or in a local folder."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from quantlab import progress
from quantlab.data.source import DataSource, Purpose
from quantlab.errors import InputError, first_line, unknown, warn
from quantlab.quiet import silenced

STREAMED_ROWS = 10_000
"""How many rows are read from a stream, which may have no end, unless `rows` says."""

_SPLITS = {"calibration": ("train", "validation"), "evaluation": ("test", "validation")}


def read_rows(source: DataSource, purpose: Purpose) -> tuple[str, list[Mapping[str, Any]]]:
    """The split that was read, and its rows."""
    limit = source.rows or (STREAMED_ROWS if source.streaming else None)
    try:
        with progress.stage(f"Reading {source.data}"), silenced():
            from datasets import load_dataset

            path = str(source.path) if source.kind == "folder" else source.data
            splits = load_dataset(path, source.config, streaming=source.streaming)
            split = _choose_split(list(splits), source, purpose)
            stream: Iterator[Mapping[str, Any]] = iter(splits[split])
            rows = list(islice(stream, limit))
            is_cut = source.rows is None and next(stream, None) is not None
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
    if is_cut:
        warn(f"only the first {limit:,} rows of {source.data} are read; set `rows` to change that.")
    return split, rows


def _choose_split(splits: list[str], source: DataSource, purpose: Purpose) -> str:
    if source.split is not None:
        if source.split not in splits:
            raise unknown("split", source.split, splits)
        return source.split
    usual = [name for name in _SPLITS[purpose] if name in splits]
    if not usual and len(splits) != 1:
        raise InputError(f"{source.data} has the splits {splits}; set `split` to one of them.")
    return (usual or splits)[0]
