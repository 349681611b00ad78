"""The commands as Python functions."""

import inspect
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import report_folders
import torch
from builders import linear_package, normal
from language_models import random_text
from run_files import read_csv, weight_file

import quantlab
from quantlab.cli import COMMANDS
from quantlab.runs.pipeline import Result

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
    for overrides in (["seed=1"], {("seed",): 1}):
        with pytest.raises(quantlab.InputError, match="`overrides` as a dictionary"):
            quantlab.run(keys, overrides=overrides)
    with pytest.raises(quantlab.InputError, match="`out` is of the type dict"):
        quantlab.run(keys, {"seed": 1})


@pytest.mark.slow
def test_the_functions_give_what_the_commands_give(model, cli, tmp_path, capsys):
    path = quantlab.quantize(model, "ours.mlpackage", scheme="INT4", os="ios18", compute="GPU")
    data = saved(tmp_path / "test", ARRAYS[:4])
    score, facts = quantlab.evaluate(path, data, reference=model, samples=3), quantlab.inspect(path)
    assert (path, *capsys.readouterr()) == (Path("ours.mlpackage"), "", "")

    cli("quantize", model, "--scheme", "int4", "--os", "ios18", "--out", "theirs.mlpackage")
    files = [f for f in path.rglob("*") if f.suffix in (".bin", ".mlmodel")]
    assert len(files) == 2
    for file in files:
        assert file.read_bytes() == ("theirs.mlpackage" / file.relative_to(path)).read_bytes()
    flags = "--data", data, "--reference", model, "--samples", 3, "--json"
    assert json.loads(cli("eval", path, *flags)[1]) == score
    assert json.loads(cli("inspect", path, "--json")[1]) == facts

    given = quantlab.evaluate(path, ARRAYS[:4], reference=model, samples=3, progress=True)
    assert (given["sqnr_db"], given["samples"]) == (score["sqnr_db"], 3)
    assert "First sample of in-memory" in capsys.readouterr().err


@pytest.mark.slow
def test_quantizing_to_a_size_on_samples(model, capsys):
    path = quantlab.quantize(model, "a.mlpackage", bits=np.int64(6), data=ARRAYS, effort="quick")
    assert capsys.readouterr() == ("", "")
    row = read_csv(Path("a.run/results.csv"), "variant")["quantized"]
    assert quantlab.inspect(path)["weight_bytes"] == int(row["weight_bytes"]) <= 6 * 65 * 128 / 8
    assert Path("a.run", row["calibration"]).is_file()


def test_a_list_of_texts_scores_as_their_file_does(llama, llama_package):
    texts = [random_text(seed, 1) for seed in range(3)]
    Path("a.txt").write_text("\n\n".join(texts))
    given, file = (quantlab.evaluate(llama_package, d, tokenizer=llama) for d in (texts, "a.txt"))
    assert given | {"data": "a.txt"} == file


@pytest.mark.parametrize(
    ("function", "keywords", "cause"),
    [
        ("quantize", {}, "give one of"),
        ("quantize", {"bits": "4"}, "`bits` is '4'"),
        ("quantize", {"size": 900}, "'900' is not a size"),
        ("quantize", {"scheme": "int8", "data": ARRAYS}, "data applies only with"),
        ("quantize", {"scheme": "int8", "out": ""}, "`out` is empty"),
        ("quantize", {"scheme": "int8", "model": torch.nn.ReLU()}, "convert_module"),
        ("quantize", {"scheme": "int8", "trust_remote_code": "false"}, "give True or False"),
        ("evaluate", {}, "give --data"),
        ("evaluate", {"data": ARRAYS, "pipeline": {"function": print}}, "Only a recipe"),
        ("evaluate", {"data": []}, "`data` is empty"),
        ("evaluate", {"data": ARRAYS, "samples": 0}, "`samples` is 0"),
        ("evaluate", {"data": ARRAYS, "columns": ["text=a"]}, "as a dictionary"),
        ("evaluate", {"harness": []}, "empty name"),
        ("inspect", {"model": None}, "of the type NoneType"),
    ],
)
def test_a_bad_argument_gets_one_error_and_nothing_is_written(model, function, keywords, cause):
    needed = {"model": model} | ({"out": "a.mlpackage"} if function == "quantize" else {})
    with pytest.raises(quantlab.InputError, match=cause):
        getattr(quantlab, function)(**needed | keywords)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(("function", "name"), [("quantize", "quantize"), ("evaluate", "eval")])
def test_every_flag_is_a_keyword(function, name):
    flags, keywords = (
        inspect.signature(each).parameters for each in (COMMANDS[name], getattr(quantlab, function))
    )
    assert flags.keys() ^ keywords.keys() <= {"as_json", "progress"}
    for flag in flags.keys() - {"as_json"}:
        assert keywords[flag].default == flags[flag].default


@pytest.mark.parametrize("cell", [{}, {"run": "scheme=int4"}], ids=["run", "sweep"])
def test_a_result_shows_itself_and_names_stay_text(cell):
    name = "<b>&[red]:smile:"
    rows = {
        variant: cell | report_folders.result(variant, bits, kl, set=name)
        for variant, bits, kl in [("float", 16.0, 0.0), ("quantized", 4.0, 0.05)]
    }
    result = Result(Path("<i>"), Path("a.mlpackage"), rows, ("<script>\x1b[2J",))
    page = ElementTree.fromstring(result._repr_html_().replace("<br>", "<br/>"))
    assert not {"b", "i", "script"} & {element.tag for element in page.iter()}
    assert len(page.findall("table/tbody/tr")) == (1 if cell else 4)
    for shown in (repr(result), str(result), " ".join(page.itertext())):
        assert all(fact in shown for fact in (name, "20.00", "0.0500", "<script>", "<i>/report"))
        assert "\x1b" not in shown
