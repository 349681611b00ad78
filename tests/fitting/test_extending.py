"""A scheme and a method that are defined here, registered with one line, and run end to end."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pytest
from builders import decoded_by_coremltools
from method_inputs import correlated_inputs, layer_of, weight_of
from run_files import read_csv, weight_file, write_recipe

import quantlab
from quantlab.fitting.chain.steps import candidate_step, is_single_pass, resolve
from quantlab.fitting.grids import Grid
from quantlab.fitting.methods import METHODS, Method
from quantlab.mil.dtypes import DTYPES
from quantlab.mil.write import StoredConstant, stored_size
from quantlab.weights.schemes import SCHEMES, Codes, Scheme

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]


@dataclass(frozen=True)
class SevenCodes(Codes):
    codes: np.ndarray
    step: np.ndarray

    def decode(self, rows=slice(None)):
        return self.codes[rows] * self.step[rows].astype(np.float32)


@dataclass(frozen=True)
class Seven(Scheme):
    """Seven levels in each row: -3 to 3 times a step."""

    name = pattern = "seven"
    families, codes_type, bits, dtype = (name,), SevenCodes, 4, DTYPES["int4"]

    @classmethod
    def parse(cls, name):
        return cls() if name == cls.name else None

    def min_os(self, weight_dtype):
        return 18

    def encode(self, matrix, groups):
        step = np.abs(matrix).max(axis=1, keepdims=True) / 3
        return SevenCodes(np.rint(matrix / step).astype(np.int8), step)

    def array_specs(self, rows, columns, groups):
        return {"codes": ((rows, columns), (-3, 3)), "step": ((rows, 1), None)}

    def stored_bytes(self, layout, weight_dtype, os):
        return stored_size(self.dtype, layout.size) + stored_size(weight_dtype, layout.rows)

    def store(self, encoded, layout, weight_dtype, os):
        data = layout.from_matrix(encoded.codes), self.dtype
        scale = layout.from_blocks(encoded.step), weight_dtype
        return StoredConstant("constexpr_blockwise_shift_scale", {"data": data, "scale": scale})


class SevenGrid(Grid):
    tunable: ClassVar = {"scale": "step"}

    def __init__(self, form, weight, importance):
        self.step, self.dtype = (weight.abs().amax(1, True) / 3).half().float(), form.dtype

    def snapper(self, rows, columns):
        step = self.step[rows, 0]
        return lambda _, x: (x / step).round().clamp(-3, 3) * step

    def encode(self, values):
        codes = (values / self.step).round().clamp(-3, 3).cpu().numpy().astype(np.int8)
        return SevenCodes(codes, self.step.cpu().numpy().astype(self.dtype))

    @staticmethod
    def differentiable(start, codes, parameters, dtype):
        return (codes * parameters["scale"]).to(dtype)


def clip(layer):
    limit = 0.8 * layer.weight.abs().amax(1, keepdim=True)
    return layer.with_weight(layer.weight.clamp(-limit, limit))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(SCHEMES, Seven, f"{__name__}:SevenGrid")
    monkeypatch.setitem(METHODS, "clip", Method("clip", "adjusts", clip))


@pytest.fixture(scope="module")
def run(llama_package, texts, tmp_path_factory):
    def call(method, **keys):
        folder = tmp_path_factory.mktemp("run")
        recipe = write_recipe(
            folder / "recipe.yaml",
            model=llama_package,
            calibration={"data": texts / "calibration.txt"},
            quantize={"scheme": "seven", "method": method},
            evaluate={"data": texts / "test.txt"},
            **keys,
        )
        return quantlab.run(recipe, folder / "out")

    return call


def layers_in_seven(result):
    """Their rows of `layers.csv`, once coremltools has found seven levels in what was written."""
    rows = [row for row in read_csv(result.folder / "layers.csv") if row["scheme"] == "seven"]
    written = decoded_by_coremltools(result.package)
    assert rows
    for row in rows:
        assert max(len(np.unique(values)) for values in written[row["name"]]) == 7
    return rows


def test_a_new_scheme_is_rounded_and_calibrated(run):
    plain, fitted = run("rtn"), run("gptq")
    assert {row["method"] for row in layers_in_seven(plain)} == {"rtn"}
    assert {row["method"] for row in layers_in_seven(fitted)} == {"gptq"}
    assert weight_file(fitted.folder).read_bytes() != weight_file(plain.folder).read_bytes()


def test_gptq_lowers_the_output_error_of_the_new_scheme():
    weight, x = weight_of(16, 64), correlated_inputs(64)
    layer = layer_of(weight, [x], "seven", 1)
    fitted, plain = (
        np.square(x @ (each.rounded().numpy() - weight).T).sum()
        for each in (METHODS["gptq"](layer), layer)
    )
    assert fitted < 0.5 * plain


def test_a_new_method_runs_in_a_chain_that_tunes_the_new_scheme(run):
    result = run(["clip", "gptq", "distill"])
    assert {row["method"] for row in layers_in_seven(result)} == {"clip+gptq+distill"}
    steps = read_csv(result.folder / "steps.csv", "step")
    assert list(steps) == ["rtn", "clip+gptq", "distill"]
    assert float(steps["distill"]["kl"]) < float(steps["clip+gptq"]["kl"])


def test_a_search_mixes_the_new_scheme_with_another(run):
    search = {"schemes": ["seven", "int8"], "budget": {"bits_per_weight": 6.5}}
    result = run("gptq", search=search | {"trials": 2, "samples": 4})
    assert {row["method"] for row in layers_in_seven(result)} == {"gptq"}
    assert "int8" in {row["scheme"] for row in read_csv(result.folder / "layers.csv")}
    assert result.rows["quantized"]["bits_per_weight"] <= 6.5


def test_a_scheme_with_no_grid_is_refused_and_not_skipped(run, monkeypatch):
    monkeypatch.setitem(SCHEMES, Seven, None)
    assert [step.name for step in resolve("rtn", [Seven()])] == ["rtn"]
    with pytest.raises(quantlab.InputError, match="seven cannot be calibrated"):
        run("gptq")


def test_with_codes_checks_the_arrays_of_the_new_scheme():
    layer = layer_of(weight_of(2, 8), [correlated_inputs(8)], "seven", 1)
    codes, step = np.full((2, 8), 3), [[0.5], [2]]
    assert layer.with_codes(codes, step=step).rounded()[:, 0].tolist() == [1.5, 6]
    with pytest.raises(quantlab.InputError, match="integers from -3 to 3"):
        layer.with_codes(codes + 1, step=step)
    with pytest.raises(TypeError, match="no `steps`"):
        layer.with_codes(codes, step=step, steps=step)


def test_a_new_method_is_treated_by_its_fields(monkeypatch):
    monkeypatch.setitem(METHODS, "local", replace(METHODS["gptq"], name="local"))
    assert is_single_pass(resolve("local", []))
    monkeypatch.setitem(METHODS, "later", Method("later", "encodes", clip, "quantized inputs"))
    assert not is_single_pass(steps := resolve("later", []))
    assert candidate_step(steps).name == "rtn"
    monkeypatch.setitem(METHODS, "hint", Method("hint", "informs", clip))
    with pytest.raises(quantlab.InputError, match="hint must be followed"):
        resolve("hint", [])
