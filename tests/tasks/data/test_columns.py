"""Which column holds the text, and what a number in a column means."""

import json

import pytest
from data_files import write_csv, write_json_lines

from quantlab.support.errors import InputError, QuantlabWarning
from quantlab.tasks.data.pairs import read_sentences
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.data.text import read_text

PROSE = [f"This is sentence {letter} of six." for letter in "abcdef"]
IDS = [f"doc-{number}" for number in range(6)]
URLS = [f"https://example.org/{letter}" for letter in "abcdef"]
LABELS = ["sport", "news"] * 3


def read(folder, columns, suffix=".jsonl", **options):
    rows = list(zip(*columns.values(), strict=True))
    if suffix == ".csv":
        path = write_csv(folder / "a.csv", [columns, *rows])
    else:
        records = [dict(zip(columns, row, strict=True)) for row in rows]
        path = write_json_lines(folder / "a.jsonl", records)
    return read_text(DataSource(str(path), **options), "calibration")


@pytest.mark.parametrize(
    ("columns", "column"),
    [
        ({"n": range(6), "body": PROSE}, "body"),
        ({"body": [None, *PROSE[1:]], "meta": [{"url": url} for url in URLS]}, "body"),
        ({"body": [f"今天的天气非常好{letter}" for letter in "甲乙丙丁戊己"]}, "body"),
        ({"title": PROSE[::-1], "Content": PROSE}, "Content"),
        ({"id": IDS, "text": LABELS}, "text"),
    ],
)
def test_the_text_column_is_found_and_named(columns, column, tmp_path):
    found = read(tmp_path, columns)
    assert (found.column, found.content) == (column, "\n\n".join(filter(None, columns[column])))


@pytest.mark.parametrize(
    "columns",
    [
        {"key": IDS, "tokens": [[1, 2]] * 6},
        {"x": URLS},
        {"x": LABELS, "y": range(6)},
        {"x": ["not at all good", "very good indeed"] * 3},
        {"authorName": [f"Ann Mary {name}" for name in "ABCDEF"]},
        {"title": PROSE, "paragraphs": [[text] for text in PROSE]},
        {"title": PROSE, "body": [None, *PROSE[1:]]},
        {"document": URLS, "n": range(6)},
        {"content": LABELS, "body": PROSE},
        {"text": IDS, "body": PROSE},
    ],
)
@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_doubt_is_refused_with_the_columns_listed(columns, suffix, tmp_path):
    with pytest.raises(InputError, match="`column`") as refusal:
        read(tmp_path, columns, suffix)
    assert str(list(columns)) in str(refusal.value)
    name = next(iter(columns))
    assert read(tmp_path, columns, suffix, column=name).content == "\n\n".join(columns[name])


def test_a_row_that_says_text_is_no_header(tmp_path):
    rows = [["id", "kind", "body"], *([IDS[i], "text", PROSE[i]] for i in range(6))]
    with pytest.raises(InputError, match="cannot tell which column"):
        read_text(DataSource(str(write_csv(tmp_path / "a.csv", rows))), "calibration")


@pytest.mark.parametrize("first", [IDS, URLS, LABELS, list("abcdef")])
def test_an_id_a_sentence_and_a_number_are_no_pair(first, tmp_path):
    path = write_csv(tmp_path / "a.csv", zip(first, PROSE, range(6), strict=True))
    with pytest.raises(InputError, match="set `column`"):
        read_sentences(DataSource(str(path)), "evaluation")


def scores(path, cells, name="score", **options):
    rows = [["sentence1", "sentence2", name], *zip(PROSE, PROSE, cells, strict=False)]
    if path.suffix == ".csv":
        write_csv(path, rows, delimiter=";")
    else:
        path.write_text(json.dumps([dict(zip(rows[0], row, strict=True)) for row in rows[1:]]))
    found = read_sentences(DataSource(str(path), **options), "evaluation")
    assert found.column == "sentence1 and sentence2"
    return found.scores


@pytest.mark.parametrize("name", ["a.csv", "a.json"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["2,125", "4", "0,250"], [2.125, 4, 0.25]),
        (["5.000", "3.125", "4"], [5, 3.125, 4]),
        (["1.125", "250", "7.5"], [1.125, 250, 7.5]),
        (["1,250", "2,000.5", "-1,000,000"], [1250, 2000.5, -1e6]),
        (["1.250", "2.000,5", "3,5"], [1250, 2000.5, 3.5]),
        (["1 250", "1'250.5", "1\u202f250,5", "1,5e3"], [1250, 1250.5, 1250.5, 1500]),
    ],
)
def test_the_column_shows_what_a_mark_means(cells, expected, name, tmp_path):
    assert scores(tmp_path / name, cells) == expected
    assert scores(tmp_path / name, cells, rows=1) == expected[:1]


@pytest.mark.parametrize("name", ["a.csv", "a.json"])
@pytest.mark.parametrize(
    "cells",
    [["1,250"], ["1,250", "7.5"], ["1.250", "7,5"], ["-1.250", "300"], ["1,250", "7.5", "7,5"]],
)
def test_a_number_with_two_meanings_is_refused(cells, name, tmp_path):
    with pytest.raises(InputError, match=rf"'{cells[0]}' could mean -?1250 or -?1\.25;"):
        scores(tmp_path / name, cells)


def test_classes_of_entailment_get_a_warning(tmp_path):
    with pytest.warns(QuantlabWarning, match="classes of entailment"):
        scores(tmp_path / "a.csv", [0, 1, 2], "label")
