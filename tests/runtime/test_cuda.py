"""CUDA against the CPU. Other tests use a GPU too, wherever they leave the device at `auto`."""

import numpy as np
import pytest
import torch
from builders import build, mb, normal
from method_inputs import weight_of
from run_files import weight_file, write_recipe

import quantlab
from quantlab.fitting.statistics.matrices import decoded_matrix
from quantlab.weights.schemes import parse_scheme

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device"),
    pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning"),
]

SEARCH = {"budget": {"bits_per_weight": 6.2}, "trials": 4}

# name: (the recipe's keys, how far the two devices' KL may differ)
RUNS = {
    "rtn": ({"quantize": {"scheme": "int4-b16"}}, 1e-3),
    "gptq": ({"quantize": {"scheme": "int4-b16", "method": "gptq"}}, 0.05),
    "gptq palette": ({"quantize": {"scheme": "lut4-g16", "method": "gptq"}}, 0.05),
    # Here the CPU may use bfloat16, and one changed code changes all the later layers' inputs.
    "best": ({"quantize": {"scheme": "uint4-b16-float", "method": "best"}}, 0.2),
    "best palette": ({"quantize": {"scheme": "lut3-g16", "method": "best"}}, 0.2),
    "search": ({"quantize": {"method": "gptq"}, "search": SEARCH}, 0.1),
}


@pytest.fixture
def run(llama_package, texts, tmp_path, monkeypatch):
    def call(name, cache, **keys):
        monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path / cache))
        keys = {
            "model": llama_package,
            "calibration": {"data": texts / "calibration.txt", "samples": 16},
            "evaluate": {"data": texts / "test.txt"},
        } | keys
        return quantlab.run(write_recipe(tmp_path / "recipe.yaml", **keys), tmp_path / name)

    return call


@pytest.mark.parametrize("name", RUNS)
def test_a_run_scores_as_on_the_cpu_and_repeats_to_the_byte(run, name):
    """The first run on CUDA shares the CPU's cache, and must take nothing from it."""
    keys, tolerance = RUNS[name]
    cpu = run("cpu", "cache", device="cpu", **keys)
    first = run("first", "cache", device="cuda", **keys)
    second = run("second", "other cache", device="cuda", **keys)
    assert first.rows["quantized"]["backend"] == "quantlab-torch-cuda"
    assert first.rows["float"]["perplexity"] == pytest.approx(cpu.rows["float"]["perplexity"], 1e-5)
    assert first.rows["quantized"]["kl"] == pytest.approx(cpu.rows["quantized"]["kl"], tolerance)
    assert weight_file(first.folder).read_bytes() == weight_file(second.folder).read_bytes()
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("scheme", ["int4-b16", "int8", "uint8", "uint4-b16-float", "lut4-g16"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_codes_decode_to_the_very_same_values(scheme, dtype):
    groups = 4 if "-" in scheme else 1
    codes = parse_scheme(scheme).encode(weight_of(64, 64).astype(dtype), groups)
    assert np.array_equal(decoded_matrix(codes, torch.device("cuda")).cpu().numpy(), codes.decode())


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_convolutions_keep_all_the_bits_of_float32(op, tmp_path):
    """With cuDNN's own setting, the error is near 1e-3."""
    weight, x = normal(128, 128, 3, 3, dtype=np.float32), normal(4, 128, 32, 32, dtype=np.float32)
    path = build(
        tmp_path / "m.mlpackage",
        lambda x: getattr(mb, op)(x=x, weight=weight, name="y"),
        [(x.shape, "fp32")],
    )
    before = torch.backends.cudnn.allow_tf32
    cpu, cuda = (quantlab.load(path, device=d).predict({"x": x})["y"] for d in ("cpu", "cuda"))
    assert np.linalg.norm(cuda - cpu) < 1e-5 * np.linalg.norm(cpu)
    assert torch.backends.cudnn.allow_tf32 == before
