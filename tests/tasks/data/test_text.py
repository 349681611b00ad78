import csv
import inspect
import json
import textwrap

import pyarrow
import pyarrow.parquet
import pytest
from data_files import fake_hub, write_csv
from hypothesis import given
from hypothesis import strategies as st

from quantlab.support.errors import InputError, QuantlabWarning
from quantlab.support.text_file import read_text_file
from quantlab.tasks.data import hub, text
from quantlab.tasks.data.samples import Dataset
from quantlab.tasks.data.source import DataSource

ROWS = ["Café, crème; thé.", 'She said "two\nlines".', "The end"]
JOINED = "\n\n".join(ROWS)


def read(path, purpose="evaluation", **options):
    return text.read_text(DataSource(str(path), **options), purpose).content


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table({"id": range(len(rows)), "text": rows}), path)
    return path


@pytest.mark.parametrize("suffix", [".txt", ".raw"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_text_file_is_read_as_it_is(suffix, encoding, newline, tmp_path):
    path = tmp_path / f"téxt file{suffix}"
    path.write_text(f" \n{JOINED} \n", encoding, newline=newline)
    assert read(path) == f" \n{JOINED} \n"


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_any_unicode_text_is_decoded_exactly(tmp_path_factory, content, encoding):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_bytes(content.encode(encoding))
    assert read_text_file(path) == content


def test_json_lines_and_parquet(tmp_path):
    lines = tmp_path / "rows.jsonl"
    lines.write_text("\n\n".join(json.dumps({"url": "u", "Text": r}) for r in [*ROWS, None]))
    assert read(lines) == read(write_parquet(tmp_path / "rows.parquet", ROWS)) == JOINED
    assert read(lines, column="url", rows=2) == "u\n\nu"


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("title", [[], [["Our export"], []]])
def test_csv_as_spreadsheets_save_it(delimiter, title, tmp_path):
    rows = [*title, ["id", " Text"], *([i, row] for i, row in enumerate(ROWS)), ["", ""]]
    assert read(write_csv(tmp_path / "a.csv", rows, "utf-8-sig", delimiter=delimiter)) == JOINED
    headless = write_csv(tmp_path / "b.csv", enumerate(ROWS), delimiter=delimiter)
    assert read(headless, column=1) == JOINED


@pytest.mark.slow
@given(
    st.lists(st.text('ab ,;"\n\té|\u2028', min_size=1).filter(str.strip), min_size=1, max_size=5)
)
def test_any_rows_round_trip(tmp_path_factory, rows):
    folder = tmp_path_factory.getbasetemp()
    (folder / "any.jsonl").write_text(
        "\n".join(json.dumps({"text": r}, ensure_ascii=False) for r in rows)
    )
    write_csv(folder / "any.csv", [["text"], *([row] for row in rows)], quoting=csv.QUOTE_ALL)
    assert read(folder / "any.jsonl") == read(folder / "any.csv") == "\n\n".join(rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", b"ok\ncaf\xe9", "a.txt is not UTF-8"),
        ("a.txt", "plain".encode("utf-16-le"), "holds NUL bytes"),
        ("a.csv", b"text\nOne, two\nThree, four", "line 2: the row has 2 cells, not 1"),
        ("a.jsonl", b'{"text": "a"}\n{"text"', "line 2: this is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"other": "b"}', "line 2: there is no 'text'"),
        ("a.jsonl", b'{"text": ["a"]}', "expected text, but found a list"),
        ("a.jsonl", b'{"question": "a", "answer": "b"}', "set `column` to one of"),
        ("a.csv", b"question,answer\na,b", "set `column`"),
        ("a.csv", b"id,text\n1,one, two", "line 2: the row has 3 cells, not 2"),
        ("a.csv", b'id,text\n1,"never closed\n2,b', "bad quoting"),
        ("a.parquet", b"not parquet", "not a readable Parquet file"),
    ],
)
def test_bad_files_are_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("data", "message"),
    [("wikitext-test", "did you mean 'wikitext2-test'"), ("data/absent.txt", "does not exist")],
)
def test_a_missing_source_is_named(data, message):
    with pytest.raises(InputError, match=message):
        read(data)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    write_parquet(tmp_path / "corpus/data/train-00000-of-00001.parquet", ["other", "rows"])
    write_parquet(tmp_path / "corpus/data/test-00000-of-00001.parquet", ROWS)
    return tmp_path / "corpus"


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hugging_face_repository(streaming, repository):
    assert read(repository, streaming=streaming) == JOINED
    assert read(repository, "calibration", streaming=streaming) == "other\n\nrows"
    assert read(repository, "calibration", split="test", rows=1, streaming=streaming) == ROWS[0]
    with pytest.raises(InputError, match="did you mean 'test'"):
        read(repository, split="tset", streaming=streaming)


def test_a_long_stream_is_cut_with_a_warning(repository, monkeypatch):
    monkeypatch.setattr(hub, "STREAMED_ROWS", 2)
    with pytest.warns(QuantlabWarning, match="only the first 2 rows"):
        assert read(repository, streaming=True) == "\n\n".join(ROWS[:2])


def test_a_named_set_is_the_same_from_a_local_file_and_from_the_hub(tmp_path, monkeypatch):
    hub_rows = ["", " = Title = \n", "", " A line . \n", ""]

    asked = fake_hub(monkeypatch, {"test": {"text": hub_rows}})
    assert read("wikitext2-test") == "\n\n".join(hub_rows)
    assert asked == [("Salesforce/wikitext", "wikitext-2-raw-v1", None)]
    monkeypatch.delattr("datasets.load_dataset_builder")
    (tmp_path / "wikitext2").mkdir()
    (tmp_path / "wikitext2/wiki.test.raw").write_text(" \n = Title = \n \n A line . \n \n")
    monkeypatch.setenv("QUANTLAB_DATA", str(tmp_path))
    assert read("wikitext2-test") == "\n\n".join(hub_rows)


def test_the_halves_of_pydoc_share_no_paragraph():
    halves = [read(name) for name in ("pydoc-calibration", "pydoc-test")]
    first, second = ({" ".join(p.split()) for p in half.split("\n\n")} - {""} for half in halves)
    assert not first & second
    assert min(map(len, halves)) > 100_000


def test_the_set_of_python_code_is_the_standard_librarys_source():
    text = read("python-calibration")
    assert inspect.getsource(textwrap) in text
    assert len(text) > 500_000


def test_samples_are_evenly_spaced():
    data = Dataset("numbers", list(range(592)))
    assert data.take(4).samples == [0, 197, 394, 591]
    assert data.take(1).samples == [0]
    with pytest.warns(QuantlabWarning, match="only 592"):
        assert data.take(600).samples == data.samples


def test_spaces_after_delimiters_are_padding_only_if_the_header_has_them(tmp_path):
    (tmp_path / "a.csv").write_text('id, text\n1, "a, b"\n2, c\n')
    (tmp_path / "b.csv").write_text("id,text\n1, a\n")
    assert (read(tmp_path / "a.csv"), read(tmp_path / "b.csv")) == ("a, b\n\nc", " a")
