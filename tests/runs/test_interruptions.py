"""A whole run, with a search and `best`, is killed or runs out of space at many points."""

import gc
import os
import signal
import sqlite3
import sys
import tempfile
import warnings
from itertools import count, takewhile

import numpy as np
import pytest
import torch
from builders import build, normal
from coremltools.converters.mil import Builder as mb
from faults import kill, limit_file_size, no_space, on_changes, start, tree, wait
from run_files import read_csv, weight_file, write_recipe
from sqlalchemy import Engine, event

import quantlab
from quantlab.cli import main
from quantlab.mil.read import read_package
from quantlab.support.scratch import clear_abandoned

pytestmark = pytest.mark.slow

POINTS = 20


def network(x):
    hidden = mb.relu(x=mb.linear(x=x, weight=normal(64, 64), bias=normal(64)))
    return mb.linear(x=hidden, weight=normal(48, 64, seed=1))


class Run:
    """The same recipe, in a folder that holds its output, its cache and its temporary files."""

    def __init__(self, recipe, folder):
        self.recipe, self.folder, self.out = recipe, folder, folder / "out"
        self.cache = folder / "cache"
        (folder / "tmp").mkdir(parents=True)

    def start(self, before_change=None):
        """`before_change` is called with the kind of each change to the disk or the study."""
        heard, self._tell = os.pipe()
        self._errors = os.fdopen(heard)

        def work():
            gc.disable()
            torch.set_num_threads(1)
            os.environ["QUANTLAB_CACHE"] = str(self.cache)
            tempfile.tempdir = str(self.folder / "tmp")
            sys.argv = ["quantlab", "run", str(self.recipe), "--out", str(self.out)]
            sys.stdout = sys.stderr = os.fdopen(self._tell, "w", buffering=1)
            sys.dont_write_bytecode = True
            if before_change:
                on_changes(lambda kind, _: before_change(kind))
                event.listen(Engine, "commit", lambda _: before_change("commit"))
            main()

        self._child = start(work)
        os.close(self._tell)
        return self

    def end(self):
        with self._errors:
            self.said = self._errors.read()
        return wait(self._child)

    def entries(self):
        """The arrays in the cache, but for the notes, which hold timings."""
        found = {}
        for name in tree(self.cache):
            if name.endswith(".npz") and "quantlab-" not in name:
                with np.load(self.cache / name) as stored:
                    found[name] = {key: stored[key].tobytes() for key in stored if key != "notes"}
        return found


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    build(folder / "float.mlpackage", network, [((32, 64), "fp16")])
    for purpose, seeds in {"calibration": range(6), "test": range(6, 8)}.items():
        (folder / purpose).mkdir()
        for seed in seeds:
            np.savez(folder / purpose / f"{seed}.npz", x=normal(32, 64, seed=seed, scale=1))
    return write_recipe(
        folder / "recipe.yaml",
        model=folder / "float.mlpackage",
        calibration={"data": folder / "calibration", "samples": 4},
        quantize={"method": "best"},
        search={"budget": {"bits_per_weight": 7.5}, "trials": 2},
        evaluate={"data": folder / "test"},
    )


@pytest.fixture(scope="module")
def whole(inputs, tmp_path_factory):
    """An undisturbed run. `changes` lists the kinds of those that it made."""
    folder = tmp_path_factory.mktemp("whole")
    # Each fork would otherwise import all that a run needs again.
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setenv("QUANTLAB_CACHE", str(folder / "warm-cache"))
        quantlab.run(inputs, folder / "warm")
    run = Run(inputs, folder / "run")
    with (folder / "changes").open("w", buffering=1) as log:
        assert run.start(lambda kind: print(kind, file=log)).end() == 0, run.said
    run.changes = (folder / "changes").read_text().split()
    run.inputs = tree(inputs.parent)
    return run


def at_point(whole, point, kinds, fault):
    """Calls `fault` at one of `POINTS` changes of these kinds, spread evenly over a run."""
    total = sum(kind in kinds for kind in whole.changes)
    assert total >= POINTS
    # After the last rename a run only tidies the cache, and may fail at that.
    tidying = list(takewhile(lambda kind: kind != "os.rename", reversed(whole.changes)))
    last = total - 1 - sum(kind in kinds for kind in tidying)
    seen, step = count(), min(point * (total - 1) // (POINTS - 1), last)
    return lambda kind: kind in kinds and next(seen) == step and fault(kind)


def check_recovery(run, whole):
    assert tree(run.recipe.parent) == whole.inputs
    assert run.entries().items() <= whole.entries().items()
    if (run.out / "model.mlpackage").exists() or (run.out / "results.csv").exists():
        read_package(run.out / "model.mlpackage")
        assert weight_file(run.out).read_bytes() == weight_file(whole.out).read_bytes()

    assert run.start().end() == 0, run.said
    assert weight_file(run.out).read_bytes() == weight_file(whole.out).read_bytes()
    assert scores(run) == scores(whole)
    assert not list(run.folder.rglob("*quantlab-*"))


def scores(run):
    rows = read_csv(run.out / "results.csv", "variant")
    trials = [row for row in read_csv(run.out / "trials.csv") if row["state"] != "FAIL"]
    return len(trials), {
        name: (row["bits_per_weight"], row["sqnr_db"]) for name, row in rows.items()
    }


@pytest.mark.parametrize("point", range(POINTS))
def test_a_run_that_is_killed_is_finished_by_running_again(inputs, whole, tmp_path, point):
    run = Run(inputs, tmp_path)
    fault = at_point(whole, point, ("open", "os.rename", "commit"), lambda _: kill())
    assert run.start(fault).end() == -signal.SIGKILL, run.said
    check_recovery(run, whole)


@pytest.mark.parametrize("point", range(POINTS))
def test_a_full_disk_gives_one_message_and_harms_nothing(inputs, whole, tmp_path, point):
    def fill(kind):
        """From here on, no file grows."""
        limit_file_size(0)
        if kind == "commit":
            raise sqlite3.OperationalError("database or disk is full")
        no_space()

    run = Run(inputs, tmp_path)
    status = run.start(at_point(whole, point, ("open", "os.rename", "commit"), fill)).end()
    assert "Traceback" not in run.said, run.said
    assert (status, run.said.count("no space left")) == (1, 1), run.said
    check_recovery(run, whole)


def test_a_killed_rerun_leaves_the_earlier_results_and_cache(inputs, whole, tmp_path):
    run = Run(inputs, tmp_path)
    assert run.start().end() == 0
    for step in count():
        seen = count()
        status = run.start(lambda kind: kind == "os.rename" and next(seen) == step and kill()).end()  # noqa: B023
        clear_abandoned(run.out)
        assert weight_file(run.out).read_bytes() == weight_file(whole.out).read_bytes()
        assert run.entries() == whole.entries()
        assert scores(run) == scores(whole)
        if status == 0:
            break
    assert step > 2


def test_two_runs_share_a_cache(inputs, whole, tmp_path):
    first, second = Run(inputs, tmp_path / "first"), Run(inputs, tmp_path / "second")
    second.cache = first.cache
    for run in (first.start(), second.start()):
        assert run.end() == 0, run.said
        assert weight_file(run.out).read_bytes() == weight_file(whole.out).read_bytes()
    assert first.entries() == whole.entries()
