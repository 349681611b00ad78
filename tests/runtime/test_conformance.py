"""Cases recorded from coremltools' own op tests, and real packages."""

import json
import tarfile

import numpy as np
import pytest

import quantlab
from quantlab.mil.read import read_package

pytestmark = pytest.mark.slow

CASE_COUNT = 1554
FP16_PRECISION = 2**-10

# Each exception is named by the end of its folder's name. The tests below check its reason.

# Marked fp32, but the package holds rounded fp16 operands, while the expected values were worked
# out before the rounding.
ROUNDED_OPERANDS = {
    "628bfdcd": "conv",
    "22d24174": "conv_transpose",
    "93090d4b": "conv_transpose",
    "5e7f80dd": "instance_norm",
    "b8e6f4e1": "instance_norm",
    "f25db9c7": "instance_norm",
    "1d499cb7": "lstm",
    "b727fe17": "lstm",
    "bd512ad9": "resample",
    "3e48f36e": "rnn",
    "505b7773": "rnn",
}
# One expected value is written as 7.899, where the exact one is 7.9.
MISTYPED = ("1b8e3817", "d2b97261")
# The expected values leave out the neighbouring channels that the definition sums over.
WITHOUT_NEIGHBOURS = "8402b44d"

EXCEPTIONS = {*ROUNDED_OPERANDS, *MISTYPED, WITHOUT_NEIGHBOURS}


@pytest.fixture(scope="module")
def cases(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("conformance")
    with tarfile.open(shared / "conformance.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return {path.name.rpartition(".")[2]: path for path in sorted(folder.iterdir())}


def arrays(path):
    with np.load(path) as file:
        return dict(file)


def run(case):
    """Each output of a case, as (actual, expected, atol, rtol)."""
    settings = json.loads((case / "case.json").read_text())
    model = quantlab.load(case / "model.mlpackage")
    inputs, state, outputs = arrays(case / "inputs.npz"), model.make_state(), {}
    for step in range(settings["steps"]):
        suffix = f"@{step}" if settings["steps"] > 1 else ""
        outputs |= {name + suffix: v for name, v in model.predict(inputs, state=state).items()}
    results = []
    for name, expected in arrays(case / "expected.npz").items():
        atol, rtol = (settings["declared_tolerance"][key] for key in ("atol", "rtol"))
        if settings["precision"] == "fp16":
            atol = rtol = 1e-2
        elif expected.dtype == np.float16:
            atol, rtol = max(atol, FP16_PRECISION), max(rtol, FP16_PRECISION)
        results.append((np.asarray(outputs[name], float), expected.astype(float), atol, rtol))
    assert results
    return results


def passes(case):
    # Core ML returns a scalar as an array of one element.
    return all(
        np.atleast_1d(actual).shape == np.atleast_1d(expected).shape
        and np.allclose(actual, expected, rtol, atol, equal_nan=True)
        for actual, expected, atol, rtol in run(case)
    )


def test_every_case_passes_but_the_listed_exceptions(cases):
    assert len(cases) == CASE_COUNT
    failed = {case.name for case in cases.values() if not passes(case)}
    assert failed == {cases[key].name for key in EXCEPTIONS}
    assert len(failed) <= 0.01 * CASE_COUNT


@pytest.mark.parametrize(("key", "op_type"), ROUNDED_OPERANDS.items())
def test_exceptions_with_fp16_operands_agree_to_fp16_precision(cases, key, op_type):
    function = read_package(cases[key] / "model.mlpackage").stages[0].functions["main"]
    (op,) = [op for op in function.ops if op.type == op_type]
    assert any(function.types[name].dtype.name == "fp16" for name in op.reads())
    for actual, expected, _, _ in run(cases[key]):
        np.testing.assert_allclose(actual, expected, rtol=FP16_PRECISION, atol=FP16_PRECISION)


@pytest.mark.parametrize("key", MISTYPED)
def test_mistyped_exceptions_pass_once_corrected(cases, key):
    ((actual, expected, atol, rtol),) = run(cases[key])
    is_mistyped = np.isclose(expected, 7.899)
    assert is_mistyped.sum() == 1
    np.testing.assert_allclose(actual, np.where(is_mistyped, 7.9, expected), rtol, atol)


def test_the_response_norm_exception_expects_no_neighbours(cases):
    (x,) = arrays(cases[WITHOUT_NEIGHBOURS] / "inputs.npz").values()
    for size, (_, expected, _, _) in zip((2, 3), run(cases[WITHOUT_NEIGHBOURS]), strict=True):
        np.testing.assert_allclose(expected, x / (1 + 1e-4 / size * x**2) ** 0.75, rtol=1e-6)


def predict_on_zeros(path):
    model = quantlab.load(path)
    return model.predict(
        {name: np.zeros(model.input_shapes(name).default) for name in model.inputs}
    )


def test_silero_on_silence_gives_the_figure_recorded_on_a_device(shared):
    outputs = predict_on_zeros(shared / "models/packages/silero_v6_fp16.mlpackage")
    assert outputs["vad_output"].item() == pytest.approx(0.0419, abs=0.002)


@pytest.mark.parametrize(
    "name",
    [
        "dtln_aec_128_part1_fp32",
        "silero_v6_int8",
        "silero_v6_palette_4bit",
        "silero_v6_pruned_int8",
        "whisper_logmel_8s",
    ],
)
def test_real_packages_give_finite_outputs_of_their_declared_shapes(shared, name):
    path = shared / f"models/packages/{name}.mlpackage"
    outputs = predict_on_zeros(path)
    for output, declared in quantlab.load(path).outputs.items():
        for size, fixed in zip(outputs[output].shape, declared.shape, strict=True):
            assert fixed in (size, None)
        assert np.isfinite(outputs[output]).all()
