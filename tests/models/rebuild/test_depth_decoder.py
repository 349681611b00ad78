"""The codebook decoder's dump: two functions, calibrated and quantized in one package."""

import numpy as np
import pytest
from builders import decoded_by_coremltools, normal
from dumps import shrunk
from run_files import read_csv

import quantlab
from quantlab.mil.read import read_package
from quantlab.models.rebuild import rebuild

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")

HEAD = "var_534_to_fp16"
FUNCTIONS = {"depth_in": ("h", "din"), "depth_pass": ("slots", "logits")}


def sample(seed):
    """Channels are correlated, as in real activations, so that calibration has much to gain."""
    mixed = normal(13, 8, seed=seed, scale=1) @ normal(8, 64, seed=999, scale=0.35)
    values = mixed + normal(13, 64, seed=(seed, 1))
    return {"h": values[:1], "slots": values[None, 1:]}


def error(path, reference, function):
    """The relative error of one function's output on unseen inputs."""
    name, output = FUNCTIONS[function]
    actual, expected = (
        np.array([model.predict({name: sample(s)[name]})[output] for s in range(100, 104)], float)
        for model in (quantlab.load(path, function), quantlab.load(reference, function))
    )
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.slow
def test_both_functions_are_calibrated_and_quantized(shared, tmp_path):
    source = rebuild(shrunk.depth_decoder(shared, tmp_path), tmp_path / "depth.mlpackage").path
    overrides = {"model": str(source)}
    for section, seeds in (("calibration", range(24)), ("evaluate", range(50, 52))):
        (tmp_path / section).mkdir()
        overrides[f"{section}.data"] = str(tmp_path / section)
        for seed in seeds:
            np.savez(tmp_path / f"{section}/{seed}.npz", **sample(seed))
    result = quantlab.run("depth-decoder", tmp_path / "gptq", overrides=overrides)
    rounded = quantlab.run(
        "depth-decoder", tmp_path / "rtn", overrides=overrides | {"quantize.method": "rtn"}
    )

    layers = read_csv(result.folder / "layers.csv", "name")
    for name in ("dd_depth_linear_weight_to_fp16", HEAD):
        assert (layers[name]["scheme"], layers[name]["method"]) == ("int4-b32", "gptq"), name
    functions = {function.name: function for function in read_package(result.package).functions}
    assert list(functions) == list(FUNCTIONS)
    head = functions["depth_pass"].producers[HEAD]
    assert str(head.argument("data").type) == "int4[12, 64, 37]"
    assert head.argument("scale").type.shape[1:] == (2, 37)
    before, after = (
        decoded_by_coremltools(p)[HEAD].astype(float) for p in (source, result.package)
    )
    assert np.linalg.norm(after - before) < 0.25 * np.linalg.norm(before)
    for function in FUNCTIONS:
        calibrated = error(result.package, source, function)
        assert calibrated < 0.8 * error(rounded.package, source, function), function
    assert result.rows["quantized"]["sqnr_db"] > rounded.rows["quantized"]["sqnr_db"]
