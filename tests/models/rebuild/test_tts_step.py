"""The speech decoder's dump has lost its types, so a step of its structure stands in for it."""

import re
from collections import defaultdict

import numpy as np
import pytest
from builders import decoded_by_coremltools
from dumps import speech_step
from mil_printer import compile_package

import quantlab
from quantlab.mil.read import read_package
from quantlab.models.rebuild import rebuild

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")

_WEIGHT = re.compile(
    r"= (constexpr_\w+)\(\)\[axis = tensor\((\d)\).*?"
    r"scale = .*?offset = tensor\((\d+)\).*?zero_point = .*?offset = tensor\((\d+)\)"
)


@pytest.fixture(scope="module")
def in_dump(shared):
    """The op and axis of all of the dump's weights, whose layers share their zero points."""
    found = _WEIGHT.findall((shared / "dumps/tts_step.mil").read_text())
    ops, axes, scales, zero_points = map(set, zip(*found, strict=True))
    assert len(found) == len(scales) == 74
    assert len(zero_points) < 8
    ((op,), (axis,)) = ops, axes
    return op, int(axis)


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    (folder / "samples").mkdir()
    for seed in range(3):
        np.savez(folder / f"samples/{seed}.npz", **speech_step.sample(seed))
    return speech_step.build_step(folder / "step.mlpackage")


def assert_stored_as_in_dump(package, in_dump, dtype, zero_point):
    ops = [op for op in package.functions[0].ops if op.type.startswith("constexpr_")]
    assert len(ops) == 2 * 6 + 2
    blobs = defaultdict(set)
    for op in ops:
        channels = op.outputs[op.output].shape[0]
        assert (op.type, op.attributes["axis"].array()) == in_dump
        assert op.attributes["quantized_data"].type.dtype.name == dtype
        assert op.attributes["scale"].type.shape == (channels,)
        assert op.attributes["zero_point"].array().tolist() == [zero_point] * channels
        blobs[channels].add(op.attributes["zero_point"].blob)
    assert all(len(shared) == 1 and None not in shared for shared in blobs.values())
    assert len({op.attributes["scale"].blob for op in ops}) == len(ops)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "dtype", "zero_point"),
    [({}, "int8", 0), ({"quantize.scheme": "uint8-sym"}, "uint8", 127)],
)
def test_a_step_is_stored_as_the_dump_is(settings, dtype, zero_point, in_dump, step, tmp_path):
    overrides = {"model": str(step), "evaluate.data": str(step.with_name("samples"))} | settings
    result = quantlab.run("tts-step", tmp_path / "run", overrides=overrides)
    package = read_package(result.package)
    assert package.os == 17
    assert_stored_as_in_dump(package, in_dump, dtype, zero_point)
    assert 35 < result.rows["quantized"]["sqnr_db"] < 60
    source, decoded = decoded_by_coremltools(step), decoded_by_coremltools(result.package)
    for name, weight in source.items():
        assert np.abs(decoded[name] - weight).max() <= np.abs(weight).max() / 127, name

    # Had the dump kept its types, its rebuild would share its zero points in the same way.
    again = rebuild(compile_package(result.package, tmp_path), tmp_path / "again.mlpackage")
    assert_stored_as_in_dump(again, in_dump, dtype, zero_point)
    logits = quantlab.load(again.path, precision="fp16").predict(speech_step.sample(0))["logits"]
    assert 0.5 < logits.std() < 2
