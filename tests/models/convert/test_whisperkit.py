"""The WhisperKit layout, called as that library calls it."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
import transformers
import whisper_models as tiny
from run_files import read_csv, write_recipe
from swift_callers import WHISPERKIT_MODELS, WHISPERKIT_SLOTS, WhisperKit

import quantlab
from quantlab.models.convert import open_model
from quantlab.models.convert.log_mel import LogMel
from quantlab.models.convert.whisperkit import _aligned
from quantlab.support.errors import InputError, QuantlabWarning, recorded_warnings

pytestmark = pytest.mark.slow

ALIGNED = [[0, 1], [1, 0], [1, 1]]
PROMPT = [tiny.START, tiny.ENGLISH, tiny.TRANSCRIBE, tiny.NO_TIMESTAMPS]
CACHE = 1, tiny.LAYERS * tiny.WIDTH, 1, WHISPERKIT_SLOTS


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return tiny.save_whisper(tmp_path_factory.mktemp("whisper"), 448, alignment_heads=ALIGNED)


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return tiny.save_speech(tmp_path_factory.mktemp("audio") / "test", 0, [0.9, 0.5])


@pytest.fixture(scope="module")
def package(whisper):
    with recorded_warnings() as warnings:
        converted = open_model(str(whisper), layout="whisperkit")
    assert not warnings
    return converted


def caller_of(folder, precision="fp32"):
    paths = (folder / f"{name}.mlpackage" for name in WHISPERKIT_MODELS)
    return WhisperKit(*(quantlab.load(p, precision=precision) for p in paths), CACHE, tiny.RATE)


def audio_of(speech, index):
    return soundfile.read(speech / f"{index}.wav", dtype="float32")[0]


def test_the_models_are_those_that_the_library_loads(package):
    features, embeds = "fp16[1, 16, 1, 100]", "fp16[1, 64, 1, 50]"
    cache, slot, row = "fp16[1, 128, 1, 224]", "fp16[1, 128, 1, 1]", "fp16[1, 224]"
    models = {name: quantlab.load(part.path) for name, part in package.parts.items()}
    assert {
        n: {k: str(t) for k, t in (m.inputs | m.outputs).items()} for n, m in models.items()
    } == {
        "MelSpectrogram": {"audio": "fp32[16000]", "melspectrogram_features": features},
        "AudioEncoder": {"melspectrogram_features": features, "encoder_output_embeds": embeds},
        "TextDecoder": {
            **dict.fromkeys(["input_ids", "cache_length"], "int32[1]"),
            **dict.fromkeys(["key_cache", "value_cache"], cache),
            **dict.fromkeys(["kv_cache_update_mask", "decoder_key_padding_mask"], row),
            **dict.fromkeys(["key_cache_updates", "value_cache_updates"], slot),
            "encoder_output_embeds": embeds,
            "logits": "fp16[1, 1, 263]",
            "alignment_heads_weights": "fp16[1, 50]",
        },
    }


def test_a_second_window_on_uncleared_caches_matches_the_source(package, whisper, speech):
    caller, source = caller_of(package.path, "fp16"), tiny.load_whisper(whisper)
    source.set_attn_implementation("eager")
    for index, count in enumerate([24, 10]):
        tokens = PROMPT + np.random.default_rng(index).integers(256, size=count).tolist()
        caller.hear(audio_of(speech, index))
        logits = np.stack([caller.step(token) for token in tokens])
        features = tiny.spectrogram(whisper, speech / f"{index}.wav")
        with torch.no_grad():
            own = source(features, decoder_input_ids=torch.tensor([tokens]), output_attentions=True)
        made = caller.features["melspectrogram_features"][:, :, 0]
        np.testing.assert_allclose(made, features, atol=2e-3)
        np.testing.assert_allclose(logits, own.logits[0], atol=0.15)
        heads = torch.stack([own.cross_attentions[layer][0, head] for layer, head in ALIGNED])
        np.testing.assert_allclose(caller.alignment, heads.mean(0), atol=0.02)
    assert caller.caches["key_cache"][..., caller.position].any()


@pytest.mark.parametrize(
    "settings", [{}, {"feature_size": 128}, {"n_fft": 512, "hop_length": 200, "feature_size": 20}]
)
def test_the_spectrogram_is_the_extractors(settings):
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1, **settings)
    noise = np.random.default_rng(0).uniform(-1, 1, tiny.RATE)
    for audio in (noise, 1e-4 * noise, np.sin(np.arange(tiny.RATE) / 3), 0 * noise):
        audio = audio.astype(np.float32)
        expected = extractor(audio, sampling_rate=tiny.RATE)["input_features"]
        actual = LogMel(extractor)(torch.from_numpy(audio))[:, :, 0]
        np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("heads", [None, [[7, 0]]])
def test_alignment_heads_that_do_not_fit_give_way_to_the_later_layers(heads):
    config = SimpleNamespace(decoder_layers=4, decoder_attention_heads=2)
    model = SimpleNamespace(config=config, generation_config=SimpleNamespace(alignment_heads=heads))
    with pytest.warns(QuantlabWarning, match="word timestamps"):
        assert _aligned(model, "model") == [[2, 0], [2, 1], [3, 0], [3, 1]]


def test_convert_writes_the_folder_that_the_library_opens(whisper, cli, tmp_path):
    status, printed, _ = cli("convert", whisper, "--layout", "whisperkit", "--out", tmp_path)
    assert status == 0
    for name in WHISPERKIT_MODELS:
        assert f"xcrun coremlcompiler compile {tmp_path / name}.mlpackage {tmp_path}" in printed
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (tmp_path / name).read_bytes() == (whisper / name).read_bytes()
    assert "overlaps the input" in cli("convert", tmp_path, "--out", tmp_path / "inside")[2]
    with pytest.raises(InputError, match="needs iOS 16"):
        open_model(str(whisper), layout="whisperkit", os=15)
    with pytest.raises(InputError, match="or use the layout whisperkit"):
        open_model(str(whisper), layout="swift-transformers")


@pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")
def test_one_budget_covers_all_three_and_the_scores_are_the_callers(whisper, speech, cli, tmp_path):
    recipe = write_recipe(
        tmp_path / "kit.yaml",
        model=whisper,
        convert={"layout": "whisperkit"},
        calibration={"data": tiny.save_speech(tmp_path / "fit", 1, [0.9, 0.6, 1], None)},
        quantize={"method": "gptq"},
        search={"budget": {"bits_per_weight": 9}, "trials": 1, "schemes": ["int4", "int8"]},
        evaluate={"data": speech},
    )
    result = quantlab.run(recipe, tmp_path / "run")
    assert all("never ended" in w or "fewer rows" in w for w in result.warnings)
    row, out = result.rows["quantized"], shutil.move(result.folder, tmp_path / "moved")
    files = list(out.glob("*.mlpackage/Data/*/weights/weight.bin"))
    assert (len(files), row["weight_bytes"]) == (3, sum(file.stat().st_size for file in files))
    assert 8 < row["bits_per_weight"] <= 9
    layers = read_csv(out / "layers.csv")
    assert [r["scheme"] for r in layers if r["part"] == "MelSpectrogram"] == ["fp32"]

    caller, tokenizer = caller_of(out), transformers.AutoTokenizer.from_pretrained(out)
    settings = json.loads((out / "generation_config.json").read_text())
    suppressed = settings["suppress_tokens"], settings["begin_suppress_tokens"]
    scored = [sample for sample in result.samples if sample["variant"] == "quantized"]
    for index, sample in enumerate(scored):
        tokens = caller.transcribe(audio_of(speech, index), PROMPT, tiny.END, *suppressed)
        assert tokenizer.decode(tokens).strip() == sample["transcript"]
    assert json.loads(cli("eval", out, "--data", speech, "--json")[1])["wer"] == row["wer"]
