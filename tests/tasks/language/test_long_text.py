"""Windows are made only when taken, and a long text is tokenized only where they lie."""

import gzip
import json
import re
from dataclasses import replace

import pytest
from data_files import write_json_lines
from language_models import LENGTH, save_beginning

import quantlab
from quantlab.mil.read import read_package
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.language.causal_lm import CausalLm
from quantlab.tasks.language.tokens import Tokens

pytestmark = pytest.mark.slow

TEXT = "".join(f"line {number:05} é\n" for number in range(20_000))


@pytest.fixture
def long_is_short(monkeypatch):
    for module in ("data.body", "language.excerpts"):
        monkeypatch.setattr(f"quantlab.tasks.{module}.LONG_TEXT", 100_000)


@pytest.fixture
def task(llama_package, tmp_path):
    save_beginning(tmp_path / "t", "^ $A", "{% for m in messages %}{{ m.content }}~{% endfor %}")
    return CausalLm(Model(read_package(llama_package), device="cpu"), str(tmp_path / "t"))


def read(task, path, content=None, needed=8):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return task.read(DataSource(str(path), needed=needed), "calibration")


def test_only_the_windows_that_are_taken_are_made(task, tmp_path, monkeypatch):
    made, make = [], task._sample
    monkeypatch.setattr(task, "_sample", lambda *given: made.append(given) or make(*given))
    text = "".join(f"{number % 50:0{LENGTH - 1}}" for number in range(1000))
    data = read(task, tmp_path / "a.txt", text)
    rest = data.without(chosen := data.take(4))
    found = rest.take(5)
    assert (len(data.samples), len(rest.samples), len(made)) == (1000, 920, 9)
    expected = replace(data, samples=list(data.samples)).without(chosen).take(5)
    assert [(s.name, s.digest) for s in found.samples] == [
        (s.name, s.digest) for s in expected.samples
    ]


@pytest.mark.parametrize("form", ["plain", "crlf", "utf-16", "gzip", "rows", "chats"])
def test_excerpts_are_spread_over_the_text(form, task, long_is_short, tmp_path, monkeypatch):
    lines, text, path = TEXT.splitlines(), TEXT, tmp_path / "a.txt"
    if form in ("rows", "chats"):
        passages = ["\n".join(lines[i : i + 20]) for i in range(0, len(lines), 20)]
        chats = [[{"role": "user", "content": passage}] for passage in passages]
        write_json_lines(path, chats if form == "chats" else [{"text": p} for p in passages])
        text = ("~" if form == "chats" else "\n\n").join(passages)
    elif form == "gzip":
        path.write_bytes(gzip.compress(TEXT.encode(), 1))
    else:
        path.write_text(
            TEXT,
            form.replace("plain", "utf-8").replace("crlf", "utf-8-sig"),
            newline="\r\n" * (form == "crlf"),
        )
    sizes, encode = [], Tokens._encode
    monkeypatch.setattr(Tokens, "_encode", lambda *a: sizes.append(len(a[1])) or encode(*a))
    samples = read(task, path).take(8).samples
    assert sum(sizes) < len(TEXT) / 20
    windows = [task.preview(sample) for sample in samples]
    assert all(len(task._tokens(sample)) == LENGTH for sample in samples)
    assert all(w[0] == "^" and w[1:].strip("\ufffd") in text for w in windows)
    assert windows[0].startswith("^line 00000")
    numbers = [int(re.search(r"\d{5}", window)[0]) for window in windows]
    assert numbers == pytest.approx([n * 20_000 / 7 for n in range(8)], abs=250)


@pytest.mark.parametrize("needed", [None, 1000])
def test_a_long_text_is_all_tokenized_if_much_is_needed(needed, task, long_is_short, tmp_path):
    data = read(task, tmp_path / "a.txt", text := TEXT[:100_000], needed)
    assert len(data.samples) == len(text.encode()) // (LENGTH - 1)
    assert data.samples[-1].name == f"window {len(data.samples) - 1}"


def test_the_search_gets_other_excerpts(task, long_is_short, tmp_path):
    data = read(task, tmp_path / "a.txt", TEXT, 16)
    chosen = data.take(8)
    others = data.without(chosen).take(8)
    assert len({sample.digest for sample in [*chosen.samples, *others.samples]}) == 16
    assert task.overlap(chosen.samples, others.samples) == 0
    same = read(task, tmp_path / "b.txt", "a" * 200_000)
    with pytest.raises(InputError, match="repeats itself"):
        same.without(same.take(2)).take(2)


def test_bad_bytes_in_an_excerpt_are_named(task, long_is_short, tmp_path):
    data = read(task, tmp_path / "a.txt", TEXT.encode() * 4 + b"caf\xe9 " * 9000)
    with pytest.raises(InputError, match="is not UTF-8"):
        data.take(2)


def test_a_run_and_eval_say_how_they_read(llama, llama_package, long_is_short, cli, tmp_path):
    (path := tmp_path / "a.txt").write_text(TEXT)
    status, output, errors = cli("eval", llama_package, "--data", path, "--samples", 3, "--json")
    assert (status, json.loads(output)["samples"]) == (0, 3)
    assert "taken at evenly spaced bytes" in errors
    recipe = {
        "model": str(llama_package),
        "tokenizer": str(llama),
        "evaluate": {"data": str(path), "samples": 3},
        "quantize": {"scheme": "int8", "method": "rtn"},
    }
    (tmp_path / "my.yaml").write_text(json.dumps(recipe))
    result = quantlab.run(tmp_path / "my.yaml", out=tmp_path / "run")
    assert result.rows["float"]["data_hash"] == json.loads(output)["data_hash"]
    assert result.samples[0]["sample"] == "window at byte 0"
