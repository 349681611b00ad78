import json
import threading

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile

from quantlab import InputError
from quantlab.runs.recipe.python_data import as_data
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.pipeline.samples import read_items

ROWS = [{"clip": "a.bin", "text": "one, two."}, {"clip": "missing.bin", "text": "3"}]


def items(data, **options):
    return read_items(DataSource(as_data(data), **options), "evaluation").samples


def values(data, **options):
    return [item.value() for item in items(data, **options)]


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.jsonl", "t.json", "t.parquet"])
def test_a_row_has_every_column_and_the_paths_of_its_files(name, tmp_path):
    texts = {
        "t.csv": 'clip,text\na.bin,"one, two."\n\nmissing.bin,3\n',
        "t.tsv": "clip\ttext\na.bin\tone, two.\nmissing.bin\t3\n",
        "t.jsonl": "\n".join(map(json.dumps, ROWS)),
        "t.json": json.dumps(ROWS),
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "t.parquet")
    if name in texts:
        (tmp_path / name).write_text(texts[name])
    (tmp_path / "a.bin").write_text("first")
    assert values(tmp_path / name) == [ROWS[0] | {"clip": tmp_path / "a.bin"}, ROWS[1]]
    before = items(tmp_path / name)
    (tmp_path / "a.bin").write_text("second")
    assert [a == b for a, b in zip(before, items(tmp_path / name), strict=True)] == [False, True]
    assert len(values(tmp_path / name, rows=1)) == 1


def test_files_are_paths_or_arrays_and_lines_are_text(tmp_path):
    (tmp_path / "10.txt").write_text("a cat\n\n  a dog, running\n")
    (tmp_path / ".hidden").touch()
    np.savez(tmp_path / "9.npz", x=np.array(5))
    assert values(tmp_path) == [{"x": 5}, tmp_path / "10.txt"]
    lines = items(tmp_path / "10.txt")
    assert {i.name: i.value() for i in lines} == {"line 1": "a cat", "line 3": "  a dog, running"}
    (tmp_path / "10.txt").write_text("text\tlabel\n" + "a cat\t1\n" * 30)
    assert values(tmp_path / "10.txt")[:2] == ["text\tlabel", "a cat\t1"]


def test_librispeech_gives_sound_and_text(tmp_path):
    soundfile.write(tmp_path / "1-2-3.flac", np.full(4000, 0.25), 8000)
    (tmp_path / "1-2.trans.txt").write_text("1-2-3 SOME WORDS\n")
    (found,) = values(tmp_path)
    assert (found["text"], found["audio"]["sampling_rate"]) == ("SOME WORDS", 16_000)
    assert found["audio"]["array"].shape == (8000,)
    with pytest.raises(InputError, match="only those of audio"):
        items("wikitext2-test")


@pytest.mark.slow
def test_a_data_set_gives_its_rows(tmp_path):
    data = datasets.Dataset.from_list(ROWS)
    data.to_parquet(tmp_path / "test.parquet")
    assert values(data) == values(tmp_path) == ROWS


def test_a_file_in_a_python_sample_counts_by_its_content(tmp_path):
    file, digests = tmp_path / "a.wav", set()
    for content in ("first", "second"):
        file.write_text(content)
        digests |= {item.digest for item in items([file, (str(file), 1), {"clip": file}])}
    assert len(digests) == 6


def test_the_function_cannot_change_a_sample():
    given = [{"x": np.zeros(2)}]
    (item,) = items(given)
    item.value().pop("x")[:] = 1
    assert not item.value()["x"].any()
    with pytest.raises(InputError, match="index 1 cannot be copied"):
        values([1, threading.Lock()])


@pytest.mark.parametrize(
    ("text", "message"),
    [("a,b\n1,2\n3\n", "line 3: the row has 1 cells"), ("a,a\n1,2\n", "two"), ("a,b\n", "no samp")],
)
def test_a_bad_table_is_refused(text, message, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        items(tmp_path / "t.csv")
