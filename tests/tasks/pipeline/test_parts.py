"""A package of two functions that share a state, beside a plain one."""

import coremltools as ct
import numpy as np
import pytest
from builders import build, linear_package, mb, normal
from coreml_stand_in import pretend_to_be_a_mac
from coremltools.converters.mil.mil import types
from run_files import read_csv

import quantlab

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """`fill` shows its work only in the state, which `step` reads."""

    def fill(x, cache):
        weight = mb.const(val=normal(64, 64, seed=1), name="filler")
        mb.coreml_update_state(state=cache, value=mb.linear(x=x, weight=weight))
        return mb.identity(x=x, name="same")

    def step(x, cache):
        weight = mb.const(val=normal(64, 64, seed=2), name="stepper")
        return mb.linear(x=mb.add(x=x, y=mb.read_state(input=cache)), weight=weight, name="y")

    folder, functions = tmp_path_factory.mktemp("parts"), ct.utils.MultiFunctionDescriptor()
    for body in (fill, step):
        inputs = [((4, 64), "fp16"), mb.StateTensorSpec((4, 64), types.fp16)]
        path = build(folder / f"{body.__name__}.mlpackage", body, inputs)
        functions.add_function(str(path), "main", body.__name__)
    functions.default_function_name = "step"
    ct.utils.save_multifunction(functions, str(folder / "lm.mlpackage"))
    head = linear_package(folder / "head.mlpackage", normal(64, 64, seed=3))
    return {"lm": folder / "lm.mlpackage", "head": head}


def answer(models, seed):
    state = models["lm.fill"].make_state()
    models["lm.fill"].predict({"x": normal(4, 64, seed=seed, scale=1)}, state)
    hidden = models["lm"].predict({"x": np.zeros((4, 64))}, state)["y"]
    return models["head"].predict({"x": hidden})["y"]


def test_an_error_travels_through_a_state_and_on_to_the_last_part(parts, tmp_path):
    rules = [{"name": "*filler*", "scheme": "int4"}]
    recipe = {
        "model": parts,
        "pipeline": answer,
        "calibration": {"data": range(3)},
        "quantize": {"scheme": "fp16", "method": "gptq", "rules": rules},
        "evaluate": {"data": [50, 51]},
    }
    result = quantlab.run(recipe, tmp_path)
    row, layers = result.rows["quantized"], read_csv(tmp_path / "layers.csv")
    assert [layer["method"] for layer in layers if layer["scheme"] == "int4"] == ["gptq"]
    assert row["calls.lm.fill"] == row["calls.lm.step"] == 1
    # With no loop, the replay must agree with the function itself.
    assert 1e-3 < row["score.value"] == pytest.approx(10 ** (-row["sqnr_db.head.y"] / 10), rel=0.02)


def test_core_ml_scores_a_pipeline_unless_it_has_states(parts, monkeypatch):
    def total(models, seed):
        inputs, state = {"x": normal(4, 64, seed=seed)}, models["model"].make_state()
        return np.abs(models["model"].predict(inputs, state)["y"]).sum()

    ours = quantlab.evaluate(parts["head"], [1, 2], pipeline=total)
    pretend_to_be_a_mac(monkeypatch)
    options = {"pipeline": total, "backend": "coreml"}
    theirs = quantlab.evaluate(parts["head"], [1, 2], reference=parts["head"], **options)
    assert theirs["backend"].startswith("coreml")
    assert theirs["score.value"] == pytest.approx(ours["score.value"], rel=1e-2)
    with pytest.raises(quantlab.InputError, match="keeps a model's states to itself"):
        quantlab.evaluate(parts["lm"], [1, 2], reference=parts["lm"], **options)
