"""`quantlab run --dry-run`. The clock is replaced, so no test depends on time."""

import re

import pytest
from run_files import read_csv, write_recipe

import quantlab
from quantlab.runs.dry_run import costs
from quantlab.support.amounts import size_text

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")


@pytest.fixture
def recipe(llama_package, texts, tmp_path, monkeypatch):
    def two_seconds(work):
        work()
        return 2.0

    monkeypatch.setattr(costs, "_seconds", two_seconds)
    monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path / "cache"))
    defaults = {
        "model": llama_package,
        "calibration": {"data": texts / "calibration.txt", "samples": 4},
        "evaluate": {"data": texts / "test.txt", "samples": 5},
    }
    return lambda **keys: write_recipe(tmp_path / "mine.yaml", **defaults | keys)


@pytest.mark.slow
def test_the_plan_and_size_are_those_of_the_run(recipe, cli, tmp_path):
    rules = [{"role": "embedding", "scheme": "int8"}]
    path, out = recipe(quantize={"scheme": "int4-b32", "rules": rules}), tmp_path / "run"
    status, output, errors = cli("run", path, "--out", out, "--dry-run")
    assert status == 0, errors
    assert not out.exists()

    bits = quantlab.run(path, out).rows["quantized"]["bits_per_weight"]
    assert float(re.search(r"at most .*\((\S+) bits", output)[1]) == pytest.approx(bits, abs=0.02)
    for scheme in ("int4-b32", "int8"):
        sizes = [int(r["bytes"]) for r in read_csv(out / "layers.csv") if r["scheme"] == scheme]
        assert re.search(rf"{len(sizes)} sites? in {scheme}, {size_text(sum(sizes))}", output)


@pytest.mark.parametrize(("method", "seconds"), [("gptq", 2 * 4 * 2), ("best", 6.5 * 4 * 2)])
def test_times_scale_one_forward_pass(method, seconds, recipe, cli, tmp_path):
    path = recipe(quantize={"scheme": "int4-b32", "method": method})
    _, output, _ = cli("run", path, "--out", tmp_path / "run", "--dry-run")
    assert "4 samples of calibration.txt to calibrate on" in output
    assert f"quantize with {method}: about {seconds:.0f} s" in output
    assert "score 2 variants: about 22 s" in output
    assert f"In all, about {seconds + 22:.0f} s. Times are rough" in output
    assert not list((tmp_path / "cache").rglob("*.np*"))


@pytest.mark.slow
def test_a_sweep_of_searches_counts_shared_work_once(recipe, cli, tmp_path):
    search = {"budget": {"bits_per_weight": [6, 7, 1]}, "schemes": ["int4", "int8"], "samples": 2}
    path, out = recipe(quantize={"method": "gptq"}, search=search), tmp_path / "sweep"
    status, output, errors = cli("run", path, "--out", out, "--dry-run")
    first, second = output.split(str(out / "bits_per_weight=7"))
    assert "to search among int4, int8" in first
    assert "within 6.00 bits per weight" in first
    assert "fit 2 schemes with gptq: about 16 s" in first
    assert "fit 2 schemes with gptq: shared" in second
    assert "run 20 trial(s): about 64 s" in second
    assert status == 2
    assert "bits_per_weight=1: the budget is below the smallest plan" in errors
    assert not out.exists()


@pytest.mark.slow
def test_finished_cells_cost_nothing(recipe, cli, tmp_path):
    quantlab.run(recipe(seed=[0], evaluate=None), tmp_path / "sweep")
    path = recipe(seed=[0, 1], evaluate=None)
    _, output, _ = cli("run", path, "--out", tmp_path / "sweep", "--dry-run")
    first, second = output.split("seed=1")
    assert "already finished" in first
    assert "round the weights" in second
