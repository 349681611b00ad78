"""The beginning-of-text token, in every window."""

import json

import numpy as np
import pytest
import torch
from language_models import LENGTH, byte_tokenizer, load_source, random_text, save_beginning

from quantlab.mil.read import read_package
from quantlab.models.convert import open_model
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.language.causal_lm import CausalLm
from quantlab.tasks.language.windows import beginning_of, cut
from quantlab.tasks.score import score

pytestmark = pytest.mark.slow

MARK = byte_tokenizer().convert_tokens_to_ids("^")


def task_for(package, tokenizer):
    return CausalLm(Model(read_package(package), device="cpu"), str(tokenizer))


def tokens_of(task, data):
    return [task._tokens(sample).tolist() for sample in data.samples]


@pytest.mark.parametrize(
    ("template", "expected"),
    [("$A", ""), ("$A ~", ""), ("^ $A", "^"), ("^ $A ~", "^"), ("~ ^ $A", "~^")],
)
def test_the_beginning_is_what_the_tokenizer_really_adds(template, expected, tmp_path):
    tokenizer = save_beginning(tmp_path, template)
    assert tokenizer.bos_token == "^"
    assert tokenizer.decode(list(beginning_of(tokenizer))) == expected


def test_the_beginning_is_never_doubled_and_no_text_is_lost():
    windows = cut(np.split(np.array([1, 1, 5, 6, 1, 7, 8, 9, 1, 4, 3]), [1, 4, 4, 9]), 3, (1,))
    assert [w.tolist() for w in windows] == [[1, 5, 6], [1, 7, 8], [1, 9, 1], [1, 4, 3]]
    with pytest.raises(InputError, match="no room for text"):
        next(cut([np.arange(9)], 2, (1, 2)))


@pytest.mark.parametrize(
    ("layout", "context", "template"),
    [("prefill", None, "^ $A"), ("prefill", 9, "~ ^ $A"), ("stateful", 16, "^ $A")],
)
def test_perplexity_agrees_with_the_source_model(layout, context, template, llama, tmp_path):
    tokenizer = save_beginning(tmp_path, template)
    first = tokenizer("")["input_ids"]
    text = random_text(3, 3)
    text = f"{text[:40]}^{text[40:]}"
    (tmp_path / "a.txt").write_text(text)
    model = Model(open_model(str(llama), length=LENGTH, layout=layout), device="cpu")
    task = CausalLm(model, str(tmp_path))
    data = task.read(DataSource(str(tmp_path / "a.txt")), "evaluation", context)

    bare, room = byte_tokenizer()(text)["input_ids"], (context or LENGTH) - len(first)
    windows = torch.tensor([first + bare[i * room :][:room] for i in range(len(bare) // room)])
    assert tokens_of(task, data) == windows.tolist()
    labels = windows.masked_fill(torch.isin(windows, torch.tensor(first)), -100)
    expected = load_source(llama)(windows, labels=labels).loss.exp().item()
    runner = task.runner(model)
    row = score(task, {"model": runner}, runner, data)["model"]
    assert row["perplexity"] == pytest.approx(expected, rel=2e-4)
    assert row["perplexity_ratio"] == pytest.approx(1)
    assert (row["bos"], row["stride"], row["tokens"]) == (True, room, len(windows) * room - 1)


def test_without_bos_the_tokens_are_cut_as_they_are(llama_package, texts, tmp_path):
    tokens = save_beginning(tmp_path, "^ $A")((texts / "test.txt").read_text())["input_ids"]
    task = task_for(llama_package, tmp_path)
    plain, begun = (
        task.read(DataSource(str(texts / "test.txt"), bos=bos), "evaluation")
        for bos in (False, True)
    )
    assert tokens_of(task, plain) == np.reshape(tokens[: 10 * LENGTH], (10, -1)).tolist()
    assert plain.take(1).digest != begun.take(1).digest
    row = score(task, {"model": task.runner(task._model)}, None, plain.take(2))["model"]
    assert (row.get("bos"), row["stride"], row["tokens"]) == (None, LENGTH, 2 * (LENGTH - 1))


def test_a_short_calibration_text_starts_with_it(llama_package, tmp_path):
    bare = save_beginning(tmp_path, "^ $A")("short", add_special_tokens=False)["input_ids"]
    (tmp_path / "a.txt").write_text("^short")
    task = task_for(llama_package, tmp_path)
    data = task.read(DataSource(str(tmp_path / "a.txt")), "calibration")
    assert tokens_of(task, data) == [[MARK, *bare]]


def test_eval_takes_no_bos(llama_package, texts, tmp_path, cli):
    save_beginning(tmp_path, "^ $A")
    given = "--data", texts / "test.txt", "--tokenizer", tmp_path, "--samples", 2, "--json"
    rows = (json.loads(cli("eval", llama_package, *given, *more)[1]) for more in ([], ["--no-bos"]))
    assert [(row.get("bos"), row["stride"]) for row in rows] == [(True, LENGTH - 1), (None, LENGTH)]
