"""A calibrated run repairs fp16 overflow, and other runs and `quantize` do so on request."""

import numpy as np
import pytest
from builders import normal
from run_files import read_csv

import quantlab

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")

GPTQ = {"calibration": True, "quantize": {"method": "gptq"}}
X = normal(4, 128, seed=20, scale=1000)


def check_runs_in_fp16(package):
    x = X.astype(np.float64)
    expected = x / np.sqrt(np.square(x).mean(-1, keepdims=True)) @ normal(64, 128).T
    actual = quantlab.load(package, precision="fp16").predict({"x": X})["y"]
    np.testing.assert_allclose(actual, expected, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [GPTQ, {"repair": True}, {"repair": True, "evaluate": True}])
def test_a_run_repairs_and_lists_it(keys, small_recipe, tmp_path):
    result = quantlab.run(small_recipe(**keys), tmp_path / "out")
    check_runs_in_fp16(result.package)
    (row,) = read_csv(result.folder / "repairs.csv")
    assert (row["kind"], row["op"], result.rows["quantized"]["repairs"]) == ("norm", "squares", 1)
    assert "The norm at &#39;squares&#39;" in (result.folder / "report.html").read_text()
    assert "repair: true" in (result.folder / "recipe.yaml").read_text()
    assert not [text for text in result.warnings if "overflow" in text]


@pytest.mark.slow
def test_every_variant_is_scored_repaired(small_recipe, tmp_path):
    recipe = small_recipe(**GPTQ, evaluate=True, precision="fp16", baselines=["uint8"])
    rows = quantlab.run(recipe, tmp_path / "out").rows
    assert list(rows) == ["float", "quantized", "uint8"]
    assert min(row["sqnr_db"] for row in rows.values()) > 35


@pytest.mark.slow
@pytest.mark.parametrize("keys", [GPTQ | {"repair": False}, {"evaluate": True}])
def test_without_a_repair_the_warning_names_it(keys, small_recipe, tmp_path):
    result = quantlab.run(small_recipe(**keys), tmp_path / "out")
    assert [text for text in result.warnings if "overflows fp16" in text and "repair: true" in text]
    assert not (result.folder / "repairs.csv").exists()


def test_quantize_repairs_on_request(overflowing, cli, tmp_path):
    out = tmp_path / "out.mlpackage"
    arguments = "quantize", overflowing / "model.mlpackage", "--scheme", "int8", "--out", out
    assert cli(*arguments)[0] == 0
    with pytest.raises(quantlab.InputError, match="overflows fp16"):
        check_runs_in_fp16(out)
    status, output, _ = cli(*arguments, "--repair", "--force")
    assert (status, "Repaired 1 norm" in output, "'squares'" in output) == (0, True, True)
    check_runs_in_fp16(out)
