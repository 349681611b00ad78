"""`quantlab generate`, and the texts in a run's report."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from builders import build, mb, normal
from language_models import LENGTH, VOCABULARY, byte_tokenizer, load_source, save_beginning
from run_files import read_csv, write_recipe
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import quantlab
from quantlab.runs import language
from quantlab.support.errors import InputError
from quantlab.tasks.language.generation import answer, printable
from quantlab.tasks.language.model import LanguageModel
from quantlab.tasks.language.text_model import TextModel, Words

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")

PROMPT = "the end of"
TEMPLATE = "^{% for m in messages %}[{{ m.content }}]{% endfor %}{{ '>' * add_generation_prompt }}"


def expected(folder, tokens, count, **options):
    prompt = torch.tensor([tokens])
    written = load_source(folder).generate(prompt, max_new_tokens=count, do_sample=False, **options)
    return written[0, len(tokens) :].tolist()


def encoded(text):
    return byte_tokenizer()(text)["input_ids"]


@pytest.fixture
def generate(cli):
    def call(model, *flags, prompt=PROMPT):
        status, output, errors = cli("generate", model, "--prompt", prompt, "--json", *flags)
        assert status == 0, errors
        return json.loads(output)

    return call


@pytest.mark.parametrize("is_converted", [True, False])
def test_the_tokens_are_those_of_transformers(
    is_converted, llama, llama_package, generate, monkeypatch
):
    monkeypatch.setattr(language, "_LENGTH", LENGTH)
    found = generate(llama_package if is_converted else llama, "--tokens", 12)
    assert found["token_ids"] == expected(llama, encoded(PROMPT), 12)
    assert found["text"] == byte_tokenizer().decode(found["token_ids"])
    assert (found["stop"], found["warnings"]) == ("tokens", [])


def test_a_chat_template_is_used_only_when_asked(llama, llama_package, generate, cli, tmp_path):
    save_beginning(tmp_path, "^ $A", TEMPLATE)
    for flags, text in (((), f"^{PROMPT}"), (("--chat",), f"^[{PROMPT}]>")):
        found = generate(llama_package, "--tokenizer", tmp_path, "--tokens", 4, *flags)
        assert found["prompt_token_ids"] == encoded(text)
        assert found["token_ids"] == expected(llama, encoded(text), 4)
    assert "no chat template" in cli("generate", llama_package, "--prompt", "a", "--chat")[2]


def test_it_stops_at_an_end_token_or_a_full_window(llama, llama_package, generate, cli, tmp_path):
    found = generate(llama_package, "--tokens", 100)
    assert (found["stop"], len(found["token_ids"])) == ("window", LENGTH + 1 - len(PROMPT))
    assert "window of 32 is full" in found["warnings"][0]
    end = found["token_ids"][5]
    byte_tokenizer().save_pretrained(tmp_path)
    transformers.GenerationConfig(eos_token_id=[255, end]).save_pretrained(tmp_path)
    ended = generate(llama_package, "--tokenizer", tmp_path)
    assert ended["token_ids"] == expected(llama, encoded(PROMPT), 12, eos_token_id=[255, end])
    assert ended["stop"] == "end"
    for prompt, count in (("", 0), ("a" * 33, 33)):
        assert f"prompt has {count} tokens" in cli("generate", llama_package, "--prompt", prompt)[2]


def test_the_reference_is_shown_with_the_first_difference(
    llama, llama_package, generate, cli, tmp_path
):
    small, flags = tmp_path / "small.mlpackage", ("--tokens", 12, "--reference", llama_package)
    assert cli("quantize", llama_package, "--scheme", "int4", "--out", small)[0] == 0
    found = generate(small, *flags)
    ours, theirs, at = (
        found["token_ids"],
        found["reference"]["token_ids"],
        found["first_difference"],
    )
    assert theirs == expected(llama, encoded(PROMPT), 12)
    assert (ours[:at], ours[at] != theirs[at]) == (theirs[:at], True)
    printed = cli("generate", small, "--prompt", PROMPT, *flags)[1]
    assert f"first differ at token {at + 1}" in printed
    assert all(printable(own["text"]) in printed for own in (found, found["reference"]))
    # Under one seed, a package and its source sample alike.
    flags = "--tokens", 8, "--temperature", 1, "--reference", llama
    first, second = (generate(llama_package, *flags, "--seed", seed) for seed in (1, 2))
    assert first["first_difference"] is second["first_difference"] is None
    assert first["token_ids"] != second["token_ids"]


def scripted(logits):
    words = SimpleNamespace(ends=[], continuation=lambda *_: "")
    return SimpleNamespace(length=9999, words=words, start=lambda: lambda _: logits)


def test_samples_follow_the_softmax_and_nan_is_refused():
    logits = torch.tensor([0.0, 1.0, -torch.inf, 2.0])
    tokens = answer(scripted(logits), [0], 3000, temperature=2).token_ids
    np.testing.assert_allclose(np.bincount(tokens) / 3000, (logits / 2).softmax(0), atol=0.03)
    with pytest.raises(InputError, match="NaN"):
        answer(scripted(logits * torch.nan), [0], 1)


def test_a_continuation_keeps_the_space_that_starts_it(tmp_path):
    backend = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1, "?": 2}, "?"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    assert Words(str(tmp_path)).continuation([0], [1, 0]) == " b a"
    assert printable("a\x1b[2J\0\n\té") == "a\\x1b[2J\\x00\n\té"


@pytest.mark.parametrize("needs_its_length", [False, True])
def test_a_window_is_shortened_only_if_that_changes_nothing(needs_its_length, llama, tmp_path):
    def body(x):
        rows = mb.gather(x=normal(VOCABULARY, 8), indices=x)
        if needs_its_length:  # Each position is scaled by its distance from the end.
            ones = mb.cast(x=mb.greater_equal(x=x, y=0), dtype="fp32")
            left = mb.expand_dims(x=mb.cumsum(x=ones, axis=1, reverse=True), axes=[2])
            rows = mb.mul(x=rows, y=mb.cast(x=left, dtype="fp16"))
        return mb.linear(x=mb.cumsum(x=rows, axis=1), weight=normal(VOCABULARY, 8), name="logits")

    build(tmp_path / "m.mlpackage", body, [((1, 12), "int32")], os=18)
    model = quantlab.load(tmp_path / "m.mlpackage")
    text, tokens = TextModel(LanguageModel(model), Words(str(llama))), list(range(12))
    whole = model.predict({"x": [tokens]})["logits"][0]
    for count in (1, 5, 12):
        np.testing.assert_allclose(text.logits(tokens[:count])[:], whole[:count], atol=1e-4)
    assert text.fewest_positions == (12 if needs_its_length else 1)


@pytest.fixture
def run(llama_package, texts, tmp_path):
    def call(**keys):
        data = {"data": texts / "test.txt", "samples": 4} | keys
        quantize = {"scheme": "int4"}
        recipe = write_recipe(
            tmp_path / "r.yaml", model=llama_package, quantize=quantize, evaluate=data
        )
        return quantlab.run(recipe, tmp_path / "out")

    return call


def test_a_report_shows_what_both_models_write(run, llama, generate, cli):
    result = run()
    rows = read_csv(result.folder / "generations.csv")
    assert len({row["sample"] for row in rows}) == 3
    found = generate(result.package, "--tokens", 8, "--reference", llama, prompt=rows[1]["prompt"])
    texts = [printable(own["text"]) for own in (found["reference"], found)]
    assert [rows[1][variant].removeprefix("'") for variant in ("float", "quantized")] == texts
    page = (result.folder / "report.html").read_text()
    assert f"first differ at token {found['first_difference'] + 1}" in page

    table = 'sample,prompt,float,quantized\nw,<b>,1 2 3,"1 <i>"\n'
    (result.folder / "generations.csv").write_text(table)
    assert cli("report", result.folder)[0] == 0
    page = (result.folder / "report.html").read_text()
    assert all(part in page for part in ("&lt;b&gt;", "1 <mark>&lt;i&gt;</mark>"))
    assert not (run(examples=0).folder / "generations.csv").exists()


def test_a_run_outlives_a_failure_to_write(run, monkeypatch):
    def overflow(*_):
        raise InputError("it overflows.")

    monkeypatch.setattr("quantlab.runs.texts.answer", overflow)
    assert "the report has no texts" in run().rows["quantized"]["warnings"]


def test_a_runs_package_keeps_the_names_of_its_recipe(llama, texts, generate, cli, tmp_path):
    def body(x):
        rows = mb.cumsum(x=mb.gather(x=normal(VOCABULARY, 16), indices=x), axis=1)
        return [
            mb.linear(x=rows, weight=normal(VOCABULARY, 16, seed=i), name=f"y{i}") for i in (1, 2)
        ]

    source = build(tmp_path / "m.mlpackage", body, [((1, 12), "int32")], os=18)
    keys = {"model": source, "tokenizer": llama, "interface": {"logits": "y2"}}
    data = {"data": texts / "test.txt", "samples": 1}
    result = quantlab.run(write_recipe(tmp_path / "r.yaml", **keys, evaluate=data), tmp_path / "o")
    found = generate(result.package, "--tokens", 1, "--reference", source)
    logits = quantlab.load(source).predict({"x": [[*encoded(PROMPT), 0, 0]]})["y2"]
    assert found["reference"]["token_ids"] == [logits[0, len(PROMPT) - 1].argmax()]
    assert "not valid text" in cli("generate", source, "--prompt", "\udcff")[2]


def test_a_large_model_writes_only_what_is_asked_for(run, monkeypatch):
    monkeypatch.setattr("quantlab.runs.texts._ALWAYS_ALLOWED", 1e6)
    assert not (run().folder / "generations.csv").exists()
    assert len(read_csv(run(examples=2).folder / "generations.csv")) == 2
