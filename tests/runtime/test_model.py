import re

import numpy as np
import pytest
import torch
from builders import build, normal
from coremltools.converters.mil import Builder as mb
from feature_packages import LABELS, SECOND_WEIGHT, WEIGHT, copy_of, package
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import quantlab
from quantlab.mil.dtypes import DTYPES
from quantlab.mil.read import read_package
from quantlab.runtime.features import as_declared
from quantlab.runtime.model import Model
from quantlab.runtime.state import StateCell
from quantlab.support.errors import InputError, QuantlabWarning, recorded_warnings

X = normal(1, 8, seed=5, scale=1, dtype=np.float32)
PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 10
STEP = {"x": [1, 2, 3, 4], "index": [2, 2]}


def load(*kind, **options):
    return quantlab.load(package(*kind), device="cpu", **options)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def refuses(problem):
    return pytest.raises(InputError, match=re.escape(problem))


@pytest.mark.parametrize(
    "x",
    [X, X.astype(">f8"), X.tolist(), X[:, ::-1].copy()[:, ::-1], torch.tensor(X).requires_grad_()],
    ids=["array", "big-endian", "list", "reversed view", "tensor"],
)
def test_any_container_of_numbers_is_taken(x):
    y = load("plain").predict({"x": x})["y"]
    assert y.dtype == np.float32
    close(y, X @ WEIGHT.T)


def test_inputs_and_outputs_have_their_declared_types():
    model = load("typed")
    assert {name: str(t) for name, t in model.inputs.items()} == {
        "ids": "int32[2]",
        "half": "fp16[1]",
    }
    assert list(model.outputs) == ["next", "same"]
    outputs = model.predict({"ids": np.array([True, False]), "half": 0.1})
    np.testing.assert_array_equal(outputs["next"], np.int32([2, 1]), strict=True)
    np.testing.assert_array_equal(outputs["same"], np.float32([np.float16(0.1)]), strict=True)


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1, 2**63, 1.5, np.nan, np.inf])
def test_an_integer_input_is_never_wrapped(value):
    with refuses("the input 'ids' is int32, which cannot hold the value"):
        load("typed").predict({"ids": [0, value], "half": [0]})


@given(
    st.sampled_from(["int8", "uint8", "int16", "uint16", "int32"]), st.integers(0, 63), st.data()
)
def test_an_integer_is_kept_exactly_or_refused(name, bits, data):
    value = data.draw(st.sampled_from([2**bits - 1, 2**bits, -(2**bits), 1 - 2**bits]))
    if np.iinfo(name).min <= value <= np.iinfo(name).max:
        assert as_declared([value], DTYPES[name], "x").tolist() == [value]
    else:
        with refuses("cannot hold"):
            as_declared([value], DTYPES[name], "x")


def test_an_input_that_overflows_fp16_is_warned_of():
    with pytest.warns(QuantlabWarning, match="'half' has values past the range of fp16"):
        assert load("typed").predict({"ids": [0, 0], "half": [-1e9]})["same"] == -np.inf


@pytest.mark.parametrize(
    ("inputs", "problem"),
    [
        ({}, "the input 'x' is missing. The model expects: x (fp32 [1, 8])."),
        ({"X": X}, "unknown input 'X'; did you mean 'x'?"),
        ({"x": X, "mask": X}, "unknown input 'mask'"),
        ({"x": X[0]}, "has the shape [8]; the model expects [1, 8]"),
        ({"x": "text"}, "takes numbers"),
        ({"x": X * 1j}, "takes numbers"),
        ({"x": [[1], [1, 2]]}, "is not an array"),
        ({"x": Image.new("L", (8, 1))}, "expects an array, not an image"),
        (X, "as a dictionary"),
    ],
)
def test_wrong_inputs_say_what_is_expected(inputs, problem):
    with refuses(problem):
        load("plain").predict(inputs)


@pytest.mark.parametrize(
    ("kind", "allowed", "expected"),
    [("ranged", {1, 2, 3, 4, 5}, "[1 to 5, 8]"), ("enumerated", {1, 2, 4}, "[1, 8] or [4, 8]")],
)
def test_flexible_shapes_are_enforced(kind, allowed, expected):
    model = load(kind)
    assert model.input_shapes("x").default == (2, 8)
    assert model.input_shapes("x").ranges == ((1, max(allowed)), (8, 8))
    for rows in range(7):
        x = normal(rows, 8, dtype=np.float32)
        if rows in allowed:
            close(model.predict({"x": x})["y"], x @ WEIGHT.T)
        else:
            with refuses(expected):
                model.predict({"x": x})


def test_optional_inputs_take_their_defaults():
    model = load("optional")
    np.testing.assert_equal(model.predict({"x": [1, 2]}), {"y": [2.5, 5], "more": [8]})
    given = {"x": [1, 2], "gain": [3, 3], "count": None}
    np.testing.assert_equal(model.predict(given), {"y": [3, 6], "more": [8]})


@pytest.mark.parametrize(("space", "order"), [("RGB", [0, 1, 2]), ("BGR", [2, 1, 0])])
def test_colour_images(space, order):
    model = load("image", space)
    tensor = PIXELS.transpose(2, 0, 1)[order][None]
    for picture in (Image.fromarray(PIXELS), tensor):
        outputs = model.predict({"picture": picture})
        np.testing.assert_array_equal(outputs["array"], tensor)
        assert outputs["doubled"].mode == "RGB"
        np.testing.assert_array_equal(outputs["doubled"], np.minimum(PIXELS * 2.0, 255))


@pytest.mark.parametrize(
    ("space", "pixels", "largest"),
    [
        ("GRAYSCALE", PIXELS[..., 0], 255),
        ("GRAYSCALE_FLOAT16", PIXELS[..., 0] + np.float32(0.25), 999),
    ],
)
def test_grayscale_images(space, pixels, largest):
    picture = Image.fromarray(pixels)
    outputs = load("image", space).predict({"picture": picture})
    np.testing.assert_array_equal(outputs["array"], pixels[None, None])
    assert outputs["doubled"].mode == picture.mode
    np.testing.assert_array_equal(outputs["doubled"], np.minimum(pixels * 2.0, largest))


@pytest.mark.parametrize(
    ("picture", "problem"),
    [
        (Image.new("RGBA", (3, 2)), 'image.convert("RGB")'),
        (Image.new("RGB", (2, 3)), "is 2 wide and 3 high; the model expects [1, 3, 2, 3]"),
        (PIXELS, "expects [1, 3, 2, 3] (batch, channels, height, width)"),
    ],
)
def test_wrong_images(picture, problem):
    with refuses(problem):
        load("image", "RGB").predict({"picture": picture})


@pytest.mark.parametrize(("flexibility", "wrong"), [("range", (4, 9)), ("enumerated", (4, 3))])
def test_flexible_image_sizes(flexibility, wrong):
    model = load("flexible_image", flexibility)
    assert model.predict({"x": Image.new("RGB", (9, 4))})["y"].shape == (1, 3, 4, 9)
    with refuses("the model expects"):
        model.predict({"x": Image.new("RGB", wrong)})


@pytest.mark.parametrize(("kind", "labels"), [("string", LABELS), ("int64", [7, -3, 2**40, 0])])
def test_a_classifier_gives_a_label_and_a_dictionary(kind, labels):
    scores = np.exp(X @ WEIGHT.T)[0]
    outputs = load("classifier", kind).predict({"x": X})
    assert outputs["label"] == labels[scores.argmax()]
    assert type(outputs["label"]) is type(labels[0])
    assert outputs["label_probs"] == pytest.approx(
        dict(zip(labels, scores / scores.sum(), strict=True))
    )


def test_outputs_alias_neither_constants_nor_inputs(tmp_path):
    def body(x):
        return mb.identity(x=WEIGHT, name="weight"), mb.identity(x=x, name="same")

    model = quantlab.load(build(tmp_path / "m.mlpackage", body, [((1, 8), "fp32")]))
    x = X.copy()
    for array in model.predict({"x": x}).values():
        array[...] = 0
    np.testing.assert_equal(model.predict({"x": x}), {"weight": WEIGHT, "same": X})


def test_state_carries_over_and_is_private():
    model = load("stateful")
    assert (list(model.inputs), list(model.states)) == (["x", "index"], ["total"])
    state, other = model.make_state(), model.make_state()
    model.predict(STEP, state)["sum"][:] = 99
    state.read_state("total")[:] = 99
    assert model.predict(STEP, state=state)["sum"].tolist() == [2, 4, 6, 8]
    assert other.read_state("total").tolist() == [0, 0, 0, 0]
    values = np.float32([10, 20, 30, 40])
    other.write_state("total", values)
    values[:] = 0
    assert model.predict(STEP, other)["sum"].tolist() == [11, 22, 33, 44]


def test_a_failed_prediction_leaves_the_state():
    model = load("stateful")
    state = model.make_state()
    model.predict(STEP, state)
    with refuses("reshape op 'shaped'"):
        model.predict(STEP | {"index": [3, 3]}, state)
    assert state.read_state("total").tolist() == STEP["x"]


def test_wrong_states(tmp_path):
    model = load("stateful")
    with refuses("the model keeps state (total)"):
        model.predict(STEP)
    twin = quantlab.load(copy_of("stateful", tmp_path), device="cpu")
    for state in (twin.make_state(), load("plain").make_state(), {}):
        with refuses("not made for this model"):
            model.predict(STEP, state)
    state = model.make_state()
    with refuses("'total' is a state"):
        model.predict(STEP | {"total": [0] * 4}, state)
    with refuses("did you mean 'total'"):
        state.read_state("totl")
    with refuses("has the shape [4], not [2]"):
        state.write_state("total", [1, 2])


def test_a_model_without_state_takes_its_empty_one():
    model = load("plain")
    close(model.predict({"x": X}, model.make_state())["y"], X @ WEIGHT.T)


def test_a_state_that_predict_wrote_can_be_differentiated_through():
    model = load("stateful")
    state = model.make_state()
    model.predict(STEP, state)
    values = model.prepare(STEP, state)
    assert isinstance(values["total"], StateCell)
    before = values["total"].value.requires_grad_()
    model.forward(values)["sum"].square().sum().backward()
    assert before.grad.tolist() == [4, 8, 12, 16]


def test_forward_is_differentiable_in_weights_after_predict():
    model = load("pipeline")
    inputs = {"x": X, "shift": [0, 0, 0]}
    model.predict(inputs)
    function = model.executors[0].function
    op = function.producers[function.producers["y"].argument("weight")]
    weight = torch.tensor(WEIGHT, requires_grad=True)
    model.forward(model.prepare(inputs), {op: weight})["z"].sum().backward()
    close(weight.grad, np.outer(SECOND_WEIGHT.sum(0), X))


def test_released_constants_are_decoded_again():
    model = load("plain")
    (executor,) = model.executors
    name = executor.function.producers["y"].argument("weight")
    before = executor.constant(name)
    model.release_constants()
    assert executor.constant(name) is not before
    close(model.predict({"x": X})["y"], X @ WEIGHT.T)


def test_functions_by_name_and_by_default():
    close(load("two_functions", function="project").predict({"x": X})["y"], X @ WEIGHT.T)
    rows = np.vstack([X, 2 * X])
    close(load("two_functions").predict({"x": rows})["z"], -rows @ WEIGHT.T)
    with refuses("unknown function 'projet'; did you mean 'project'?"):
        load("two_functions", function="projet")


def test_a_pipeline_passes_features_on_by_name():
    model = load("pipeline")
    assert (list(model.inputs), list(model.outputs)) == (["x", "shift"], ["z"])
    outputs = model.predict({"x": X, "shift": [1, 2, 3]})
    assert list(outputs) == ["z"]
    close(outputs["z"], X @ WEIGHT.T @ SECOND_WEIGHT.T + [1, 2, 3])
    with refuses("unknown input 'y'"):
        model.predict({"x": X, "shift": [1, 2, 3], "y": X[:, :4]})


def test_a_stage_that_is_not_a_program_is_named():
    with pytest.raises(
        InputError, match=r"'scale'.*scaler.*function=\"first\" or function=\"last\""
    ):
        load("mixed_pipeline")
    with refuses("unknown program stage 'scale'"):
        load("mixed_pipeline", function="scale")
    outputs = load("mixed_pipeline", function="last").predict({"y": X[:, :4], "shift": [0, 0, 0]})
    close(outputs["z"], X[:, :4] @ SECOND_WEIGHT.T)


def test_leading_programs_run_with_one_warning():
    with pytest.warns(QuantlabWarning, match=r"'scale' \(scaler\), 'last'") as caught:
        model = Model(read_package(package("mixed_pipeline")), leading_programs=True)
    with recorded_warnings() as later:
        close(model.predict({"x": X})["y"], X @ WEIGHT.T)
        assert list(model.predict({"x": X, "shift": [0, 0, 0]})) == ["y"]
        whole = Model(read_package(package("pipeline")), leading_programs=True)
    assert (len(caught), later, list(whole.outputs)) == (1, [], ["z"])


@pytest.mark.slow
def test_a_real_detector_runs_up_to_its_suppression_stage(shared):
    path = shared / "models" / "packages" / "yolov8n_pipeline.mlpackage"
    with pytest.raises(InputError, match=r"nonMaximumSuppression.*function=\"model0\""):
        quantlab.load(path)
    model = quantlab.load(path, function="model0")
    scores, boxes = model.predict({"image": Image.new("RGB", (640, 640), "gray")}).values()
    assert (scores.shape, boxes.shape) == ((8400, 80), (8400, 4))
    assert 0 <= scores.min() < scores.max() < 0.25
