"""The facts that are known of five real dumps and of real compiled models."""

import json
import re
import subprocess
import sys
from collections import Counter

import pytest
from ruamel.yaml import YAML

from quantlab.models.inspect import inspect_model
from quantlab.models.inspect.programs import inspect_text
from quantlab.models.inspect.recipe import write_recipe


@pytest.fixture
def inspected(cli, shared):
    def call(name):
        status, output, errors = cli("inspect", shared / "dumps" / name, "--json")
        assert (status, errors) == (0, "")
        return json.loads(output)

    return call


def mentions(texts, words):
    return [text for text in texts if words in text]


@pytest.mark.slow
def test_the_embedder_has_171_weights_and_4_quantized_tables(inspected):
    report = inspected("embedder.mil")
    weights = report["weights"]
    assert report["functions"] == ["main"]
    assert report["inputs"]["main"]["input_ids"] == "int32[1, 512]"
    assert not report["truncated"]
    assert report["ops"]["constexpr_blockwise_shift_scale"] == len(weights) == 175
    assert {weight["scheme"] for weight in weights} == {"int8"}
    assert [w["shape"] for w in weights if w["role"] == "table"] == [[1, 1, 512, 256]] * 4
    assert Counter(w["scales"] for w in weights) == {"channel": 171, "tensor": 4}
    assert weights[0]["bytes"] == 201851072 - 64  # From its first blob to the next constant's.
    assert [text.split(" (")[0] for text in report["warnings"]] == [
        "4 rotary tables quantized like a weight",
        "an infinite mask is multiplied",
        "145 of 145 norms square in fp16",
        "96 tensors",  # Of rank 5, as grouped attention repeats its keys and values.
    ]


@pytest.mark.slow
def test_the_embedders_recipe_marks_its_accident(shared):
    text = write_recipe(inspect_model(shared / "dumps/embedder.mil"))
    assert YAML(typ="safe").load(text) == {
        "target": {"os": "ios18"},
        "quantize": {"scheme": "int8", "rules": [{"role": "table", "scheme": "int8"}]},
    }
    assert re.search(r"# Probably an accident[^{]*\{role: table", text)
    assert "NOT EXACT" not in text


@pytest.mark.slow
def test_the_speech_decoders_shapes_come_from_its_offsets(inspected):
    report = inspected("tts_step.mil")
    weights = report["weights"]
    assert Counter((*w["consumers"], *w["shape"]) for w in weights) == {
        ("gather", 2048, 768): 1,
        ("linear", 2304, 768): 12,
        ("linear", 768, 768): 12,
        ("linear", 128, 768): 12,
        ("linear", 768, 128): 12,
        ("linear", 16192, 768): 1,
        ("conv", 3072, 768, 1): 12,
        ("conv", 768, 3072, 1): 12,
    }
    assert {(w["scheme"], w["alternative_scheme"]) for w in weights} == {("int8", "uint8-sym")}
    assert mentions(report["inferred"], "zero point is constant")
    assert mentions(report["unknown"], "signedness of 74 weights")
    assert (report["os"], report["truncated"], report["warnings"]) == ("ios17", False, [])


@pytest.mark.slow
def test_the_language_models_tied_embedding_is_one_weight(inspected):
    report = inspected("llm_step.mil")
    [tied] = [weight for weight in report["weights"] if 217232 in weight["shape"]]
    assert tied["roles"] == ["embedding", "head"]
    assert len(report["weights"]) == 28 * 7 + 1
    # Its norms square in fp32.
    warning, size, rank = report["warnings"]
    assert "[1, 1, 217232]) may leave the Neural Engine" in size
    assert "[28, 1, 4, 2048, 128]) of a rank above 4" in rank
    assert "left in float ('tok_weight_to_fp16'" in warning


def test_the_depth_decoder_has_one_unsafe_norm(inspected):
    report = inspected("depth_decoder.mil")
    assert report["functions"] == ["depth_in", "depth_pass"]
    [stacked] = [weight for weight in report["weights"] if weight["consumers"] == ["matmul"]]
    assert (stacked["shape"], stacked["role"]) == ([12, 1024, 2017], "head")
    [warning] = mentions(report["warnings"], "norm")
    assert warning.startswith("1 of 14 norms squares in fp16 ('var_518_cast_fp16')")


def test_the_vision_tower_is_cut_off_and_has_a_custom_op(inspected, shared):
    report = inspected("vision_tower.fx.txt")
    text = (shared / "dumps/vision_tower.fx.txt").read_text()
    roles = {weight["name"]: weight["role"] for weight in report["weights"]}
    assert list(roles) == re.findall(r"placeholder\[target=(p_\w+)", text)
    assert sum(report["ops"].values()) == text.count("call_function[")
    assert report["ops"]["aten.linear.default"] == 25
    assert report["custom_ops"] == ["onnx_plug.qwen_sdpa_attention_loopmha.default"]
    assert list(report["inputs"]["forward"]) == ["hidden_states", "grid_thw"]
    assert report["truncated"]
    assert mentions(report["unknown"], "p_blocks_4_")
    assert roles["p_patch_embed_proj_weight"] == "conv"
    assert (
        roles["p_blocks_0_attn_qkv_weight"] == roles["p_blocks_0_attn_proj_weight"] == "attention"
    )
    assert roles["p_blocks_0_mlp_up_proj_weight"] == "mlp"
    assert roles["p_blocks_9_mlp_up_proj_weight"] == "unknown"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["embedder", "llm_step", "depth_decoder"])
def test_shapes_recovered_from_a_stripped_dump_are_the_true_ones(shared, name):
    text = (shared / "dumps" / f"{name}.mil").read_text()
    typed = inspect_text(text, name, "MIL text")
    stripped = inspect_text(re.sub(r"<[^>]*>", "", text), name, "MIL text")
    truth = {w.name: (w.shape, w.scheme, w.roles) for w in typed.weights}
    shaped = {w.name: (w.shape, w.scheme, w.roles) for w in stripped.weights if w.shape}
    assert shaped.items() <= truth.items()
    assert len(shaped) >= len(truth) - 4
    assert (stripped.ops, stripped.os, stripped.truncated) == (typed.ops, typed.os, False)
    for words in ("norm", "mask", "rotary"):
        assert mentions(stripped.warnings, words) == mentions(typed.warnings, words)


@pytest.mark.parametrize("variant", ["fp16", "int8", "palette_4bit"])
def test_a_package_its_compiled_form_and_its_text_agree(shared, variant):
    compiled = shared / f"models/compiled/silero_v6_{variant}.mlmodelc"
    paths = (
        shared / f"models/packages/silero_v6_{variant}.mlpackage",
        compiled,
        compiled / "model.mil",
    )
    package, *others = ([w.to_json() for w in inspect_model(path).weights] for path in paths)
    assert package
    assert others == [package, package]


def test_every_compiled_model_is_inspected_with_or_without_weights(cli, shared):
    folders = sorted((shared / "models/compiled").iterdir())
    assert len(folders) >= 9
    for folder in folders:
        status, output, _ = cli("inspect", folder)
        assert status == 0
        assert output.startswith(f"{folder}: compiled model")
        assert "TRUNCATED" not in output
        assert "values of the weights" not in output or not (folder / "weights").exists()


def test_a_pipelines_other_stages_are_named(shared):
    report = inspect_model(shared / "models/packages/yolov8n_pipeline.mlpackage")
    assert {weight.roles for weight in report.weights} >= {("conv",)}
    assert mentions(report.unknown, "nonMaximumSuppression")


@pytest.mark.slow
def test_inspection_imports_neither_torch_nor_coremltools(shared):
    command = [sys.executable, "-X", "importtime", "-m", "quantlab", "inspect"]
    done = subprocess.run(
        [*command, shared / "dumps/depth_decoder.mil"], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "quantlab.models.inspect" in imported
    assert not imported & {"torch", "coremltools", "transformers"}
