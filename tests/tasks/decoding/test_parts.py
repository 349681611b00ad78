"""A language model in several packages: embeddings, chunks of layers, and a head."""

import json
import shutil

import numpy as np
import pytest
import torch
from builders import build, mb
from language_models import byte_tokenizer
from ruamel.yaml import YAML
from run_files import read_csv, write_recipe
from step_decoders import EMBEDDING, SLOTS, VOCABULARY, WIDTH, expected_logits, step_decoder

import quantlab
from quantlab.fitting.statistics.hessians import input_statistics
from quantlab.mil.parts import packages_in, read_model
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, recorded_warnings
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.language.model import LanguageModel, WindowRunner
from quantlab.tasks.names import Names
from quantlab.weights.sites.parts import survey_parts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]

TOKENS = np.random.default_rng(3).integers(VOCABULARY, size=SLOTS)
NAMES = ["m_embeddings", "m_FFN_PF_chunk_01of02", "m_FFN_PF_chunk_02of02", "m_lm_head"]
PARAMETERS = {
    "context_length": SLOTS,
    "num_chunks": 2,
    "model_prefix": "m",
    "lut_ffn": "none",
    "ffn": "m_FFN_PF.mlmodelc",
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The layers take four tokens a call, and the head one."""
    folder = tmp_path_factory.mktemp("published")
    chunk = {
        "count": 4,
        "embeds": False,
        "head": "none",
        "store": "stacked state",
        "mask": "additive",
    }
    styles = [
        {"count": 4, "layers": (), "head": "none"},
        {**chunk, "layers": (0,)},
        {**chunk, "layers": (1,)},
        {"layers": (), "embeds": False, "head": "whole"},
    ]
    for name, style in zip(NAMES, styles, strict=True):
        step_decoder(folder / f"{name}.mlpackage", **style)
    byte_tokenizer().save_pretrained(folder)
    (folder / "meta.yaml").write_text(json.dumps({"model_info": {"parameters": PARAMETERS}}))
    (folder / "chat.py").write_text("print()")
    return folder


def copied(published, folder, *names):
    """The packages alone, under other names."""
    for old, new in zip(NAMES, names, strict=True):
        if new:
            shutil.copytree(published / f"{old}.mlpackage", folder / f"{new}.mlpackage")
    return folder


def check_logits(folder, names=None):
    with recorded_warnings() as warnings:
        decoder, expected = LanguageModel(Model(read_model(folder)), names), expected_logits(TOKENS)
        feed = decoder.start()
        found = decoder.logits(TOKENS)[:], decoder.logits(TOKENS[:3])[1:], feed(TOKENS[:6])
    torch.testing.assert_close(found, (expected, expected[1:3], expected[5]), atol=1e-4, rtol=1e-4)
    assert not warnings


def parameters_in(folder):
    return YAML(typ="safe").load((folder / "meta.yaml").read_text())["model_info"]["parameters"]


def test_the_parts_are_ordered_by_their_list_or_their_numbers(published, tmp_path):
    check_logits(published)
    check_logits(copied(published, tmp_path, "z", "block0", "block1", "a"))


def test_the_parts_give_the_hessians_of_the_model_in_one_piece(published, tmp_path):
    found = []
    for package in (read_model(published), read_model(step_decoder(tmp_path / "m.mlpackage"))):
        runner = WindowRunner(LanguageModel(Model(package)), lambda _: TOKENS[:-1])
        passed = input_statistics(runner, [Sample("", "", dict)], survey_parts(package).sites)
        found.append([statistics.hessian for _, statistics in passed if statistics])
    assert len(found[0]) == 5
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def test_a_head_of_convolutions_is_known_by_the_embedding(published, tmp_path):
    def body(x):
        return mb.conv(x=x, weight=EMBEDDING[..., None, None])

    build(
        copied(published, tmp_path, "a", None, None, None) / "b.mlpackage",
        body,
        [((1, WIDTH, 1, 1), "fp32")],
    )
    roles = [site.roles for site in survey_parts(read_model(tmp_path)).sites]
    assert roles == [("embedding",), ("head", "conv")]


def test_an_order_in_doubt_must_be_given(published, tmp_path):
    order = ["in", "lower", "higher", "out"]
    with pytest.raises(InputError, match=r"in what order the parts run(.|\n)*parts: \[\?\]"):
        check_logits(copied(published, tmp_path, *order))
    check_logits(tmp_path, Names(parts=order))


def test_a_missing_chunk_is_refused(published, tmp_path):
    copied(published, tmp_path, *NAMES[:2], None, NAMES[3])
    with pytest.raises(InputError, match="by their names there are 2"):
        check_logits(tmp_path)
    shutil.copy(published / "meta.yaml", tmp_path)
    with pytest.raises(InputError, match=r"meta\.yaml lists 2 package"):
        check_logits(tmp_path)
    (tmp_path / "meta.yaml").write_text("model_info: {parameters: {model_prefix: m}}")
    with pytest.raises(InputError, match=r"meta\.yaml lists 2 package"):
        check_logits(tmp_path)


def test_a_model_with_none_of_its_chunks_is_refused(published, tmp_path):
    step_decoder(tmp_path / "head.mlpackage", count=4, layers=(), embeds=False)
    with pytest.raises(InputError, match="has all the parts"):
        check_logits(copied(published, tmp_path, NAMES[0], None, None, None))


@pytest.mark.parametrize("text", ["a: [", "made: 2025-13-45", "? [{a: [b]}]\n: c"])
def test_a_broken_meta_yaml_is_refused(text, published, tmp_path):
    (copied(published, tmp_path, *NAMES) / "meta.yaml").write_text(text)
    with pytest.raises(InputError, match=r"meta\.yaml is not YAML"):
        check_logits(tmp_path)


def test_a_search_has_one_budget_and_writes_the_same_form(published, texts, tmp_path):
    recipe = write_recipe(
        tmp_path / "r.yaml",
        model=published,
        calibration={"data": texts / "calibration.txt", "samples": 6},
        quantize={"method": "gptq"},
        search={"budget": {"bits_per_weight": 7}, "trials": 1, "samples": 2},
        evaluate={"data": texts / "test.txt", "samples": 1, "examples": 1},
    )
    result = quantlab.run(recipe, out := tmp_path / "run")
    tokens = byte_tokenizer()((texts / "test.txt").read_text())["input_ids"][:SLOTS]
    nll = torch.nn.functional.cross_entropy(expected_logits(tokens)[:-1], torch.tensor(tokens[1:]))
    assert result.rows["float"]["perplexity"] == pytest.approx(nll.exp().item(), rel=1e-4)
    assert result.rows["quantized"]["bits_per_weight"] <= 7
    fitted = {row["part"] for row in read_csv(out / "layers.csv") if row["method"] == "gptq"}
    assert fitted >= set(NAMES[1:])
    assert sorted(packages_in(out)) == sorted(NAMES)
    assert parameters_in(out)["ffn"] == "m_FFN_PF.mlpackage"
    assert all(
        (out / n).read_bytes() == (published / n).read_bytes()
        for n in ("chat.py", "tokenizer.json")
    )

    (out / "chat.py").write_text("mine")
    again = quantlab.run(recipe, out, overrides={"evaluate.examples": 0})
    assert ["chat.py" in w for w in again.warnings if "is not written" in w] == [True]
    assert (out / "chat.py").read_text() == "mine"


def test_quantize_keeps_meta_yaml_true(published, texts, cli, tmp_path):
    out = tmp_path / "small"
    for scheme, bits in (("lut6", 6), ("int8", "none")):
        assert cli("quantize", published, "--scheme", scheme, "--out", out, "--force")[0] == 0
        assert parameters_in(out) == PARAMETERS | {
            "embeddings": "m_embeddings.mlpackage",
            "ffn": "m_FFN_PF.mlpackage",
            "lm_head": "m_lm_head.mlpackage",
            **dict.fromkeys(("lut_embeddings", "lut_ffn", "lut_lmhead"), bits),
        }
    data = "--data", texts / "test.txt", "--samples", 1
    assert (
        0 < json.loads(cli("eval", out, *data, "--reference", published, "--json")[1])["kl"] < 0.1
    )
    feeding = json.loads(cli("inspect", out, "--json")[1])["feeding"]
    assert feeding[f"{NAMES[2]}/b"] == "the output 'hidden' of the part before"

    (out / "chat.py").write_text("mine")
    status, _, errors = cli("quantize", published, "--scheme", "int8", "--out", out, "--force")
    assert (status, "chat.py is another file" in errors) == (2, True)


def test_generate_writes_through_all_the_parts(published, cli):
    found = json.loads(cli("generate", published, "--prompt", "a cat", "--tokens", 5, "--json")[1])
    tokens = [*byte_tokenizer()("a cat")["input_ids"], *found["token_ids"]]
    assert found["token_ids"] == expected_logits(np.array(tokens))[4:-1].argmax(1).tolist()
