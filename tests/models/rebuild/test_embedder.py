"""The sentence embedder's dump: rebuilt as float, then quantized as it was and as it should be."""

import re

import numpy as np
import pytest
from dumps import shrunk
from run_files import read_csv

import quantlab
from quantlab.mil.constexpr import constant_value
from quantlab.mil.read import read_package
from quantlab.models.rebuild import rebuild

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]

_QUANTIZED = re.compile(
    r"(\w+) = constexpr_blockwise_shift_scale\(data = tensor<(\w+), \[([\d, ]+)\]>"
    r".*?\), scale = tensor<(\w+), \[([\d, ]+)\]>"
)


@pytest.fixture(scope="module")
def dump(shared, tmp_path_factory):
    return shrunk.embedder(shared, tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def in_dump(dump):
    """What the text says of each quantized constant, read without quantlab."""
    found = _QUANTIZED.findall(dump.read_text())
    assert len(found) == 175
    return {name: {"data": f"{a}[{b}]", "scale": f"{c}[{d}]"} for name, a, b, c, d in found}


@pytest.fixture(scope="module")
def as_float(dump):
    return rebuild(dump, dump.with_name("float.mlpackage"), as_float=True)


def quantized_constants(path):
    (function,) = read_package(path).functions
    ops = [op for op in function.ops if op.type.startswith("constexpr_")]
    assert {op.type for op in ops} == {"constexpr_blockwise_shift_scale"}
    return {op.output: {p: str(function.type_of(op.argument(p))) for p in op.inputs} for op in ops}


def test_the_inferred_recipe_gives_the_dumps_constants(dump, in_dump, as_float, cli, tmp_path):
    assert not any(op.type.startswith("constexpr_") for op in as_float.functions[0].ops)
    status, recipe, errors = cli("inspect", dump, "--recipe")
    assert status == 0, errors
    (tmp_path / "inferred.yaml").write_text(recipe)
    out = tmp_path / "run"
    status, _, errors = cli(
        "run", tmp_path / "inferred.yaml", "--set", f"model={as_float.path}", "--out", out
    )
    assert status == 0, errors
    assert quantized_constants(out / "model.mlpackage") == in_dump


def test_the_shipped_recipe_leaves_the_rotary_tables_alone(in_dump, as_float, tmp_path):
    result = quantlab.run("embedder", tmp_path / "run", overrides={"model": str(as_float.path)})
    tables = [name for name, types in in_dump.items() if types["scale"] == "fp16[1, 1, 1, 1]"]
    assert len(tables) == 4
    assert quantized_constants(result.package) == {
        name: types for name, types in in_dump.items() if name not in tables
    }
    (before,), (after,) = as_float.functions, read_package(result.package).functions
    for name in tables:
        assert np.array_equal(constant_value(after, name), constant_value(before, name))
    layers = read_csv(result.folder / "layers.csv")
    assert sum(row["role"] == "table" for row in layers) == 4

    # The recipe's comment offers this rule to copy the accident.
    rules = [{"role": "table", "scheme": "int8"}]
    overrides = {"model": str(as_float.path), "quantize.rules": rules}
    exact = quantlab.run("embedder", tmp_path / "exact", overrides=overrides)
    assert quantized_constants(exact.package) == in_dump


def test_both_rebuilds_give_one_embedding_and_ignore_padding(dump, as_float, tmp_path):
    quantized = rebuild(dump, tmp_path / "quantized.mlpackage")
    ids = np.random.default_rng(0).integers(0, shrunk.VOCABULARY, (1, 80))
    mask = np.arange(80)[None] < 50

    def embed(model, tokens):
        return model.predict({"input_ids": tokens, "attention_mask": mask})["embedding"][0]

    plain = quantlab.load(as_float.path)
    expected = embed(plain, ids)
    assert np.linalg.norm(expected) == pytest.approx(1, abs=1e-3)
    assert np.array_equal(embed(plain, ids * mask), expected)
    assert 0.98 < embed(quantlab.load(quantized.path, precision="fp16"), ids) @ expected < 1.001
