"""No conversion leaves out a head or a tower unless a task asks for the rest."""

import json
import shutil

import pytest
import torch
import transformers
from encoder_models import SIZES, save_ctc, save_encoder, save_vision
from PIL import Image
from run_files import write_recipe
from safetensors.torch import load_file, save_file
from whisper_models import save_whisper

import quantlab
from quantlab.models.convert import open_model
from quantlab.models.convert.pretrained import Job
from quantlab.support.errors import InputError, recorded_warnings

pytestmark = pytest.mark.slow

VIT = SIZES | {"image_size": 32, "patch_size": 16}


class Accepted(Exception):
    pass


@pytest.fixture
def checks_only(monkeypatch):
    """Stops a conversion once its parts have been checked, which is before its slow work."""
    check = Job.check_used

    def stop(job, *arguments):
        check(job, *arguments)
        raise Accepted(*sorted(job.left_out))

    monkeypatch.setattr(Job, "check_used", stop)


def lacks(folder, **options):
    with pytest.raises(Accepted) as stop:
        open_model(str(folder), **options)
    return list(stop.value.args)


def refused(folder, part, **options):
    with pytest.raises(InputError, match=rf"head or tower.*\b{part}\b"):
        open_model(str(folder), **options)


def saved_as(name, folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    getattr(transformers, name)(config).save_pretrained(folder)
    return folder


def with_weights(folder, *names):
    file = folder / "model.safetensors"
    save_file(load_file(file) | {name: torch.ones(3, 48) for name in names}, file)
    return folder


def with_pooling(folder):
    stages = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": v} for k, v in stages.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    return folder


def test_a_task_asks_for_the_encoder_but_neither_the_data_nor_the_cache_does(cli, tmp_path):
    folder = with_weights(save_vision(tmp_path / "vit", "vit", **VIT), "decoder.weight")
    refused(folder, "decoder")
    with recorded_warnings() as warnings, pytest.warns(quantlab.QuantlabWarning):
        open_model(str(folder), task="image")
    assert len(warnings) == 1
    assert "without its decoder" in warnings[0]
    refused(folder, "decoder")
    refused(folder, "decoder", task="tensors")

    (photos := tmp_path / "photos").mkdir()
    Image.new("RGB", (32, 32)).save(photos / "0.png")
    recipe = write_recipe(tmp_path / "my.yaml", model=folder, evaluate={"data": photos})
    for command in (["run", recipe, "--out", tmp_path / "run"], ["eval", folder, "--data", photos]):
        status, _, errors = cli(*command)
        assert (status, "would lack: decoder" in errors) == (2, True)


@pytest.mark.usefixtures("checks_only")
class TestEachConverter:
    def test_language_models(self, llama, tmp_path):
        def copy(name):
            return shutil.copytree(llama, tmp_path / name)

        reward = saved_as("LlamaForSequenceClassification", copy("reward"))
        assert (lacks(reward), lacks(reward, task="causal-lm")) == ([], ["score"])
        refused(with_weights(copy("value"), "v_head.summary.weight"), "v_head")
        refused(with_weights(copy("bare"), "projection"), "projection")
        leftovers = "model.layers.0.self_attn.masked_bias", "model.layers.2.mlp.up_proj.weight"
        assert lacks(with_weights(copy("old"), *leftovers)) == []

        config = copy("class") / "config.json"
        config.write_text(config.read_text().replace("ForCausalLM", "ForTokenClassification"))
        with pytest.raises(InputError, match="has no weight 'score"):
            open_model(str(config.parent))

    def test_a_tower_that_is_loaded_and_never_run(self, tmp_path):
        text = SIZES | {"vocab_size": 64, "num_key_value_heads": 2, "head_dim": 24}
        config = transformers.Gemma3Config(
            text_config=text, vision_config=VIT, mm_tokens_per_image=4
        )
        transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
        refused(tmp_path, "vision_tower")
        parts = ["model.multi_modal_projector", "model.vision_tower"]
        assert lacks(tmp_path, task="causal-lm") == parts

    def test_images_are_enough_to_choose_the_image_tower_of_clip(self, tmp_path):
        save_vision(tmp_path, "clip", text_config=SIZES | {"vocab_size": 64}, vision_config=VIT)
        parts = lacks(tmp_path, task="image", is_task_implied=True)
        assert parts == ["text_model", "text_projection"]
        assert lacks(tmp_path) == []
        assert lacks(tmp_path, task="embedding") == ["vision_model", "visual_projection"]

    def test_images_alone_take_no_head_off(self, tmp_path):
        folder = saved_as("ViTForMaskedImageModeling", save_vision(tmp_path, "vit", **VIT))
        assert lacks(folder, task="image", is_task_implied=True) == []
        assert lacks(folder, task="image") == ["decoder"]

    @pytest.mark.parametrize(
        ("kind", "name"),
        [
            ("bert", "BertForPreTraining"),
            ("distilbert", "DistilBertForMaskedLM"),
            ("modernbert", "ModernBertForMaskedLM"),
        ],
    )
    def test_an_embedder_may_keep_its_pretraining_head_and_no_other(self, kind, name, tmp_path):
        folder = with_pooling(saved_as(name, save_encoder(tmp_path, kind)))
        assert lacks(folder) == []
        refused(with_weights(folder, "linear.weight"), "linear")
        assert lacks(folder, task="embedding") == ["linear"]

    def test_speech_models(self, tmp_path):
        (ctc := tmp_path / "ctc").mkdir()
        assert lacks(with_weights(save_ctc(ctc), "project_q.weight")) == []
        refused(with_weights(ctc, "phoneme_head.weight"), "phoneme_head")
        whisper = save_whisper(tmp_path / "whisper")
        assert lacks(saved_as("WhisperForAudioClassification", whisper)) == []
