"""`calibration.mix`: which samples each source gives."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from language_models import random_text
from run_files import write_recipe

import quantlab
from quantlab.fitting.chain.run import split_off
from quantlab.runs.experiment import set_up
from quantlab.runs.recipe import load_recipe
from quantlab.runs.recipe.data import Calibration
from quantlab.runs.recipe.search import SearchConfig
from quantlab.runs.recipe.sweeps import load_sweep
from quantlab.runs.samples import divide
from quantlab.support.errors import recorded_warnings
from quantlab.tasks.data.mix import turns
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.task import Task

SEARCH = SearchConfig(pareto=True, samples=8)


class Letters(Task):
    """The source `a100` has 100 samples, which are all named `a`."""

    def __init__(self):
        pass

    def read(self, source, purpose, context=None):
        name, count = source.data[0], int(source.data[1:])
        return Dataset(name, [Sample(name, f"{name}{i}", dict) for i in range(count)])


def divided(samples, search=None, **shares):
    mix = [{"data": name, "share": share} for name, share in shares.items()]
    return divide(Letters(), Calibration(mix=mix, samples=samples), search, None)


def counts(samples):
    return Counter(sample.name for sample in samples)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(1, 200))
def test_turns_follow_the_shares_to_within_a_sample(shares, count):
    order = turns(shares, count, [count] * len(shares))
    assert len(order) == count
    assert all(abs(order.count(i) - count * s / sum(shares)) < 1 for i, s in enumerate(shares))


def test_every_subset_follows_the_shares():
    division = divided(96, SEARCH, a500=2, b300=1, c100=1)
    whole, search = division.calibration, division.search.samples
    fitted, validation = split_off(whole)
    assert whole.name == "a (50%) + b (25%) + c (25%)"
    for samples in (whole.samples, fitted.samples, validation.samples, whole.take(8).samples):
        for name, share in {"a": 0.5, "b": 0.25, "c": 0.25}.items():
            assert counts(samples)[name] == pytest.approx(share * len(samples), abs=0.75)
    assert counts(search[:4]) == counts(search[4:]) == {"a": 2, "b": 1, "c": 1}
    assert len({sample.digest for sample in (*whole.samples, *search)}) == 96 + 8


def test_a_short_source_is_made_up_for_and_still_reaches_the_search():
    with pytest.warns(quantlab.QuantlabWarning, match="b gives only 6 samples .* share is 16"):
        division = divided(32, SEARCH, a100=1, b10=1)
    assert counts(division.calibration.samples) == {"a": 26, "b": 6}
    assert counts(division.search.samples) == {"a": 4, "b": 4}
    with pytest.warns(quantlab.QuantlabWarning, match="b gets none of the 4 samples"):
        divided(4, a100=20, b100=1)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ({"mix": ["a.txt"], "data": "a.txt"}, "either `data` or `mix`"),
        ({"samples": 4}, "'data' is required"),
        ({"mix": []}, "at least 1 item"),
        ({"mix": ["a.txt"], "column": "text"}, "move it into `mix`"),
        ({"mix": ["a.txt", "./a.txt"]}, "a.txt twice"),
        ({"mix": [{"data": "a.txt", "share": 0}]}, r"mix\.0\.share.*greater than 0"),
        ({"mix": [{"data": "a.txt", "shar": 1}]}, "did you mean 'share'"),
        ({"mix": ["a.txt", {"data": "b.txt"}]}, r"mix\.1\.data.*b.txt does not exist"),
    ],
)
def test_a_bad_mix_is_refused(calibration, message, tmp_path):
    (tmp_path / "a.txt").touch()
    with pytest.raises(quantlab.InputError, match=message):
        load_recipe(write_recipe(tmp_path / "r.yaml", model="a/b", calibration=calibration))


def test_a_mix_is_no_sweep_but_a_share_can_be_swept(tmp_path):
    mix = ["pydoc-calibration", {"data": "python-calibration", "share": [1, 3]}]
    sweep = load_sweep(write_recipe(tmp_path / "r.yaml", model="a/b", calibration={"mix": mix}))
    assert [cell.file.recipe.calibration.shares for cell in sweep.cells] == [[1, 1], [1, 3]]


@pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")
def test_a_run_resumes_with_moved_sources_but_not_with_other_shares(llama_package, tmp_path):
    for seed, name in enumerate("ab"):
        (tmp_path / f"{name}.txt").write_text(random_text(seed, 8))

    def run(*mix):
        keys = {"calibration": {"mix": mix, "samples": 6}, "quantize": {"method": "gptq"}}
        path = write_recipe(tmp_path / "r.yaml", model=llama_package, **keys)
        return quantlab.run(path, tmp_path / "run").rows["quantized"]

    row = run({"data": "a.txt", "share": 2}, "b.txt")
    assert (row["calibration"], row["calibration_samples"]) == ("a.txt (67%) + b.txt (33%)", 6)
    assert str(tmp_path) not in row["recipe"]
    (tmp_path / "b.txt").rename(tmp_path / "c.txt")
    assert (
        run({"data": "a.txt", "share": 2}, "c.txt")["calibration_hash"] == row["calibration_hash"]
    )
    with pytest.raises(quantlab.InputError, match="another calibration data"):
        run("a.txt", "c.txt")


def test_held_out_samples_are_used_for_nothing_else():
    data = Calibration(mix=["a30", "b30"], samples=20)
    division = divide(Letters(), data, SEARCH, None, held=6)
    sets = (division.calibration, division.search, division.held_out)
    every = [*(sample for own in sets for sample in own.samples), *division.spare(99)]
    assert len(every) == len({sample.digest for sample in every}) == 60
    assert counts(division.held_out.samples) == {"a": 3, "b": 3}
    with pytest.raises(quantlab.InputError, match="`held-out` scores a run on samples that"):
        divide(Letters(), Calibration(data="a20", samples=20), None, None, held=6)


@pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")
@pytest.mark.parametrize(
    ("copies", "own", "message"),
    [(1, {}, ""), (2, {}, "data overlap"), (1, {"context": 8}, "not its own")],
)
def test_held_out_samples_that_mislead_are_warned_of(copies, own, message, llama_package, tmp_path):
    """The second copy of the text is cut into other windows than the first."""
    (tmp_path / "a.txt").write_text(random_text(0, 8)[:197] * copies)
    keys = {"calibration": {"data": "a.txt", "samples": 4}, "quantize": {"method": "gptq"}}
    keys["evaluate"] = {"data": "held-out", "samples": 2} | own
    with recorded_warnings() as warnings:
        set_up(load_recipe(write_recipe(tmp_path / "r.yaml", model=llama_package, **keys)))
    assert [message in warning for warning in warnings] == [True] * bool(message)


def test_eval_reads_a_file_named_held_out(llama_package, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "held-out").write_text(random_text(0, 2))
    status, _, errors = cli("eval", llama_package, "--data", "held-out")
    assert status == 0, errors
