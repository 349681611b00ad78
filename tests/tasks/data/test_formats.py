"""Files that are not what their names say, and files that are not text."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import tarfile
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from quantlab.support.errors import InputError
from quantlab.tasks.data.kinds import holds
from quantlab.tasks.data.pairs import read_sentences
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.data.text import read_text

ROWS = [f"Row {word} has a few words, and é." for word in ["a", "b", "c", "d", "e", "f"]]
JOINED = "\n\n".join(ROWS)
RECORDS = [{"id": f"r{i}", "text": row} for i, row in enumerate(ROWS)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
TSV = "".join(f"r{i}\t{row}\n" for i, row in enumerate(ROWS))
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")

    def call(name, content, **options):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        source = DataSource(str(tmp_path / name.split("/")[0]), **options)
        return read_text(source, "calibration").content

    return call


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(name):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, JOINED)
    return file.getvalue()


PARQUET = saved(lambda file: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), file))
TAR = tarfile.TarInfo("a.txt").tobuf()
PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pyarrow.compress(data, "lz4", asbytes=True),
}


@pytest.mark.parametrize("end", PACKERS)
def test_a_compressed_file_gives_its_content(end, read):
    files = {"txt": JOINED.encode(), "jsonl": LINES.encode("utf-16"), "parquet": PARQUET}
    for suffix, content in (files | {"tsv": f"id\ttext\n{TSV}".encode()}).items():
        assert read(f"a.{suffix}.{end}", PACKERS[end](content)) == JOINED
    assert read("a.txt", PACKERS[end](LINES.encode())) == JOINED
    with pytest.raises(InputError, match="damaged or cut short"):
        read(f"a.txt.{end}", PACKERS[end](JOINED.encode())[:-9])


@pytest.mark.parametrize("name", ["a.txt", "a", "a.csv"])
@pytest.mark.parametrize(
    "content",
    [LINES, json.dumps(RECORDS, indent=1), json.dumps(ROWS), PARQUET, f"Export\nid\ttext\n{TSV}"],
    ids=["lines", "array", "strings", "parquet", "tabs"],
)
def test_a_table_under_another_name_is_read_as_a_table(name, content, read):
    assert read(name, content) == JOINED


def test_pairs_under_the_name_of_a_text(tmp_path):
    (path := tmp_path / "a.txt").write_text("sentence_A\tsentence_B\tscore\nA b.\tC d.\t4.5\n")
    found = read_sentences(source := DataSource(str(path)), "evaluation")
    assert (holds(source), found.first, found.scores) == ("pairs", ["A b."], [4.5])


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "set/train.txt"])
@pytest.mark.parametrize(
    ("cause", "content"),
    [
        ("Git LFS pointer", POINTER),
        ("a PDF", b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n"),
        ("Rich Text", rb"{\rtf1\ansi Some words}"),
        ("office document", zipped("[Content_Types].xml")),
        ("zip archive", zipped("a.txt")),
        ("tar archive", TAR),
        ("tar archive", gzip.compress(TAR)),
        ("compressed twice", gzip.compress(gzip.compress(b"a"))),
        ("an image", saved(lambda file: Image.new("L", (2, 2)).save(file, "PNG"))),
        ("pickle", pickle.dumps(ROWS)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_named(name, cause, content, read):
    with pytest.raises(InputError, match=cause):
        read(name, content)


@pytest.mark.parametrize("name", ["a.parquet", "a.raw", "a.jsonl.gz", "set/train.parquet"])
def test_a_pointer_is_named_under_any_name(name, read):
    with pytest.raises(InputError, match="git lfs pull"):
        read(name, POINTER)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<!DOCTYPE html>\n<title>404</title>", "HTML or XML"),
        ("".join(map(chr, range(1, 9))) * 9, "binary data"),
        (LINES[:-9], "line 6: this is not JSON.* holds JSON"),
        (json.dumps({"version": 1, "data": RECORDS}, indent=1), r"\['version', 'data'\]"),
        (TSV, "no header.* holds a table"),
    ],
)
def test_what_decodes_but_is_not_prose_is_read_only_as_raw(content, message, read):
    with pytest.raises(InputError, match=rf"{message}.*\.raw"):
        read("a.txt", content)
    assert read("a.raw", content) == content


def test_a_table_in_a_folder_is_not_read_as_lines(read):
    with pytest.raises(InputError, match="holds JSON"):
        read("set/train.txt", LINES)


@pytest.mark.parametrize(
    "content",
    [
        "[1] A note.\n[2] Another.\n",
        '{"a": 1} is an object, and this is a book about them.\n',
        '"Yes."\n"No."\n',
        "{{Infobox}}\nA page.",
        "PK is a name, as are BM and ID3.",
        "<b>Bold</b> words",
        "Well, it is\n" * 9,
        "\tIndented lines\n" * 9,
        "Text, of course\nis plain, here\n",
        "\n".join(ROWS),
    ],
)
def test_plain_text_that_resembles_a_format_is_unchanged(content, read):
    assert read("a.txt", content) == content


def test_a_pipe_is_read_once():
    out, into = os.pipe()
    os.write(into, gzip.compress(JOINED.encode()))
    os.close(into)
    source = DataSource(f"/dev/fd/{out}")
    assert (holds(source), read_text(source, "evaluation").content) == ("text", JOINED)
    os.close(out)
