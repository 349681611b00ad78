"""A run gives the same package whatever its memory, and however often it is killed."""

import gc
from collections import Counter
from functools import reduce
from types import SimpleNamespace

import pytest
import torch
from builders import build, normal
from coremltools.converters.mil import Builder as mb
from language_models import LENGTH
from run_files import read_csv, weight_file, write_recipe

import quantlab
from quantlab.mil.read import read_package
from quantlab.models.convert import open_model
from quantlab.runs import memory
from quantlab.runs.dry_run import unconverted
from quantlab.runtime import recompute, saved_work, store
from quantlab.weights.sites import survey

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]

SEARCH = {
    "budget": {"bits_per_weight": 6},
    "trials": 3,
    "schemes": ["lut3-g16", "int4-b16", "int8"],
}


@pytest.fixture
def run(llama_package, texts, tmp_path, monkeypatch):
    def call(name, **keys):
        monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path / f"{name}-cache"))
        keys = {
            "model": llama_package,
            "calibration": {"data": texts / "calibration.txt", "samples": 6},
            "quantize": {"scheme": "int4-b16", "method": "best"},
            "evaluate": {"data": texts / "test.txt", "samples": 2},
        } | keys
        folder = quantlab.run(write_recipe(tmp_path / "r.yaml", **keys), tmp_path / name).folder
        steps = [(row["step"], row["kl"]) for row in read_csv(folder / "steps.csv")]
        losses = read_csv(folder / "sensitivity.csv") if "search" in keys else None
        scores = [row["kl"] for row in read_csv(folder / "results.csv")]
        return weight_file(folder).read_bytes(), steps, losses, scores

    return call


def counting(monkeypatch, calls, module, name):
    function = getattr(module, name)

    def counted(*arguments):
        calls[name] += 1
        return function(*arguments)

    monkeypatch.setattr(module, name, counted)


@pytest.mark.parametrize("layout", ["prefill", "stateful"])
def test_a_tiny_store_changes_no_byte(layout, run, llama, llama_package, monkeypatch):
    keys = {"search": SEARCH}
    if layout == "stateful":
        keys = {"model": open_model(str(llama), length=LENGTH, layout=layout).path}
    calls = Counter()
    counting(monkeypatch, calls, store, "_mapped")
    counting(monkeypatch, calls, recompute, "_advance_keeping_inputs")
    expected = run("large", **keys)
    assert not calls
    gc.collect()
    monkeypatch.setattr(store, "SMALLEST_MAPPED", 4096)
    monkeypatch.setattr(memory.Needs, "room", store._ledger.bytes + 150_000)
    assert run("small", **keys) == expected
    assert min(calls["_mapped"], calls["_advance_keeping_inputs"]) > 20


def test_a_run_that_is_killed_inside_each_step_resumes_there(run, monkeypatch, tmp_path):
    offer, offers = saved_work.SavedWork.offer, Counter()

    def counted(self, state):
        offer(self, state)
        offers[self._group] += 1
        if saved_work.SECONDS == 0 and offers[self._group] in (2, 14):
            raise KeyboardInterrupt

    monkeypatch.setattr(saved_work.SavedWork, "offer", counted)
    expected, whole = run("whole", search=SEARCH), Counter(offers)
    offers.clear()
    monkeypatch.setattr(saved_work, "SECONDS", 0)
    kills, found = 0, None
    while found is None:
        try:
            found = run("killed", search=SEARCH)
        except KeyboardInterrupt:
            kills += 1
    assert found == expected
    assert (len(whole), kills >= 7) == (5, True)
    # Only the pass over the layers goes by its finished sites again, and it does not fit them.
    assert sum(offers[group] != count for group, count in whole.items()) == 1
    assert not list((tmp_path / "killed-cache/progress").rglob("*.pt"))


def test_a_run_that_cannot_fit_says_what_it_needs(run):
    with pytest.raises(quantlab.InputError, match=r"needs about \d.* set `memory`.* to [\d.]+GB"):
        run("small", memory="100MB")
    with pytest.raises(quantlab.InputError, match="with a unit, such as 8GB"):
        run("bare", memory=8)


def test_a_cycle_of_weights_keeps_those_that_fit():
    made, weights = Counter(), store.Store()

    def make(key):
        made[key] += 1
        return torch.zeros(2**18)

    gc.collect()
    with store.bounded(0), store.bounded(store._ledger.bytes + 4.5 * 2**20):
        for keys in [range(6)] * 5 + [range(6, 9)] * 5:
            for key in keys:
                weights.get(key, lambda key=key: make(key))
            assert weights.bytes <= 4 * 2**20
    assert list(made.values()) == [1, 1, 1, 1, 5, 5, 2, 2, 2]


def test_a_backward_pass_reads_weights_again_and_runs_no_block_twice(tmp_path, monkeypatch):
    weights = [normal(256, 256, scale=0.06, seed=seed) for seed in range(12)]

    def body(x):
        for weight in weights:
            x = mb.tanh(x=mb.linear(x=x, weight=weight))
        return x

    model = quantlab.load(build(tmp_path / "m.mlpackage", body, [((2, 256), "fp32")]), device="cpu")
    x, plain = (torch.ones(2, 256, requires_grad=True) for _ in range(2))
    reduce(lambda y, w: torch.tanh(y @ torch.tensor(w).float().T), weights, plain).sum().backward()
    counting(monkeypatch, calls := Counter(), recompute, "_advance_keeping_inputs")
    gc.collect()
    with store.bounded(0), store.bounded(room := store._ledger.bytes + 6 * 2**18):
        (y,) = model.executors[0].start(dict.fromkeys(model.input_features, x)).finish().values()
        assert store._ledger.bytes <= room
        y.sum().backward()
    assert not calls
    assert torch.allclose(x.grad, plain.grad, atol=1e-5)


def test_a_resumed_step_counts_the_time_before_the_kill(monkeypatch):
    clock = SimpleNamespace(now=0)
    clock.monotonic = clock.perf_counter = clock.process_time = lambda: clock.now
    monkeypatch.setattr(saved_work, "time", clock)
    killed, clock.now = saved_work.SavedWork("timed"), 500
    killed.offer(lambda: "state")
    clock.now = 9000
    with saved_work.saved_work("timed") as resumed:
        clock.now += 20
        assert (resumed.state, resumed.seconds) == ("state", (520, 520))


@pytest.mark.parametrize(
    ("device", "free", "room"), [("auto", 3.3e9, 2e9), ("cuda", 80e9, 6e9), ("cpu", 3.3e9, 6e9)]
)
def test_the_store_fits_both_the_setting_and_the_gpu(device, free, room, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, 80e9))
    monkeypatch.setattr(memory.Needs, "room", 6e9)
    with memory.Needs(None, [], 1e9, 1e8, 1e10, 0, device).applied():
        assert store.room() == pytest.approx(room)


def test_a_table_that_is_only_looked_up_makes_no_logits(tmp_path):
    def body(ids):
        return mb.gather(x=normal(200_000, 4), indices=ids)

    package = read_package(build(tmp_path / "m.mlpackage", body, [((1, 8), "int32")]))
    sizes = memory.sizes_of(survey(package))
    assert (sizes.largest, sizes.outputs, sizes.inputs) == (800_000, 1, 1)


def test_a_dry_run_forecasts_a_large_model_without_converting_it(
    llama, texts, cli, tmp_path, monkeypatch
):
    monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(unconverted, "LARGE", 1000)
    keys = {"calibration": {"data": texts / "calibration.txt"}, "search": SEARCH}
    recipe = write_recipe(tmp_path / "r.yaml", model=llama, convert={"length": LENGTH}, **keys)
    status, output, errors = cli("run", recipe, "--dry-run", "--out", tmp_path / "out")
    assert status == 0, errors
    assert all(words in output for words in ("not converted yet", "at its peak", "disk", "In all"))
    assert not list((tmp_path / "cache").rglob("*.mlpackage"))
