"""Where pairs go, against coremltools' own passes, and the ops that a graph keeps in float."""

import coremltools as ct
import numpy as np
import pytest
from builders import build, mb, normal, reload_with_coremltools
from coremltools.converters.mil.mil.passes.graph_pass import PassOption
from coremltools.converters.mil.mil.passes.pass_registry import PASS_REGISTRY
from coremltools.models.utils import _apply_graph_pass
from coremltools.optimize.coreml import OpLinearQuantizerConfig, OptimizationConfig
from coremltools.optimize.coreml.experimental._post_training_quantization import (
    _adjust_concat_surrounding_activation_stats,
)

import quantlab
from quantlab.fitting.activations.eligible import find_eligible
from quantlab.fitting.activations.placement import place
from quantlab.fitting.activations.ranges import Histogram
from quantlab.mil.constexpr import constant_value
from quantlab.mil.pairs import Pair, with_pairs, with_probes, without_pairs
from quantlab.mil.read import read_package
from quantlab.mil.write import write_package
from quantlab.models.inspect.activations import count_inputs
from quantlab.runtime import store
from quantlab.runtime.executor import observed
from quantlab.runtime.model import Model
from quantlab.weights.sites import survey

pytestmark = pytest.mark.slow

SHAPE = (1, 16, 8, 8)
SAMPLES = [normal(*SHAPE, seed=seed, scale=1) + np.float16(0.5) for seed in range(4)]


def network(x):
    def conv(x, seed, name, inputs=16):
        weight = normal(16, inputs, 3, 3, seed=seed)
        return mb.conv(x=x, weight=weight, pad_type="same", name=name)

    window = {"kernel_sizes": (2, 2), "strides": (2, 2), "pad_type": "valid"}
    stem = mb.relu(x=conv(x, 1, "stem"), name="stem_relu")
    pooled = mb.max_pool(x=stem, **window, name="pooled")
    summed = mb.relu(x=mb.add(x=conv(pooled, 2, "branch"), y=pooled, name="sum"), name="sum_relu")
    side = mb.tanh(x=conv(summed, 3, "side"), name="side_tanh")
    joined = mb.concat(values=[summed, side], axis=1, name="joined")
    smooth = mb.gelu(x=conv(joined, 4, "mixed", 32), name="smooth")
    shifted = mb.add(x=smooth, y=np.float16(0.25), name="shifted")
    mean = mb.avg_pool(x=mb.mul(x=shifted, y=smooth, name="gated"), **window, name="mean")
    flat = mb.reshape(x=mean, shape=(1, 64), name="flat")
    return mb.linear(x=flat, weight=normal(40, 64), bias=normal(40), name="y")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")
    for index, sample in enumerate(SAMPLES):
        np.savez(folder / f"{index}.npz", x=sample)
    return build(
        tmp_path_factory.mktemp("model") / "m.mlpackage", network, [(SHAPE, "fp16")], 17
    ), folder


def by_coremltools(path, out, dtype, mode):
    """Its passes, given the ranges that its calibration would find on a Mac."""
    executor = Model(read_package(path)).executors[0]
    found = {"x": list(SAMPLES)}
    for sample in SAMPLES:
        execution = executor.start(Model(read_package(path)).prepare({"x": sample}))
        for op in (op for op in executor.function.block.ops if not op.is_constant):
            execution.run_through(op)
            found.setdefault(op.output, []).append(execution.values[op.output].numpy())
    ranges = {name: {"rmin": np.min(own), "rmax": np.max(own)} for name, own in found.items()}
    # It widens a range by those of a concat's other variables, which all have pairs here.
    _adjust_concat_surrounding_activation_stats([["sum_relu", "side_tanh", "joined"]], ranges)
    config = OptimizationConfig(OpLinearQuantizerConfig(mode=mode, dtype=dtype))
    passes = []
    for end in ("prefix", "suffix"):
        passes.append(type(PASS_REGISTRY[f"compression::insert_{end}_quantize_dequantize_pair"])())
        passes[-1].set_options(
            [PassOption("config", config), PassOption("activation_stats", ranges)]
        )
    passes.append(PASS_REGISTRY["common::dequantize_quantize_pair_elimination"])
    model = ct.models.MLModel(str(path), skip_model_load=True)
    program = _apply_graph_pass(model, passes, spec_version=8, return_pymil_prog=True)
    ct.convert(
        program,
        minimum_deployment_target=ct.target.iOS17,
        pass_pipeline=ct.PassPipeline.EMPTY,
        skip_model_load=True,
    ).save(str(out))
    return out


def rounding_of_operands(path):
    """For each computed operand of each op in turn: the op's type, and the pair that it reads."""
    (function,) = read_package(path).functions
    found = []
    for op in function.ops:
        if not op.is_constant and op.type not in ("quantize", "dequantize"):
            for name in op.reads():
                maker = function.producers.get(name)
                if maker and maker.type == "dequantize":
                    scale, zero = (
                        constant_value(function, maker.argument(p)) for p in ("scale", "zero_point")
                    )
                    codes = function.type_of(maker.argument("input")).dtype.name
                    found.append((op.type, codes, scale.dtype.name, float(scale), int(zero or 0)))
                elif not (maker and maker.is_constant):
                    found.append((op.type, "float", None, 0, 0))
    return found


@pytest.mark.parametrize(("scheme", "mode"), [("int8", "linear_symmetric"), ("uint8", "linear")])
def test_plain_ranges_give_the_graph_of_coremltools(source, tmp_path, scheme, mode):
    path, data = source
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        f"{{model: {path}, calibration: {{data: {data}, samples: 4}}, quantize: {{scheme: int8, "
        f"rules: [{{name: '*', scheme: fp16, activations: {scheme}}}], "
        f"activations: {{scheme: {scheme}, ranges: minmax}}}}}}"
    )
    ours = quantlab.run(recipe, tmp_path / "run").package
    theirs = by_coremltools(path, tmp_path / "theirs.mlpackage", scheme, mode)
    actual, expected = map(rounding_of_operands, (ours, theirs))
    assert [own[:3] for own in actual] == [own[:3] for own in expected]
    assert sum(own[1] == scheme for own in actual) == 13
    # coremltools works in fp16, so it may be a step of that away.
    assert [own[3] for own in actual] == pytest.approx([own[3] for own in expected], rel=2e-3)
    assert [own[4] for own in actual] == [own[4] for own in expected]
    assert len(reload_with_coremltools(ours).find_ops(op_type="dequantize")) == 13
    first, second, exact = (
        quantlab.load(p).predict({"x": SAMPLES[0]})["y"] for p in (ours, theirs, path)
    )
    assert np.abs(first - second).mean() < np.abs(second - exact).mean()


def test_taking_the_pairs_out_gives_the_float_model_again(source, tmp_path):
    package = read_package(source[0])
    readers = place(package, find_eligible(package))
    paired = with_pairs(package, readers, dict.fromkeys(readers, Pair(0.125)))
    written = write_package(paired, tmp_path / "paired.mlpackage")
    exact, rounded, again = (
        Model(own).predict({"x": SAMPLES[0]})["y"]
        for own in (package, written, without_pairs(written))
    )
    assert (again == exact).all()
    assert (rounded != exact).any()
    assert all(op.is_done for op in find_eligible(written))


def test_histograms_do_not_depend_on_the_memory_and_leave_the_inputs_alone(tmp_path):
    """The input is read before its own pair, by an op that saves it for the backward pass."""

    def body(x):
        hidden = mb.linear(x=mb.tanh(x=x), weight=normal(64, 64))
        return mb.linear(x=mb.add(x=hidden, y=x), weight=normal(64, 64, seed=1), name="y")

    package = read_package(build(tmp_path / "m.mlpackage", body, [((512, 64), "fp16")]))
    probed, probes = with_probes(package, place(package, find_eligible(package)))
    model, found = Model(probed), []
    for room in (1e9, 1):
        values = model.prepare({"x": normal(512, 64, scale=1)})
        histograms = {op: Histogram() for op in probes}
        with store.bounded(room), observed({op: own.see for op, own in histograms.items()}):
            model.forward(values)["y"].square().sum().backward()
        assert not values["x"].requires_grad
        found.append(np.stack([own.squares for own in histograms.values()]))
    assert found[0].any(axis=(1, 2)).tolist() == [True] * 4
    assert (found[0] == found[1]).all()


def test_a_rotary_table_is_still_known_between_pairs(tmp_path):
    def body(x, position):
        cos, sin = (mb.gather(x=normal(128, 32, seed=seed), indices=position) for seed in (1, 2))
        query = mb.linear(x=x, weight=normal(32, 32))
        return mb.add(x=mb.mul(x=query, y=cos), y=mb.mul(x=mb.reverse(x=query), y=sin))

    package = read_package(
        build(tmp_path / "m.mlpackage", body, [((1, 32), "fp16"), ((1,), "int32")])
    )
    readers = place(package, find_eligible(package))
    paired = with_pairs(package, readers, dict.fromkeys(readers, Pair(0.125)))
    assert count_inputs(paired.functions)["add"] == (1, 1)
    assert [site.roles for site in survey(paired).sites] == [("table",)] * 2


def test_masks_caches_states_and_branches_stay_in_float(tmp_path):
    def body(x, mask, other, cache, place, state):
        weight = normal(8, 8)
        query = mb.linear(x=x, weight=weight, name="query")
        keys = mb.add(x=cache, y=mb.mul(x=query, y=mask), name="cached")
        hidden = mb.add(x=mask, y=other, name="masks")
        scores = mb.add(x=mb.matmul(x=query, y=keys), y=hidden, name="masked")
        mixed = mb.add(x=mb.matmul(x=mb.softmax(x=scores), y=query), y=x, name="residual")
        rows = mb.cast(x=mb.add(x=place, y=place, name="position"), dtype="int32")
        placed = mb.add(
            x=mixed, y=mb.gather(x=weight, indices=mb.add(x=rows, y=rows)), name="placed"
        )
        total = mb.add(x=mb.read_state(input=state), y=placed, name="total")
        total = mb.coreml_update_state(state=state, value=total)
        fixed = mb.linear(x=mb.transpose(x=weight, perm=(1, 0)), weight=weight, name="fixed")
        last = mb.linear(x=mb.mul(x=mb.mul(x=total, y=placed), y=fixed), weight=weight, name="last")
        return mb.cond(
            pred=mb.greater(x=mb.reduce_sum(x=place), y=np.float16(0)),
            _true_fn=lambda: mb.linear(x=last, weight=weight, name="inner"),
            _false_fn=lambda: mb.identity(x=last),
        )

    square, state = ((8, 8), "fp16"), mb.StateTensorSpec((8, 8), ct.converters.mil.mil.types.fp16)
    path = build(tmp_path / "m.mlpackage", body, [*[square] * 4, ((8,), "fp16"), state])
    assert {op.name: op.reason for op in find_eligible(read_package(path))} == {
        **dict.fromkeys(["query", "residual", "placed", "last"]),
        **dict.fromkeys(["masks", "masked"], "it adds to the scores of a softmax, as a mask does"),
        **dict.fromkeys(["cached", "position"], "it works on a mask, a position or a cache"),
        "total": "it updates a state",
        "fixed": "it takes a constant",
        "inner": "it is inside a branch or a loop",
    }
