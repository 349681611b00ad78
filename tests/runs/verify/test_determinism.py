"""The same recipe and seed give the same package, whatever the process and its cache."""

import os
import subprocess
import sys

from run_files import read_csv, weight_file, write_recipe

from quantlab.runs.verify.cases import file_digests


def test_two_fresh_processes_write_the_same_package(llama_package, texts, tmp_path):
    recipe = write_recipe(
        tmp_path / "mine.yaml",
        model=llama_package,
        calibration={"data": texts / "calibration.txt", "samples": 8},
        quantize={"method": "best"},
        search={
            "budget": {"bits_per_weight": 5.5},
            "schemes": ["lut3", "int4-b32", "int8"],
            "trials": 6,
            "samples": 2,
        },
        device="cpu",
        seed=3,
    )
    runs = [tmp_path / "1", tmp_path / "2"]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "quantlab", "run", recipe, "--out", out],
            env=os.environ
            | {
                "PYTHONHASHSEED": out.name,
                "QUANTLAB_CACHE": f"{out}-cache",
                "OMP_NUM_THREADS": "1",
            },
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for out in runs
    ]
    errors = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], errors
    first, second = runs
    assert len({row["scheme"] for row in read_csv(first / "layers.csv") if row["method"]}) > 1
    assert weight_file(first).read_bytes() == weight_file(second).read_bytes()
    assert file_digests(first / "model.mlpackage") == file_digests(second / "model.mlpackage")
    # A step or trial that lost leaves no trace in the package.
    for table in ("trials.csv", "steps.csv"):
        losses = [[row["kl"] for row in read_csv(out / table)] for out in runs]
        assert losses[0] == losses[1]
