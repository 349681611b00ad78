"""The check passes a true repair, and refuses a package whose outputs changed."""

import numpy as np
import pytest
from builders import build, normal
from coremltools.converters.mil import Builder as mb

from quantlab.mil.parts import joined
from quantlab.mil.read import read_package
from quantlab.mil.repair import repair
from quantlab.runs.repair_check import check_repair
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, QuantlabWarning
from quantlab.tasks import TASKS
from quantlab.tasks.data.samples import Sample

H = np.float16
SEEN = np.array([[1, 1, 1, 1, 1, 0, 0, 0]], H)


def attention(path, mask=-65504, epsilon=1e-5):
    def body(x, seen):
        mean = mb.reduce_mean(x=mb.square(x=x), axes=[-1], keep_dims=True)
        x = mb.mul(x=x, y=mb.rsqrt(x=mb.add(x=mean, y=H(epsilon))))
        hidden = mb.mul(x=mb.sub(x=H(1), y=seen), y=H(mask))
        return mb.softmax(x=mb.add(x=x, y=hidden), name="y")

    return read_package(build(path, body, [((8, 8), "fp16"), ((1, 8), "fp16")]))


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("attention")
    options = {
        "source": {},
        "infinite": {"mask": -np.inf},
        "wrong_norm": {"epsilon": 0.1},
        "wrong_mask": {"mask": -2},
    }
    return {name: attention(folder / f"{name}.mlpackage", **o) for name, o in options.items()}


@pytest.fixture(params=["samples", "synthetic"])
def data(request, packages):
    if request.param == "synthetic":
        return ()
    task = TASKS["tensors"](Model(packages["source"]), None)
    return task, [Sample("first", "", lambda: {"x": normal(8, 8), "seen": SEEN})]


@pytest.mark.parametrize("name", ["source", "infinite"])
def test_a_true_repair_passes(packages, data, name):
    repaired, repairs = repair(packages[name])
    assert len(repairs) == 2
    assert check_repair(packages[name], repaired, *data) < 1e-5


@pytest.mark.parametrize("name", ["source", "infinite"])
@pytest.mark.parametrize("wrong", ["wrong_norm", "wrong_mask"])
def test_a_changed_output_is_refused(packages, data, name, wrong):
    inputs = "the samples" if data else "synthetic inputs"
    with pytest.raises(InputError, match=f"changed the fp32 output 'y'.* on {inputs}"):
        check_repair(packages[name], packages[wrong], *data)


def test_each_part_is_checked(packages):
    source = joined({"a": packages["source"], "b": packages["source"]})
    assert check_repair(source, repair(source)[0]) < 1e-5
    with pytest.raises(InputError, match="changed the fp32 output"):
        check_repair(source, joined({"a": packages["source"], "b": packages["wrong_norm"]}))


def test_a_repair_that_nothing_can_check_draws_a_warning(tmp_path):
    def body(x):
        x = mb.sqrt(x=mb.sub(x=x, y=H(100)))
        return mb.real_div(x=x, y=mb.reduce_l2_norm(x=x, axes=[-1], keep_dims=True))

    source = read_package(build(tmp_path / "m.mlpackage", body, [((2, 8), "fp16")]))
    with pytest.warns(QuantlabWarning, match="is not checked.*not finite"):
        assert check_repair(source, repair(source)[0]) is None
