"""Files are read a piece at a time: the same rows wherever the pieces end, in little memory."""

import csv
import gzip
import json
import tracemalloc
from dataclasses import replace
from functools import partial

import datasets
import pytest
from data_files import write_csv, write_json_lines
from hypothesis import given
from hypothesis import strategies as st

from quantlab.support import file_formats, spool, text_file
from quantlab.support.errors import InputError
from quantlab.tasks.data import body, hub, json_rows, pairs
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.data.text import TEXT, read_text

ROWS = [f'Row {n} says "é, 日本]" and\nmore.' for n in range(30)]
RECORDS = [{"id": n * 1000, "text": row} for n, row in enumerate(ROWS)]


def read(path, **options):
    return read_text(DataSource(str(path), **options), "calibration")


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(text_file, "read_blocks", partial(file_formats.read_blocks, size=7))
    monkeypatch.setattr(json_rows, "_SHORT", 100)
    monkeypatch.setattr(spool, "_IN_MEMORY", 50)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_block_may_end_anywhere(encoding, newline, short_blocks, tmp_path):
    (tmp_path / "a.txt").write_text(text := "é🙂\n\n日本 a\n" * 20, encoding, newline=newline)
    assert read(tmp_path / "a.txt").content == text


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS),
        f"\n {json.dumps(RECORDS, indent=2, ensure_ascii=False)} \n",
        json.dumps(ROWS),
        "\n".join(map(json.dumps, RECORDS)),
        json.dumps({"text": "\n\n".join(ROWS)}, indent=1),
        "\n".join(json.dumps({"text": "\n\n".join(rows)}) for rows in (ROWS[:20], ROWS[20:])),
    ],
    ids=["array", "indented", "strings", "lines", "one object", "long lines"],
)
def test_long_json_of_every_shape(content, short_blocks, tmp_path):
    (tmp_path / "a.json").write_text(content)
    assert read(tmp_path / "a.json").content == "\n\n".join(ROWS)


@pytest.mark.parametrize("count", [1, 3])
def test_a_long_list_of_messages_is_one_chat(count, short_blocks, tmp_path):
    path = write_json_lines(tmp_path / "a.jsonl", [[{"role": "user", "content": "a"}] * 9] * count)
    assert read(path).content == "\n\n".join(["\n".join(["User: a"] * 9)] * count)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(RECORDS)[:-1], "item 30: this is not JSON"),
        (json.dumps(RECORDS).replace('"id": 9000', "id: 9000"), "item 10: this is not JSON"),
        (json.dumps(RECORDS) + "\n[]", "goes on after its array"),
        ("\n".join(map(json.dumps, RECORDS))[:-3], "line 30: this is not JSON"),
    ],
    ids=["cut", "damaged", "two arrays", "lines"],
)
def test_a_late_fault_is_named_unless_rows_stops_before_it(
    content, message, short_blocks, tmp_path
):
    (path := tmp_path / "a.json").write_text(content)
    with pytest.raises(InputError, match=message):
        read(path)
    assert read(path, rows=2).content == "\n\n".join(ROWS[:2])


def test_a_long_array_of_strings_under_another_name_is_still_json(tmp_path):
    (tmp_path / "a.txt").write_text(json.dumps(rows := ["A few words. " * 999] * 99))
    assert read(tmp_path / "a.txt").content == "\n\n".join(rows)


def test_the_last_row_can_show_that_tabs_have_no_quoting(short_blocks, tmp_path):
    rows = ['"Quoted words here"'] * 200 + ['"An open quote']
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"1\t{row}\n" for row in rows))
    assert read(tmp_path / "a.tsv").content == "\n\n".join(rows)


@given(st.text(st.characters(codec="utf-8")), st.lists(st.integers(0, 80)))
def test_ranges_of_bytes_share_out_the_characters(text, cuts):
    whole, cuts = body.spooled([text]), sorted(cuts)
    ranges = zip([0, *cuts], [*cuts, None], strict=True)
    assert "".join(piece for span in ranges for piece in whole.pieces(*span)) == text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.jsonl", "a.json", "a.csv", "a.tsv"])
def test_memory_is_a_fraction_of_the_file(name, tmp_path):
    rows, path = ['Some "plain" words. ' * 500] * 5000, tmp_path / name
    if name.endswith("sv"):
        delimiter = "\t" if name == "a.tsv" else ","
        write_csv(path, [["id", "text"], *enumerate(rows)], delimiter=delimiter)
    else:
        write = {
            "a.jsonl": lambda: "\n".join(map(json.dumps, rows)),
            "a.json": lambda: json.dumps(rows),
        }
        content = write.get(name, lambda: "\n\n".join(rows))().encode()
        path.write_bytes(gzip.compress(content, 1) if name.endswith("gz") else content)
    tracemalloc.start()
    size = read(path).body.size
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    path.unlink()
    assert size == 5000 * 10_002 - 2
    assert peak < size / 2


def test_a_row_that_is_too_long_is_refused(short_blocks, tmp_path, monkeypatch):
    for module in (text_file, json_rows):
        monkeypatch.setattr(module, "LONGEST_ROW", 200)
    (tmp_path / "a.json").write_text(json.dumps([{"text": "a " * 900}]))
    with pytest.raises(InputError, match=r"item 1: .* over 200 characters"):
        read(tmp_path / "a.json")
    (tmp_path / "a.json").write_text(json.dumps({"data": RECORDS}))
    write_csv(tmp_path / "a.csv", [["text"], ["a " * 900]], quoting=csv.QUOTE_ALL)
    for name in ("a.json", "a.csv"):
        with pytest.raises(InputError, match="a line of over 200 characters"):
            read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("a.json", json.dumps(RECORDS, indent=1), "one array"), ("a.txt", "word " * 300, "one line")],
    ids=["array", "line"],
)
def test_a_folder_is_refused_if_a_long_file_would_be_held(
    name, content, message, tmp_path, monkeypatch
):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(hub, "read_blocks", partial(file_formats.read_blocks, size=500))
    monkeypatch.setattr(hub, "LONG_TEXT", hub.BLOCK)
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / name).write_text(content)
    with pytest.raises(InputError, match=f"{message} .* give the file itself"):
        read(tmp_path / "set")


@pytest.mark.parametrize("kind", ["lines", "rows", "pairs"])
def test_too_many_sentences_need_rows(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(pairs, "LONG_TEXT", 100)
    sentence, path = "A few plain words.", tmp_path / "a.txt"
    row = {"text": sentence} if kind == "rows" else {"text1": sentence, "text2": sentence}
    path.write_text(f"{sentence if kind == 'lines' else json.dumps(row)}\n" * 50)
    with pytest.raises(InputError, match="set `rows`"):
        pairs.read_sentences(DataSource(str(path)), "calibration")
    found = pairs.read_sentences(DataSource(str(path), rows=40), "calibration")
    assert found.first == [sentence] * 40


def test_a_full_temporary_disk_is_named(short_blocks, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("word " * 99)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(InputError, match="set TMPDIR"):
        read(tmp_path / "a.txt")


@pytest.mark.parametrize("kind", ["text", "chats as JSON"])
def test_parquet_shards_give_the_rows_that_datasets_does(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    chats = {"messages": [[{"role": "user", "content": row}] for row in ROWS]}
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    whole = datasets.Dataset.from_dict(
        *(({"text": ROWS},) if kind == "text" else (chats, features))
    )
    for index in range(3):
        whole.shard(3, index).to_parquet(tmp_path / f"set/train-{index}.parquet")
    split = hub.open_split(DataSource(str(tmp_path / "set")), "calibration")
    ours, theirs = ([row.cells for row in s.rows(TEXT)] for s in (split, replace(split, shards=())))
    assert (len(split.shards), len(ours), ours) == (3, len(ROWS), theirs)
