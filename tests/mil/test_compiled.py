import contextlib
import copy
import json
import shutil
import struct

import numpy as np
import pytest
from builders import reload_with_coremltools
from feature_packages import PROGRAMS, package, read_spec
from hypothesis import given, settings
from hypothesis import strategies as st
from mil_printer import compile_package

import quantlab
from quantlab.mil.compiled import read_compiled, rebuild_model
from quantlab.mil.proto import model_pb
from quantlab.mil.read import read_package
from quantlab.mil.text import read_program
from quantlab.mil.validate import validate
from quantlab.mil.write import write_package
from quantlab.support.errors import InputError, QuantlabWarning, recorded_warnings

SILERO = ["silero_v6_fp16", "silero_v6_int8", "silero_v6_palette_4bit"]

pytestmark = pytest.mark.filterwarnings("ignore:.*has no metadata.json")


def sample(shared, name):
    return shared / "models" / "compiled" / f"{name}.mlmodelc"


def without_metadata(folder):
    (folder / "metadata.json").unlink()
    return folder


def folder_of(tmp_path, function):
    folder = tmp_path / "model.mlmodelc"
    folder.mkdir()
    (folder / "model.mil").write_text(f"program(1.3) {{ func {function}; }}")
    return folder


def rewrite(source, folder):
    """The path of a package written from `source`, which both checkers accept."""
    written = write_package(source, folder / "out.mlpackage")
    validate(written)
    assert set(reload_with_coremltools(written.path).functions) == set(source.stages[0].functions)
    return written.path


def assert_same_model(rebuilt, original):
    # The compiler sorts a function's inputs and the build's notes, whose order has no meaning.
    specs = [copy.deepcopy(spec) for spec in (rebuilt, original)]
    for spec in specs:
        spec.description.metadata.SetInParent()
        for notes in spec.mlProgram.attributes.values():
            notes.immediateValue.dictionary.values.sort(key=str)
        for function in spec.mlProgram.functions.values():
            function.inputs.sort(key=lambda variable: variable.name)
            for op in function.block_specializations[function.opset].operations:
                if op.type == "classify":
                    del op.attributes["name"]
    assert specs[0].description == specs[1].description
    assert specs[0] == specs[1]


@pytest.mark.parametrize("name", SILERO)
def test_silero_is_rebuilt_as_the_package_that_it_was_compiled_from(shared, name):
    original = read_spec(shared / "models" / "packages" / f"{name}.mlpackage")
    with recorded_warnings() as warnings:
        assert_same_model(read_package(sample(shared, name)).spec, original)
    assert not warnings


@pytest.mark.parametrize("name", SILERO)
def test_silero_predicts_as_its_package_before_and_after_a_rewrite(shared, name, tmp_path):
    rewritten = rewrite(read_package(sample(shared, name)), tmp_path)
    original = quantlab.load(shared / "models" / "packages" / f"{name}.mlpackage")
    rng = np.random.default_rng(0)
    inputs = {n: rng.normal(0, 0.1, kind.shape) for n, kind in original.inputs.items()}
    expected = original.predict(inputs)
    assert expected["new_hidden_state"].std() > 0
    for path in (sample(shared, name), rewritten):
        np.testing.assert_equal(quantlab.load(path).predict(inputs), expected)


def test_the_description_is_the_one_that_the_compiler_archived(shared):
    folder = sample(shared, "minilm_l6_v2_b")
    archive = (folder / "coremldata.bin").read_bytes()
    (size,) = struct.unpack_from("<Q", archive, 0x4B)
    expected = model_pb.ModelDescription.FromString(archive[0x53 : 0x53 + size])
    assert len(expected.input[0].type.multiArrayType.enumeratedShapes.shapes) == 30
    assert read_compiled(folder).spec.description == expected


@pytest.mark.parametrize(
    "name", ["minilm_l6_v2_b", "parakeet_eou_decoder", "parakeet_eou_preprocessor"]
)
def test_the_text_alone_gives_the_same_feature_types(shared, name, tmp_path):
    def types(path):
        described = read_compiled(path).spec.description
        return {feature.name: feature.type for feature in [*described.input, *described.output]}

    alone = shutil.copyfile(sample(shared, name) / "model.mil", tmp_path / "dump.mil")
    assert types(alone) == types(sample(shared, name))


@pytest.mark.parametrize("kind", PROGRAMS, ids="-".join)
def test_every_kind_of_program_is_rebuilt(kind, tmp_path):
    with recorded_warnings() as warnings:
        rebuilt = read_package(compile_package(package(*kind), tmp_path))
    assert not warnings
    assert_same_model(rebuilt.spec, read_spec(package(*kind)))
    rewrite(rebuilt, tmp_path)


@pytest.mark.parametrize("kind", ["stateful", "ranged", "enumerated", "optional"])
def test_shapes_defaults_and_state_need_no_metadata(kind, tmp_path):
    def types(described):
        return {f.name: f.type for f in [*described.input, *described.state]}

    with pytest.warns(QuantlabWarning, match="image types, class labels and user metadata"):
        rebuilt = read_package(without_metadata(compile_package(package(kind), tmp_path)))
    assert types(rebuilt.spec.description) == types(read_spec(package(kind)).description)


def test_a_real_stateful_text_runs_and_is_rewritten(shared, tmp_path):
    source = read_package(sample(shared, "tiny_stateful_fp16"))
    model = quantlab.load(rewrite(source, tmp_path))
    state = model.make_state()
    assert [model.predict({"x": [[1] * 4]}, state)["y"][0, 0] for _ in range(3)] == [2, 3, 4]


def test_the_default_function_is_guessed_aloud(shared, tmp_path):
    with pytest.warns(QuantlabWarning, match="default function is unknown.*'first'"):
        source = read_package(sample(shared, "tiny_flexible_multifunction"))
    out = rewrite(source, tmp_path)
    assert quantlab.load(out).input_shapes("input").default == (4,)
    shapes = quantlab.load(out, "second").input_shapes("input")
    assert (shapes.default, shapes.ranges) == ((2,), ((0, 4),))


def test_unknown_shapes_and_attributes_are_warned_of(tmp_path):
    function = 'main<ios18>(tensor<fp32, [?, 2]> x) [Note = string("n")] {} -> (x)'
    with recorded_warnings() as warnings:
        model = quantlab.load(folder_of(tmp_path, function))
    assert model.input_shapes("x").ranges == ((1, None), (2, 2))
    assert "which shapes the input 'x' takes" in warnings[2]
    assert "left out: Note" in warnings[0]
    assert not model.package.spec.mlProgram.functions["main"].attributes


RESAMPLE = """main<ios17>(tensor<fp32, [1, 1, 2, 2]> x) {
    tensor<fp32, [1, 1, 1, 2]> y = resample(coordinates = x, coordinates_format = string("xy"),
        coordinates_type = string("absolute"), x = x);
} -> (y)"""


def test_parameters_that_the_compiler_adds_are_removed(tmp_path):
    (op,) = read_package(folder_of(tmp_path, RESAMPLE)).functions[0].ops
    assert list(op.inputs) == ["coordinates", "x"]


def test_added_parameters_that_matter_are_refused(tmp_path):
    with pytest.raises(InputError, match="coordinates_format other than 'xy'"):
        read_package(folder_of(tmp_path, RESAMPLE.replace('"xy"', '"yx"')))


@pytest.mark.parametrize(
    ("file", "content", "problem"),
    [
        ("coremldata.bin", "", "has no model.mil"),
        ("model.espresso.net", "{}", "compiled legacy model"),
        ("model0/model.mil", "", r"compiled pipeline.*program stages: .*model0"),
        ("model.mil", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("model.mil", "program(1.3) {", r"model\.mil, line 1, column 15: .* cut off"),
    ],
)
def test_other_compiled_folders_are_explained(file, content, problem, tmp_path):
    path = tmp_path / "model.mlmodelc" / file
    path.parent.mkdir(parents=True)
    path.write_text(content)
    with pytest.raises(InputError, match=problem):
        read_package(tmp_path / "model.mlmodelc")


def test_missing_weights_give_one_message(tmp_path):
    folder = without_metadata(compile_package(package("plain"), tmp_path))
    shutil.rmtree(folder / "weights")
    with recorded_warnings() as warnings, pytest.raises(InputError, match="bin is missing"):
        read_package(folder)
    assert not warnings


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda text: text[:50], "is damaged"),
        (lambda text: text[1:-1], "not an array of one object"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: text.replace('"x"', '"z"'), r"another model: it lists the inputs \['z'\]"),
        (lambda text: text.replace("[1, 8]", "[1, 9]"), r"'x' has the shape \[1, 9\]"),
        (lambda text: text.replace("Float32", "Float8"), "'Float8' is missing or unknown"),
    ],
)
def test_bad_metadata_is_named(change, problem, tmp_path):
    file = compile_package(package("plain"), tmp_path) / "metadata.json"
    file.write_text(change(file.read_text()))
    with pytest.raises(InputError, match=rf"metadata\.json.*{problem}"):
        read_package(file.parent)


@pytest.fixture(scope="module")
def compiled_parts(tmp_path_factory):
    folders = [compile_package(package(*k), tmp_path_factory.mktemp("c")) for k in PROGRAMS]
    return [
        (read_program((f / "model.mil").read_bytes()), (f / "metadata.json").read_text())
        for f in folders
    ]


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


ODD_VALUES = [None, -1, 2**70, 1.5, "", "[[1]]", "Image", "State", "\ud800", [], [1, "a"], {"a": 1}]


@pytest.mark.slow
@settings(max_examples=300)
@given(data=st.data(), value=st.sampled_from(ODD_VALUES))
def test_any_change_to_metadata_raises_nothing_but_input_errors(compiled_parts, data, value):
    program, text = compiled_parts[data.draw(st.integers(0, len(PROGRAMS) - 1))]
    (metadata,) = json.loads(text)
    found = list(places(metadata))
    holder, key = found[data.draw(st.integers(0, len(found) - 1))]
    holder[key] = value
    with contextlib.suppress(InputError):
        assert rebuild_model(program, metadata, package("plain")).spec.SerializeToString()
