"""A package's recipe, run on the float package, stores every constant in the same way."""

import coremltools as ct
import numpy as np
import pytest
from builders import build, linear_package, normal
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types
from coremltools.optimize import coreml
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from quantlab.mil.read import read_package
from quantlab.models.inspect import inspect_model
from quantlab.models.inspect.recipe import write_recipe
from quantlab.weights.plan import Rule, changes
from quantlab.weights.prepare import prepare
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.sites import survey
from quantlab.weights.write import write_plan

pytestmark = pytest.mark.slow

SCHEMES = (
    *("fp16", "int8", "uint8", "uint8-sym", "int4", "int4-b32", "uint4-b16", "int4-b128"),
    *("uint4-b32-float", "lut2", "lut3-g16", "lut4-g32", "lut2-g64"),
)
GROUPED = {"granularity": "per_grouped_channel", "group_size": 16}


def storage(path):
    """The op and the types of the parts of each large constant, read without any scheme's name."""
    return [
        (op.type, sorted(str(constant.type) for constant in op.literals()))
        for site in survey(read_package(path)).sites
        for op in site.ops
    ]


def rerun(cli, quantized, source, tmp_path):
    status, text, _ = cli("inspect", quantized, "--recipe")
    assert status == 0
    (tmp_path / "recipe.yaml").write_text(text)
    command = "run", tmp_path / "recipe.yaml", "--set", f"model={source}", "--out", tmp_path / "run"
    status, _, errors = cli(*command)
    assert status == 0, errors
    return text, tmp_path / "run/model.mlpackage"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A tied embedding, a table, and layers whose names start alike."""

    def body(tokens):
        tied = mb.const(val=normal(100, 64), name="tied")
        x = mb.gather(x=tied, indices=tokens)
        x = mb.mul(x=x, y=mb.const(val=normal(1, 40, 64, seed=9), name="cos"))
        for seed, name in enumerate(["w1", "w10", "w1_quantized", "w100_quantized"], 1):
            x = mb.linear(x=x, weight=mb.const(val=normal(64, 64, seed=seed), name=name))
        x = mb.linear(x=x, weight=mb.const(val=normal(48, 64), name="narrow"))
        x = mb.linear(x=x, weight=mb.const(val=normal(64, 48), name="wide"))
        return mb.linear(x=x, weight=tied)

    path = tmp_path_factory.mktemp("recipes") / "float.mlpackage"
    return read_package(build(path, body, [((1, 40), "int32")]))


def quantized(source, default, rules, out):
    scheme = parse_scheme(default)
    prepared = prepare(source, [scheme], [Rule(parse_scheme(s), **by) for s, by in rules], None)
    return write_plan(prepared.package, prepared.uniform(scheme), out).path


def test_a_mixed_plan_makes_the_round_trip(cli, source, tmp_path):
    rules = [
        ("int8", {"role": "embedding"}),
        ("int8", {"role": "table"}),
        ("fp16", {"name": "w10"}),
    ]
    path = quantized(source, "int4-b32", rules, tmp_path / "mixed.mlpackage")
    text, again = rerun(cli, path, source.path, tmp_path)
    assert storage(again) == storage(path) != storage(source.path)
    assert YAML(typ="safe").load(text)["quantize"] == {
        "scheme": "int4-b32",
        "rules": [{**by, "scheme": scheme} for scheme, by in rules],
    }
    assert text.count("Probably an accident") == 1


@settings(max_examples=25)
@given(schemes=st.lists(st.sampled_from(SCHEMES), min_size=8, max_size=8))
def test_any_plan_is_reproduced(source, tmp_path_factory, schemes):
    folder, sites = tmp_path_factory.mktemp("plan"), survey(source).sites
    plan = dict(zip(sites, map(parse_scheme, schemes), strict=True))
    path = write_plan(source, plan, folder / "a.mlpackage").path
    recipe = YAML(typ="safe").load(write_recipe(inspect_model(path)))["quantize"]
    rules = [(rule.pop("scheme"), rule) for rule in recipe.get("rules", [])]
    again = quantized(source, recipe["scheme"], rules, folder / "b.mlpackage")
    assert storage(again) == storage(path)
    assert bool(changes(plan)) == (storage(path) != storage(source.path))


def test_the_recipe_of_coremltools_work_fits_the_float_model(cli, tmp_path):
    def body(x):
        for seed, name in enumerate("abc"):
            x = mb.linear(x=x, weight=mb.const(val=normal(64, 64, seed=seed), name=name))
        return x

    source = build(tmp_path / "float.mlpackage", body, [((1, 64), "fp16")], os=17)
    config = coreml.OptimizationConfig(
        coreml.OpLinearQuantizerConfig(),
        op_name_configs={"b": coreml.OpLinearQuantizerConfig(mode="linear", dtype="uint8")},
    )
    model = ct.models.MLModel(str(source), skip_model_load=True)
    coreml.linear_quantize_weights(model, config).save(str(tmp_path / "theirs.mlpackage"))
    text, again = rerun(cli, tmp_path / "theirs.mlpackage", source, tmp_path)
    assert storage(again) == storage(tmp_path / "theirs.mlpackage")
    assert [weight.scheme for weight in inspect_model(again).weights] == ["int8", "uint8", "int8"]
    assert read_package(again).os == 17
    assert "NOT EXACT" not in text


@pytest.mark.parametrize(
    ("os", "mode", "options"),
    [(16, "uniform", {}), (18, "uniform", GROUPED), (18, "kmeans", {"cluster_dim": 2})],
)
def test_coremltools_palettes_are_reproduced(cli, tmp_path, os, mode, options):
    source = linear_package(tmp_path / "float.mlpackage", normal(48, 64), os)
    model = ct.models.MLModel(str(source), skip_model_load=True)
    config = coreml.OptimizationConfig(coreml.OpPalettizerConfig(mode, 4, **options))
    coreml.palettize_weights(model, config).save(str(tmp_path / "theirs.mlpackage"))
    text, again = rerun(cli, tmp_path / "theirs.mlpackage", source, tmp_path)
    assert storage(again) == storage(tmp_path / "theirs.mlpackage")
    assert read_package(again).os == os
    assert "NOT EXACT" not in text


def test_pairs_of_inputs_are_not_taken_for_pairs_of_outputs(tmp_path):
    def body(x):
        indices = np.zeros((64, 32), types.np_uint2_dtype)
        lut = normal(4, 2).reshape(1, 1, 4, 2)
        weight = mb.constexpr_lut_to_dense(indices=indices, lut=lut, vector_axis=1)
        return mb.linear(x=x, weight=weight)

    path = build(tmp_path / "pairs.mlpackage", body, [((1, 64), "fp16")], os=18)
    assert "cannot write lut2-v2-across yet" in write_recipe(inspect_model(path))


@pytest.mark.parametrize(
    ("compress", "config", "words"),
    [
        (
            coreml.palettize_weights,
            coreml.OpPalettizerConfig("uniform", 4, enable_per_channel_scale=True),
            "-scaled yet",
        ),
        (
            coreml.palettize_weights,
            coreml.OpPalettizerConfig("uniform", 4, **GROUPED, channel_axis=1),
            "write lut4-g16-across yet",
        ),
        (
            coreml.palettize_weights,
            coreml.OpPalettizerConfig("kmeans", 2, cluster_dim=4),
            "write lut2-v4 yet",
        ),
        (coreml.prune_weights, coreml.OpMagnitudePrunerConfig(0.5), "write sparse"),
        (
            coreml.linear_quantize_weights,
            coreml.OpLinearQuantizerConfig(granularity="per_tensor"),
            "the scales of 1 weight",
        ),
    ],
)
def test_what_cannot_be_reproduced_is_said(cli, tmp_path, compress, config, words):
    source = linear_package(tmp_path / "float.mlpackage", normal(64, 64))
    model = ct.models.MLModel(str(source), skip_model_load=True)
    compress(model, coreml.OptimizationConfig(config)).save(str(tmp_path / "theirs.mlpackage"))
    text, _ = rerun(cli, tmp_path / "theirs.mlpackage", source, tmp_path)
    assert [line for line in text.splitlines() if line.startswith("# NOT EXACT") and words in line]
