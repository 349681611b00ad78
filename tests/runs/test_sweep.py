"""Sweeps run on a tiny language model: the table, resuming, shared work, and the folder."""

import shutil
from collections import Counter

import optuna
import pytest
from run_files import read_csv, weight_file, write_recipe

import quantlab
from quantlab.runs import sweep
from quantlab.runs.recipe.sweeps import load_sweep
from quantlab.runs.sweep import records
from quantlab.support import cache
from quantlab.support.errors import InputError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]


@pytest.fixture
def recipe(llama_package, texts, tmp_path):
    shutil.copy(texts / "test.txt", tmp_path)

    def write(**keys):
        defaults = {"model": llama_package, "evaluate": {"data": "test.txt", "samples": 2}}
        return write_recipe(tmp_path / "mine.yaml", **defaults | keys)

    return write


@pytest.fixture
def ran(monkeypatch):
    """The names of the cells that were run."""
    names, run_recipe = [], sweep.run_recipe

    def counted(loaded, out, force):
        names.append(out.name)
        return run_recipe(loaded, out, force)

    monkeypatch.setattr(sweep, "run_recipe", counted)
    return names


def test_each_cell_equals_the_plain_run(recipe, cli, tmp_path):
    out = tmp_path / "sweep"
    path = recipe(quantize={"scheme": ["INT8", "int4-b32"]}, sweep={"evaluate.samples": [2, 3]})
    status, output, errors = cli("run", path, "--out", out)
    assert status == 0, errors
    rows = read_csv(out / "results.csv")
    assert list(rows[0])[:4] == ["run", "quantize.scheme", "evaluate.samples", "variant"]
    names = [f"samples={n},scheme={s}" for s in ("int8", "int4-b32") for n in (2, 3)]
    assert [row["run"] for row in rows if row["variant"] == "quantized"] == names
    report = (out / "report.html").read_text()
    assert all(name in output and name in report for name in names)

    pinned = {"quantize.scheme": "int4-b32", "evaluate.samples": 3}
    plain = quantlab.run(path, tmp_path / "plain", overrides=pinned)
    assert list(plain.rows) == ["float", "quantized"]
    assert weight_file(plain.folder).read_bytes() == weight_file(out / names[-1]).read_bytes()
    expected = read_csv(plain.folder / "results.csv", "variant")["quantized"]
    for column in ("kl", "perplexity_high", "weight_bytes", "samples", "model"):
        assert rows[-1][column] == expected[column]


def test_only_new_or_changed_cells_run_again(recipe, ran, tmp_path):
    out = tmp_path / "sweep"

    def run(path, **options):
        ran.clear()
        return quantlab.run(path, out, **options)

    first = run(recipe(seed=[0, 1]))
    assert run(recipe(seed=[0, 1])).rows == first.rows
    assert run(out / "recipe.yaml", force=True).rows == first.rows
    assert ran == []
    assert first.rows["seed=1/quantized"]["kl"] > 0

    grown = run(recipe(sweep={"seed": [2, 1, 0]}))
    assert (ran, len(grown.rows)) == (["seed=2"], 6)
    shutil.rmtree(out / "seed=1/model.mlpackage")
    (out / "seed=0/results.csv").write_text("damaged")
    run(recipe(seed=[0, 1, 2]))
    assert ran == ["seed=0", "seed=1"]
    assert (out / "seed=0/results-1.csv.old").read_text() == "damaged"

    data = tmp_path / "test.txt"
    data.write_text(" ".join(reversed(data.read_text().split())))
    assert run(recipe(seed=[0])).rows["seed=0/float"] != first.rows["seed=0/float"]
    assert (out / "seed=1/results.csv").exists()

    changed = recipe(seed=[0], quantize={"scheme": "uint8"})
    with pytest.raises(InputError, match=r"seed=0: .* another quantize.scheme; .*--force"):
        run(changed)
    assert run(changed, force=True).rows["seed=0/quantized"]["schemes"] == "uint8"


def test_a_stop_loses_no_finished_cell(recipe, ran, monkeypatch, tmp_path):
    out, counted = tmp_path / "sweep", sweep.run_recipe

    def stopping(loaded, cell, force):
        if cell.name == "seed=1":
            raise KeyboardInterrupt
        return counted(loaded, cell, force)

    monkeypatch.setattr(sweep, "run_recipe", stopping)
    with pytest.raises(KeyboardInterrupt):
        quantlab.run(recipe(seed=[0, 1]), out)
    monkeypatch.setattr(sweep, "run_recipe", counted)
    assert list(read_csv(out / "results.csv", "run")) == ["seed=0"]
    quantlab.run(recipe(seed=[0, 1]), out)
    assert ran == ["seed=0", "seed=1"]


def test_a_bad_cell_is_named_first_and_the_others_run(recipe, llama_package, cli, tmp_path):
    out = tmp_path / "sweep"
    path = recipe(model=[llama_package, "absent.mlpackage"])
    status, _, errors = cli("run", path, "--out", out)
    assert status == 2
    assert errors.index("model=absent_mlpackage is left out") < errors.index("Cell 1 of 2")
    assert "1 of the sweep's 2 cells failed" in errors
    *good, bad = read_csv(out / "results.csv")
    assert [row["variant"] for row in good] == ["float", "quantized"]
    assert (bad["model"], bad["variant"]) == ("absent.mlpackage", "failed")
    assert "absent.mlpackage" in bad["error"]
    assert (out / "report.html").exists()


def test_a_backend_that_is_absent_stops_the_sweep_before_any_cell(recipe, ran, tmp_path):
    with pytest.raises(InputError, match=r"seed=0 and 1 more: .*macOS"):
        quantlab.run(recipe(seed=[0, 1], backend="coreml"), tmp_path / "sweep")
    assert ran == []


def test_cells_share_their_cached_work(recipe, llama_package, texts, monkeypatch, tmp_path):
    """A second budget adds no gradients, candidates or sensitivities to what the first made."""

    made, staged = Counter(), cache.staged

    def counted(entry, **options):
        made[entry.relative_to(cache.cache_root()).parts[0]] += 1
        return staged(entry, **options)

    monkeypatch.setattr(cache, "staged", counted)
    monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path / "cache"))

    def run(budgets):
        search = {"budget": {"bits_per_weight": budgets}, "trials": 1, "samples": 1}
        path = recipe(
            calibration={"data": texts / "calibration.txt", "samples": 2},
            quantize={"method": "gptq"},
            search=search | {"schemes": ["int4", "int8"]},
            evaluate=None,
        )
        return quantlab.run(path, tmp_path / "sweep").rows

    run([7])
    once = made.copy()
    assert len(once) >= 2
    rows = run([7, 8])
    assert made == once
    sizes = [rows[f"bits_per_weight={b}/quantized"]["bits_per_weight"] for b in (7, 8)]
    assert sizes[0] <= 7 < sizes[1] <= 8


def test_each_cell_has_its_own_study_which_a_worker_elsewhere_joins(recipe, texts, tmp_path):
    url = f"sqlite:///{tmp_path}/studies.db"
    search = {"budget": {"bits_per_weight": [7, 8]}, "schemes": ["int4", "int8"], "storage": url}
    path = recipe(
        calibration={"data": texts / "calibration.txt", "samples": 2},
        search=search | {"trials": 1, "samples": 1, "probes": False},
        evaluate=None,
    )
    first, second = (quantlab.run(path, tmp_path / name) for name in ("first", "second"))
    studies = {study.study_name: study.n_trials for study in optuna.get_all_study_summaries(url)}
    assert studies == {"quantlab/bits_per_weight=7": 1, "quantlab/bits_per_weight=8": 1}
    sizes = [{key: row["weight_bytes"] for key, row in r.rows.items()} for r in (first, second)]
    assert sizes[0] == sizes[1]
    assert not list(second.folder.rglob("*.mlpackage"))


def test_a_second_writer_is_refused_unless_it_joins_the_same_studies(recipe, tmp_path):
    out, grid = tmp_path / "sweep", load_sweep(recipe(seed=[0, 1]))
    with records.claimed(out, grid, None), pytest.raises(InputError, match="another sweep"):
        quantlab.run(grid.source, out)
    with records.claimed(out, grid, ["a"]) as names:
        with records.claimed(out, grid, ["a"]) as joined:
            assert joined == names
        for studies in (None, ["b"]):
            with pytest.raises(InputError, match="another sweep"):
                records.claimed(out, grid, studies).__enter__()


def test_files_that_no_sweep_made_are_safe(recipe, llama_package, tmp_path):
    out, path = tmp_path / "sweep", recipe(seed=[0], evaluate=None)
    (out / "seed=0").mkdir(parents=True)
    for mine in (out / "results.csv", out / "report.html", out / "seed=0/layers.csv"):
        mine.write_text("mine")
        with pytest.raises(InputError, match="is not from a quantlab"):
            quantlab.run(path, out)
        assert mine.read_text() == "mine"
        mine.unlink()
    with pytest.raises(InputError, match="holds a sweep"):
        quantlab.run(path, out, overrides={"seed": 0}, force=True)

    plain = quantlab.run(path, tmp_path / "plain", overrides={"seed": 0})
    own = shutil.copy(path, tmp_path / "recipe.yaml")
    inner = shutil.copytree(llama_package, out / "seed=1/model.mlpackage")
    for source, folder, overrides, message in [
        (path, plain.folder, {}, "holds a single run"),
        (own, tmp_path, {}, "its own recipe"),
        (path, path, {}, "is a file"),
        (path, llama_package / "Data", {}, "lies in one"),
        (path, out, {"model": inner, "seed": [1, 0]}, "overlaps the input"),
    ]:
        with pytest.raises(InputError, match=message):
            quantlab.run(source, folder, overrides=overrides, force=True)
