"""Models with no task of their own, against transformers with its own processors."""

import numpy as np
import pytest
import soundfile
import torch
import transformers
from architectures import TEXT, save
from PIL import Image
from run_files import read_csv, write_recipe

import quantlab
from quantlab.models.convert import open_model
from quantlab.support.errors import InputError
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.general.general import General
from quantlab.tasks.preprocessors import load_image_processor


def pictures(folder, count, size=(40, 40), seed=0):
    folder.mkdir(parents=True)
    generator = np.random.default_rng(seed)
    for index in range(count):
        coarse = Image.fromarray(generator.integers(256, size=(4, 4, 3), dtype=np.uint8))
        coarse.resize(size).save(folder / f"{index}.png")
    return folder


def assert_runs_as(model, inputs, package, data):
    """The task's outputs on the first sample are the model's on `inputs`."""
    task = General(loaded := quantlab.load(package.path), None)
    found = task.read(DataSource(str(data)), "evaluation")
    task.check(found)
    outputs = task.runner(loaded).run(found.samples[0])
    with torch.no_grad():
        expected = model(**inputs)
    for name, values in outputs.items():
        np.testing.assert_allclose(values, expected[name].flatten(), atol=3e-3)
    return list(outputs)


def tokens(folder, *texts, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer(*texts, return_tensors="pt", **options)


def test_a_question_goes_with_its_context(architecture, tmp_path):
    model, folder, package = architecture("BertForQuestionAnswering")
    (data := tmp_path / "a.csv").write_text("context,question\nw1 w2 w3,w4 w5\n")
    names = assert_runs_as(model, tokens(folder, "w4 w5", "w1 w2 w3"), package, data)
    assert names == ["start_logits", "end_logits"]


def test_padding_is_not_scored(architecture, tmp_path):
    model, folder, package = architecture("RobertaForTokenClassification")
    (data := tmp_path / "a.txt").write_text("w1 w2 w3\n")
    assert assert_runs_as(model, tokens(folder, "w1 w2 w3"), package, data)
    with pytest.raises(InputError, match=r"takes text, but .* holds images"):
        assert_runs_as(model, {}, package, pictures(tmp_path / "photos", 1))


@pytest.mark.slow
def test_a_bare_encoder_keeps_its_whole_vector_and_says_that_scores_are_unread(tmp_path):
    model = save(tmp_path / "bert", "BertModel", TEXT)
    package = open_model(str(tmp_path / "bert"), length=TEXT["hidden_size"])
    (data := tmp_path / "a.csv").write_text("sentence1,sentence2,score\nw1 w2,w3 w4,2.5\n")
    with pytest.warns(quantlab.QuantlabWarning, match="set `task` to embedding"):
        names = assert_runs_as(model, tokens(tmp_path / "bert", "w1 w2", "w3 w4"), package, data)
    assert names == ["last_hidden_state", "pooler_output"]


def test_an_image_is_stretched_to_the_packages_proportions(architecture, tmp_path):
    model, folder, package = architecture("DetrForObjectDetection")
    data = pictures(tmp_path / "photos", 1, (90, 40))
    square = Image.open(data / "0.png").resize((32, 32))
    inputs = load_image_processor(str(folder))(square, return_tensors="pt")
    assert assert_runs_as(model, inputs, package, data) == ["logits", "pred_boxes"]


def test_a_label_is_the_text_of_the_other_tower(architecture, tmp_path):
    model, folder, package = architecture("SiglipModel")
    image = Image.open(pictures(tmp_path / "photos/w1 w2", 1) / "0.png")
    text = tokens(folder, "w1 w2", padding="max_length", max_length=16, return_token_type_ids=False)
    inputs = {**text, **load_image_processor(str(folder))(image, return_tensors="pt")}
    names = assert_runs_as(model, inputs, package, tmp_path / "photos")
    assert names == ["text_embeds", "image_embeds"]


def test_a_reference_keeps_both_towers_if_the_package_has_them(architecture, tmp_path):
    _, folder, package = architecture("SiglipModel")
    data = pictures(tmp_path / "photos/w1", 2).parent
    row = quantlab.evaluate(package.path, data=data, reference=folder)
    assert row["cosine.text_embeds"] == row["cosine.image_embeds"] == pytest.approx(1)


def test_a_decoder_is_given_the_transcript_or_else_a_stock_phrase(architecture, tmp_path):
    model, folder, package = architecture("MoonshineForConditionalGeneration")
    sound = np.random.default_rng(0).uniform(-0.3, 0.3, 9000).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", sound, 16000, "FLOAT")
    task = General(quantlab.load(package.path), None)
    with pytest.warns(quantlab.QuantlabWarning, match="stock phrases"):
        task.check(task.read(DataSource(str(tmp_path)), "evaluation"))

    (tmp_path / "metadata.csv").write_text("file_name,text\na.wav,w1 w2\n")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    values = extractor(sound, sampling_rate=16000, return_tensors="pt").input_values[:, :8000]
    inputs = {"input_values": values, "decoder_input_ids": tokens(folder, "w1 w2").input_ids}
    assert assert_runs_as(model, inputs, package, tmp_path) == ["logits"]


def test_images_calibrate_and_score_a_model_that_keeps_its_head(architecture, tmp_path):
    keys = {
        "model": architecture("SegformerForSemanticSegmentation")[1],
        "calibration": {"data": pictures(tmp_path / "a", 4)},
        "quantize": {"scheme": "int8", "method": "gptq"},
        "evaluate": {"data": pictures(tmp_path / "b", 2, seed=1)},
    }
    result = quantlab.run(write_recipe(tmp_path / "my.yaml", **keys), out=tmp_path / "run")
    row = result.rows["quantized"]
    assert (row["task"], 25 < row["sqnr_db.logits"] < 100) == ("general", True)
    assert "gptq" in {row["method"] for row in read_csv(tmp_path / "run/layers.csv")}
    assert "tokenizer" not in (row.get("warnings") or "")


def test_experts_are_calibrated_and_their_router_is_kept(architecture, tmp_path):
    """Two tokens reach a few of the experts, so others have no statistics."""
    (tmp_path / "a.txt").write_text("w1 " * 40)
    keys = {
        "model": architecture("MixtralForCausalLM")[2].path,
        "calibration": {"data": tmp_path / "a.txt", "samples": 1, "context": 2, "bos": False},
        "quantize": {"scheme": "int8", "method": "gptq"},
    }
    quantlab.run(write_recipe(tmp_path / "my.yaml", **keys), out=tmp_path / "run")
    layers = read_csv(tmp_path / "run/layers.csv", "name")
    for name in ("gate_up_proj", "down_proj"):
        row = layers[f"model_layers_0_mlp_experts_{name}"]
        assert (row["role"], row["method"], float(row["weight_sqnr_db"]) > 30) == (
            "mlp",
            "gptq",
            True,
        )
    assert layers["model_layers_0_mlp_gate_weight"]["method"] == ""
