"""Runs with `quantize.activations`, on small programs whose outliers are known."""

import json
from dataclasses import replace

import coremltools as ct
import numpy as np
import pytest
from builders import build, mb, normal, reload_with_coremltools
from run_files import read_csv, weight_file, write_recipe

import quantlab
from quantlab.fitting.activations import fit
from quantlab.mil.pairs import without_pairs
from quantlab.mil.read import read_package
from quantlab.runs.experiment import checked_experiment
from quantlab.runs.recipe import load_recipe
from quantlab.runs.recipe.schema import RuleConfig
from quantlab.runs.sweep.cells import identity_of
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]

WIDTH, DEPTH = 48, 10
MEASURED = "rounding its input measurably raises the loss"


def network(x):
    """`l1` reads outlier channels through a ReLU, which a fold passes. `l4` reads some through an
    absolute value, which it does not."""
    sizes = np.where(np.arange(WIDTH) < 2, 60, 1).astype(np.float32)
    for index in range(DEPTH):
        weight = np.linalg.qr(normal(WIDTH, WIDTH, seed=index, dtype=np.float32))[0]
        if index == 0:
            weight *= sizes[:, None]
        elif index == 1:
            weight /= sizes
        elif index == 4:
            x = mb.abs(x=mb.mul(x=x, y=sizes.astype(np.float16)))
            weight /= sizes
        weight = mb.const(val=weight.astype(np.float16), name=f"w{index}")
        x = mb.linear(x=x, weight=weight, bias=normal(WIDTH, seed=index), name=f"l{index}")
        x = mb.relu(x=x) if index == 0 else x
    return x


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")
    for name, seeds in {"fit": range(8), "test": range(10, 14)}.items():
        (folder / name).mkdir()
        for seed in seeds:
            np.savez(folder / name / f"{seed}.npz", x=normal(32, WIDTH, seed=100 + seed, scale=1))
    return {
        "model": build(folder / "m.mlpackage", network, [((32, WIDTH), "fp16")], 16),
        "calibration": {"data": folder / "fit", "samples": 6},
        "evaluate": {"data": folder / "test"},
        "quantize": {"scheme": "int8", "activations": "int8"},
    }


def run(folder, keys, **overrides):
    recipe = write_recipe(folder / "acts.yaml", **keys)
    dotted = {key.replace("__", "."): value for key, value in overrides.items()}
    return quantlab.run(recipe, folder / "run", overrides=dotted, force=True)


def ops_of(result):
    return read_csv(result.folder / "activations.csv", "op")


@pytest.fixture(scope="module")
def result(keys, tmp_path_factory):
    baselines = ["int8", {"scheme": "int8", "activations": "int8"}]
    return run(tmp_path_factory.mktemp("run"), keys, baselines=baselines)


def test_the_written_package_beats_plain_ranges(result, keys, cli):
    rows = result.rows
    assert list(rows) == ["float", "quantized", "int8", "int8+minmax-int8"]
    assert rows["quantized"]["sqnr_db"] > rows["int8+minmax-int8"]["sqnr_db"] + 10
    assert [row.get("activations") for row in rows.values()] == [
        None,
        "9 of 10 linear",
        None,
        "10 of 10 linear",
    ]
    assert (rows["quantized"]["quantized_ops"], rows["quantized"]["float_ops"]) == (9, 1)
    assert any("raised from iOS 16 to iOS 17" in warning for warning in result.warnings)
    linears = reload_with_coremltools(result.package).find_ops(op_type="linear")
    assert [op.x.op.op_type == "dequantize" for op in linears] == [i != 4 for i in range(DEPTH)]
    flags = "--data", keys["evaluate"]["data"], "--reference", keys["model"], "--json"
    scored = json.loads(cli("eval", result.package, *flags)[1])
    assert scored["sqnr_db"] == pytest.approx(rows["quantized"]["sqnr_db"])
    assert cli("verify", result.folder)[0] == 0


def test_the_tables_and_inspect_say_what_stays_in_float(result, cli):
    ops = ops_of(result)
    assert {name: op["note"] for name, op in ops.items() if op["inputs"] != "int8"} == {
        "l4": MEASURED
    }
    assert max(ops.values(), key=lambda op: float(op["input_loss"]))["weight"] == "w4"
    facts = json.loads(cli("inspect", result.package, "--json")[1])
    assert facts["activations"] == {"linear": {"quantized": 9, "ops": 10}}
    assert facts["float_ops"] == {"l4": MEASURED}
    for text in (cli("inspect", result.package)[1], (result.folder / "report.html").read_text()):
        assert "9 of 10 linear" in text
        assert MEASURED in text
    assert "Quantized activations are estimated to cost most at l" in text
    assert "Use the settings of the variant" not in text


def test_smoothing_helps_and_keeps_the_float_function(result, keys, tmp_path):
    layers = read_csv(result.folder / "layers.csv", "name")
    assert [layers[name]["method"] for name in ("w0", "w1")] == ["smooth", "smooth"]
    assert min(float(layer["weight_sqnr_db"]) for layer in layers.values()) > 35
    x = {"x": normal(32, WIDTH, scale=1)}
    (expected,) = quantlab.load(keys["model"]).predict(x).values()
    (actual,) = Model(without_pairs(read_package(result.package))).predict(x).values()
    sqnr = 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(actual - expected))
    assert sqnr > result.rows["int8"]["sqnr_db"] > 10
    without = run(tmp_path, keys, quantize__activations={"smooth": False})
    assert without.rows["quantized"]["sqnr_db"] < result.rows["quantized"]["sqnr_db"] - 5


def test_a_rerun_takes_its_pairs_from_the_cache_unless_an_input_changed(
    result, keys, tmp_path, monkeypatch
):
    fitted, choose = [], fit._Fit.choose
    monkeypatch.setattr(fit._Fit, "choose", lambda self: fitted.append(self) or choose(self))
    again = quantlab.run(result.folder / "recipe.yaml", tmp_path / "again")
    assert weight_file(again.folder).read_bytes() == weight_file(result.folder).read_bytes()
    assert (ops_of(again), fitted) == (ops_of(result), [])
    changes = [{"seed": 5}, {"calibration__samples": 5}, {"quantize__scheme": "uint8"}]
    for count, change in enumerate(changes, 1):
        run(tmp_path, keys, **change)
        assert len(fitted) == count


@pytest.mark.parametrize("limit", [{"max_float": 0.09}, {"tolerance": 1}])
def test_nothing_is_left_in_float_past_the_limits(keys, tmp_path, limit):
    found = run(tmp_path, keys, quantize__activations=limit)
    assert found.rows["quantized"]["activations"] == "10 of 10 linear"
    assert any("raise `quantize.activations.max_float`" in w for w in found.warnings) == (
        "max_float" in limit
    )


def test_rules_keep_ops_in_float_or_out_of_it(keys, tmp_path):
    rules = [
        {"name": "w[4-6]", "activations": "float"},
        {"name": "l4", "activations": "int8"},
        {"name": "w8", "scheme": "fp16"},
    ]
    found = run(tmp_path, keys, quantize__rules=rules, quantize__activations={"max_float": 1})
    notes = {
        name: op["note"] for name, op in ops_of(found).items() if op["note"].startswith("a rule")
    }
    assert notes == dict.fromkeys(["l5", "l6"], "a rule keeps it") | {
        "l8": "a rule keeps its weight in float"
    }
    read = {
        op.name: op.x.op.op_type
        for op in reload_with_coremltools(found.package).find_ops(op_type="linear")
        if op.x.op
    }
    assert [read[name] for name in ("l4", "l5", "l6", "l8")] == ["dequantize", *["linear"] * 3]
    with pytest.raises(InputError, match=r"rules\.0: the pattern 'l44' matches no op.*'l4'"):
        run(tmp_path, keys, quantize__rules=[{"name": "l44", "activations": "float"}])


def test_pairs_that_a_package_has_are_kept(result, keys, tmp_path):
    keys = keys | {"model": result.package}
    found = run(tmp_path, keys, quantize__activations={"ranges": "minmax"})
    assert [op["inputs"] for op in ops_of(found).values()] == ["as given"] * 4 + ["int8"] + [
        "as given"
    ] * 5
    before, after = (
        {
            op.name: float(op.scale.val)
            for op in reload_with_coremltools(own.package).find_ops(op_type="quantize")
        }
        for own in (result, found)
    )
    assert before.items() < after.items()
    assert any("9 of 10 ops came with quantized inputs" in w for w in found.warnings)
    with pytest.raises(InputError, match="'l2' came with quantized inputs"):
        run(tmp_path, keys, quantize__rules=[{"name": "l2", "activations": "float"}])


def test_a_search_and_best_end_with_pairs(keys, tmp_path):
    search = {
        "budget": {"bits_per_weight": 8},
        "schemes": ["int4", "int8"],
        "trials": 2,
        "samples": 2,
    }
    baselines = [{"method": "gptq"}]
    found = run(tmp_path, keys, search=search, quantize__method="best", baselines=baselines)
    paired = [name for name, row in found.rows.items() if row.get("quantized_ops", 0) >= 9]
    assert paired == ["quantized", "gptq"]
    assert found.rows["quantized"]["bits_per_weight"] <= 8
    steps = [
        row["step"] for row in read_csv(found.folder / "steps.csv") if row["variant"] == "quantized"
    ]
    assert steps.index("awq") + 1 == steps.index("smooth")


def test_ops_with_no_usable_range_stay_in_float(tmp_path):
    def first(x, silence):
        weight, wild = normal(WIDTH, WIDTH), mb.real_div(x=x, y=silence)
        mb_outputs = [
            mb.linear(x=own, weight=weight, name=n) for n, own in {"a": x, "b": silence}.items()
        ]
        return *mb_outputs, mb.shape(x=mb.linear(x=wild, weight=weight, name="c"))

    def second(other):
        return mb.linear(x=other, weight=normal(WIDTH, WIDTH), name="a")

    both, spec = ct.utils.MultiFunctionDescriptor(), ((2, WIDTH), "fp16")
    for body, count in ((first, 2), (second, 1)):
        both.add_function(
            str(build(tmp_path / f"{count}.mlpackage", body, [spec] * count)), "main", body.__name__
        )
    both.default_function_name = "first"
    ct.utils.save_multifunction(both, str(tmp_path / "both.mlpackage"))
    (tmp_path / "data").mkdir()
    for seed in range(2):
        x = normal(2, WIDTH, seed=seed)
        np.savez(tmp_path / f"data/{seed}.npz", x=x, silence=0 * x)
    keys = {"model": "both.mlpackage", "calibration": {"data": "data"}, "function": "first"}
    found = run(tmp_path, keys, quantize__activations="int8")
    assert {name: op["note"] for name, op in ops_of(found).items()} == {
        "first/a": "",
        "first/b": "its input is always zero in calibration",
        "first/c": "its input holds inf or NaN",
        "second/a": fit.UNREACHED,
    }
    assert any("'second/a'" in warning for warning in found.warnings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"calibration": None}, "needs `calibration`"),
        ({"target.os": "ios16"}, "need iOS 17, but the target is iOS 16"),
        ({"quantize.activations": "int4"}, "unknown scheme of activations 'int4'"),
        ({"quantize.activations": True}, "give a scheme"),
        ({"quantize.activations": {"smoth": True}}, "did you mean 'smooth'"),
        ({"quantize.activations": {"ranges": "minmax", "max_float": 0.5}}, "measures nothing"),
        (
            {"quantize.rules": [{"name": "*", "activations": "uint8"}]},
            "float or the run's own int8",
        ),
        ({"baselines": [{"method": "gptq", "activations": "int8"}]}, "the run's own"),
        (
            {"quantize": {"rules": [{"name": "*", "activations": "float"}]}},
            "needs `quantize.activations`",
        ),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(keys, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load_recipe(write_recipe(tmp_path / "bad.yaml", **keys), changes)


def test_a_sweep_runs_a_cell_again_if_its_activations_change(keys, tmp_path):
    recipe = write_recipe(tmp_path / "sweep.yaml", **keys)
    with checked_experiment(load_recipe(recipe), tmp_path / "run", False) as ready:
        own = ready.recipe.quantize
        rule = RuleConfig(name="*", scheme="int8")
        changes = [
            {"rules": [rule]},
            {"rules": [rule.model_copy(update={"activations": "float"})]},
            {"rules": [rule], "activations": None},
            {"rules": [rule], "activations": own.activations.model_copy(update={"smooth": False})},
        ]
        recipes = (
            ready.recipe.model_copy(update={"quantize": own.model_copy(update=c)}) for c in changes
        )
        assert len({identity_of(replace(ready, recipe=each)) for each in recipes}) == len(changes)


def test_a_users_pipeline_calibrates_the_ranges(keys):
    def twice(models, seed):
        model = models["model"]
        (first,) = model.predict({"x": normal(32, WIDTH, seed=seed, scale=1)}).values()
        (second,) = model.predict({"x": first}).values()
        return {"size": float(np.abs(second).mean())}

    data = {"calibration": {"data": [1, 2, 3]}, "evaluate": {"data": [4, 5]}}
    found = quantlab.run(keys | data | {"pipeline": twice}, keys["model"].parent / "piped")
    assert found.rows["quantized"]["activations"] == "9 of 10 linear"
    assert found.rows["quantized"]["score.size"] == pytest.approx(
        found.rows["float"]["score.size"], 0.05
    )


def run_ending_in(last, keys, folder):
    def body(x):
        return last(mb.linear(x=x, weight=normal(WIDTH, WIDTH)))

    model = build(folder / "m.mlpackage", body, [((32, WIDTH), "fp16")])
    return run(folder, keys | {"model": model, "evaluate": None})


def test_a_model_with_no_gradient_gets_plain_ranges_and_a_warning(keys, tmp_path):
    found = run_ending_in(lambda y: mb.reduce_argmax(x=y, axis=-1), keys, tmp_path)
    assert found.rows["quantized"]["activations"] == "1 of 1 linear"
    assert any("no usable gradient" in warning for warning in found.warnings)


def test_pairs_that_break_the_model_are_refused(keys, tmp_path):
    with pytest.raises(InputError, match="gives NaN or inf on the calibration samples"):
        run_ending_in(lambda y: mb.real_div(x=y, y=mb.abs(x=y)), keys, tmp_path)


def test_a_dry_run_counts_the_stage(keys, tmp_path, cli):
    recipe = write_recipe(tmp_path / "dry.yaml", **keys)
    status, printed, _ = cli("run", recipe, "--out", tmp_path / "run", "--dry-run")
    assert (status, "quantize activations" in printed) == (0, True)
