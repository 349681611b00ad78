"""The commands as Python functions."""

import numpy as np
import pytest
from builders import linear_package, normal
from run_files import read_csv, weight_file

import quantlab

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")

ARRAYS = [normal(4, 128, seed=seed, scale=1) for seed in range(12)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return linear_package(tmp_path_factory.mktemp("api") / "float.mlpackage", normal(64, 128))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recipe(model, calibration=ARRAYS[:6], evaluation=ARRAYS[6:9]):
    return {
        "model": model,
        "calibration": {"data": calibration},
        "quantize": {"scheme": "int4", "method": "gptq"},
        "evaluate": {"data": evaluation},
    }


def saved(folder, arrays):
    folder.mkdir()
    for index, array in enumerate(arrays):
        np.savez(folder / f"{index}.npz", x=array)
    return folder.name


@pytest.mark.slow
def test_a_dictionary_with_samples_gives_what_files_give_and_its_recipe_repeats(model, tmp_path):
    folders = saved(tmp_path / "fit", ARRAYS[:6]), saved(tmp_path / "test", ARRAYS[6:9])
    files, ours = quantlab.run(recipe(model, *folders), "files"), quantlab.run(recipe(model))
    again = quantlab.run("runs/recipe/recipe.yaml", "again")
    for other in (files, again):
        assert weight_file(other.folder).read_bytes() == weight_file(ours.folder).read_bytes()
        assert other.rows["quantized"]["sqnr_db"] == ours.rows["quantized"]["sqnr_db"]
    for column in ("data", "data_hash", "recipe_hash"):
        assert again.rows["quantized"][column] == ours.rows["quantized"][column]
    assert quantlab.run("runs/recipe/recipe.yaml", ours.folder).rows.keys() == ours.rows.keys()


@pytest.mark.slow
def test_resuming_and_the_cache_follow_the_samples(model):
    samples = [array.copy() for array in ARRAYS[:6]]
    first = weight_file(quantlab.run(recipe(model, samples), "a").folder).read_bytes()
    quantlab.run(recipe(model, ARRAYS[:6], ARRAYS[9:]), "a")
    samples[2][:, :64] *= 30
    with pytest.raises(quantlab.InputError, match="another calibration data"):
        quantlab.run(recipe(model, samples), "a")
    assert weight_file(quantlab.run(recipe(model, samples), "b").folder).read_bytes() != first


@pytest.mark.slow
def test_a_sweep_over_samples_repeats(model):
    keys = {"model": model, "sweep": {"evaluate.sets.a": [ARRAYS[:2], ARRAYS[2:5]]}}
    result = quantlab.run(keys, "a")
    assert [row["samples"] for row in result.rows.values()] == [2, 2, 3, 3]
    again = quantlab.run("a/recipe.yaml", "b")
    before, after = (read_csv(each.folder / "results.csv") for each in (result, again))
    assert [(r["run"], r["sqnr_db"]) for r in after] == [(r["run"], r["sqnr_db"]) for r in before]


def test_a_fault_in_a_dictionary_names_its_key(model):
    keys = {"model": model, "quantize": {"rules": [{"role": "mlp", "scheme": "int5"}]}}
    with pytest.raises(quantlab.InputError, match=r"^recipe \(quantize.rules.0.scheme\): unknown"):
        quantlab.run(keys, overrides={"quantize.scheme": "int4"})
    assert keys["quantize"].keys() == {"rules"}
    with pytest.raises(quantlab.InputError, match="of the type list"):
        quantlab.run([keys])
