"""Read any source as one string of text."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from quantlab.support.errors import InputError
from quantlab.support.text_file import read_text_file
from quantlab.tasks.data.columns import Fields, Row
from quantlab.tasks.data.hub import open_split
from quantlab.tasks.data.named import from_hub, local_copy, open_named
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.data.tables import is_table, read_table

ROW_SEPARATOR = "\n\n"
"""Rows are joined by this, as they are for published WikiText perplexities."""


def _only_string(row: Mapping[Any, Any]) -> dict[str, Any]:
    # Every cell of a CSV file is a string, and the first may be a header, so positions never count.
    strings = [key for key, value in row.items() if isinstance(key, str) and isinstance(value, str)]
    return {"text": strings[0]} if len(strings) == 1 else {}


TEXT = Fields({"text": ("text", "content", "document", "sentence")}, ["text"], _only_string)


@dataclass(frozen=True)
class Text:
    name: str
    content: str


def read_text(source: DataSource, purpose: Purpose) -> Text:
    if source.kind == "named":
        text = Text(source.name, _read_named(source, purpose))
    elif source.kind != "file":
        split = open_split(source, purpose)
        text = Text(split.name, _join(split.rows(TEXT)))
    elif is_table(source.path):
        text = Text(source.path.name, _join(read_table(source, TEXT)))
    else:
        source.refuse_options("split", "config", "streaming", "column", "columns", "rows")
        text = Text(source.path.name, read_text_file(source.path))
    if not text.content.strip():
        raise InputError(f"the data {source.data} holds no text.")
    return text


def _join(rows: Iterable[Row]) -> str:
    """A null is a row with no text, and is skipped."""
    return ROW_SEPARATOR.join(text for row in rows if (text := row.text("text")) is not None)


def _read_named(source: DataSource, purpose: Purpose) -> str:
    definition = open_named(source, "text")
    if "pydoc_half" in definition:
        return _pydoc_halves()[definition["pydoc_half"]]
    if file := local_copy(definition):
        # The hub's rows are the file's lines with their newline, and empty for blank lines.
        lines = read_text_file(file).removesuffix("\n").split("\n")
        return ROW_SEPARATOR.join(f"{line}\n" if line.strip() else "" for line in lines)
    return from_hub(definition, lambda hub: read_text(hub, purpose).content)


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
