"""Weights that are already compressed: what they are called, and that none grows."""

import json

import coremltools as ct
import coremltools.optimize.coreml as cto
import numpy as np
import pytest
from builders import build, linear_package, mb, normal
from run_files import read_csv, weight_file, write_recipe

from quantlab.mil.read import read_package
from quantlab.search.space import make_space
from quantlab.weights.plan import Rule, changes
from quantlab.weights.prepare import divide, prepare
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.sites import survey
from quantlab.weights.sites.stored import weight_bytes
from quantlab.weights.write import write_plan

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")

PRUNE = cto.prune_weights, cto.OpMagnitudePrunerConfig(target_sparsity=0.5)


def table(**options):
    return cto.palettize_weights, cto.OpPalettizerConfig(mode="uniform", nbits=4, **options)


def codes(mode="linear_symmetric", **options):
    return cto.linear_quantize_weights, cto.OpLinearQuantizerConfig(mode=mode, **options)


GROUPED = {"granularity": "per_grouped_channel", "group_size": 16}
JOINT = {
    "sparse": [PRUNE],
    "int8-sparse": [PRUNE, codes()],
    "uint8-sparse": [PRUNE, codes("linear", dtype="uint8")],
    "int4-b32-sparse": [PRUNE, codes(dtype="int4", granularity="per_block")],
    "lut4-g16-sparse": [PRUNE, table(**GROUPED)],
    "lut4-g16-quantized": [table(**GROUPED), codes(granularity="per_tensor")],
    "lut4-quantized-sparse": [PRUNE, table(), codes(granularity="per_tensor")],
    "lut4-g1-across-scaled": [table(enable_per_channel_scale=True)],
    "lut4-g1-quantized": [codes(), table()],
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return linear_package(tmp_path_factory.mktemp("dense") / "m.mlpackage", normal(64, 128))


@pytest.mark.slow
@pytest.mark.parametrize("name", JOINT)
def test_a_joint_scheme_is_named_in_full(name, dense, cli, tmp_path):
    model = ct.models.MLModel(str(dense), skip_model_load=True)
    for index, (compress, config) in enumerate(JOINT[name]):
        model = compress(model, cto.OptimizationConfig(config), joint_compression=index > 0)
    model.save(str(path := tmp_path / "m.mlpackage"))
    assert [site.scheme for site in survey(read_package(path)).sites] == [name]
    assert [w["scheme"] for w in json.loads(cli("inspect", path, "--json")[1])["weights"]] == [name]
    assert f"cannot write {name}" in cli("inspect", path, "--recipe")[1]


def test_a_pruned_and_scaled_table_is_named_in_full(tmp_path):
    from coremltools.converters.mil.mil.types import np_uint1_dtype, np_uint2_dtype

    def body(x):
        mask, values = mb.constexpr_lut_to_sparse(
            indices_mask=np.tri(64).astype(np_uint1_dtype),
            indices_nonzero_data=(np.arange(64 * 65 // 2) % 4).astype(np_uint2_dtype),
            lut=np.int8([-9, -2, 3, 7]).reshape(1, 1, 4, 1),
        )
        mask, values = mb.constexpr_sparse_blockwise_shift_scale(
            data_mask=mask, nonzero_data=values, scale=normal(64, 1)
        )
        return mb.linear(x=x, weight=mb.constexpr_sparse_to_dense(nonzero_data=values, mask=mask))

    (site,) = survey(read_package(build(tmp_path / "m.mlpackage", body, [((2, 64), "fp16")]))).sites
    assert site.scheme == "lut2-scaled-sparse"


@pytest.fixture(scope="module")
def decomposed(tmp_path_factory):
    """A dense weight, its sparse outliers, and a weight with rows of four."""
    from coremltools.converters.mil.mil.types import np_uint1_dtype

    def body(x):
        mask = np.random.default_rng(0).random((128, 128)) < 0.01
        parts = {"nonzero_data": normal(mask.sum()), "mask": mask.astype(np_uint1_dtype)}
        far = mb.constexpr_sparse_to_dense(**parts, name="far")
        near = mb.const(val=normal(128, 128), name="near")
        y = mb.add(x=mb.linear(x=x, weight=near), y=mb.linear(x=x, weight=far))
        thin = mb.const(val=normal(1024, 4, seed=1), name="thin")
        return mb.linear(x=mb.reshape(x=y, shape=[-1, 4]), weight=thin)

    path = tmp_path_factory.mktemp("decomposed") / "m.mlpackage"
    return build(path, body, [((8, 128), "fp16")])


@pytest.mark.parametrize(
    ("scheme", "kept"),
    [("int4", {"far"}), ("fp16", {"far", "near", "thin"}), ("lut6-g8", {"far", "thin"})],
)
def test_no_weight_grows(scheme, kept, decomposed, cli, tmp_path):
    out = tmp_path / "q.mlpackage"
    status, _, errors = cli("quantize", decomposed, "--scheme", scheme, "--out", out)
    assert status == 0
    assert "would make them larger ('far' is sparse" in errors
    pairs = zip(*(survey(read_package(path)).sites for path in (decomposed, out)), strict=True)
    for old, new in pairs:
        assert new.stored_bytes <= old.stored_bytes
        assert (new.scheme == old.scheme) == (old.name in kept)


def test_zero_points_that_are_shared_now_count_in_full_when_they_part(tmp_path):
    def body(x):
        return mb.linear(x=mb.linear(x=x, weight=normal(128, 128)), weight=normal(128, 128, seed=1))

    package = read_package(build(tmp_path / "m.mlpackage", body, [((1, 128), "fp16")], 17))
    found = []
    for name in ("int8", "uint8", "uint8-sym"):
        prepared = prepare(package, [scheme := parse_scheme(name)], [], None)
        out = tmp_path / f"{name}.mlpackage"
        package = write_plan(prepared.package, prepared.uniform(scheme), out)
        found.append((survey(package).sites[0].scheme, weight_bytes(package)))
    assert found == [(name, found[0][1]) for name in ("int8", "int8", "uint8-sym")]


def test_a_weight_grows_if_a_rule_asks_or_protection_is_off(decomposed):
    int8, package = parse_scheme("int8"), read_package(decomposed)
    for rules, protect in (([Rule(int8, name="far")], True), ([], False)):
        assert len(changes(divide(package, rules, protect).uniform(int8))) == 3
    for rule, count in ((Rule(None, name="far", schemes=(int8,)), 3), (Rule(None, tie=True), 2)):
        assert len(make_space(divide(package, [rule]), [int8]).candidates()) == count


@pytest.mark.slow
def test_a_search_keeps_what_every_scheme_would_enlarge(decomposed, cli, tmp_path):
    (tmp_path / "data").mkdir()
    for index in range(6):
        np.savez(tmp_path / f"data/{index}.npz", x=normal(8, 128, seed=index))
    search = {"budget": {"bits_per_weight": 5}, "schemes": ["int4", "int8", "fp16"], "trials": 4}
    keys = {"calibration": {"data": tmp_path / "data"}, "quantize": {"method": "gptq"}}
    recipe = write_recipe(tmp_path / "r.yaml", model=decomposed, search=search, **keys)
    status, _, errors = cli("run", recipe, "--out", tmp_path / "run")
    assert status == 0, errors
    assert "have no effect" not in errors
    far = read_csv(tmp_path / "run/layers.csv", "name")["far"]
    assert (far["scheme"], far["note"][:14]) == ("sparse", "kept as stored")
    rows = [row for row in read_csv(tmp_path / "run/sensitivity.csv") if row["name"] == "far"]
    assert {(row["bytes"], float(row["loss"])) for row in rows} == {(far["bytes"], 0)}
    assert 8 * weight_file(tmp_path / "run").stat().st_size <= 5 * (2 * 128 * 128 + 4096 + 1280)
