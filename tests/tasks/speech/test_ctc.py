"""CTC models, against transformers."""

import json

import numpy as np
import pytest
import soundfile
import torch
import transformers
from builders import build, normal
from coremltools.converters.mil import Builder as mb
from encoder_models import LETTERS, save_ctc
from run_files import read_csv, write_recipe

import quantlab
from quantlab.fitting.statistics.hessians import input_statistics
from quantlab.models.convert import open_model
from quantlab.support.errors import InputError
from quantlab.tasks.data.audio import Utterance
from quantlab.tasks.speech.ctc import Ctc
from quantlab.weights.sites import survey

pytestmark = pytest.mark.slow

HOP = 320
WEIGHT = normal(len(LETTERS), 1, HOP, dtype=np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_ctc(tmp_path_factory.mktemp("wav2vec2"))


@pytest.fixture(scope="module")
def package(folder):
    return open_model(str(folder))


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """A package that labels each of 12 frames alone, and a folder that leaves audio as it is."""

    def body(sound, sound_mask):
        heard = mb.mul(x=sound, y=mb.cast(x=sound_mask, dtype="fp32"))
        frames = mb.conv(x=mb.expand_dims(x=heard, axes=[1]), weight=WEIGHT, strides=[HOP])
        return mb.transpose(x=frames, perm=[0, 2, 1], name="scores")

    root = save_ctc(tmp_path_factory.mktemp("foreign"))
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(root)
    inputs = [((1, 12 * HOP), "fp32"), ((1, 12 * HOP), "int32")]
    return quantlab.load(build(root / "fixed.mlpackage", body, inputs)), str(root)


def sample_of(ctc, audio):
    return ctc.sample(Utterance("audio", "", None, None, len(audio) / 16000, lambda rate: audio))


def noise(length):
    return normal(length, seed=length, dtype=np.float32)


@pytest.mark.parametrize("length", [1280, 20_011, 150_000])
def test_logits_and_transcripts_are_those_of_transformers(folder, package, length):
    model = quantlab.load(package.path)
    ctc, processor = Ctc(model, None), transformers.AutoProcessor.from_pretrained(folder)
    with torch.no_grad():
        inputs = processor(noise(length), sampling_rate=16000, return_tensors="pt")
        expected = transformers.AutoModelForCTC.from_pretrained(folder)(**inputs).logits[0]
    logits = ctc.runner(model).run(sample_of(ctc, noise(length)))["logits"]
    torch.testing.assert_close(logits.cpu(), expected, atol=0.01, rtol=0)
    assert ctc.decode({"logits": expected}) == processor.decode(expected.argmax(-1)) != ""


@pytest.mark.filterwarnings("ignore:.*fewer")
def test_a_search_is_scored_on_the_float_models_own_transcripts(folder, package, tmp_path, cli):
    model = quantlab.load(package.path)
    ctc = Ctc(model, None)
    for name, lengths in (("seen", (9000, 9500, 9900)), ("scored", (8000, 8500))):
        (tmp_path / name).mkdir()
        rows = ["file_name,transcription"]
        for length in lengths:
            soundfile.write(tmp_path / name / f"{length}.wav", noise(length), 16000, "FLOAT")
            text = ctc.decode(ctc.runner(model).run(sample_of(ctc, noise(length))))
            rows.append(f"{length}.wav,{text}")
        (tmp_path / name / "metadata.csv").write_text("\n".join(rows))
    recipe = write_recipe(
        tmp_path / "recipe.yaml",
        model=folder,
        calibration={"data": "seen"},
        quantize={"method": "gptq"},
        search={"budget": {"bits_per_weight": 8}, "schemes": ["int4", "int8"], "trials": 2},
        evaluate={"data": "scored"},
        baselines=[{"method": "best"}],
    )
    quantlab.run(recipe, out=tmp_path / "run")
    results = read_csv(tmp_path / "run/results.csv", "variant")
    assert float(results["float"]["wer"]) == 0
    assert 0 < float(results["quantized"]["kl"]) < 0.1
    assert 0 < float(results["best"]["kl"]) < 0.1

    limit = {"search.budget": {"wer": 1}, "search.trials": 5, "baselines": [], "evaluate": None}
    limit |= {"search.schemes": ["lut1", "int8", "fp16"], "calibration.samples": 2}
    row = quantlab.run(recipe, tmp_path / "limit", overrides=limit).rows["quantized"]
    (tmp_path / "held").mkdir()
    (tmp_path / "seen/9500.wav").rename(tmp_path / "held/9500.wav")
    lines = (tmp_path / "seen/metadata.csv").read_text().splitlines()
    (tmp_path / "held/metadata.csv").write_text("\n".join(lines[::2]))
    package = tmp_path / "limit/model.mlpackage"
    scored = json.loads(cli("eval", package, "--data", tmp_path / "held", "--json")[1])
    assert scored["wer"] == row["confirmed"] <= 1
    assert max(float(t["judged_wer"]) for t in read_csv(tmp_path / "limit/trials.csv")) > 1


def test_the_weight_norm_is_folded_into_one_named_site(package):
    roles = {site.name: site.roles for site in survey(package).sites}
    assert roles["wav2vec2_encoder_pos_conv_embed_conv_weight"] == ("conv",)
    assert roles["wav2vec2_encoder_layers_0_attention_q_proj_weight"] == ("attention",)
    assert package.metadata["quantlab.task"] == "speech"


@pytest.mark.parametrize("length", [0, 1, 100, 90_000])
def test_silent_and_short_audio_is_finite_in_half_precision(package, length):
    model = quantlab.load(package.path, precision="fp16")
    ctc = Ctc(model, None)
    logits = ctc.runner(model).run(sample_of(ctc, np.zeros(length, np.float32)))["logits"]
    assert len(logits) >= 1
    assert logits.isfinite().all()


@pytest.mark.parametrize("frames", [1, 5, 12, 13, 20, 21, 57])
def test_chunks_give_every_frame_once(foreign, frames):
    model, name = foreign
    ctc, audio = Ctc(model, name), noise(frames * HOP)
    logits = ctc.runner(model).run(sample_of(ctc, audio))["logits"]
    np.testing.assert_allclose(logits.cpu(), audio.reshape(frames, HOP) @ WEIGHT[:, 0].T, atol=1e-5)


def test_padding_stays_out_of_statistics(foreign):
    model, name = foreign
    ctc, sites = Ctc(model, name), survey(model.package).sites
    samples = [sample_of(ctc, noise(5 * HOP))]
    ((_, statistics),) = input_statistics(ctc.runner(model), samples, sites)
    assert statistics.count == 5


def test_a_fixed_length_with_no_mask_is_warned_of(folder, tmp_path):
    def body(x):
        return mb.reshape(x=x, shape=[1, -1, len(LETTERS)])

    path = build(tmp_path / "fixed.mlpackage", body, [((1, 3200), "fp32")])
    with pytest.warns(quantlab.QuantlabWarning, match="reads the padding"):
        Ctc(quantlab.load(path), str(folder))


def test_what_does_not_fit_is_refused(folder, tmp_path):
    with pytest.raises(InputError, match="counts audio samples"):
        open_model(str(folder), length=512)
    path = build(tmp_path / "mel.mlpackage", lambda x: mb.relu(x=x), [((1, 80, 32), "fp32")])
    with pytest.raises(InputError, match="needs a model from a waveform"):
        Ctc(quantlab.load(path), str(folder))
