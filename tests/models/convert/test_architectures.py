"""Each class in the table of docs/tested-models.md converts, and agrees with transformers."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from architectures import ARCHITECTURES, DECODER, T5, TEXT, TOKENS, VISION, save, table_row

import quantlab
from quantlab.models.convert import ConversionError, general, open_model
from quantlab.models.convert.kinds import choose_kind
from quantlab.support.errors import InputError
from quantlab.weights.sites import survey

TABLE = (Path(__file__).parents[3] / "docs/tested-models.md").read_text().splitlines()


def other_inputs(package, length=11):
    """Unlike those of the conversion's own check. Text ends with the end token."""
    generator, inputs = torch.Generator().manual_seed(1), {}
    for name, kind in package.functions[0].inputs.items():
        if kind.dtype.is_float:
            inputs[name] = torch.randn([n or 9000 for n in kind.shape], generator=generator)
            continue
        places = torch.arange(kind.shape[1] or length)[None]
        tokens = torch.randint(5, len(TOKENS), places.shape, generator=generator)
        rows = {"attention_mask": places >= 0, "token_type_ids": places > 3}
        inputs[name] = rows.get(name, tokens.where(places < places.max(), 3)).long()
    return inputs


def assert_agrees(model, package, inputs, precision="fp32", tolerance=3e-3):
    with torch.no_grad():
        expected = model(**inputs)
    for name, found in quantlab.load(package.path, precision=precision).predict(inputs).items():
        wanted = expected[name].numpy()
        assert found.shape == wanted.shape
        assert np.linalg.norm(found - wanted) < tolerance * np.linalg.norm(wanted), name


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_class_converts_as_the_table_says(name, architecture):
    if ARCHITECTURES[name].is_extra and not os.environ.get("QUANTLAB_TEST_ALL_ARCHITECTURES"):
        pytest.skip("QUANTLAB_TEST_ALL_ARCHITECTURES is not set")
    model, _, package = architecture(name)
    assert_agrees(model, package, other_inputs(package))
    assert "quantlab.fixed_length" not in package.metadata
    parameters = {
        re.sub(r"parametrizations.weight.*", "weight", key).replace(".", "_")
        for key, _ in model.named_parameters()
    }
    weights = {site.name for site in survey(package).sites if site.is_weight}
    assert len(weights & parameters) > 0.8 * len(weights)
    assert table_row(name, package) in TABLE


def test_the_table_has_no_other_rows():
    named = [match[1] for line in TABLE if (match := re.match(r"\| [^|]+ \| `(\w+)`", line))]
    assert named == list(ARCHITECTURES)


def test_relative_positions_are_exact_at_any_length(architecture):
    """T5's buckets change where a logarithm is a whole number, so rounding could move them."""
    model, _, package = architecture("T5ForConditionalGeneration")
    assert_agrees(model, package, other_inputs(package, 140), tolerance=5e-4)
    assert_agrees(model, package, other_inputs(package, 140), "fp16", 1e-2)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::quantlab.QuantlabWarning")
def test_a_stream_beyond_fp16_is_scaled_into_it(tmp_path):
    """The first norm's input is so small that its epsilon matters."""

    def enlarge(model):
        model.shared.weight.mul_(2e-3)
        feed_forward = model.encoder.block[0].layer[1].DenseReluDense
        feed_forward.wi_1.weight.mul_(300)
        feed_forward.wo.weight.mul_(300)

    model = save(tmp_path, "T5EncoderModel", T5, edit=enlarge)
    package = open_model(str(tmp_path), length=8)
    inputs, peaks = other_inputs(package), []
    model.encoder.block[0].register_forward_hook(lambda *a: peaks.append(a[2][0].abs().max()))
    assert_agrees(model, package, inputs)
    assert_agrees(model, package, inputs, "fp16", 2e-2)
    assert min(peaks) > 65504


def test_a_tower_converts_alone_for_its_task(architecture):
    model, folder, whole = architecture("CLIPModel")
    with pytest.warns(quantlab.QuantlabWarning, match="without its vision_model"):
        package = open_model(str(folder), task="embedding")
    inputs = other_inputs(whole)
    found = quantlab.load(package.path).predict({k: v for k, v in inputs.items() if v.ndim == 2})
    with torch.no_grad():
        expected = model(**inputs).text_embeds.numpy()
    unit = found["embedding"] / np.linalg.norm(found["embedding"])
    np.testing.assert_allclose(unit, expected, atol=1e-3)


@pytest.mark.slow
def test_a_length_that_cannot_be_flexible_is_fixed_with_a_warning(tmp_path, monkeypatch):
    export = general.export_encoder

    def only_fixed(module, example, ranges):
        if ranges:
            raise ConversionError("a guard")
        return export(module, example, ranges)

    monkeypatch.setattr(general, "export_encoder", only_fixed)
    save(tmp_path, "BertModel", TEXT)
    for _ in ("converted", "cached"):
        with pytest.warns(quantlab.QuantlabWarning, match=r"BertModel\) does not convert with a"):
            package = open_model(str(tmp_path))
    assert package.functions[0].inputs["input_ids"].shape == (1, 48)
    assert list(package.functions[0].block.outputs) == ["last_hidden_state", "pooler_output"]


@pytest.mark.slow
def test_a_package_that_differs_from_its_class_is_discarded(tmp_path, monkeypatch):
    def spoil(model):
        model.qa_outputs.weight.detach()[1].neg_()

    monkeypatch.setattr(general, "simplify_norms", spoil)
    save(tmp_path, "BertForQuestionAnswering", TEXT)
    with pytest.raises(InputError, match=r"BertForQuestionAnswering.*differs.*'end_logits'"):
        open_model(str(tmp_path), length=8)


@pytest.mark.slow
def test_refusals_name_the_class(tmp_path):
    save(tmp_path / "a", "LlamaForSequenceClassification", DECODER | {"pad_token_id": None})
    with pytest.raises(InputError, match=r"padding changes .*LlamaForSequenceClassification"):
        open_model(str(tmp_path / "a"), length=16)
    settings = VISION | {"num_frames": 2, "tubelet_size": 1}
    save(tmp_path / "b", "VideoMAEForVideoClassification", settings, {})
    with pytest.raises(InputError, match=r"VideoMAEForVideoClassification\) does not convert"):
        open_model(str(tmp_path / "b"))
    config = tmp_path / "a/config.json"
    config.write_text(config.read_text().replace("ForSequenceClassification", "ForPoetry"))
    with pytest.raises(InputError, match=r"LlamaForPoetry, and transformers .* has no such class"):
        open_model(str(tmp_path / "a"))


@pytest.mark.parametrize(
    ("name", "config", "task", "kind"),
    [
        ("GPT2Model", {"model_type": "gpt2"}, None, "causal-lm"),
        ("GPT2LMHeadModel", {}, None, "causal-lm"),
        ("BartForCausalLM", {"is_encoder_decoder": True}, None, "causal-lm"),
        ("BertModel", {"model_type": "bert"}, None, "general"),
        ("BertModel", {"model_type": "bert"}, "embedding", "embedding"),
        ("T5ForConditionalGeneration", {"is_encoder_decoder": True}, "general", "general"),
        ("ViTModel", {"num_channels": 3}, None, "image"),
        ("", {"pretrained_cfg": {}}, None, "image"),
    ],
)
def test_the_kind_follows_the_class_unless_a_task_is_given(name, config, task, kind, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [name]} | config))
    assert choose_kind("model", tmp_path, task, is_task_implied=False) == kind


@pytest.mark.slow
def test_a_timm_checkpoint_converts_or_asks_for_timm(tmp_path):
    from transformers.utils import is_timm_available

    if not is_timm_available():
        save(tmp_path, "BertModel", TEXT)
        (tmp_path / "config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')
        with pytest.raises(InputError, match=r"timm model; run `pip install 'quantlab\[timm\]'`"):
            open_model(str(tmp_path))
        return
    import timm

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=7).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(module.weight, 0.5, 2)
            module.running_mean.normal_(std=0.1)
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    package = open_model(str(tmp_path))
    assert_agrees(
        lambda pixel_values: {"logits": model(pixel_values)}, package, other_inputs(package)
    )
    assert all(s.name.endswith("weight") for s in survey(package).sites if s.is_weight)
