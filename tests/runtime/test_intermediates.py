"""`predict` returns any named value. NumPy is the oracle."""

import coremltools as ct
import numpy as np
import pytest
from builders import build, normal
from coremltools.converters.mil import Builder as mb
from feature_packages import package
from scipy.special import softmax

import quantlab

X, WEIGHT = (normal(*shape, scale=0.5, dtype=np.float32) for shape in [(1, 64, 8), (8, 8)])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Attention that is long enough to run as one op, and a branch."""

    def body(x):
        keys = mb.linear(x=x, weight=mb.const(val=WEIGHT, name="w"), name="keys")
        shares = mb.softmax(x=mb.matmul(x=x, y=keys, transpose_y=True), name="shares")
        y = mb.matmul(x=shares, y=x, name="y")
        is_large = mb.greater(x=mb.reduce_max(x=y), y=9.0, name="is_large")
        z = mb.cond(
            pred=is_large, _true_fn=lambda: mb.abs(x=y, name="inner"), _false_fn=lambda: mb.exp(x=y)
        )
        return mb.identity(x=z, name="z")

    path = tmp_path_factory.mktemp("inner") / "a.mlpackage"
    return quantlab.load(build(path, body, [(X.shape, "fp32")]), device="cpu")


def test_any_value_comes_back(model):
    shares = softmax(X @ (X @ WEIGHT.T).transpose(0, 2, 1), -1)
    expected = {"z": np.exp(shares @ X), "shares": shares, "w": WEIGHT, "x": X, "is_large": False}
    for _ in range(2):
        found = model.predict({"x": X}, outputs=expected)
        assert list(found) == list(expected)
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value, atol=1e-5)
            assert found[name].shape == model.values[name].shape
        found["w"][:] = 0
    assert list(model.predict({"x": X}, outputs="keys")) == ["keys"]
    assert list(model.predict({"x": X}, outputs=model.values)) == list(model.values)
    assert list(model.predict({"x": X})) == ["z"]


@pytest.mark.parametrize(
    ("name", "cause"), [("share", "did you mean 'shares'"), ("inner", "inside a loop or a branch")]
)
def test_a_name_with_no_value_is_refused(model, name, cause):
    with pytest.raises(quantlab.InputError, match=cause):
        model.predict({"x": X}, outputs=[name])


@pytest.mark.parametrize("outputs", [3, [["x"]]])
def test_what_is_no_name_is_refused(model, outputs):
    with pytest.raises(quantlab.InputError, match="has no value"):
        model.predict({"x": X}, outputs=outputs)


def test_a_state_moves_on_once():
    model, inputs = quantlab.load(package("stateful")), {"x": [1, 2, 3, 4], "index": [2, 2]}
    plain, watched = model.make_state(), model.make_state()
    model.predict(inputs, plain)
    model.predict(inputs, watched, outputs=["x"])
    for name in model.states:
        with pytest.raises(quantlab.InputError, match="read_state"):
            model.predict(inputs, watched, outputs=[name])
        assert plain.read_state(name).any()
        np.testing.assert_array_equal(watched.read_state(name), plain.read_state(name))


def test_stages_that_share_a_name_are_not_mixed_up(tmp_path):
    def first(x):
        return mb.abs(x=mb.exp(x=mb.sin(x=x, name="shift"), name="z"), name="y")

    def last(y, shift):
        return mb.add(x=mb.square(x=y, name="squared"), y=shift, name="z")

    paths = (
        build(tmp_path / f"{n}.mlpackage", body, [((2,), "fp32")] * n)
        for n, body in enumerate((first, last), 1)
    )
    stages = (ct.models.MLModel(str(path), skip_model_load=True) for path in paths)
    ct.utils.make_pipeline(*stages).save(str(tmp_path / "both.mlpackage"))
    model, inputs = quantlab.load(tmp_path / "both.mlpackage"), {"x": [0, 0], "shift": [2, 3]}
    found = model.predict(inputs, outputs=["y", "squared", "z"])
    assert [value.tolist() for value in found.values()] == [[1, 1], [1, 1], [3, 4]]
    with pytest.raises(quantlab.InputError, match="several stages have a value 'shift'"):
        model.predict(inputs, outputs=["shift"])
