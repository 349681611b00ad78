import numpy as np
import pytest
from builders import build, normal
from coremltools.converters.mil import Builder as mb
from run_files import write_recipe


@pytest.fixture(scope="session")
def overflowing(tmp_path_factory):
    """A folder with a package whose norm overflows fp16, and tensors that make it do so."""

    def body(x):
        mean = mb.reduce_mean(x=mb.square(x=x, name="squares"), axes=[-1], keep_dims=True)
        x = mb.mul(x=x, y=mb.rsqrt(x=mb.add(x=mean, y=np.float16(1e-5))))
        return mb.linear(x=x, weight=normal(64, 128), name="y")

    folder = tmp_path_factory.mktemp("overflowing")
    build(folder / "model.mlpackage", body, [((4, 128), "fp16")])
    for name, seeds in {"calibration": range(6), "test": range(6, 9)}.items():
        (folder / name).mkdir()
        for seed in seeds:
            np.savez(folder / name / f"{seed}.npz", x=normal(4, 128, seed=seed, scale=1000))
    return folder


@pytest.fixture
def small_recipe(overflowing, tmp_path):
    """Writes a recipe for that package. True for `calibration` or `evaluate` gives its data."""

    def write(calibration=False, evaluate=False, **keys):
        data = {
            "calibration": {"data": overflowing / "calibration"} if calibration else None,
            "evaluate": {"data": overflowing / "test"} if evaluate else None,
        }
        model = overflowing / "model.mlpackage"
        return write_recipe(tmp_path / "small.yaml", **{"model": model, **data, **keys})

    return write
