"""Each reported limit of the Neural Engine, from just within it and just past it."""

import json
from pathlib import Path

import feature_packages
import pytest

from quantlab.mil.package import Package
from quantlab.mil.parts import joined
from quantlab.mil.read import read_package
from quantlab.mil.text.salvage import salvage
from quantlab.mil.text.tokens import Source
from quantlab.mil.values import AbsentWeights
from quantlab.models.inspect.dump import read_functions
from quantlab.models.inspect.neural_engine import neural_engine_findings, text_findings


def found(findings):
    return {finding.limit: finding.names for finding in findings}


def in_text(inputs, body="", result="x", attributes=""):
    text = (
        f"program(1.3) {{ func main<ios18>({inputs}) {attributes} {{\n{body}\n}} -> ({result}); }}"
    )
    return text_findings(read_functions(salvage(Source(text, "dump")), {}).functions, text)


def without_weights(*kind, edit=lambda _: None):
    spec = read_package(feature_packages.package(*kind)).spec
    edit(spec)
    return Package(Path("model.mlpackage"), spec, AbsentWeights(Path()))


@pytest.mark.parametrize(
    ("declared", "limits"),
    [
        ("tensor<fp16, [1, 65536, 1, 16384]>", []),
        ("tensor<fp16, [1, 49152, 1, 1]>", []),
        ("tensor<fp16, [1, ?, 8]>", []),
        ("tensor<fp16, [1, 65537, 1, 1]>", ["size"]),
        ("tensor<fp16, [1, 16385, 1]>", ["size"]),
        ("tensor<fp16, [?, 16385]>", ["size"]),
        ("tensor<fp16, [2, 1, 4, 8, 16]>", ["rank"]),
        ("state<tensor<fp16, [1, 3, 7, 96]>>", []),
        ("state<tensor<fp16, [1, 4, 32, 80]>>", ["state"]),
        ("state<tensor<fp16, [2, 1, 4, 32768, 80]>>", ["size", "rank", "state"]),
    ],
)
def test_the_limits_on_types(declared, limits):
    assert found(in_text(f"{declared} x")) == dict.fromkeys(limits, ("x",))


def test_wide_logits_are_found_and_their_weight_is_not():
    blob = 'BLOBFILE(path = string("@model_path/weights/weight.bin"), offset = uint64(64))'
    body = f"""
    tensor<fp16, [49152, 8]> w = const()[name = string("w"), val = tensor<fp16, [49152, 8]>({blob})];
    tensor<fp16, [1, 49152]> logits = linear(weight = w, x = x)[name = string("logits")];
    """  # noqa: E501
    (finding,) = in_text("tensor<fp16, [1, 8]> x", body, "logits")
    assert finding.names == ("logits",)
    assert "[1, 49152]" in finding.sentence
    assert "published guidance" in str(finding)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (("ranged",), {"range": ("x",)}),
        (("flexible_image", "range"), {"range": ("x",)}),
        (("enumerated",), {}),
        (("flexible_image", "enumerated"), {}),
        (("two_functions",), {}),
        (("mixed_pipeline",), {}),
    ],
    ids=str,
)
def test_only_a_range_of_shapes_is_remarked_on(kind, expected):
    assert found(neural_engine_findings(without_weights(*kind))) == expected


@pytest.mark.parametrize(
    ("top", "limits"),
    [(1, []), (16384, ["range"]), (640000, ["size", "range"]), (-1, ["size", "range"])],
)
def test_a_range_counts_at_its_top_in_any_part(top, limits):
    def edit(spec):
        spec.description.input[0].type.multiArrayType.shapeRange.sizeRanges[0].upperBound = top

    parts = {"encoder": without_weights("plain"), "decoder": without_weights("ranged", edit=edit)}
    assert list(found(neural_engine_findings(joined(parts)))) == limits


def test_an_enumerated_shape_can_be_too_large():
    def edit(spec):
        spec.description.input[0].type.multiArrayType.enumeratedShapes.shapes[2].shape[0] = 20000

    assert found(neural_engine_findings(without_weights("enumerated", edit=edit))) == {
        "size": ("x",)
    }


@pytest.mark.parametrize(
    ("shapes", "limits"),
    [
        ('"RangeDims", {{"x", [[1, 1], [8, 512]]}}', ["range"]),
        ('"RangeDims", {{"x", [[1, 1], [8, 8]]}}', []),
        ('"RangeDims", {{"x", [[1, 1], [8, -1]]}}', ["size", "range"]),
        ('"EnumeratedShapes", {{"0a", {{"x", [1, 8]}}}, {"0b", {{"x", [2, 512]}}}}', []),
        ('"EnumeratedShapes", {{"0a", {{"x", [1, 8]}}}, {"0b", {{"x", [1, 20000]}}}}', ["size"]),
    ],
)
def test_text_gives_its_flexible_shapes_even_without_their_types(shapes, limits):
    attribute = '[FlexibleShapeInformation = tuple>>((("DefaultShapes", {{"x", [1, 8]}}), (%s)))]'
    findings = in_text("tensor<fp16, [?, ?]> x", attributes=attribute % shapes)
    assert found(findings) == dict.fromkeys(limits, ("x",))


def test_inspect_warns_of_a_package(cli):
    _, output, _ = cli("inspect", feature_packages.package("ranged"), "--json")
    (warning,) = json.loads(output)["warnings"]
    assert "'x'; reaches [5, 8]) with a range of shapes" in warning


@pytest.mark.parametrize(
    ("name", "ranges"), [("parakeet_eou_preprocessor", 1), ("minilm_l6_v2_b", 0)]
)
def test_inspect_warns_of_a_compiled_model_without_weights(name, ranges, shared, cli):
    _, output, _ = cli("inspect", shared / f"models/compiled/{name}.mlmodelc", "--json")
    assert output.count("reaches [1, 32000]) with a range") == output.count("a range") == ranges
