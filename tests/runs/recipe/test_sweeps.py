"""Reading a sweep: which lists are swept, where errors point, and what the cells are called."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantlab.runs.recipe.document import parse_setting
from quantlab.runs.recipe.sweeps import load_sweep
from quantlab.runs.sweep.names import folder_names
from quantlab.support.errors import InputError

BASE = """\
model: an/id
calibration: {data: wikitext2-valid}
"""


@pytest.fixture
def load(tmp_path):
    def call(text, *settings):
        (tmp_path / "recipe.yaml").write_text(text if "model:" in text else BASE + text)
        return load_sweep(tmp_path / "recipe.yaml", dict(map(parse_setting, settings)))

    return call


def names(grid):
    return folder_names([cell.values for cell in grid.cells], {})


def test_the_grid_is_every_combination(load):
    grid = load(
        "seed: [0, 1]\nsearch: {budget: {bits_per_weight: [4, 55e-1]}}\n"
        "sweep: {quantize.method: [GPTQ, [fisher, gptq]]}"
    )
    recipes = [cell.file.recipe for cell in grid.cells]
    assert [(r.seed, r.search.budget.bits_per_weight, r.quantize.method) for r in recipes] == [
        (seed, bits, method)
        for seed in (0, 1)
        for bits in (4, 5.5)
        for method in ("gptq", ["fisher", "gptq"])
    ]
    assert names(grid)[::7] == [
        "method=gptq,bits_per_weight=4,seed=0",
        "method=fisher+gptq,bits_per_weight=5.5,seed=1",
    ]


def test_keys_that_take_lists_are_not_swept(load):
    grid = load(
        "quantize: {method: [fisher, gptq], rules: [{role: mlp, schemes: [int4, int8]}]}\n"
        "search: {budget: {megabytes: 1}, schemes: [int4, int8]}\n"
        "baselines: [int8, {method: [fisher, gptq]}]\ninterface: {positions: [a, b]}"
    )
    assert (grid.values, len(grid.cells)) == ({}, 1)


@pytest.mark.parametrize(
    ("text", "settings", "values"),
    [
        ("seed: 7\nsweep: {seed: [0, 1]}", [], {"seed": [0, 1]}),
        ("sweep: {target: {os: [iOS17, 18]}}", [], {"target.os": ["ios17", "ios18"]}),
        ("target: [{os: ios17}, null]", [], {"target": [{"os": "ios17"}, None]}),
        (
            "quantize: {rules: [{role: mlp, scheme: [int4, int8]}]}",
            [],
            {"quantize.rules.0.scheme": ["int4", "int8"]},
        ),
        ("seed: [0, 1]", ["seed=3"], {}),
        ("seed: [0, 1]", ["seed=[3, 4]"], {"seed": [3, 4]}),
        ("seed: [0, 1]", ["sweep.seed=[3]"], {"seed": [3]}),
        ("sweep: {seed: [0, 1]}", ["sweep=null"], {}),
        ("seed: [0, 1]\ndevice: [cpu, mps]", ["seed=3"], {"seed": [3], "device": ["cpu", "mps"]}),
        ("sweep: {target.os: [17, 18]}", ["target=null"], {}),
        ("", ["sweep.quantize.method=[rtn, gptq]"], {"quantize.method": ["rtn", "gptq"]}),
        ("sweep: {quantize.method: [rtn, gptq]}", ["quantize.method=[fisher, gptq]"], {}),
        (
            "target: [{os: ios17}]",
            ["target.compute=gpu"],
            {"target": [{"os": "ios17", "compute": "gpu"}]},
        ),
    ],
)
def test_what_is_swept_and_that_the_written_recipe_repeats_it(text, settings, values, load):
    grid = load(text, *settings)
    assert grid.values == values
    again = load(grid.dump())
    assert [c.file.recipe for c in again.cells] == [c.file.recipe for c in grid.cells]
    assert not values or names(again) == names(grid)


def test_a_pareto_range_is_no_sweep_but_ranges_can_be_swept(load):
    assert load("search: {pareto: {bits_per_weight: [4, 7]}}").values == {}
    grid = load("sweep: {search.pareto.bits_per_weight: [[4, 7], [3, 5]]}")
    assert names(grid) == ["bits_per_weight=4_7", "bits_per_weight=3_5"]


@pytest.mark.parametrize("where", ["search.storage={}", "search=[{{pareto: true, storage: '{}'}}]"])
def test_a_sweep_keeps_no_password(where, load):
    grid = load("search: {pareto: true}\nseed: [0, 1]", where.format("mysql://me:hunter2@db/a"))
    assert grid.cells[1].file.recipe.search.storage.url.password == "hunter2"
    assert "mysql://me@db/a" in grid.dump()
    assert "hunter2" not in f"{grid.dump()} {names(grid)} {[c.values for c in grid.cells]}"


def test_a_key_within_a_swept_section_is_set_after_it(load):
    grid = load("sweep: {target.os: [17, 18], target: [{compute: gpu}, {compute: ane}]}")
    targets = {(c.file.recipe.target.os, c.file.recipe.target.compute) for c in grid.cells}
    assert targets == {(os, unit) for os in ("ios17", "ios18") for unit in ("gpu", "ane")}


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (
            "sweep:\n  quantize.method:\n  - rtn\n  - gtpq",
            [],
            r"line 6 \(quantize.method\).*'gptq'",
        ),
        ("seed:\n- 0\n- -1", [], r"line 5 \(seed\)"),
        ("sweep:\n  target:\n  - {}\n  - os: 18\n    compute: tpu", [], r"line 7 \(target.compute"),
        ("sweep:\n  quantize.metod: [rtn]", [], r"line 4 .*did you mean 'method'"),
        ("sweep:\n  quantise.method: [rtn]", [], r"line 4 .*did you mean 'quantize'"),
        ("seed: 0\nsweep:\n  seed.value: [1]", [], r"line 5 .*has no part 'value'"),
        ("swep: {seed: [0]}", [], r"line 3 .*did you mean 'sweep'"),
        ("sweep: {seed: 0}", [], r"line 3 .*give a list of values"),
        ("sweep: [seed]", [], r"line 3 .*give a list of values"),
        ("seed: []", [], r"line 3 .*the list is empty"),
        ("seed: [0]\nsweep: {seed: [1]}", [], r"line 4 .*swept twice"),
        ("quantize: {scheme: [int8, INT8]}", [], r"line 3 .*value 2 gives the same recipe"),
        ("sweep: {evaluate.data: [wikitext2-test, a.txt]}", [], r"line 3 .*a.txt does not exist"),
        ("search: {pareto: true, storage: ['sqlite:///a']}", [], "line 3 .*cannot be swept"),
        (
            "search:\n- {pareto: true, storage: 'sqlite:///a'}\n"
            "- {pareto: true, storage: 'sqlite:///b'}",
            [],
            "line 5 .*cannot be swept",
        ),
        ("", ["seed=[0, x]"], "--set seed: "),
        ("", ["sweep.quantize.method=[gtpq]"], "--set quantize.method: .*'gptq'"),
        (f"seed: {list(range(501))}\ndevice: [cpu, mps]", [], "1,002 combinations"),
    ],
)
def test_a_fault_in_any_cell_gives_its_line(text, settings, message, load):
    with pytest.raises(InputError, match=message):
        load(text, *settings)


def test_swept_paths_start_where_they_were_written(load, tmp_path, monkeypatch):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    for folder in (tmp_path, elsewhere):
        (folder / "a.txt").touch()
    monkeypatch.chdir(elsewhere)
    text = "model: [a.mlpackage, an/id]\nsweep: {evaluate: [{data: a.txt}]}"
    assert load(text).values == {
        "model": [str(tmp_path / "a.mlpackage"), "an/id"],
        "evaluate": [{"data": str(tmp_path / "a.txt")}],
    }
    for setting in ("evaluate.data=[a.txt]", "sweep.evaluate.data=[a.txt]"):
        assert load("", setting).values == {"evaluate.data": [str(elsewhere / "a.txt")]}


def test_cells_keep_their_names_when_values_are_added_or_reordered():
    a, b, c = ({"model": f"/{folder}/Model.mlpackage"} for folder in "abc")
    first = folder_names([a, b], {})
    assert first == ["model=Model_mlpackage", "model=Model_mlpackage-2"]
    later = folder_names([c, b, a], dict(zip(first, [a, b], strict=True)))
    assert later == ["model=Model_mlpackage-3", *reversed(first)]
    assert folder_names([{"evaluate.samples": 1, "calibration.samples": 2}], {}) == [
        "calibration.samples=2,evaluate.samples=1"
    ]


@given(st.lists(st.text("aA/\\. é:\n\0😀" + "x" * 5, max_size=300), unique=True, max_size=5))
def test_any_values_give_distinct_plain_names(values):
    found = folder_names([dict.fromkeys("abcdef", value) for value in values], {})
    assert len({name.casefold() for name in found}) == len(values)
    assert all(len(name.encode()) < 256 and not set(name) & set("/\\:\0\n ") for name in found)
