"""Read any source as one text, of any length."""

import sysconfig
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from quantlab.support.errors import InputError, warn
from quantlab.support.text_file import lines_of, read_text_file
from quantlab.tasks.data.body import BREAK, Body, in_place, spooled
from quantlab.tasks.data.chats import CHAT_COLUMNS, Chat, is_chat, read_entry
from quantlab.tasks.data.columns import Fields, Opening, Row, plain_name
from quantlab.tasks.data.hub import open_split
from quantlab.tasks.data.named import from_hub, local_copy, open_named
from quantlab.tasks.data.plain import read_plain
from quantlab.tasks.data.prose import is_metadata, is_prose
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.data.tables import is_table, naming_content, read_table

ROW_SEPARATOR = "\n\n"
"""Rows are joined by this, as they are for published WikiText perplexities."""


def _text_column(found: dict[str, str], opening: Opening) -> dict[str, str]:
    others = {field: name for field, name in found.items() if field != "text"}
    named = found.get("text")
    if not opening:
        return found
    prose = [name for name, cells in opening.items() if is_prose(name, cells)]
    chats = [name for name, cells in opening.items() if any(map(is_chat, cells))]
    usual = [name for name in chats if plain_name(name) in CHAT_COLUMNS]
    if named and plain_name(named) == "text" and named in prose:
        if usual:
            warn(f"the column '{named}' is read, not the chats in '{usual[0]}'; `column` chooses.")
        choices = [named]
    elif usual or (chats and not named):
        # Chats under another name may be only the prompts, or one side of a preference.
        choices = usual or [*dict.fromkeys([*chats, *prose])]
    elif named:
        # A column named `document` may hold ids or addresses.
        is_odd = plain_name(named) != "text" and is_metadata(opening.get(named, ()))
        choices = [named] if named in prose or not (prose or is_odd) else []
    else:
        strings = [n for n, cells in opening.items() if any(isinstance(c, str) for c in cells)]
        choices = prose if prose == strings else []
    return others | ({"text": choices[0]} if len(choices) == 1 else {})


TEXT = Fields(
    {
        "text": ("text", "content", "document", "sentence", *CHAT_COLUMNS),
        "system": ("system",),
        "tools": ("tools",),
    },
    ["text"],
    review=_text_column,
)


Render = Callable[[Iterable[Chat]], Iterable[str]]


@dataclass(frozen=True)
class Text:
    name: str
    body: Body
    column: str | None = None
    has_chats: bool = False

    @property
    def content(self) -> str:
        return "".join(self.body.pieces())


def read_text(source: DataSource, purpose: Purpose, render: Render | None = None) -> Text:
    """Chats take their plain form, unless `render` writes them; then `BREAK` separates them."""
    if source.kind == "named":
        text = Text(source.name, _read_named(source, purpose))
    elif source.kind != "file":
        split = open_split(source, purpose)
        text = _join(split.name, split.rows(TEXT), render)
    elif is_table(source.path):
        with naming_content(source.path):
            text = _join(source.path.name, read_table(source, TEXT), render)
    else:
        pieces = read_plain(source.path)
        source.refuse_options("split", "config", "streaming", "column", "columns", "rows")
        text = Text(source.path.name, in_place(source.path) or spooled(pieces))
    if not text.has_chats and not any(map(str.strip, text.body.pieces())):
        raise InputError(f"the data {source.data} holds no text.")
    return text


def read_entries(rows: Iterable[Row]) -> Iterator[tuple[Row, str | Chat]]:
    """Each row with its text or its chat. A null is skipped."""
    has_chats = None
    for row in rows:
        # The first row decides whether a string that holds a list of messages is a chat.
        entry = read_entry(row, _is_for_chats(row) if has_chats is None else has_chats)
        if entry is None:
            continue
        if has_chats not in (None, isinstance(entry, Chat)):
            raise InputError(f"{row.where}: some rows are chats and some are text; separate them.")
        has_chats = isinstance(entry, Chat)
        yield row, entry


def plain_form(entry: str | Chat) -> str:
    return entry.plain if isinstance(entry, Chat) else entry


def _is_for_chats(row: Row) -> bool:
    return plain_name(row.columns.get("text", "")) in CHAT_COLUMNS or is_chat(row.cells.get("text"))


def _join(name: str, rows: Iterable[Row], render: Render | None) -> Text:
    found = read_entries(rows)
    row, first = next(found, (Row(name, {}), ""))
    entries, has_chats = chain([first], (entry for _, entry in found)), isinstance(first, Chat)
    if has_chats and render:
        body = spooled(render(entry for entry in entries if isinstance(entry, Chat)), BREAK)
    else:
        body = spooled(map(plain_form, entries), ROW_SEPARATOR)
    return Text(name, body, row.columns.get("text"), has_chats)


def _read_named(source: DataSource, purpose: Purpose) -> Body:
    definition = open_named(source, "text")
    if "pydoc_half" in definition:
        return spooled([_pydoc_halves()[definition["pydoc_half"]]])
    if "python_modules" in definition:
        return spooled(map(_module_source, definition["python_modules"]), ROW_SEPARATOR)
    if file := local_copy(definition):
        # The hub's rows are the file's lines with their newline, and empty for blank lines.
        lines = (line.removesuffix("\n") for line in lines_of(file, read_plain(file)))
        return spooled((f"{line}\n" if line.strip() else "" for line in lines), ROW_SEPARATOR)
    return from_hub(definition, lambda hub: read_text(hub, purpose).body)


def _module_source(name: str) -> str:
    path = Path(sysconfig.get_path("stdlib"), *name.split(".")).with_suffix(".py")
    return read_text_file(path)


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
