"""`quantlab quantize --bits` and `--size`."""

from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
from builders import build, mb, normal
from run_files import read_csv, weight_file

import quantlab
from quantlab.mil.read import read_package
from quantlab.mil.write import write_package
from quantlab.runs import oneshot
from quantlab.runs.experiment import set_up
from quantlab.runs.generated import source_model
from quantlab.runs.recipe import load_recipe

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """A package with no task, whose `spiky` weight rounds far worse, and ten samples for it."""
    spiky = normal(256, 256, seed=1) * (1 + 40 * (normal(256, 256, seed=2, scale=1) > 2))

    def body(x):
        for name, weight in {"spiky": spiky, "even": normal(256, 256)}.items():
            x = mb.linear(x=x, weight=mb.const(val=weight.astype(np.float16), name=name))
        return x

    folder = tmp_path_factory.mktemp("layers")
    build(folder / "model.mlpackage", body, [((64, 256), "fp16")], os=18)
    (folder / "data").mkdir()
    for seed in range(10):
        np.savez(folder / f"data/{seed}.npz", x=normal(64, 256, seed=10 + seed))
    return folder


@pytest.fixture
def quantize(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda model, *flags: cli("quantize", model, *flags, "--out", "small.mlpackage")


def results():
    return read_csv(Path("small.run/results.csv"), "variant")["quantized"]


def test_a_language_model_needs_nothing_else(quantize, llama_package, monkeypatch):
    monkeypatch.setattr(source_model, "_ROWS", 8)
    monkeypatch.setenv("QUANTLAB_CACHE", str(Path("cache").absolute()))
    for name in ("generated", "held-out"):  # Only a user's own words are paths.
        Path(name).mkdir()
        Path(name, "notes.txt").write_text("Something else altogether. " * 99)
    status, output, errors = quantize(llama_package, "--bits", 6, "--effort", "quick")
    assert status == 0, errors
    row = results()
    assert 5.9 < float(row["bits_per_weight"]) <= 6
    assert row["calibration"] == "generated (83%) + python-calibration (17%)"
    assert row["data"].startswith("held-out generated")
    assert "overlap" not in row["warnings"]
    for text in (f"{float(row['kl']):.3g}"[:5], "small.run/report.html", "small.run/recipe.yaml"):
        assert text in output
    (written,) = Path("small.mlpackage").rglob("weight.bin")
    assert written.read_bytes() == weight_file(Path("small.run")).read_bytes()
    assert quantize(llama_package, "--bits", 6)[0] == 2


def test_a_package_from_elsewhere_is_a_language_model_if_it_has_a_tokenizer(
    llama, llama_package, tmp_path
):
    source = read_package(llama_package)
    blanks = dict.fromkeys(source.metadata, "")
    path = str(write_package(source, tmp_path / "other.mlpackage", metadata=blanks).path)
    keys, notes = oneshot._recipe(oneshot.Request(path, 6, tokenizer=str(llama), effort="quick"))
    with pytest.warns(quantlab.QuantlabWarning, match="has no source model"):
        data = set_up(oneshot._checked(keys)).data.calibration
    assert (data.name, notes) == ("pydoc-calibration (83%) + python-calibration (17%)", [])
    assert not oneshot._is_language_model({"model": path})


@pytest.mark.slow
def test_with_little_data_the_whole_package_fits_and_its_recipe_repeats_it(quantize, layers):
    flags = "--size", "120kB", "--data", layers / "data", "--compute", "ANE", "--effort", "quick"
    status, _, errors = quantize(layers / "model.mlpackage", *flags)
    assert status == 0, errors
    files = [file for file in Path("small.mlpackage").rglob("*") if file.is_file()]
    assert 80_000 < sum(file.stat().st_size for file in files) <= 120_000
    row = results()
    assert (row["calibration_samples"], row["samples"], row["unsuited"]) == ("7", "2", "")
    assert "so the run calibrates on 7;" in row["warnings"]
    assert float(row["sqnr_db"]) > 10
    again = quantlab.run("small.run/recipe.yaml", "again")
    assert weight_file(again.folder).read_bytes() == weight_file(Path("small.run")).read_bytes()
    assert again.rows["quantized"]["data_hash"] == row["data_hash"]


@pytest.mark.slow
def test_without_data_the_worse_weight_gets_the_bits_and_the_user_is_told(quantize, layers):
    status, _, errors = quantize(layers / "model.mlpackage", "--bits", 5.3)
    assert (status, "from the weights alone" in results()["warnings"]) == (0, True), errors
    assert float(results()["bits_per_weight"]) <= 5.3
    sizes = {n: int(r["bytes"]) for n, r in read_csv(Path("small.run/layers.csv"), "name").items()}
    assert sizes["spiky"] > sizes["even"]
    assert len(load_recipe("small.run/recipe.yaml").recipe.quantize.rules) == 2


def test_the_run_lies_beside_the_output():
    assert oneshot.run_folder(Path("a/b.1.mlpackage")) == Path("a/b.1.run")
    assert oneshot.run_folder(Path()) == Path(f"{Path.cwd()}.run")
    with pytest.raises(quantlab.InputError, match="give another --out"):
        oneshot.run_folder(Path("/"))


@pytest.mark.parametrize("effort", oneshot.EFFORTS)
def test_every_effort_is_a_recipe_and_shrinks_to_any_data(effort):
    for total in (3, 4, 10, 70, 1000):
        keys = deepcopy(oneshot.EFFORTS[effort]) | {"model": "a/b"}
        keys["calibration"]["data"], keys["evaluate"]["data"] = "pydoc-test", "held-out"
        keys["search"]["budget"] = {"bits_per_weight": 4}
        note = "".join(oneshot._shrink(keys, total))
        recipe, full = oneshot._checked(keys).recipe, oneshot.EFFORTS[effort]
        is_cut = recipe.calibration.samples < full["calibration"]["samples"]
        assert (f"calibrates on {recipe.calibration.samples}" in note) == is_cut
        assert ("only the allocation" in note) == (recipe.search.trials < full["search"]["trials"])
        assert ("give more data" in note) == (is_cut or "only the allocation" in note)
        used = recipe.calibration.samples + recipe.search.samples + recipe.evaluate.samples
        assert used + 3 * (recipe.search.trials > 1) <= total


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give one of --bits, --size and --scheme"),
        ("--bits 4 --scheme int8", "give one of"),
        ("--bits nan", "--bits is nan"),
        ("--bits 1", "below the smallest plan"),
        ("--size 900", "with a unit"),
        ("--size 1kB", "below the smallest plan"),
        ("--bits 5 --effort quik", "did you mean 'quick'"),
        ("--bits 5 --compute npu", "unknown compute unit"),
        ("--bits 5 --layout step", "--layout cannot apply"),
        ("--bits 5 --data gone.txt", "gone.txt does not exist"),
        ("--bits 5 --memory 8", "amount of memory"),
        ("--bits 5 --experimental --os ios17", "need iOS 18"),
        ("--scheme int8 --experimental", "--experimental applies only with --bits or --size"),
        ("--scheme int8 --data a.txt", "--data applies only with --bits or --size"),
    ],
)
def test_bad_flags_get_one_error_and_write_nothing(quantize, layers, flags, message, tmp_path):
    status, _, errors = quantize(layers / "model.mlpackage", *flags.split())
    assert (status, message in errors, "--set" in errors) == (2, True, False), errors
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "schemes"),
    [
        ({"bits": 4.6}, "lut3-g4 lut4-g16 lut4-g8 lut6-g16"),
        ({"bits": 4.6, "compute": "ane"}, "lut3-g8 lut4-g16 lut4-g8 lut6-g16"),
        ({"bits": 5.6, "effort": "quick"}, "lut4-g8 lut6-g16"),
        ({"bits": 4.6, "effort": "quick"}, "lut3-g4 lut4-g8 lut6-g16"),
        ({"bits": 7.6}, "lut6-g16"),
        ({"bits": 5.1, "experimental": True}, "lut6-v2-scaled lut8-v2-scaled lut6-g16"),
        ({"bits": 3, "experimental": True, "compute": "ane"}, "lut4-v2 lut6-v2 lut4-g8 lut6-g16"),
    ],
)
def test_only_schemes_near_the_size_are_fitted(layers, flags, schemes):
    request = oneshot.Request(str(layers / "model.mlpackage"), data=str(layers / "data"), **flags)
    keys, _ = oneshot._recipe(request)
    assert keys["search"]["schemes"] == [*schemes.split(), "int8", "fp16"]
    assert keys["quantize"].get("rotate", False) == ("experimental" in flags)


@pytest.mark.slow
def test_experimental_formats_lose_less_at_the_same_size(layers, tmp_path):
    weight = normal(1024, 256) * np.where(np.arange(256) % 64, 1, 6).astype(np.float16)
    model, data = tmp_path / "model.mlpackage", layers / "data"
    build(model, lambda x: mb.linear(x=x, weight=weight), [((64, 256), "fp16")])

    def sqnr(name, **flags):
        quantlab.quantize(model, tmp_path / f"{name}.mlpackage", bits=3.4, data=data, **flags)
        row = read_csv(tmp_path / f"{name}.run/results.csv", "variant")["quantized"]
        assert float(row["bits_per_weight"]) <= 3.4
        return float(row["sqnr_db"])

    assert sqnr("new", experimental=True, effort="quick") > sqnr("usual", effort="quick") + 0.5
