"""A `layers.csv`, edited or not, as the plan of a new run."""

import csv
import io
import re
from pathlib import Path

import numpy as np
import pytest
from builders import build, decoded_by_coremltools, normal
from coremltools.converters.mil import Builder as mb
from run_files import read_csv, weight_file

import quantlab
from quantlab.mil.read import read_package
from quantlab.runs.given_plan import with_matched_plan
from quantlab.runs.recipe.sweeps import load_sweep
from quantlab.support.errors import recorded_warnings

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")

SHAPES = {"up": (96, 64), "down": (64, 96), "last": (48, 64)}
ARRAYS = [normal(48, 64, seed=seed, scale=1, dtype=np.float32) for seed in range(8)]
PLAN = "name,role,shape,scheme\nup,mlp,96x64,int4-b32\ndown,mlp,64x96,lut4\nlast,head,48x64,fp32\n"
MATCHED = {"up": "int4-b32", "down": "lut4", "last": "keep"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """In fp32, which is no scheme, and with a constant that is no weight."""

    def body(x):
        x = mb.add(x=x, y=mb.const(val=ARRAYS[0], name="offsets"))
        for seed, (name, shape) in enumerate(SHAPES.items()):
            weight = mb.const(val=normal(*shape, seed=seed, dtype=np.float32), name=name)
            x = mb.linear(x=mb.tanh(x=x), weight=weight)
        return x

    return build(tmp_path_factory.mktemp("plan") / "a.mlpackage", body, [((48, 64), "fp32")])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def matched(model, text, encoding="utf-8", **keys):
    Path("plan.csv").write_bytes(text.encode(encoding))
    (cell,) = load_sweep({"model": model, "quantize": {"plan": "plan.csv"}} | keys).cells
    return with_matched_plan(cell.file, read_package(model)).recipe.quantize.plan


def schemes(result):
    return {row["name"]: row["scheme"] for row in read_csv(result.folder / "layers.csv")}


@pytest.mark.slow
def test_a_searched_plan_gives_the_same_weights_without_the_search(model):
    search = {"budget": {"bits_per_weight": 12}, "schemes": ["int4-b64", "int8"], "trials": 1}
    keys = {"model": model, "calibration": {"data": ARRAYS}, "quantize": {"method": "gptq"}}
    first = quantlab.run(keys | {"search": search}, "a")
    assert len(set(schemes(first).values())) == 3
    plan = {"quantize.plan": "a/layers.csv"}
    with pytest.raises(quantlab.InputError, match=r"the plan fixes every weight.*search=null"):
        quantlab.run("a/recipe.yaml", "b", overrides=plan)
    again = quantlab.run("a/recipe.yaml", "b", overrides=plan | {"search": None})
    assert weight_file(again.folder).read_bytes() == weight_file(first.folder).read_bytes()
    with pytest.raises(quantlab.InputError, match="overlaps the input"):
        quantlab.run("a/recipe.yaml", "a", overrides=plan | {"search": None}, force=True)


@pytest.mark.slow
def test_an_edited_plan_wins_over_rules_and_counts_by_its_content(model):
    Path("plan.csv").write_text(PLAN + "offsets,other,48x64,fp32\n")
    rules = [{"name": "*", "scheme": "int8"}]
    keys = {"model": model, "quantize": {"plan": "plan.csv", "rules": rules}}
    result = quantlab.run(keys, "a")
    assert schemes(result) == MATCHED | {"last": "fp32", "offsets": "fp32"}
    stored, source = decoded_by_coremltools(result.package), decoded_by_coremltools(model)
    assert len(np.unique(stored["down"])) == 16
    np.testing.assert_array_equal(stored["last"], source["last"])

    Path("plan.csv").write_text(PLAN.replace("lut4", "lut6"))
    with pytest.raises(quantlab.InputError, match=r"holds a run with another quantize\.plan;"):
        quantlab.run(keys, "a")
    assert schemes(quantlab.run("a/recipe.yaml", "a")) == schemes(result)


@pytest.mark.slow
def test_a_plan_may_keep_every_weight(model):
    quantize = {"plan": dict.fromkeys(SHAPES, "keep"), "method": "best"}
    keys = {"model": model, "calibration": {"data": ARRAYS[:4]}, "evaluate": {"data": ARRAYS[4:]}}
    result = quantlab.run(keys | {"quantize": quantize}, "a")
    assert set(schemes(result).values()) == {"fp32"}
    assert result.rows["quantized"]["cosine"] == result.rows["float"]["cosine"]


@pytest.mark.slow
def test_a_sweeps_cell_is_run_again_when_its_plan_changes(model):
    keys = {"model": model, "quantize": {"plan": "plan.csv"}, "seed": [0]}
    for scheme in ("lut4", "lut6"):
        Path("plan.csv").write_text(PLAN.replace("lut4", scheme))
        assert scheme in quantlab.run(keys, "a", force=True).rows["seed=0/quantized"]["schemes"]


@pytest.mark.slow
def test_a_study_does_not_serve_a_plan_that_keeps_other_weights(model):
    search = {"budget": {"bits_per_weight": 31}, "schemes": ["int4", "int8"], "trials": 1}
    keys = {"model": model, "calibration": {"data": ARRAYS}}
    keys["search"] = search | {"storage": "sqlite:///shared.db"}
    quantlab.run(keys | {"quantize": {"plan": {"up": "keep"}}}, "a")
    with pytest.raises(quantlab.InputError, match="the rules"):
        quantlab.run(keys | {"quantize": {"plan": {"down": "keep"}}}, "b")


@pytest.mark.slow
def test_a_package_that_is_quantized_already_is_not_rounded_twice(model):
    source = quantlab.quantize(model, "small.mlpackage", scheme="lut4")
    first = quantlab.run({"model": source, "quantize": {"scheme": "int8"}}, "a")
    again = quantlab.run({"model": source, "quantize": {"plan": "a/layers.csv"}}, "b")
    assert weight_file(again.folder).read_bytes() == weight_file(first.folder).read_bytes()


@pytest.mark.parametrize(
    ("delimiter", "encoding", "opening"),
    [(";", "utf-8-sig", "sep=;\r\n"), ("\t", "utf-16", ""), (",", "utf-8", "My plan,,\r\n\r\n")],
)
def test_a_plan_as_a_spreadsheet_saves_it(model, delimiter, encoding, opening):
    header, *rows = [[row[3].upper(), *row[:3], ""] for row in csv.reader(PLAN.splitlines())]
    rows = [[f"{cell} " for cell in row] for row in reversed(rows)]
    rows += [rows[0], [""] * 5, ["", "Total", "", "3", ""], ["fp16", "cos", "table", "9x512", ""]]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([header, *rows])
    assert matched(model, opening + text.getvalue(), encoding) == MATCHED


def test_one_error_lists_the_rows_that_do_not_fit(model):
    rows = "upp,,,int8\ndown,,96x64,int8\nlast,,,int5\nup,,,int8\n,,,int8\nx,,,int8\ny,,,int8\n"
    with pytest.raises(quantlab.InputError) as raised:
        matched(model, PLAN + rows)
    heading, *lines = str(raised.value).split("\n  ")
    assert "plan.csv: the plan does not fit the model in 7 rows" in heading
    assert [re.sub(r"; did you.*", "", line) for line in lines] == [
        "line 5: the model has no site 'upp'; the nearest is 'up'.",
        "line 6: 'down' is 64x96 in the model, not 96x64.",
        "line 7: unknown scheme 'int5'",
        "line 8: 'up' has int8 here, and int4-b32 above.",
        "line 9: the row has a scheme but no name.",
        "and 2 more",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header with the columns `name` and `scheme`"),
        ("variant,schemes\nfloat,fp16\n", "no header"),
        ("name,scheme\nup,\n", "gives no site a scheme"),
        ("name,scheme,Scheme\nup,int8,int4\n", "two columns named `scheme`"),
        ("name,scheme\nup,int8,int4\n", "line 2: the row has 3 cells"),
    ],
)
def test_a_file_that_is_no_plan_is_refused(model, text, cause):
    with pytest.raises(quantlab.InputError, match=cause):
        matched(model, text)


def test_a_weight_with_no_scheme_gives_a_warning_unless_it_is_left_to_a_search(model):
    blank = PLAN.replace("lut4", "")
    search = {"calibration": {"data": "generated"}, "search": {"budget": {"bits_per_weight": 6}}}
    with recorded_warnings() as warnings:
        assert matched(model, blank, **search).keys() == {"up", "last"}
        assert warnings == []
        matched(model, blank)
        matched(model, "name,scheme\nup,int8\n", **search)
    assert "to 1 weight, such as 'down'; `quantize.scheme`, int8, decides" in warnings[0]
    assert "to 2 weights, such as 'down'; the search decides" in warnings[1]
