import json
import shutil

import numpy as np
import pytest
import torch
import whisper_models as tiny
from hypothesis import given
from hypothesis import strategies as st
from run_files import read_csv, write_recipe

import quantlab
from quantlab.fitting.statistics.hessians import input_statistics
from quantlab.fitting.statistics.matrices import stored_weight
from quantlab.models.convert import open_model
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, QuantlabWarning
from quantlab.tasks import TASKS
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.speech.whisper import UtteranceOutputs, split_at_pauses
from quantlab.weights.sites.parts import survey_parts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore:on some utterances the decoder never ended",
        "error:the positions of this model cannot",
    ),
]


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return tiny.save_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return tiny.save_speech(tmp_path_factory.mktemp("audio") / "test", 0, [0.9, 0.5, 1, 0.7, 0.3])


@pytest.fixture(scope="module")
def models(whisper, tmp_path_factory):
    """The parts of one Whisper, in each layout."""
    folder, source = tmp_path_factory.mktemp("elsewhere"), tiny.load_whisper(whisper)
    encoder = quantlab.convert_module(
        tiny.ChannelsFirstEncoder(source),
        {"melspectrogram_features": torch.randn(1, 16, 1, 2 * tiny.FRAMES)},
        folder / "AudioEncoder.mlpackage",
    )
    found = {"own": {n: str(p.path) for n, p in open_model(str(whisper)).parts.items()}}
    for name, kind in {"kit": tiny.ChannelsFirstDecoder, "uncached": tiny.UncachedDecoder}.items():
        decoder = quantlab.convert_module(
            kind(source), kind.example(), folder / f"{name}.mlpackage"
        )
        found[name] = {"encoder": str(encoder), "decoder": str(decoder)}
    return found


def listen(parts, whisper, speech, language=None):
    model = Model(open_model(parts))
    task = TASKS["speech"](model, str(whisper), language=language)
    return task, task.runner(model), task.read(DataSource(str(speech)), "evaluation").samples


@pytest.mark.parametrize(
    ("layout", "language"), [("own", None), ("own", "German"), ("kit", None), ("uncached", None)]
)
def test_transcripts_and_logits_are_those_of_transformers(
    models, whisper, speech, layout, language
):
    task, runner, samples = listen(models[layout], whisper, speech, language)
    source, measures = tiny.load_whisper(whisper), []
    prompt = [tiny.START, tiny.GERMAN if language else tiny.ENGLISH]
    prompt += [tiny.TRANSCRIBE, tiny.NO_TIMESTAMPS]
    for index, sample in enumerate(samples):
        features = tiny.spectrogram(whisper, speech / f"{index}.wav")
        with torch.no_grad():
            stepped = runner.run(sample)
            (tokens,) = stepped.transcript
            expected = source.generate(features, language=language or "en", task="transcribe")
            assert [token for token in tokens if token != tiny.END] == expected[0].tolist()
            logits = source(features, decoder_input_ids=torch.tensor([prompt + tokens[:-1]])).logits
            for outputs in (stepped, runner.run(sample, {})):
                torch.testing.assert_close(
                    outputs["logits"].cpu(), logits[0, 3:], atol=0.03, rtol=0
                )
        measures.append(task.measure(sample, stepped, None))
        assert measures[-1]["unended"] == (len(expected[0]) == tiny.LENGTH - len(prompt))
    assert len({m["transcript"] for m in measures}) > 1
    if language is None:
        with pytest.warns(QuantlabWarning, match="never ended"):
            assert 0 < task.summarize(measures)["unended"] < len(samples)


@pytest.mark.parametrize("layout", ["own", "kit", "uncached"])
def test_hessians_are_those_of_the_source_layers(models, whisper, speech, layout):
    _, runner, samples = listen(models[layout], whisper, speech)
    source, rows = tiny.load_whisper(whisper), {}
    layers = source.model.decoder.layers
    watched = [source.model.encoder.layers[1].fc2, layers[1].encoder_attn.v_proj, layers[1].fc2]
    for layer in watched:
        layer.register_forward_pre_hook(lambda m, x: rows.setdefault(m, []).append(x[0][0]))
    with torch.no_grad():
        for index, sample in enumerate(samples):
            fed = torch.tensor(runner.fed(runner.run(sample).transcript[0])).long()
            source(tiny.spectrogram(whisper, speech / f"{index}.wav"), decoder_input_ids=fed[None])
        sites = [site for site in survey_parts(runner.model.package).sites if site.is_weight]
        found = {s: made for group, made in input_statistics(runner, samples, sites) for s in group}
    for layer in watched:
        (site,) = (s for s in sites if np.array_equal(s.matrix(), layer.weight.detach().numpy()))
        X = torch.cat(rows[layer])
        assert found[site].count == len(X)
        assert (found[site].hessian[0].cpu() - X.T @ X).norm() < 5e-3 * (X.T @ X).norm()


def test_gradients_reach_every_weight_of_both_parts(models, whisper, speech):
    task, runner, samples = listen(models["own"], whisper, speech)
    sites = [site for site in survey_parts(runner.model.package).sites if site.is_weight]
    leaves = {site: stored_weight(site, runner.model.device).requires_grad_() for site in sites}
    outputs = runner.run(samples[0], {op: leaves[site] for site in sites for op in site.ops})
    task.probe(samples[0], outputs, torch.Generator().manual_seed(0)).backward()
    assert [site.name for site in sites if not leaves[site].grad.any()] == []


def test_a_transcript_is_decoded_once_for_all_runs(models, whisper, speech, monkeypatch):
    _, runner, samples = listen(models["own"], whisper, speech)
    first = runner.run(samples[0]).transcript
    monkeypatch.setattr(UtteranceOutputs, "_decode", lambda *_: pytest.fail("decoded again"))
    _, runner, samples = listen(models["own"], whisper, speech)
    assert runner.run(samples[0]).transcript == first


@given(st.integers(0, 3000), st.integers(1, 900), st.integers(0, 9))
def test_chunks_hold_all_the_audio(length, limit, seed):
    limit = max(limit, length // 20)
    audio = np.random.default_rng(seed).standard_normal(length)
    chunks = split_at_pauses(audio, limit)
    assert np.array_equal(np.concatenate(chunks), audio)
    assert len(chunks) == max(1, -(-length // limit))
    assert max(map(len, chunks)) <= limit


def test_long_audio_is_cut_in_a_pause():
    audio = np.ones(31_600)
    audio[18_000:18_400] = 0
    assert 18_000 < len(split_at_pauses(audio, 30_000)[0]) < 18_400


def test_two_packages_are_searched_under_one_budget(whisper, speech, tmp_path, cli):
    unlabelled = tiny.save_speech(tmp_path / "fit", 1, [0.9, 2.3, *[1] * 10], transcript=None)
    recipe = write_recipe(
        tmp_path / "search.yaml",
        model=whisper,
        calibration={"data": unlabelled},
        quantize={
            "method": "gptq",
            "rules": [{"part": "encoder", "role": "conv", "scheme": "int8"}],
        },
        search={"budget": {"bits_per_weight": 7.5}, "trials": 2, "schemes": ["int4", "int8"]},
        evaluate={"data": speech},
        baselines=[{"method": "best"}],
    )
    out = tmp_path / "run"
    status, printed, _ = cli("run", recipe, "--out", out)
    assert status == 0
    assert "wer_change" in printed
    results, layers = read_csv(out / "results.csv", "variant"), read_csv(out / "layers.csv", "name")
    row, files = results["quantized"], sorted(out.glob("*.mlpackage/Data/*/weights/weight.bin"))
    assert [file.parts[-5] for file in files] == ["decoder.mlpackage", "encoder.mlpackage"]
    assert int(row["weight_bytes"]) == sum(file.stat().st_size for file in files)
    assert 7 < float(row["bits_per_weight"]) <= 7.5
    assert 0 == float(results["float"]["kl"]) < float(row["kl"]) < float(results["uniform"]["kl"])
    steps = {step["step"]: float(step["kl"]) for step in read_csv(out / "steps.csv")}
    assert steps["fisher+tied+upstream+gptq"] < 0.5 * steps["rtn"]
    assert (row["unit"], row["words"], row["decoding"][:10]) == ("word", "15", "greedy, en")
    assert layers["encoder/conv1_weight"]["scheme"] == "int8"
    assert layers["decoder/embed_tokens_weight"]["role"] == "embedding+head"
    keys = layers["encoder/decoder_layers_0_encoder_attn_k_proj_weight"]
    assert (keys["part"], keys["role"], keys["method"]) == ("encoder", "attention", "gptq")
    samples = read_csv(out / "samples.csv")
    assert len(samples) == 30
    assert {sample["reference"] for sample in samples} == {"some words here"}

    status, printed, _ = cli("eval", out, "--data", speech, "--reference", whisper, "--json")
    for key in ("wer", "kl", "weight_bytes"):
        assert json.loads(printed)[key] == pytest.approx(float(row[key]), rel=1e-3)
    assert cli("run", out / "recipe.yaml", "--out", out)[0] == 0


def test_a_limit_on_wer_holds_on_the_written_packages(whisper, speech, tmp_path):
    labelled = tiny.save_speech(tmp_path / "fit", 1, [0.9, 0.6, 1, 0.8])
    recipe = write_recipe(
        tmp_path / "limit.yaml",
        model=whisper,
        calibration={"data": labelled, "samples": 2},
        search={"budget": {"wer_change": 0.01}, "trials": 4, "schemes": ["lut1", "int8", "fp16"]},
    )
    overrides = {"search.samples": 2, "search.probes": False}
    result = quantlab.run(recipe, tmp_path / "run", overrides=overrides)
    assert result.rows["quantized"]["confirmed"] <= 0.01
    trials = read_csv(result.folder / "trials.csv")
    passed = [float(t["bits_per_weight"]) for t in trials if float(t["judged_wer_change"]) <= 0.01]
    assert result.rows["quantized"]["bits_per_weight"] == pytest.approx(min(passed), abs=0.02)
    unlabelled = tiny.save_speech(tmp_path / "bare", 1, [0.9, 0.6, 1], transcript=None)
    with pytest.raises(InputError, match="transcript"):
        quantlab.run(recipe, tmp_path / "other", overrides={"calibration.data": unlabelled})


def test_audio_without_transcripts_is_enough_for_one_command(models, whisper, tmp_path, cli):
    data = tiny.save_speech(tmp_path / "fit", 1, [0.5] * 3, transcript=None)
    flags = "--bits", 9, "--data", data, "--effort", "quick", "--out", tmp_path / "small"
    status, _, errors = cli("quantize", whisper, *flags)
    assert status == 0, errors
    row = read_csv(tmp_path / "small.run/results.csv", "variant")["quantized"]
    assert (0 < float(row["kl"]) < 0.1, "wer" in row) == (True, False)
    assert {path.stem for path in (tmp_path / "small").iterdir()} == {"encoder", "decoder"}


def test_a_recipe_names_parts_from_elsewhere(models, whisper, speech, tmp_path):
    shutil.copytree(models["kit"]["encoder"], tmp_path / "ears.mlpackage")
    recipe = write_recipe(
        tmp_path / "kit.yaml",
        model={"encoder": "ears.mlpackage", "decoder": models["kit"]["decoder"]},
        tokenizer=whisper,
        calibration={"data": speech},
        quantize={"method": "gptq", "rules": [{"part": "decoder", "scheme": "uint8"}]},
        evaluate={"data": speech, "samples": 2},
    )
    with pytest.warns(QuantlabWarning):
        result = quantlab.run(recipe, tmp_path / "run")
    assert any("overlap" in warning for warning in result.warnings)
    assert list(open_model(str(result.package)).parts) == ["encoder", "decoder"]
    assert result.rows["quantized"]["kl"] < 0.01
    layers = [row for row in read_csv(result.folder / "layers.csv") if row["role"] != "other"]
    assert {(r["part"], r["scheme"]) for r in layers} == {("encoder", "int8"), ("decoder", "uint8")}
    with pytest.raises(InputError, match=r"rules\.0\.part: unknown part 'decodr'.*'decoder'"):
        quantlab.run(recipe, tmp_path / "other", overrides={"quantize.rules.0.part": "decodr"})


def test_commands_write_a_folder_of_packages(whisper, tmp_path, cli):
    plain, small = tmp_path / "float", tmp_path / "int8"
    assert "must be a folder" in cli("convert", whisper, "--out", tmp_path / "a.mlpackage")[2]
    assert "no layout" in cli("convert", whisper, "--layout", "step", "--out", plain)[2]
    assert cli("convert", whisper, "--out", plain)[0] == 0
    quantize = "quantize", plain, "--scheme", "int8", "--out"
    assert "overlaps the input" in cli(*quantize, plain, "--force")[2]
    assert cli(*quantize, small)[0] == 0
    assert "already exists" in cli(*quantize, small)[2]
    assert cli(*quantize, small, "--force")[0] == 0
    sites = survey_parts(open_model(str(small))).sites
    assert {site.scheme for site in sites if site.is_weight} == {"int8"}
    (small / "encoder.mlpackage").rename(small / "other.mlpackage")
    assert "taken for a part" in cli(*quantize, small, "--force")[2]
    with pytest.raises(InputError, match="a folder of packages; give one"):
        quantlab.load(plain)


def test_what_does_not_fit_is_refused(models, whisper, speech, llama, texts, cli):
    mismatched = {"encoder": models["own"]["encoder"], "decoder": models["kit"]["decoder"]}
    with pytest.raises(InputError, match="cannot tell an encoder and a decoder"):
        listen(mismatched, whisper, speech)
    for part in models["own"].values():
        assert "holds the encoder and the decoder" in cli("eval", part, "--data", speech)[2]
    with pytest.raises(InputError, match="is not Whisper's"):
        listen(models["own"], llama, speech)
    with pytest.raises(InputError, match="did you mean 'german'"):
        listen(models["own"], whisper, speech, "germn")
    assert "reads audio" in cli("eval", whisper, "--data", texts / "test.txt")[2]


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [("generation", "suppress_tokens", [70]), ("preprocessor", "padding_value", 0.5)],
)
def test_other_settings_give_another_digest(models, whisper, speech, tmp_path, file, key, value):
    path = shutil.copytree(whisper, tmp_path / "whisper") / f"{file}_config.json"

    def digest(folder):
        task = listen(models["own"], folder, speech)[0]
        return task.read(DataSource(str(speech)), "calibration").digest

    assert digest(path.parent) == digest(whisper)
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    assert digest(path.parent) != digest(whisper)
