"""Read any source as one string of text, or as chats."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from quantlab.support.errors import InputError, warn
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


@dataclass(frozen=True)
class Text:
    """If the source holds `chats`, then `content` is their plain form."""

    name: str
    content: str
    column: str | None = None
    chats: Sequence[Chat] = ()


def read_text(source: DataSource, purpose: Purpose) -> Text:
    if source.kind == "named":
        text = Text(source.name, _read_named(source, purpose))
    elif source.kind != "file":
        split = open_split(source, purpose)
        text = _join(split.name, split.rows(TEXT))
    elif is_table(source.path):
        with naming_content(source.path):
            text = _join(source.path.name, read_table(source, TEXT))
    else:
        text = Text(source.path.name, read_plain(source.path))
        source.refuse_options("split", "config", "streaming", "column", "columns", "rows")
    if not text.content.strip():
        raise InputError(f"the data {source.data} holds no text.")
    return text


def read_entries(rows: Iterable[Row]) -> tuple[list[str], list[Chat], str | None]:
    """Each row as plain text, the rows that are chats, and their column. A null is skipped."""
    texts, chats, column = list[str](), list[Chat](), None
    for row in rows:
        column = row.columns.get("text")
        # The first row decides whether a string that holds a list of messages is a chat.
        entry = read_entry(row, bool(chats) if texts else _is_for_chats(row))
        if isinstance(entry, Chat):
            chats.append(entry)
        if entry is not None:
            texts.append(entry.plain if isinstance(entry, Chat) else entry)
        if 0 < len(chats) < len(texts):
            raise InputError(f"{row.where}: some rows are chats and some are text; separate them.")
    return texts, chats, column


def _is_for_chats(row: Row) -> bool:
    return plain_name(row.columns.get("text", "")) in CHAT_COLUMNS or is_chat(row.cells.get("text"))


def _join(name: str, rows: Iterable[Row]) -> Text:
    texts, chats, column = read_entries(rows)
    return Text(name, ROW_SEPARATOR.join(texts), column, chats)


def _read_named(source: DataSource, purpose: Purpose) -> str:
    definition = open_named(source, "text")
    if "pydoc_half" in definition:
        return _pydoc_halves()[definition["pydoc_half"]]
    if file := local_copy(definition):
        # The hub's rows are the file's lines with their newline, and empty for blank lines.
        lines = read_plain(file).removesuffix("\n").split("\n")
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
