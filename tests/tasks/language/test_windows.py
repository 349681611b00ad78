"""Language models from elsewhere that take a whole window: one model, fed in many ways."""

import json

import coremltools as ct
import numpy as np
import pytest
import torch
from builders import build, mb, normal
from coremltools.converters.mil.mil import get_new_symbol
from language_models import LENGTH, VOCABULARY, windows_of

import quantlab
from quantlab.mil.provenance import HUB_NAME
from quantlab.mil.read import read_package
from quantlab.mil.write import write_package
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.decoding import find
from quantlab.tasks.language.causal_lm import CausalLm
from quantlab.tasks.language.model import LanguageModel
from quantlab.tasks.names import Names
from quantlab.tasks.tokenizer import tokenizer_name

TABLE = normal(VOCABULARY, 16, scale=0.7, dtype=np.float32)
PLACES = normal(LENGTH, 16, seed=1, scale=0.7, dtype=np.float32)
CAUSAL = np.triu(np.full((LENGTH, LENGTH), -3e4, np.float32), 1)


def logits(ids, mask=CAUSAL, positions=None):
    places = PLACES if positions is None else mb.gather(x=PLACES, indices=positions)
    x = mb.add(x=mb.gather(x=TABLE, indices=ids), y=places)
    scores = mb.add(x=mb.matmul(x=x, y=x, transpose_y=True), y=mask)
    return mb.matmul(x=mb.matmul(x=mb.softmax(x=scores), y=x), y=TABLE, transpose_y=True)


def hiding(flags):
    hidden = mb.reshape(x=mb.cast(x=flags, dtype="fp32"), shape=[1, 1, LENGTH])
    return mb.add(x=mb.mul(x=hidden, y=-3e4), y=CAUSAL)


def ruling_out(kept):
    """As transformers did it. No bias can open a later token."""
    return mb.add(x=hiding(mb.sub(x=1, y=kept)), y=np.where(CAUSAL, -np.inf, 0).astype(np.float32))


def counted(kept):
    return mb.sub(x=mb.cumsum(x=kept, axis=1), y=1)


ROW = ((1, LENGTH), "int32")
STYLES = {
    "probabilities": (lambda ids: mb.softmax(x=logits(ids)), []),
    "ones mean padding": (lambda ids, padding_mask: logits(ids, hiding(padding_mask)), [ROW]),
    "ones mean text": (
        lambda ids, mask: logits(ids, hiding(mb.sub(x=1, y=mask))),
        [((1, 1, 1, LENGTH), "int32")],
    ),
    "ones mean text, in a row": (lambda ids, kept: logits(ids, ruling_out(kept)), [ROW]),
    "square mask": (
        lambda ids, causal_mask: logits(ids, causal_mask),
        [((1, LENGTH, LENGTH), "fp32")],
    ),
    "flat positions": (
        lambda ids, cache_position: logits(ids, positions=cache_position),
        [((LENGTH,), "int32")],
    ),
    "optional positions": (lambda ids, position_ids: logits(ids, positions=position_ids), [ROW]),
}


def true_perplexity(text):
    windows = windows_of(text).numpy()
    x = (TABLE[windows] + PLACES).astype(np.float64)
    weights = np.tril(np.exp(x @ x.swapaxes(1, 2)))
    scores = (weights / weights.sum(-1, keepdims=True) @ x @ TABLE.T)[:, :-1]
    chosen = np.take_along_axis(scores, windows[:, 1:, None], -1)[..., 0]
    return np.exp((np.log(np.exp(scores).sum(-1)) - chosen).mean())


@pytest.fixture
def score(cli, llama, texts):
    def call(path, *options):
        status, output, errors = cli(
            "eval", path, "--data", texts / "test.txt", "--tokenizer", llama, "--json", *options
        )
        assert status == 0, errors
        return json.loads(output)

    return call


@pytest.mark.parametrize("style", STYLES)
def test_every_style_gets_the_true_perplexity(style, score, texts, tmp_path):
    body, inputs = STYLES[style]
    path = build(tmp_path / "m.mlpackage", body, [ROW, *inputs])
    if style == "optional positions":
        file = path / "Data/com.apple.CoreML/model.mlmodel"
        spec = ct.proto.Model_pb2.Model.FromString(file.read_bytes())
        spec.description.input[1].type.isOptional = True
        spec.description.input[1].type.multiArrayType.intDefaultValue = 0
        file.write_bytes(spec.SerializeToString())
    plain = build(tmp_path / "plain.mlpackage", lambda tokens: logits(tokens), [ROW])
    row = score(path, "--reference", plain)
    assert row["perplexity"] == pytest.approx(
        true_perplexity((texts / "test.txt").read_text()), rel=1e-4
    )
    assert (row["kl"], row["warnings"]) == (pytest.approx(0, abs=1e-6), [])


def test_a_model_that_sees_ahead_is_refused(tmp_path):
    path = build(tmp_path / "m.mlpackage", lambda ids: logits(ids, 0 * CAUSAL), [ROW])
    with pytest.raises(quantlab.InputError, match="not causal"):
        LanguageModel(quantlab.load(path))


def test_a_mask_that_is_summed_is_not_fed_as_positions(tmp_path):
    def body(ids, kept):
        angles = mb.expand_dims(x=mb.cast(x=counted(kept), dtype="fp32"), axes=[2])
        x = mb.mul(x=mb.gather(x=TABLE, indices=ids), y=mb.cos(x=angles))
        shares = mb.softmax(x=mb.add(x=mb.matmul(x=x, y=x, transpose_y=True), y=CAUSAL))
        return mb.linear(x=mb.matmul(x=shares, y=x), weight=TABLE)

    model = quantlab.load(build(tmp_path / "m.mlpackage", body, [ROW, ROW]))
    with pytest.raises(quantlab.InputError, match=r"masks: {kept: \?}"):
        LanguageModel(model)
    feeds = LanguageModel(model, Names(masks={"kept": "visible"})).interface.parts[0].feeds
    assert feeds["kept"].at(torch.tensor([0]), LENGTH).eq(1).all()


def test_the_checks_use_no_token_that_only_pads_the_logits(tmp_path):
    def body(ids):
        return mb.pad(x=logits(ids), pad=[0, VOCABULARY // 10], constant_val=-1e4)

    decoder = LanguageModel(quantlab.load(build(tmp_path / "m.mlpackage", body, [ROW])))
    assert decoder.vocabulary == VOCABULARY + VOCABULARY // 10


def test_stored_work_is_keyed_on_how_the_other_inputs_are_fed(llama, texts, tmp_path):
    """Earlier versions guessed that. What identified their studies and runs stays."""
    found = []
    for name, (body, inputs) in {"a": STYLES["probabilities"], "b": STYLES["square mask"]}.items():
        model = quantlab.load(build(tmp_path / f"{name}.mlpackage", body, [ROW, *inputs]))
        source = DataSource(str(texts / "test.txt"))
        found.append(CausalLm(model, str(llama)).read(source, "calibration").take(2))
    plain, masked = found
    assert plain.digest == plain.released_digest == masked.released_digest != masked.digest


def test_a_flexible_window_allows_a_context_up_to_its_limit(monkeypatch, score, texts, tmp_path):
    def body(ids):
        count = mb.gather(x=mb.shape(x=ids), indices=[1])
        mask = mb.slice_by_index(x=CAUSAL, begin=[0, 0], end=mb.concat(values=[count] * 2, axis=0))
        return logits(ids, mask, mb.range_1d(start=0, end=mb.squeeze(x=count), step=1))

    path = build(tmp_path / "m.mlpackage", body, [((1, get_new_symbol()), "int32")])
    package = read_package(path)
    package.spec.description.input[0].type.multiArrayType.shapeRange.sizeRanges[
        1
    ].upperBound = LENGTH
    package.spec.description.metadata.userDefined[HUB_NAME] = "owner/name"
    path = write_package(package, tmp_path / "limited.mlpackage").path
    monkeypatch.setattr(find, "FLEXIBLE_WINDOW", 8)
    assert score(path)["context"] == 8
    expected = true_perplexity((texts / "test.txt").read_text())
    assert score(path, "--context", LENGTH)["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert tokenizer_name(read_package(path), None) == "owner/name"
