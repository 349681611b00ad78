"""One string of text from any source."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from ruamel.yaml import YAML

from quantlab.data.hub import read_rows
from quantlab.data.source import DataSource, Purpose
from quantlab.data.tables import column_of, read_csv, read_json_lines, read_parquet
from quantlab.errors import InputError
from quantlab.files import read_text_file, user_path
from quantlab.shipped import shipped

ROW_SEPARATOR = "\n\n"
"""What joins rows. Published WikiText perplexities use the same."""

_TABLE_READERS = {
    ".csv": read_csv,
    ".tsv": read_csv,
    ".json": read_json_lines,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".parquet": read_parquet,
}


@dataclass(frozen=True)
class Text:
    name: str
    content: str


def read_text(source: DataSource, purpose: Purpose) -> Text:
    if source.kind == "named":
        source.refuse_options("split", "config", "column", "streaming", "rows")
        text = Text(source.data, _read_named(source.data, purpose))
    elif source.kind == "file":
        text = Text(source.path.name, _read_file(source))
    else:
        split, rows = read_rows(source, purpose)
        owner = source.path.resolve().name if source.kind == "folder" else source.data
        name = ":".join(part for part in (owner, source.config, split) if part)
        text = Text(name, _join(column_of(enumerate(rows, 1), source.column, source.data)))
    if not text.content.strip():
        raise InputError(f"the data {source.data} holds no text.")
    return text


def _join(rows: Iterable[str]) -> str:
    return ROW_SEPARATOR.join(rows)


def _read_file(source: DataSource) -> str:
    source.refuse_options("split", "config", "streaming")
    reader = _TABLE_READERS.get(source.path.suffix.lower())
    if reader is not None:
        return _join(islice(reader(source.path, source.column), source.rows))
    source.refuse_options("column", "rows")
    return read_text_file(source.path)


def _read_named(name: str, purpose: Purpose) -> str:
    definition = YAML(typ="safe").load(shipped("evals")[name])
    if "pydoc_half" in definition:
        return _pydoc_halves()[definition["pydoc_half"]]
    root = os.environ.get("QUANTLAB_DATA")
    if root and (file := user_path(root) / definition["local"]).is_file():
        # The hub's rows are the file's lines with their newline, and empty for blank lines.
        lines = read_text_file(file).removesuffix("\n").split("\n")
        return _join(f"{line}\n" if line.strip() else "" for line in lines)
    try:
        return read_text(DataSource(**definition["hub"]), purpose).content
    except InputError as error:
        raise InputError(
            f"{error} To do without the hub, set QUANTLAB_DATA to a folder that holds "
            f"{definition['local']}."
        ) from error


def _pydoc_halves() -> tuple[str, str]:
    """Python's reference topics, each put in whichever half is the shorter so far.

    Many topics quote others whole, so a paragraph is kept only where it first appears. Short
    topics go first, which leaves their text with them and not with the chapters that quote them.
    """
    from pydoc_data.topics import topics

    halves, seen = ["", ""], set()
    for _, topic in sorted(topics.items(), key=lambda item: (len(item[1]), item[0])):
        shorter = int(len(halves[1]) < len(halves[0]))
        for paragraph in topic.split("\n\n"):
            words = tuple(paragraph.split())
            if words and words not in seen:
                seen.add(words)
                halves[shorter] += paragraph.strip("\n") + ROW_SEPARATOR
    return halves[0], halves[1]
