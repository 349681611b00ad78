"""`data: generated`, on tiny random models."""

import shutil
from collections import Counter
from itertools import repeat
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from language_models import VOCABULARY, byte_tokenizer, load_source, save_beginning, save_model
from run_files import write_recipe
from scipy.stats import chisquare

import quantlab
from quantlab.models.convert.source import Source, find_source
from quantlab.runs.experiment import set_up
from quantlab.runs.generated import passages, source_model, writer
from quantlab.runs.generated.prompts import catalogue, prompts_of
from quantlab.runs.recipe import load_recipe
from quantlab.runtime import store
from quantlab.support.memory import limited_to


@pytest.fixture(autouse=True)
def small_batches(monkeypatch, tmp_path):
    monkeypatch.setattr(source_model, "_ROWS", 4)
    monkeypatch.setattr(source_model, "_LENGTH", 64)
    monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def recipe(llama_package, tmp_path):
    def write(samples=8, **keys):
        usual = {"model": llama_package, "quantize": {"method": "gptq"}}
        usual["calibration"] = {"data": "generated", "samples": samples}
        return write_recipe(tmp_path / "r.yaml", **usual | keys)

    return write


def digests(recipe):
    return [sample.digest for sample in set_up(load_recipe(recipe)).data.calibration.samples]


def converted_from(folder):
    source = find_source(str(folder))
    facts = {"quantlab.source": source.name, "quantlab.revision": source.digest}
    return SimpleNamespace(metadata=facts, path=folder / "absent/model.mlpackage")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "gemma3", "gpt2"])
def test_cached_steps_equal_one_pass_of_transformers_in_any_room(family, tmp_path):
    folder = save_model(tmp_path / family, family)
    tokens = torch.randint(VOCABULARY, (3, 12), generator=torch.Generator().manual_seed(0))
    found = []
    for room in (1e9, 0):
        model = source_model.SourceModel(converted_from(folder))
        with store.bounded(room), model.batch(200) as step:
            found.append(torch.stack([step(column) for column in tokens.T], 1))
    with torch.no_grad():
        expected = load_source(folder)(tokens).logits[..., :200]
    torch.testing.assert_close(found[0], expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(*found)


def test_a_batch_that_cannot_fit_is_refused(llama):
    model = source_model.SourceModel(converted_from(llama))
    with limited_to("100MB"), pytest.raises(quantlab.InputError, match="writing calibration text"):
        model.batch(VOCABULARY).__enter__()


def test_text_is_seeded_kept_and_extended(recipe, monkeypatch, tmp_path):
    first = digests(recipe(10))
    assert len(set(first)) == 10
    assert digests(recipe(20))[:10] == first
    assert not set(digests(recipe(4, seed=1))) & set(first)
    with monkeypatch.context() as patch:
        patch.setattr(source_model, "SourceModel", None)
        assert digests(recipe(10)) == first
    shutil.rmtree(tmp_path / "cache/texts")
    assert digests(recipe(10)) == first


def test_a_search_takes_other_text_than_it_calibrates_on(recipe):
    mix = {"mix": [{"data": "generated", "share": 3}, "pydoc-calibration"], "samples": 8}
    search = {"budget": {"bits_per_weight": 6}, "samples": 4}
    problem = set_up(load_recipe(recipe(calibration=mix, search=search))).search
    assert problem.calibration.name == "generated (75%) + pydoc-calibration (25%)"
    every = [*problem.calibration.samples, *problem.samples.samples, *problem.spare(4)]
    assert len({sample.digest for sample in every}) == 16


def test_nothing_is_written_for_a_dry_run_or_a_faulty_recipe(recipe, cli, monkeypatch, tmp_path):
    monkeypatch.setattr(source_model, "SourceModel", None)
    status, output, errors = cli("run", recipe(), "--out", tmp_path / "run", "--dry-run")
    assert (status, "write the calibration text" in output) == (0, True), errors
    with pytest.raises(quantlab.InputError, match="below the smallest plan"):
        digests(recipe(search={"budget": {"bits_per_weight": 1}}))
    with pytest.raises(quantlab.InputError, match="for calibration alone"):
        load_recipe(recipe(evaluate={"data": "generated"}))


def test_a_package_whose_source_has_changed_gets_stated_text_instead(recipe, monkeypatch):
    monkeypatch.setattr(Source, "digest", "another")
    with pytest.warns(quantlab.QuantlabWarning, match="has changed since. It is calibrated on"):
        data = set_up(load_recipe(recipe())).data.calibration
    assert (data.name, len(data.samples)) == ("pydoc-calibration + python-calibration", 8)


def test_a_model_that_only_loops_cannot_write(llama, monkeypatch):
    monkeypatch.setattr(source_model, "_LENGTH", 128)
    monkeypatch.setattr(passages, "sample", lambda logits, _: [70] * len(logits))
    with pytest.raises(passages.CannotWriteError, match="nearly all that it writes"):
        writer.Writer(converted_from(llama), byte_tokenizer(), 0, None, True).window(0)


def test_a_path_named_generated_is_still_a_path(recipe, texts, tmp_path):
    shutil.copy(texts / "test.txt", tmp_path / "generated")
    assert not load_recipe(recipe()).recipe.generates


def test_prompts_follow_their_shares_and_chats_take_the_template(tmp_path):
    template = "{% for m in messages %}^{{ m.role }}|{{ m.content }}~{% endfor %}"
    tokenizer = save_beginning(tmp_path, "^ $A", template)
    texts = [tokenizer.decode(next(prompts_of(row, tokenizer, 0))) for row in range(100)]
    chats = [text for text in texts if text.startswith("^user|")]
    assert len(set(texts)) == 100
    assert all(text.startswith("^") and not text.startswith("^^") for text in texts)
    assert [text.endswith("~^assistant|") for text in chats] == [True] * 20
    assert all(
        isinstance(p, str) for kind in catalogue()["kinds"].values() for p in kind["prompts"]
    )


def written_by(follow, length, stops=()):
    """One row, by a model whose next token is a function of the last."""

    def step(tokens):
        return torch.nn.functional.one_hot(follow(tokens), 500).float().log()

    return passages.write(step, [repeat([1, 2])], length, stops, [0], np.random.default_rng(0))


def test_a_loop_is_cut_and_a_new_prompt_follows():
    first, second = written_by(lambda token: torch.where(token == 30, 20, token + 1), 90)
    assert first.written == [*range(3, 31), 20, 21, 22]
    assert second.written[:3] == [3, 4, 5]
    assert [len(one.written) for one in written_by(lambda token: token + 1, 90)] == [88]


def test_a_stop_ends_a_passage_and_its_copies_are_dropped():
    found = written_by(lambda token: token + 1, 63, stops={20})
    assert [passage.written for passage in found[:3]] == [list(range(3, 21))] * 3
    assert list(passages.distinct(found[:3], set())) == found[:1]


def test_tokens_are_drawn_by_their_probabilities():
    chances = torch.tensor([0.5, 0.0, 0.3, 0.2, 0.0])
    drawn = Counter(passages.sample(chances.log().expand(5000, -1), np.random.default_rng(0)))
    assert drawn.keys() == {0, 2, 3}
    assert chisquare([drawn[0], drawn[2], drawn[3]], [2500, 1500, 1000]).pvalue > 0.01
