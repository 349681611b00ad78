"""`task: tensors`, on models from elsewhere."""

import json

import coremltools as ct
import numpy as np
import pytest
from builders import build, mb, normal
from run_files import read_csv, write_recipe

import quantlab

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]

SHAPE = (1, 16, 8, 8)


def network(x):
    def weight(name, *shape):
        return mb.const(val=normal(*shape, seed=len(name), dtype=np.float32), name=name)

    x = mb.relu(x=mb.conv(x=x, weight=weight("kernel", 32, 16, 3, 3), pad_type="same"))
    x = mb.conv_transpose(x=x, weight=weight("transposed", 32, 16, 3, 3), groups=2)
    rows = mb.matmul(x=mb.reshape(x=x, shape=[32, 1, 100]), y=weight("right", 100, 48), name="rows")
    zeros = np.zeros((1, 8), np.float32)
    steps = mb.lstm(
        x=rows,
        initial_h=zeros,
        initial_c=zeros,
        weight_ih=normal(32, 48, dtype=np.float32),
        weight_hh=normal(32, 8, dtype=np.float32),
    )[0]
    wide = np.zeros((1, 64), np.float32)
    last = mb.rnn(
        x=steps,
        initial_h=wide,
        weight_ih=normal(64, 8, dtype=np.float32),
        weight_hh=weight("recurrence", 64, 64),
        name="last",
    )[0]
    return rows, last


def save_samples(folder, count, first_seed, shapes):
    """Smooth inputs, whose channels are correlated as real ones are."""
    folder.mkdir()
    for seed in range(first_seed, first_seed + count):
        generator = np.random.default_rng(seed)
        arrays = {
            name: generator.standard_normal(shape).cumsum(1) / 8 for name, shape in shapes.items()
        }
        np.savez(folder / f"{seed}.npz", **arrays)
    return folder


@pytest.fixture(scope="module")
def setting(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensors")
    return {
        "model": build(folder / "float.mlpackage", network, [(SHAPE, "fp32")], os=16),
        "calibration": {"data": save_samples(folder / "calibration", 24, 0, {"x": SHAPE})},
        "evaluate": {"data": save_samples(folder / "test", 5, 100, {"x": SHAPE})},
    }


def run(folder, name, **keys):
    return quantlab.run(write_recipe(folder / f"{name}.yaml", **keys), folder / name)


def test_each_output_is_scored_against_the_float_model(setting, cli, tmp_path):
    result = run(tmp_path, "rtn", **setting | {"calibration": None}, quantize={"scheme": "int4"})
    row, data = result.rows["quantized"], setting["evaluate"]["data"]
    models = [quantlab.load(path) for path in (setting["model"], result.package)]
    for name in models[0].outputs:
        a, b = (
            np.stack([m.predict(np.load(f))[name].ravel() for f in data.iterdir()]) for m in models
        )
        cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        assert row[f"sqnr_db.{name}"] == pytest.approx(
            10 * np.log10((a**2).sum() / ((a - b) ** 2).sum()), abs=1e-3
        )
        assert row[f"cosine.{name}"] == pytest.approx(cosines.mean(), abs=1e-5)
    assert row["sqnr_db"] == min(row[f"sqnr_db.{name}"] for name in models[0].outputs)
    assert (result.rows["float"]["sqnr_db"], row["task"], row["os"]) == (200, "tensors", "ios18")

    _, output, _ = cli(
        "eval", result.package, "--data", data, "--reference", setting["model"], "--json"
    )
    assert json.loads(output)["sqnr_db"] == row["sqnr_db"]
    assert "give the float one as --reference" in cli("eval", result.package, "--data", data)[2]


def test_gptq_serves_products_and_rounds_the_rest(setting, tmp_path):
    plain, fitted = (
        run(tmp_path, m, **setting, quantize={"scheme": "int4", "method": m})
        for m in ("rtn", "gptq")
    )
    assert fitted.rows["quantized"]["sqnr_db.rows"] > plain.rows["quantized"]["sqnr_db.rows"] + 3
    layers = read_csv(fitted.folder / "layers.csv", "name")
    methods = {name: row["method"] for name, row in layers.items()}
    assert methods == {"kernel": "gptq", "transposed": "gptq", "right": "gptq", "recurrence": "rtn"}
    assert layers["recurrence"]["note"].startswith("rounded")


def test_the_search_works_on_any_model(setting, tmp_path):
    search = {"budget": {"bits_per_weight": 11}, "trials": 3, "schemes": ["int4", "int8"]}
    rows = run(tmp_path, "search", **setting, quantize={"method": "gptq"}, search=search).rows
    assert rows["uniform"]["bits_per_weight"] < rows["quantized"]["bits_per_weight"] <= 11
    assert rows["quantized"]["sqnr_db"] > rows["uniform"]["sqnr_db"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y": np.zeros(SHAPE)}, r"3\.npz: unknown input 'y'.*expects: x"),
        ({"x": np.zeros((1, 16, 8))}, r"3\.npz: .*\[1, 16, 8, 8\]"),
        ({"x": np.array([None])}, r"3\.npz: the file is not an archive of numeric arrays"),
    ],
)
def test_a_bad_sample_is_named_before_any_work(arrays, message, setting, tmp_path):
    np.savez(save_samples(tmp_path / "data", 3, 0, {"x": SHAPE}) / "3.npz", **arrays)
    with pytest.raises(quantlab.InputError, match=message):
        run(tmp_path, "run", model=setting["model"], evaluate={"data": "data"})
    assert not (tmp_path / "run").exists()


def test_an_overflow_warns_in_fp32_and_stops_fp16(cli, tmp_path):
    def body(x):
        squares = mb.pow(x=x, y=np.float16(2), name="squares")
        return mb.matmul(
            x=mb.real_div(x=x, y=mb.sqrt(x=mb.reduce_mean(x=squares))), y=normal(64, 48)
        )

    keys = {
        "model": build(tmp_path / "m.mlpackage", body, [((1, 64), "fp16")]),
        "evaluate": {"data": "x.npz"},
    }
    np.savez(tmp_path / "x.npz", x=np.full((1, 64), 300))
    assert (
        "pow op 'squares' overflows fp16"
        in run(tmp_path, "fp32", **keys).rows["quantized"]["warnings"]
    )
    with pytest.raises(quantlab.InputError, match="pow op 'squares' overflows fp16"):
        run(tmp_path, "fp16", **keys, precision="fp16")
    status, _, errors = cli(
        "eval",
        keys["model"],
        "--reference",
        keys["model"],
        "--data",
        tmp_path / "x.npz",
        "--precision",
        "fp16",
    )
    assert status == 2
    assert "pow op 'squares' overflows fp16" in errors


def test_a_pipeline_that_ends_in_a_classifier_is_calibrated_and_searched(tmp_path):
    def features(x):
        return mb.relu(x=mb.linear(x=x, weight=normal(64, 64, dtype=np.float32)), name="hidden")

    def classes(hidden):
        return mb.softmax(x=mb.linear(x=hidden, weight=normal(40, 64, seed=1, dtype=np.float32)))

    labels = ct.ClassifierConfig([f"class {i}" for i in range(40)])
    stages = [
        build(tmp_path / "a.mlpackage", features, [((1, 64), "fp32")]),
        build(tmp_path / "b.mlpackage", classes, [((1, 64), "fp32")], classifier_config=labels),
    ]
    models = [ct.models.MLModel(str(stage), skip_model_load=True) for stage in stages]
    ct.utils.make_pipeline(*models).save(str(tmp_path / "both.mlpackage"))
    result = run(
        tmp_path,
        "run",
        model="both.mlpackage",
        calibration={
            "data": save_samples(tmp_path / "calibration", 90, 0, {"x": (1, 64)}),
            "samples": 80,
        },
        quantize={"method": "gptq"},
        search={"budget": {"bits_per_weight": 7.5}, "trials": 2},
        evaluate={"data": save_samples(tmp_path / "test", 4, 100, {"x": (1, 64)})},
    )
    assert [row["method"] for row in read_csv(result.folder / "layers.csv")] == ["gptq", "gptq"]
    assert 20 < result.rows["quantized"]["sqnr_db"] < 200


def test_a_compiled_model_is_calibrated_and_written_as_a_package(shared, tmp_path):
    compiled = shared / "models/compiled/silero_v6_fp16.mlmodelc"
    shapes = {name: kind.shape for name, kind in quantlab.load(compiled).inputs.items()}
    keys = {
        "model": compiled,
        "calibration": {"data": save_samples(tmp_path / "calibration", 32, 0, shapes)},
        "evaluate": {"data": save_samples(tmp_path / "test", 8, 100, shapes)},
    }
    plain, fitted = (
        run(tmp_path, m, **keys, quantize={"scheme": "int4-b32", "method": m})
        for m in ("rtn", "gptq")
    )
    assert fitted.rows["quantized"]["sqnr_db"] > plain.rows["quantized"]["sqnr_db"]


def test_a_search_ranks_weights_behind_quantized_activations(tmp_path):
    gains = {"faint": 0.01, "strong": 1.0}

    def pair(x, reach):
        scale = np.float16(reach / 127)
        codes = mb.quantize(input=x, scale=scale, output_dtype="int8")
        return mb.dequantize(input=codes, scale=scale)

    def body(x):
        x, branches = pair(x, 5), []
        for name, gain in gains.items():
            weight = mb.const(val=normal(64, 64, seed=len(name), scale=gain / 8), name=name)
            branches.append(pair(mb.linear(x=x, weight=weight), 5 * gain))
        return pair(mb.add(x=branches[0], y=branches[1]), 5)

    result = run(
        tmp_path,
        "run",
        model=build(tmp_path / "m.mlpackage", body, [((50, 64), "fp16")]),
        calibration={"data": save_samples(tmp_path / "calibration", 4, 0, {"x": (50, 64)})},
        search={"budget": {"bits_per_weight": 7.5}, "schemes": ["int4", "int8"], "trials": 1},
    )
    layers = read_csv(result.folder / "layers.csv", "name")
    assert {name: layers[name]["scheme"] for name in gains} == {"faint": "int4", "strong": "int8"}
    assert not any("cannot judge" in warning for warning in result.warnings)


def test_a_search_spares_weights_behind_an_integer_output_and_keeps_an_old_os(tmp_path):
    def body(x):
        hidden = mb.linear(x=x, weight=mb.const(val=normal(64, 64), name="body"), name="hidden")
        scores = mb.linear(x=hidden, weight=mb.const(val=normal(40, 64, seed=1), name="head"))
        return hidden, mb.reduce_argmax(x=scores, name="label")

    keys = {
        "model": build(tmp_path / "m.mlpackage", body, [((50, 64), "fp16")], os=17),
        "calibration": {"data": save_samples(tmp_path / "calibration", 4, 0, {"x": (50, 64)})},
        "evaluate": {"data": save_samples(tmp_path / "test", 4, 100, {"x": (50, 64)})},
    }
    roomy, tight = (
        run(tmp_path, str(bits), **keys, search={"budget": {"bits_per_weight": bits}, "trials": 1})
        for bits in (10, 8)
    )
    assert [result.rows["quantized"]["os"] for result in (roomy, tight)] == ["ios17", "ios18"]
    layers = read_csv(tight.folder / "layers.csv", "name")
    assert (layers["body"]["scheme"], layers["head"]["scheme"]) == ("lut4-g16", "int8")
    assert any("cannot judge the 1 weight" in warning for warning in tight.warnings)

    models = [quantlab.load(path) for path in (keys["model"], tight.package)]
    files = list(keys["evaluate"]["data"].iterdir())
    before, after = (np.stack([m.predict(np.load(f))["label"] for f in files]) for m in models)
    assert tight.rows["quantized"]["agreement.label"] == pytest.approx((before == after).mean())
    assert tight.rows["quantized"]["agreement.label"] < 1
