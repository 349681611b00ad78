"""What ops do only in a graph: gradients through rounding, and which op an error names."""

import numpy as np
import pytest
import torch
from builders import build
from coremltools.converters.mil import Builder as mb
from op_calls import assert_close, floats

import quantlab
from quantlab.runtime.graph import differentiable_ops
from quantlab.runtime.quantizers import has_quantizers
from quantlab.support.errors import InputError

X, STEP = floats(4, 6) * 8, np.float32(1 / 16)
STEPS = np.float32([1, 2, 4, 0.5]) / 16


def pair(x, between=lambda codes: codes, dtype="int8", **grid):
    codes = mb.quantize(input=x, output_dtype=dtype, **grid)
    return mb.dequantize(input=between(codes), **grid)


def by_hand(x, rounding):
    return mb.mul(x=rounding(mb.real_div(x=x, y=STEP)), y=STEP)


def clipped(x):
    return mb.clip(x=mb.round(x=x), alpha=-128.0, beta=127.0)


def through(x, dtype="int32"):
    return mb.cast(x=mb.cast(x=x, dtype=dtype), dtype="fp32")


def moved(codes):
    return mb.reshape(
        x=mb.transpose(x=mb.transpose(x=codes, perm=[1, 0]), perm=[1, 0]), shape=[4, 6]
    )


def as_index(x):
    places = mb.cast(x=mb.clip(x=x, alpha=0.0, beta=2.0), dtype="int32")
    return mb.gather(x=np.float32([5, 7, 9]), indices=places)


def fake(x):
    return torch.fake_quantize_per_tensor_affine(x, float(STEP), 0, -128, 127)


def with_slope_one(x, value):
    return x + (value - x).detach()


FORMS = {
    "pair": (lambda x: pair(x, scale=STEP), fake),
    "moved_codes": (lambda x: pair(x, moved, scale=STEP), fake),
    "per_channel": (
        lambda x: pair(x, dtype="uint8", scale=STEPS, zero_point=np.uint8([9, 99, 0, 255]), axis=0),
        lambda x: torch.fake_quantize_per_channel_affine(
            x, torch.tensor(STEPS), torch.tensor([9, 99, 0, 255]).int(), 0, 0, 255
        ),
    ),
    "round_and_clip": (lambda x: by_hand(x, clipped), fake),
    "casts": (lambda x: by_hand(x, lambda x: through(clipped(x), "int8")), fake),
    "floor": (
        lambda x: by_hand(x, lambda x: mb.floor(x=x)),
        lambda x: with_slope_one(x, (x * 16).floor() / 16),
    ),
    "remainder_added_back": (
        lambda x: mb.add(x=x, y=mb.sub(x=mb.round(x=x), y=x)),
        lambda x: with_slope_one(x, x.round()),
    ),
    "remainder": (
        lambda x: mb.sub(x=x, y=by_hand(x, lambda x: mb.round(x=x))),
        lambda x: x - (x * 16).round() / 16,
    ),
    "remainder_by_casts": (lambda x: mb.sub(x=x, y=through(x)), torch.frac),
    "index": (as_index, lambda x: 5 + 2 * x.detach().clamp(0, 2).floor()),
    "sign": (lambda x: mb.sign(x=x), torch.sign),
}


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    def body(x):
        return [
            mb.identity(x=form(mb.mul(x=x, y=1.0, name=f"before_{name}")), name=f"after_{name}")
            for name, (form, _) in FORMS.items()
        ]

    path = tmp_path_factory.mktemp("forms") / "m.mlpackage"
    return quantlab.load(build(path, body, [(X.shape, "fp32")]), device="cpu")


@pytest.mark.parametrize("name", FORMS)
def test_gradients_pass_through_quantizers_but_not_where_they_clip(forms, name):
    x, upstream = torch.tensor(X, requires_grad=True), torch.tensor(floats(4, 6, seed=1))

    def gradient(y):
        return torch.autograd.grad(y, x, upstream)[0] if y.requires_grad else torch.zeros(4, 6)

    actual, expected = forms.forward({"x": x})[f"after_{name}"], FORMS[name][1](x)
    assert_close(actual.detach(), expected.detach())
    np.testing.assert_array_equal(actual.detach(), forms.predict({"x": X})[f"after_{name}"])
    assert_close(gradient(actual), slope := gradient(expected))
    judged = {op.output for op in differentiable_ops(forms.executors[0].function)}
    assert (f"before_{name}" in judged) == bool(slope.any())


@pytest.mark.parametrize(
    ("name", "expected"), [("pair", True), ("floor", True), ("remainder", False)]
)
def test_which_programs_have_quantizers(tmp_path, name, expected):
    path = build(tmp_path / "m.mlpackage", lambda x: FORMS[name][0](x), [(X.shape, "fp32")])
    assert has_quantizers(quantlab.load(path).package.functions) == expected


def sliced(x, sizes):
    return mb.slice_by_size(x=x, begin=[0], size=sizes, name="culprit")


@pytest.mark.parametrize(
    ("make", "sound", "bad", "message"),
    [
        (lambda x, n: mb.tile(x=x, reps=n, name="culprit"), 1, 0, "tile .* must be positive"),
        (lambda x, n: mb.fill(shape=n, name="culprit"), 4, 0, "fill .* must be positive"),
        (sliced, 4, 0, r"slice_by_size op 'culprit' makes an empty tensor .* add op 'total'"),
        (
            lambda x, n: mb.range_1d(
                start=0.0, end=mb.cast(x=mb.squeeze(x=n), dtype="fp32"), step=1.0, name="culprit"
            ),
            4,
            -3,
            "range_1d op 'culprit' makes an empty tensor",
        ),
    ],
)
def test_an_error_names_the_op_that_made_the_empty_tensor(tmp_path, make, sound, bad, message):
    def body(x, n):
        return mb.add(x=mb.relu(x=make(x, n)), y=x, name="total")

    model = quantlab.load(build(tmp_path / "m.mlpackage", body, [((4,), "fp32"), ((1,), "int32")]))
    assert model.predict({"x": np.ones(4), "n": [sound]})["total"].shape == (4,)
    with pytest.raises(InputError, match=f"^the {message}"):
        model.predict({"x": np.ones(4), "n": [bad]})


def test_an_empty_slice_that_is_joined_on_is_no_error(tmp_path):
    def body(x, n):
        return mb.concat(values=[sliced(x, n), x], axis=0, name="y")

    model = quantlab.load(build(tmp_path / "m.mlpackage", body, [((2,), "fp32"), ((1,), "int32")]))
    assert model.predict({"x": [1, 2], "n": [0]})["y"].tolist() == [1, 2]
