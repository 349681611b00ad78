"""Read sentences for an embedding model: scored pairs, or plain text."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from quantlab.support.errors import InputError, warn
from quantlab.tasks.data.columns import ColumnError, Fields, Row, as_number
from quantlab.tasks.data.hub import open_split
from quantlab.tasks.data.named import local_or_hub, open_named
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.data.tables import is_table, read_table
from quantlab.tasks.data.text import TEXT, read_text


def _two_sentences_and_a_score(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Guess only if there is no header: a number under an unknown name may not be a score."""
    is_text = {key: as_number(cell) is None for key, cell in row.items() if cell != ""}
    return {"first": 0, "second": 1, "score": 2} if is_text == {0: True, 1: True, 2: False} else {}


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
)


@dataclass(frozen=True)
class Sentences:
    """Plain text has only `first`. Pairs may lack `scores` only when read for calibration."""

    name: str
    first: list[str]
    second: list[str] | None = None
    scores: list[float] | None = None


def read_sentences(source: DataSource, purpose: Purpose) -> Sentences:
    if source.kind == "named" and (named := open_named(source, "pairs", "text"))["holds"] != "text":
        sentences = local_or_hub(named, partial(read_sentences, purpose=purpose))
        return replace(sentences, name=source.name)
    if source.kind == "named" or (source.kind == "file" and not is_table(source.path)):
        lines = read_text(replace(source, rows=None), purpose).content.split("\n")
        sentences = Sentences(source.name, list(islice(_stripped(lines), source.rows)))
    elif source.kind == "file":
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
            return _pairs(name, list(rows(PAIRS)), purpose)
        except ColumnError:
            if source.columns:
                raise
    try:
        sentences = list(_stripped(row.text("text") or "" for row in rows(TEXT)))
    except ColumnError as error:
        raise ColumnError(f"{error} {_HOW_TO_PAIR}") from error
    if not wants_text:
        with suppress(ColumnError, StopIteration):
            next(rows(Fields({"score": _SCORE_COLUMNS}, ["score"])))
            warn(f"{source.data} has scores, but is read as plain sentences. {_HOW_TO_PAIR}")
    return Sentences(name, sentences)


def _pairs(name: str, rows: list[Row], purpose: Purpose) -> Sentences:
    first, second = ([_sentence(row, field) for row in rows] for field in ("first", "second"))
    scores = [row.number("score") for row in rows]
    if None not in scores:
        return Sentences(name, first, second, [score for score in scores if score is not None])
    if purpose == "calibration":
        return Sentences(name, first, second)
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
