"""The text that goes before an embedder's sentences, against sentence-transformers."""

import json
import warnings

import numpy as np
import pytest
import torch
from builders import build, mb, normal
from encoder_models import WORDS, save_encoder
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import quantlab
from quantlab.runs.reports.metrics import differences
from quantlab.support.errors import InputError, QuantlabWarning
from quantlab.tasks import TASKS
from quantlab.tasks.data.source import DataSource

MODES = ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")
TABLE = normal(len(WORDS) + 5, 48, dtype=np.float32)
PROMPTS = {"query": "w1 w2 ", "document": ""}


def looking_up(path, pool):
    def body(tokens, mask):
        kept = mb.expand_dims(x=mb.cast(x=mask, dtype="fp32"), axes=[2])
        return pool(mb.mul(x=mb.gather(x=TABLE, indices=tokens), y=kept))

    return quantlab.load(build(path, body, [((1, 12), "int32")] * 2))


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    return looking_up(tmp_path_factory.mktemp("states") / "states.mlpackage", lambda x: x)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A sentence-transformers model and its folder, by whether it pools its prompt."""
    encoder, found = str(save_encoder(tmp_path_factory.mktemp("bert"))), {}
    for pools in (True, False):
        stages = [modules.Transformer(encoder), modules.Pooling(48, MODES, include_prompt=pools)]
        oracle = SentenceTransformer(modules=stages, device="cpu", prompts=PROMPTS)
        oracle.save(folder := str(tmp_path_factory.mktemp("embedder")), create_model_card=False)
        found[pools] = oracle, folder
    return found


@pytest.fixture
def pairs(tmp_path):
    (tmp_path / "pairs.csv").write_text("w5 w6 w7,w8,1\nw9,w9 w10,3\nw11 w12,w13 w5,2\n")
    return str(tmp_path / "pairs.csv")


@pytest.mark.parametrize("pools", [True, False])
@pytest.mark.parametrize(("asked", "text"), [("query", "w1 w2 "), ("w3: ", "w3: "), ("", "")])
def test_a_prompt_is_fed_and_pooled_as_in_sentence_transformers(
    states, saved, pairs, pools, asked, text
):
    oracle, folder = saved[pools]
    with warnings.catch_warnings(action="error", category=QuantlabWarning):
        task = TASKS["embedding"](states, folder, prompt=asked)
    sample = task.read(DataSource(pairs), "evaluation").samples[0]
    features = oracle.preprocess(["w5 w6 w7"], prompt=text)
    features["token_embeddings"] = torch.from_numpy(TABLE[features["input_ids"].numpy()])
    expected = oracle[1](features)["sentence_embedding"][0]
    found = task.runner(states).run(sample)["embedding"][0]
    np.testing.assert_allclose(found.cpu(), expected, atol=1e-5)


def test_eval_records_the_prompt_and_hints_at_one_that_is_listed(states, saved, pairs, cli):
    command = "eval", states.package.path, "--data", pairs, "--tokenizer", saved[True][1], "--json"
    bare, prompted = (json.loads(cli(*command, *more)[1]) for more in ([], ["--prompt", "query"]))
    assert (bare.get("prompt"), prompted["prompt"]) == (None, "w1 w2 ")
    assert "prompt" in differences(bare, prompted)
    assert ["lists prompts (query) and none is chosen" in w for w in bare["warnings"]] == [True]
    assert not prompted["warnings"]


def test_doubtful_prompts_are_named(states, saved, tmp_path):
    with pytest.warns(QuantlabWarning, match=r"no prompt named 'passage' \(it lists query\)"):
        TASKS["embedding"](states, saved[True][1], prompt="passage")
    with pytest.raises(InputError, match="takes 12 of the model's 12 tokens"):
        TASKS["embedding"](states, saved[True][1], prompt="w1 " * 10)
    with pytest.raises(InputError, match="`prompt` applies only to the embedding task"):
        TASKS["tensors"](states, None, prompt="query")
    pooled = looking_up(tmp_path / "pooled.mlpackage", lambda x: mb.reduce_sum(x=x, axes=[1]))
    with pytest.warns(QuantlabWarning, match="pools by itself"):
        TASKS["embedding"](pooled, saved[False][1], prompt="query")
