import pytest
from run_files import write_recipe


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
