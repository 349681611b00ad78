"""Read sentences for an embedding model: scored pairs, or plain text."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from quantlab.support.errors import InputError, warn
from quantlab.support.text_file import lines_of
from quantlab.tasks.data.body import LONG_TEXT
from quantlab.tasks.data.chats import Chat, warn_of_plain_form
from quantlab.tasks.data.columns import ColumnError, Fields, Opening, Row, as_number, plain_name
from quantlab.tasks.data.hub import open_split
from quantlab.tasks.data.named import local_or_hub, open_named
from quantlab.tasks.data.prose import is_metadata, is_prose, is_words
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.data.tables import is_table, naming_content, read_table
from quantlab.tasks.data.text import TEXT, plain_form, read_entries, read_text


def _two_sentences_and_a_score(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Guess only if there is no header: a number under an unknown name may not be a score."""
    is_text = {key: as_number(cell) is None for key, cell in row.items() if cell != ""}
    return {"first": 0, "second": 1, "score": 2} if is_text == {0: True, 1: True, 2: False} else {}


def _without_ids(found: dict[str, str], opening: Opening) -> dict[str, str]:
    """An id or a label, a sentence and a number look like a pair and its score."""
    cells = {field: opening.get(found.get(field, ""), ()) for field in ("first", "second")}
    has_prose = found.get("first") == "0" and any(is_prose("", own) for own in cells.values())
    odd = [f for f, own in cells.items() if is_metadata(own) or (has_prose and is_words(own))]
    return {field: name for field, name in found.items() if field not in odd}


_HOW_TO_PAIR = "For scored pairs, set `columns` to {first: ..., second: ..., score: ...}."
_SCORE_COLUMNS = ("score", "similarity_score", "similarity", "relatedness_score")

PAIRS = Fields(
    {
        "first": ("sentence1", "text1", "sentence_a", "text_a", "sent1", "first", "question1"),
        "second": ("sentence2", "text2", "sentence_b", "text_b", "sent2", "second", "question2"),
        "score": (*_SCORE_COLUMNS, "label"),
    },
    ["first", "second"],
    _two_sentences_and_a_score,
    review=_without_ids,
)


@dataclass(frozen=True)
class Sentences:
    """Plain text has only `first`. Pairs may lack `scores` only when read for calibration."""

    name: str
    first: list[str]
    second: list[str] | None = None
    scores: list[float] | None = None
    column: str | None = None


def read_sentences(source: DataSource, purpose: Purpose) -> Sentences:
    if source.kind == "named" and (named := open_named(source, "pairs", "text"))["holds"] != "text":
        sentences = local_or_hub(named, partial(read_sentences, purpose=purpose))
        return replace(sentences, name=source.name)
    if source.kind == "named" or (source.kind == "file" and not is_table(source.path)):
        body = read_text(replace(source, rows=None), purpose).body
        _check_size(source, body.size)
        lines = lines_of(source.path, body.pieces())
        sentences = Sentences(source.name, list(islice(_stripped(lines), source.rows)))
    elif source.kind == "file":
        with naming_content(source.path):
            sentences = _from_table(source, source.name, partial(read_table, source), purpose)
    else:
        split = open_split(source, purpose)
        sentences = _from_table(source, split.name, split.rows, purpose)
    if not sentences.first:
        raise InputError(f"the data {source.data} holds no sentences.")
    return sentences


def _from_table(
    source: DataSource, name: str, rows: Callable[[Fields], Iterator[Row]], purpose: Purpose
) -> Sentences:
    wants_text = source.column is not None or "text" in (source.columns or {})
    if not wants_text:
        try:
            return _pairs(name, list(limited(source, rows(PAIRS))), purpose)
        except ColumnError:
            if source.columns:
                raise
    try:
        texts, has_chats, column = list[str](), False, None
        for row, entry in read_entries(limited(source, rows(TEXT))):
            texts.append(plain_form(entry))
            has_chats, column = isinstance(entry, Chat), row.columns.get("text")
    except ColumnError as error:
        raise ColumnError(f"{error} {_HOW_TO_PAIR}") from error
    if not wants_text:
        with suppress(ColumnError, StopIteration):
            next(rows(Fields({"score": _SCORE_COLUMNS}, ["score"])))
            warn(f"{source.data} has scores, but is read as plain sentences. {_HOW_TO_PAIR}")
    if has_chats:
        warn_of_plain_form(name, "an embedding model takes sentences")
    return Sentences(name, list(_stripped(texts)), column=column)


def limited(source: DataSource, rows: Iterable[Row]) -> Iterator[Row]:
    size = 0
    for row in rows:
        _check_size(source, size := size + sum(len(str(cell)) for cell in row.cells.values()))
        yield row


def _check_size(source: DataSource, size: int) -> None:
    if source.rows is None and size > LONG_TEXT:
        raise InputError(
            f"the data {source.data} has over {LONG_TEXT // 10**6} MB of sentences, and all would "
            "be held in memory; set `rows` to how many to read, such as 100000."
        )


def _pairs(name: str, rows: list[Row], purpose: Purpose) -> Sentences:
    first, second = ([_sentence(row, field) for row in rows] for field in ("first", "second"))
    column = " and ".join(rows[0].columns[f] for f in ("first", "second")) if rows else None
    scores = [row.number("score") for row in rows]
    if None not in scores:
        is_classes = purpose == "evaluation" and {*scores} - {-1} == {0, 1, 2}
        if is_classes and plain_name(rows[0].columns["score"]) == "label":
            warn(
                f"the `label` of {name} is read as a similarity, but 0, 1 and 2 look like classes "
                "of entailment, for which Spearman's correlation means nothing."
            )
        return Sentences(name, first, second, [s for s in scores if s is not None], column)
    if purpose == "calibration":
        return Sentences(name, first, second, column=column)
    row = rows[scores.index(None)]
    remedy = (
        "fill it in or remove the row"
        if "score" in row.cells
        else "set `columns.score` to the scores' column, or `column` to read plain sentences"
    )
    raise InputError(f"{row.where}: the pair has no score; {remedy}.")


def _sentence(row: Row, field: str) -> str:
    if not (sentence := (row.text(field) or "").strip()):
        raise InputError(
            f"{row.where}: the {field} sentence is empty; fill it in or remove the row."
        )
    return sentence


def _stripped(lines: Iterable[str]) -> Iterator[str]:
    return filter(None, map(str.strip, lines))
