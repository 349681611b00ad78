from dataclasses import replace

import pytest
from run_files import write_recipe

from quantlab.search.sensitivity import Estimator


@pytest.fixture
def recipe(llama_package, texts, tmp_path):
    return write_recipe(
        tmp_path / "search.yaml",
        model=llama_package,
        calibration={"data": texts / "calibration.txt", "samples": 16},
        quantize={"method": "gptq"},
        search={"budget": {"bits_per_weight": 6.2}, "trials": 4},
        evaluate={"data": texts / "test.txt"},
    )


@pytest.fixture
def misled(monkeypatch):
    """Sensitivities that favour fewer bits, so that the allocation is the smallest plan."""

    def reversed_table(estimator, probes, table=Estimator.table):
        true = table(estimator, probes)
        return replace(true, losses=1 / (1e-6 + true.losses))

    monkeypatch.setattr(Estimator, "table", reversed_table)
    return {"quantize.method": "rtn", "search.trials": 3, "search.probes": False}
