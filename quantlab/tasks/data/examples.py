"""Read rows of one or two texts: to classify, to rank, or as a source and its target."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from quantlab.support.errors import InputError, warn
from quantlab.tasks.data.columns import Fields, Opening, Row, as_number, option_for
from quantlab.tasks.data.hub import open_split
from quantlab.tasks.data.named import definition_of, local_or_hub, open_named
from quantlab.tasks.data.pairs import limited, read_sentences
from quantlab.tasks.data.prose import is_prose, is_words
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.data.tables import is_table, naming_content, read_table

Texts = tuple[str, ...]


def _by_place(row: Mapping[Any, Any], fields: Sequence[str], labels: int) -> dict[str, Any]:
    """In a file with no header, the texts are in order, and a label is the only number."""
    cells = {key: cell for key, cell in row.items() if isinstance(key, int) and cell != ""}
    numbers = [key for key, cell in cells.items() if as_number(cell) is not None]
    texts = [key for key in cells if key not in numbers]
    if len(numbers) > labels or len(texts) > 2 or is_words([cells[key] for key in texts[-1:]]):
        return {}
    is_data = numbers or not labels
    found = dict(zip(fields, texts, strict=False)) | dict(zip(["label"], numbers, strict=False))
    return found if is_data else {}


def _reviewed(found: dict[str, str], opening: Opening) -> dict[str, str]:
    # In Python, a text with the name of its label looks like a pair of texts.
    if list(opening) == ["sentence1", "sentence2"] and is_words(opening["sentence2"]):
        return {"text": "sentence1", "label": "sentence2"}
    unread = [n for n, cells in opening.items() if n not in found.values() and is_prose(n, cells)]
    if unread and "second" not in found:
        warn(f"the column '{unread[0]}' is not read; for pairs of texts, set `columns.second`.")
    return found


_FIRSTS = ("sentence1", "text1", "sentence_a", "text_a", "question1", "first")
_SECONDS = ("sentence2", "text2", "sentence_b", "text_b", "question2", "second")
_PLAIN = ("text", "sentence", "content", "document", "passage")

LABELLED = Fields(
    {
        "text": (*_FIRSTS, "premise", "query", "question", *_PLAIN, "review", "comment", "tweet"),
        "second": (*_SECONDS, "text_pair", "hypothesis", "context", *_PLAIN, "answer"),
        "label": (
            "label",
            "labels",
            "class",
            "sentiment",
            "category",
            "relevance",
            "score",
            "target",
        ),
    },
    ["text"],
    lambda row: _by_place(row, ("text", "second"), 1),
    review=_reviewed,
)

SOURCES_AND_TARGETS = Fields(
    {
        "source": (
            *("source", "src", "input", "inputs", "prompt", "question", "article", "document"),
            *("dialogue", *_FIRSTS, "text"),
        ),
        "target": (
            *("target", "tgt", "targets", "output", "completion", "response", "answer"),
            *("summary", "highlights", "translation", *_SECONDS),
        ),
    },
    ["source", "target"],
    lambda row: _by_place(row, ("source", "target"), 0),
)


@dataclass(frozen=True)
class Example:
    """`where` names the row in messages. `label` is its cell, or None."""

    where: str
    texts: Texts
    label: Any = None


@dataclass(frozen=True)
class Examples:
    """`classes` are the names that a Hugging Face data set gives to its labels' numbers."""

    name: str
    rows: Sequence[Example]
    column: str | None = None
    classes: Sequence[str] = ()


def read_examples(source: DataSource, purpose: Purpose, fields: Fields) -> Examples:
    """A text file gives a row for each line, as a list of strings does for each. A named set of
    pairs has scores for labels."""
    first, second, *_ = fields.usual
    if source.kind == "named" and definition_of(source.data)["holds"] == "labelled":
        read = partial(read_examples, purpose=purpose, fields=fields)
        return replace(local_or_hub(open_named(source, "labelled"), read), name=source.name)
    is_plain = source.kind == "named" or (source.kind == "file" and not is_table(source.path))
    is_plain = is_plain or (source.kind == "memory" and isinstance(source.held.items[0], str))
    if is_plain or (source.column is not None and "text" not in fields.usual):
        return _from_sentences(source, purpose)
    if source.column is not None:  # One text was asked for, so none is paired with it by its name.
        fields = replace(fields, usual={**fields.usual, second: ()})
    # The names that scored pairs have for their columns serve too.
    same = {"first": first, "second": second, "score": "label"}
    source = replace(source, columns={same.get(k, k): v for k, v in (source.columns or {}).items()})
    if source.kind == "file":
        with naming_content(source.path):
            return _from_rows(source, source.name, read_table(source, fields), (first, second), {})
    split = open_split(source, purpose)
    return _from_rows(source, split.name, split.rows(fields), (first, second), split.classes)


def _from_sentences(source: DataSource, purpose: Purpose) -> Examples:
    found = read_sentences(source, purpose)
    texts = zip(*filter(None, (found.first, found.second)), strict=True)
    rows = [
        Example(f"{found.name}, row {i + 1}", own, found.scores[i] if found.scores else None)
        for i, own in enumerate(texts)
    ]
    return Examples(found.name, rows, found.column)


def _from_rows(
    source: DataSource,
    name: str,
    rows: Iterable[Row],
    fields: Sequence[str],
    classes: Mapping[str, Sequence[str]],
) -> Examples:
    found, columns = [], dict[str, str]()
    for row in limited(source, rows):
        texts = tuple(_text(row, field) for field in fields if field in row.cells)
        label = row.cells.get("label")
        found.append(Example(row.where, texts, None if str(label).strip() == "" else label))
        columns |= row.columns
    if not found:
        raise InputError(f"the data {source.data} holds no rows.")
    column = " and ".join(columns[field] for field in fields if field in columns)
    return Examples(name, found, column or None, classes.get(columns.get("label", ""), ()))


def _text(row: Row, field: str) -> str:
    if not (text := (row.text(field) or "").strip()):
        raise InputError(
            f"{row.where}: the {field.replace('second', 'second text')} is empty; fill it in, "
            f"remove the row, or set {option_for(field)} to another column."
        )
    return text
