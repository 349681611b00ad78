"""`task: tensors` on all the functions of a package at once."""

import json

import coremltools as ct
import numpy as np
import pytest
from builders import build, mb, normal
from run_files import read_csv, write_recipe

import quantlab

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")

SHAPES = {"first": {"h": (40, 64)}, "second": {"slots": (3, 40, 48)}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def first(h):
        return mb.linear(x=h, weight=mb.const(val=normal(48, 64), name="flat"), name="y")

    def second(slots):
        return mb.matmul(x=slots, y=mb.const(val=normal(3, 48, 32), name="heads"), name="y")

    folder, parts = tmp_path_factory.mktemp("functions"), ct.utils.MultiFunctionDescriptor()
    for body in (first, second):
        specs = [(shape, "fp16") for shape in SHAPES[body.__name__].values()]
        path = build(folder / f"{body.__name__}.mlpackage", body, specs)
        parts.add_function(str(path), "main", body.__name__)
    parts.default_function_name = "first"
    ct.utils.save_multifunction(parts, str(folder / "both.mlpackage"))
    return folder / "both.mlpackage"


def arrays(function, seed):
    generator = np.random.default_rng(seed)
    return {n: generator.standard_normal(s).cumsum(-1) / 8 for n, s in SHAPES[function].items()}


def save(folder, form, seeds, functions=tuple(SHAPES)):
    for seed in seeds:
        own = {function: arrays(function, seed) for function in functions}
        files = {
            "subfolders": {f"{f}/{seed}": a for f, a in own.items()},
            "apart": {f"{f}{seed}": a for f, a in own.items()},
            "together": {seed: {n: v for a in own.values() for n, v in a.items()}},
            "prefixed": {seed: {f"{f}/{n}": v for f, a in own.items() for n, v in a.items()}},
        }[form]
        for name, held in files.items():
            (folder / f"{name}.npz").parent.mkdir(parents=True, exist_ok=True)
            np.savez(folder / f"{name}.npz", **held)
    return {"data": folder}


def run(folder, **keys):
    return quantlab.run(write_recipe(folder / "recipe.yaml", **keys), folder / "run")


def methods(result):
    rows = read_csv(result.folder / "layers.csv")
    return {row["shape"]: (row["method"], row["scheme"]) for row in rows}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["subfolders", "apart", "together", "prefixed"])
def test_every_function_is_calibrated_and_scored(form, model, cli, tmp_path):
    result = run(
        tmp_path,
        model=model,
        calibration=save(tmp_path / "calibration", form, range(4)),
        quantize={"scheme": "int4", "method": "gptq"},
        evaluate=save(tmp_path / "test", form, [9]),
    )
    assert methods(result) == dict.fromkeys(["48x64", "3x48x32"], ("gptq", "int4"))
    row = result.rows["quantized"]
    for function in SHAPES:
        a, b = (
            quantlab.load(path, function).predict(arrays(function, 9))["y"].astype(float)
            for path in (model, result.package)
        )
        sqnr = 10 * np.log10((a**2).sum() / ((a - b) ** 2).sum())
        assert row[f"sqnr_db.{function}.y"] == pytest.approx(sqnr, abs=0.05)
    command = "eval", result.package, "--data", tmp_path / "test", "--reference", model, "--json"
    assert json.loads(cli(*command)[1])["sqnr_db"] == row["sqnr_db"]
    assert (
        json.loads(cli(*command, "--function", "second")[1])["sqnr_db"] == row["sqnr_db.second.y"]
    )


@pytest.mark.slow
def test_the_search_weighs_functions_with_unequal_data(model, tmp_path):
    save(tmp_path / "data", "subfolders", range(8), ["first"])
    data = save(tmp_path / "data", "subfolders", range(3), ["second"])
    search = {"budget": {"bits_per_weight": 7.3}, "trials": 2, "schemes": ["int4", "int8"]}
    result = run(tmp_path, model=model, calibration=data, search=search, evaluate=data)
    assert sorted(scheme for _, scheme in methods(result).values()) == ["int4", "int8"]
    assert {"sqnr_db.first.y", "sqnr_db.second.y"} <= result.rows["quantized"].keys()


@pytest.mark.slow
def test_a_function_without_data_is_rounded_and_not_searched(model, tmp_path):
    result = run(
        tmp_path,
        model=model,
        calibration=save(tmp_path / "data", "apart", range(6), ["second"]),
        quantize={"method": "gptq"},
        search={"budget": {"bits_per_weight": 7}, "trials": 1, "schemes": ["int4", "int8"]},
    )
    assert methods(result) == {"48x64": ("rtn", "int8"), "3x48x32": ("gptq", "int4")}
    assert any("no data for the function 'first'" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("file", "held", "message"),
    [
        ("frist/0.npz", arrays("first", 0), "did you mean 'first'"),
        ("first/0.npz", arrays("second", 0), "first/0.npz: unknown input 'slots'"),
        ("0.npz", {"h": np.zeros(3)}, r"0.npz: no function takes what it holds \(h \[3\]\)"),
    ],
)
def test_data_that_feeds_no_function_is_named(file, held, message, model, tmp_path):
    (tmp_path / "data" / file).parent.mkdir(parents=True)
    np.savez(tmp_path / "data" / file, **held)
    with pytest.raises(quantlab.InputError, match=message):
        run(tmp_path, model=model, evaluate={"data": "data"})
