"""Dumps as people paste them: decorated, joined, stripped, cut off and damaged."""

import codecs
import html
import json
import re

import pytest
from builders import build, normal
from coremltools.converters.mil import Builder as mb
from feature_packages import read_spec
from hypothesis import given
from hypothesis import strategies as st
from mil_printer import Printer
from pastes import PASTES, paste

from quantlab.mil.read import read_package
from quantlab.mil.text.pasted import read_dump
from quantlab.models.inspect import inspect_model
from quantlab.models.inspect.recipe import write_recipe
from quantlab.models.inspect.summary import summarize
from quantlab.support.errors import InputError
from quantlab.weights.prepare import prepare
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.write import write_plan

SHAPES = {"a": (128, 64), "b": (128, 128), "c": (192, 128)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pasted")


@pytest.fixture(scope="module")
def source(folder):
    def body(x):
        for seed, (name, shape) in enumerate(SHAPES.items()):
            weight = mb.const(val=normal(*shape, seed=seed), name=f"{name}_to_fp16")
            bias = mb.const(val=normal(shape[0], seed=seed), name=f"{name}_bias_to_fp16")
            x = mb.relu(x=mb.linear(x=x, weight=weight, bias=bias))
        return x

    return read_package(build(folder / "float.mlpackage", body, [((1, 64), "fp16")], os=17))


def text_of(source, name, folder, os=None):
    scheme = parse_scheme(name)
    prepared = prepare(source, [scheme], [], os)
    out = folder / f"{name}-{os}.mlpackage"
    write_plan(prepared.package, prepared.uniform(scheme), out)
    return Printer("1.3" if os == 18 else "1.0").program(read_spec(out).mlProgram)


@pytest.fixture(scope="module")
def text(source, folder):
    return text_of(source, "int8", folder)


def inspected(text, folder):
    (folder / "dump.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return inspect_model(folder / "dump.txt")


def strip(text):
    return re.sub(r"<[^>]*>", "", text)


@pytest.mark.slow
@given(pastes=PASTES)
def test_decoration_changes_nothing(text, folder, pastes):
    assert inspected(paste(text, pastes), folder).to_json() == inspected(text, folder).to_json()
    assert not inspected(paste(text, pastes), folder).truncated
    assert read_dump(folder / "dump.txt").split() == text.split()


def test_escaped_markup_and_utf16_are_read(text, folder):
    expected = inspected(text, folder).to_json()
    assert inspected(f"<pre>{html.escape(text)}</pre>", folder).to_json() == expected
    assert inspected(codecs.BOM_UTF16_LE + text.encode("utf-16-le"), folder).to_json() == expected


@given(data=st.data(), pastes=PASTES, is_stripped=st.booleans())
def test_a_cut_keeps_every_whole_statement(text, folder, data, pastes, is_stripped):
    text = strip(text) if is_stripped else text
    kept = text[: data.draw(st.integers(len("program(1.0)"), len(text) - 1))]
    report = inspected(paste(kept, pastes), folder)
    assert report.truncated
    assert sum(report.ops.values()) == kept.count("];")
    assert "cut off" in summarize(report)


def test_a_dump_that_lost_its_start_is_read_from_the_next_statement(text, folder):
    report = inspected(text[text.index("a_bias_to_fp16") + 3 :], folder)
    assert report.truncated
    assert report.ops["linear"] == 3
    assert {"b_to_fp16", "c_to_fp16"} <= {weight.name for weight in report.weights}
    assert "lost its beginning" in summarize(report)


@pytest.mark.slow
@given(data=st.data(), is_stripped=st.booleans())
def test_damage_gives_a_report_or_one_message(text, folder, data, is_stripped):
    pieces = re.findall(r"\w+|\W", strip(text) if is_stripped else text)
    places = st.integers(0, len(pieces) - 1)
    for _ in range(data.draw(st.integers(1, 4))):
        start, length = data.draw(places), data.draw(st.sampled_from([1, 1, 3, 40, 400]))
        pieces[start : start + length] = data.draw(st.lists(st.sampled_from(pieces), max_size=2))
    try:
        report = inspected("".join(pieces), folder)
        assert json.dumps(report.to_json())
        assert summarize(report)
        assert write_recipe(report)
    except InputError as error:
        assert "\n" not in str(error)  # noqa: PT017


@pytest.mark.parametrize(
    "statement",
    [
        "mul(x = x, y = x);",
        "tensor<fp16, [?, 64]> w = const()[val = tensor<fp16, [1]>([0x1p+0])];",
        "tensor<fp16, [64, 64]> w = constexpr_lut_to_dense(indices = x, lut = fp16(0x1p+0));",
        "tensor<fp16, [64, 64]> w = constexpr_blockwise_shift_scale(data = int8(1));",
        "...;",
    ],
)
def test_a_senseless_statement_is_counted_and_left_out(folder, statement):
    body = f"{statement} tensor<fp16, [2]> y = relu(x = x);"
    text = f"program(1.3) {{ func main<ios18>(tensor<fp16, [2]> x) {{ {body} }} -> (y); }}"
    report = inspected(text, folder)
    assert (report.ops, report.truncated) == ({"relu": 1}, True)
    assert report.unknown == ["What 1 damaged statement said."]


@pytest.mark.parametrize(
    ("name", "os", "listed", "alternative"),
    [
        ("int8", 17, "int8", "uint8-sym"),
        ("uint8-sym", 17, "int8", "uint8-sym"),
        ("uint8", 17, "uint8", "int8-offset"),
        ("int8", 18, "int8", None),
        ("uint8-sym", 18, "uint8-sym", None),
        ("int4", 18, "int4", None),
        ("int4-b32", 18, "int4-b32", None),
        ("int8-b16", 18, "int8-b16", None),
    ],
)
def test_schemes_and_shapes_are_read_without_values_or_types(
    source, folder, name, os, listed, alternative
):
    text = text_of(source, name, folder, os)
    assert [weight.scheme for weight in inspected(text, folder).weights] == [name] * 3
    weights = inspected(strip(text), folder).weights
    assert [weight.shape for weight in weights] == list(SHAPES.values())
    assert {(weight.scheme, weight.alternative) for weight in weights} == {(listed, alternative)}


@pytest.mark.parametrize(
    "content",
    [b"", b"Dear Ann,\n1\n2\n", b"def forward(self, x):\n    return x\n", b"\xff\xd8\xff\0", b"{}"],
)
def test_text_that_is_no_dump_gets_one_line(cli, tmp_path, content):
    (tmp_path / "notes.mil").write_bytes(content)
    status, output, errors = cli("inspect", tmp_path / "notes.mil", "--json")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert ("is not a graph dump" if content.isascii() else "is not UTF-8 text") in errors


def test_a_missing_path_and_clashing_options_are_refused(cli, source, tmp_path):
    assert "does not exist" in cli("inspect", tmp_path / "absent.mil")[2]
    assert "give one of them" in cli("inspect", source.path, "--json", "--recipe")[2]


def test_a_dump_given_as_a_model_points_to_rebuild(text, tmp_path):
    (tmp_path / "dump.mil").write_text(text)
    with pytest.raises(InputError, match="quantlab rebuild"):
        read_package(tmp_path / "dump.mil")


def test_the_rebuild_command_replaces_nothing_unasked(cli, text, tmp_path):
    (tmp_path / "dump.mil").write_text(text)
    command = "rebuild", tmp_path / "dump.mil", "--out", tmp_path / "out.mlpackage"
    assert cli(*command)[0] == 0
    assert {weight.scheme for weight in inspect_model(command[-1]).weights} == {"int8"}
    assert "already exists" in cli(*command, "--float")[2]
    assert cli(*command, "--float", "--force")[0] == 0
    assert {weight.scheme for weight in inspect_model(command[-1]).weights} == {"fp16"}
