"""Quantized activations in each kind of model."""

import json

import encoder_models
import pytest
import torch
import whisper_models
from builders import reload_with_coremltools
from language_models import LENGTH, byte_tokenizer
from run_files import read_csv, write_recipe
from step_decoders import step_decoder

import quantlab
from quantlab.mil.parts import read_model
from quantlab.runtime.model import Model
from quantlab.tasks.language.model import LanguageModel
from quantlab.weights.sites.parts import survey_parts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]

_CHUNK = {"count": 4, "embeds": False, "head": "none", "store": "stacked state", "mask": "additive"}
DECODERS = {
    "one-hot cache": {"m": {}},
    "blended state": {"m": {"store": "state", "hot": "given", "mask": "additive"}},
    "parts": {
        "embeddings": {"count": 4, "layers": (), "head": "none"},
        "chunk_1": {**_CHUNK, "layers": (0,)},
        "chunk_2": {**_CHUNK, "layers": (1,)},
        "head": {"layers": (), "embeds": False},
    },
}


def run(folder, model, calibration, evaluate=None, activations="int8", **keys):
    keys |= {"model": model, "calibration": calibration, "evaluate": evaluate}
    recipe = write_recipe(folder / "acts.yaml", quantize={"activations": activations}, **keys)
    result = quantlab.run(recipe, folder / "run", force=True)
    for part in read_model(result.package).parts.values():
        reload_with_coremltools(part.path)
    return result, read_csv(result.folder / "activations.csv", "op")


def check_decoder(folder, model, texts, cli, **keys):
    data = ({"data": texts / f"{name}.txt", "samples": 2} for name in ("calibration", "test"))
    result, ops = run(folder, model, *data, {"tolerance": 0.5}, **keys)
    assert {op["inputs"] for op in ops.values() if op["type"] == "linear"} == {"int8"}
    assert 0 < result.rows["quantized"]["kl"] < 0.05
    flags = "--data", texts / "test.txt", "--samples", 2, "--tokenizer", folder / "words", "--json"
    status, printed, errors = cli("eval", result.package, *flags)
    assert status == 0, errors
    assert "batched" not in errors + "".join(result.warnings)
    assert json.loads(printed)["perplexity"] == pytest.approx(
        result.rows["quantized"]["perplexity"]
    )
    roles = {
        site.name: "+".join(site.roles) for site in survey_parts(read_model(result.package)).sites
    }
    assert roles == {row["name"]: row["role"] for row in read_csv(result.folder / "layers.csv")}
    decoder, tokens = LanguageModel(Model(read_model(result.package))), list(range(8))
    with torch.no_grad():
        at_once, in_turn = decoder.logits(tokens)[:][-1], decoder.start()(tokens)
    assert (at_once - in_turn).norm() < 0.05 * in_turn.norm()


@pytest.mark.parametrize("name", DECODERS)
def test_a_cached_decoder_is_still_understood_and_batched(name, texts, tmp_path, cli):
    (tmp_path / "model").mkdir()
    for part, style in DECODERS[name].items():
        step_decoder(tmp_path / f"model/{part}.mlpackage", **style)
    byte_tokenizer().save_pretrained(tmp_path / "words")
    check_decoder(tmp_path, tmp_path / "model", texts, cli, tokenizer=tmp_path / "words")


def test_a_converted_language_model_with_state(llama, texts, tmp_path, cli):
    byte_tokenizer().save_pretrained(tmp_path / "words")
    check_decoder(tmp_path, llama, texts, cli, convert={"layout": "stateful", "length": LENGTH})


def test_both_parts_of_a_speech_model(tmp_path):
    whisper = whisper_models.save_whisper(tmp_path / "whisper")
    data = ({"data": whisper_models.save_speech(tmp_path / f"s{n}", n, [0.5] * 2)} for n in (1, 2))
    result, ops = run(tmp_path, whisper, *data, {"tolerance": 0.5})
    products = {(name.split("/")[0], op["inputs"]) for name, op in ops.items() if op["weight"]}
    assert products == {("encoder", "int8"), ("decoder", "int8")}
    assert 0 < result.rows["quantized"]["kl"] < 0.05


def test_padding_does_not_reach_the_ranges(tmp_path):
    """The sentences are short, and the token that pads them has one very large feature."""
    encoder = encoder_models.save_encoder(tmp_path / "bert")
    model = encoder_models.transformers.AutoModel.from_pretrained(encoder)
    model.embeddings.word_embeddings.weight.data[0, 0] = 50
    model.save_pretrained(encoder)
    (tmp_path / "fit.csv").write_text(
        "".join(f"w{n} w{n + 9},w{n + 20} w7,{n}\n" for n in range(4))
    )
    keys = {"model": encoder, "calibration": {"data": tmp_path / "fit.csv"}, "task": "embedding"}
    keys, scales = keys | {"convert": {"length": 24}}, {}
    for ranges in ("error", "minmax"):
        _, ops = run(tmp_path, activations={"ranges": ranges}, **keys)
        scales[ranges] = float(next(op for op in ops.values() if op["weight"])["scale"])
    # A normalized vector with one feature reaches the root of its width.
    assert 127 * scales["minmax"] == pytest.approx(47**0.5, rel=0.02)
    assert 127 * scales["error"] < 4.5
