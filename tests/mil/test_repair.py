"""A repair keeps the fp32 results, and brings the fp16 ones close to them.

The oracle is the source program in fp32. Each table of graphs is built as one package.
"""

import coremltools as ct
import numpy as np
import pytest
from builders import build, normal, reload_with_coremltools
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import get_new_symbol, types

from quantlab.fitting.statistics.folds import find_folds
from quantlab.fitting.statistics.vectors import find_vectors
from quantlab.mil.package import Package
from quantlab.mil.parts import joined
from quantlab.mil.proto import model_pb
from quantlab.mil.read import read_package
from quantlab.mil.repair import repair
from quantlab.mil.write import write_package
from quantlab.models.inspect import inspect_model
from quantlab.runtime.half import HalfPrecisionError
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError
from quantlab.weights.sites import survey

H = np.float16
SHAPE = (2, 6, 64)
EPSILON = H(1e-5)
INF, LOWEST = H(-np.inf), H(-65504)


def mean(x, axes=(-1,), keep=True):
    return mb.reduce_mean(x=x, axes=list(axes), keep_dims=keep)


def plus(x, epsilon=EPSILON):
    return mb.add(x=x, y=epsilon)


def over_root(x, total):
    return mb.mul(x=x, y=mb.rsqrt(x=total))


def rms(x):
    return over_root(x, plus(mean(mb.pow(x=x, y=H(2)))))


def total(x, keep=True):
    return mb.reduce_sum(x=mb.square(x=x), axes=[-1], keep_dims=keep)


def length(x, keep=True):
    return mb.reduce_l2_norm(x=x, axes=[-1], keep_dims=keep)


def centred(x, axes=(-1,)):
    return mb.sub(x=x, y=mean(x, axes))


def to(x, dtype):
    return mb.cast(x=x, dtype=dtype)


def layer_norm(x, axes=(-1,)):
    x = centred(x, axes)
    return mb.real_div(x=x, y=mb.sqrt(x=plus(mean(mb.square(x=x), axes))))


def unbiased(x):
    variance = mb.mul(x=mean(mb.square(x=centred(x))), y=H(64 / 63))
    return mb.real_div(x=centred(x), y=plus(mb.sqrt(x=variance)))


def from_moments(x):
    variance = mb.sub(x=mean(mb.square(x=x)), y=mb.square(x=mean(x)))
    return over_root(centred(x), plus(mb.maximum(x=variance, y=H(0))))


def tiled(x):
    floored = mb.clip(x=length(x), alpha=H(2**-24), beta=-INF)
    return mb.real_div(x=x, y=mb.tile(x=floored, reps=[1, 1, 64]))


def mean_in_fp32(x):
    inner = to(mean(mb.square(x=to(x, "fp32"))), "fp16")
    return mb.mul(x=x, y=to(mb.rsqrt(x=to(plus(inner), "fp32")), "fp16"))


def root_read_twice(x):
    root = mb.sqrt(x=plus(mean(mb.square(x=x))))
    return mb.add(x=mb.real_div(x=x, y=root), y=mb.log(x=root))


def in_a_branch(x):
    always = mb.greater_equal(x=mb.reduce_max(x=mb.abs(x=x)), y=H(0))
    return mb.cond(pred=always, _true_fn=lambda: rms(x), _false_fn=lambda: mb.identity(x=x))


def in_a_loop(x):
    return mb.while_loop(
        _cond=lambda i, _: mb.less(x=i, y=1),
        _body=lambda i, y: (mb.add(x=i, y=1), rms(y)),
        loop_vars=(mb.const(val=0), x),
    )[1]


NORMS = {
    "pow": rms,
    "mul": lambda x: over_root(x, mb.add(x=EPSILON, y=mean(mb.mul(x=x, y=x)))),
    "sum_times": lambda x: over_root(x, plus(mb.mul(x=total(x), y=H(1 / 64)))),
    "sum_over": lambda x: over_root(x, plus(mb.real_div(x=total(x), y=H(64)))),
    "sum_square": lambda x: over_root(
        x, mb.maximum(x=mb.reduce_sum_square(x=x, axes=[2], keep_dims=True), y=EPSILON)
    ),
    "power": lambda x: mb.mul(x=mb.pow(x=plus(mean(mb.square(x=x))), y=H(-0.5)), y=x),
    "inverse": lambda x: mb.mul(x=x, y=mb.inverse(x=length(x), epsilon=H(1e-4))),
    "parameter": lambda x: mb.mul(x=x, y=mb.rsqrt(x=mean(mb.square(x=x)), epsilon=EPSILON)),
    "threshold": lambda x: mb.real_div(x=x, y=mb.threshold(x=length(x), alpha=H(1e-3))),
    "tiled": tiled,
    "expanded": lambda x: over_root(x, plus(mb.expand_dims(x=total(x, False), axes=[-1]))),
    "reshaped": lambda x: mb.real_div(x=x, y=mb.reshape(x=plus(length(x, False)), shape=[2, 6, 1])),
    "middle_axis": lambda x: over_root(x, plus(mean(mb.square(x=x), [1]))),
    "whole": lambda x: over_root(x, plus(mb.reduce_mean(x=mb.square(x=x)))),
    "layer_norm": layer_norm,
    "group_norm": lambda x: layer_norm(x, (1, 2)),
    "unbiased": unbiased,
    "from_moments": from_moments,
    "mean_in_fp32": mean_in_fp32,
    "root_in_fp32": lambda x: to(
        over_root(to(x, "fp32"), plus(to(mean(mb.square(x=x)), "fp32"), 1e-6)), "fp16"
    ),
    "gain_first": lambda x: over_root(mb.mul(x=x, y=normal(64)), plus(mean(mb.square(x=x)))),
    "root_read_twice": root_read_twice,
    "in_a_branch": in_a_branch,
    "in_a_loop": in_a_loop,
}


def build_all(path, bodies, inputs, os=18):
    """One package with an output for each body."""

    def outputs(*values):
        # Before iOS 16, a model has no fp16 inputs.
        values = [to(value, "fp16") if os == 15 else value for value in values]
        return [mb.identity(x=body(*values), name=name) for name, body in bodies.items()]

    body = (lambda x: outputs(x)) if len(inputs) == 1 else (lambda x, seen: outputs(x, seen))
    return read_package(build(path / "source.mlpackage", body, inputs, os))


def predict(package, precision="fp32", **inputs):
    return Model(package, precision=precision, device="cpu").predict(inputs)


def assert_close(actual, expected, tolerance):
    """To a share of each output's largest value."""
    for name, values in expected.items():
        assert np.isfinite(values).all(), name
        bound = tolerance * np.abs(values).max()
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=bound, err_msg=name)


@pytest.fixture(scope="module", params=[15, 16, 17, 18])
def norms(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("norms")
    os = request.param
    source = build_all(folder, NORMS, [(SHAPE, "fp32" if os == 15 else "fp16")], os)
    repaired, repairs = repair(source)
    return source, write_package(repaired, folder / "repaired.mlpackage"), repairs


@pytest.mark.slow
def test_every_norm_is_repaired_once_and_the_result_loads(norms):
    _, repaired, repairs = norms
    assert [found.kind for found in repairs] == ["norm"] * len(NORMS)
    assert repair(repaired) == (repaired, [])
    assert reload_with_coremltools(repaired.path).functions["main"].outputs
    assert not [text for text in inspect_model(repaired.path).warnings if "norm" in text]


@pytest.mark.parametrize("scale", [0, 1e-7, 1e-5, 3e-4, 3e-3, 1, 300, 12000])
def test_norms_keep_their_fp32_results(norms, scale):
    source, repaired, _ = norms
    x = normal(*SHAPE, scale=scale)
    assert_close(predict(repaired, x=x), predict(source, x=x), 1e-5)


@pytest.mark.parametrize(
    ("scale", "outlier"), [(0, 0), (3e-4, 0), (3e-3, 0), (1, 0), (12000, 0), (1, 60000)]
)
def test_norms_are_accurate_in_fp16_at_any_size(norms, scale, outlier):
    source, repaired, _ = norms
    x = normal(*SHAPE, scale=scale)
    x[..., 5] += outlier
    assert_close(predict(repaired, "fp16", x=x), predict(source, x=x), 5e-3)


def test_the_source_does_overflow(norms):
    with pytest.raises(HalfPrecisionError, match="overflows"):
        predict(norms[0], "fp16", x=normal(*SHAPE, scale=300))


def test_long_rows_neither_overflow_nor_underflow(tmp_path):
    bodies = {"pow": rms, "l2": lambda x: over_root(x, plus(total(x)))}
    source = build_all(tmp_path, bodies, [((1, 300_000), "fp16")])
    for x in (np.full((1, 300_000), 900, H), np.eye(1, 300_000, dtype=H) * 100):
        assert_close(predict(repair(source)[0], "fp16", x=x), predict(source, x=x), 5e-3)


def test_flexible_shapes(tmp_path):
    def counted(x):
        count = to(mb.gather(x=mb.shape(x=x), indices=1), "fp16")
        return over_root(x, plus(mb.real_div(x=total(x), y=count)))

    def expanded(x):
        norm = mb.clip(x=length(x), alpha=EPSILON, beta=-INF)
        reps = mb.floor_div(x=mb.shape(x=x), y=mb.shape(x=norm))
        return mb.real_div(x=x, y=mb.tile(x=norm, reps=reps))

    spec = mb.TensorSpec((get_new_symbol(), get_new_symbol()), types.fp16)
    source = build_all(tmp_path, {"pow": rms, "counted": counted, "expanded": expanded}, [spec])
    spec = model_pb.Model()
    spec.CopyFrom(source.spec)
    for size in spec.description.input[0].type.multiArrayType.shapeRange.sizeRanges:
        size.upperBound = 4096
    repaired, repairs = repair(source := Package(source.path, spec, source.blobs))
    assert len(repairs) == 3
    reload_with_coremltools(write_package(repaired, tmp_path / "out.mlpackage").path)
    for shape in [(1, 3), (5, 2000)]:
        x = normal(*shape, scale=9000)
        assert_close(predict(repaired, "fp16", x=x), predict(source, x=x), 5e-3)


def test_an_epsilon_that_fp16_cannot_hold_is_kept(tmp_path):
    bodies = {
        "root": lambda x: mb.mul(x=x, y=mb.rsqrt(x=total(x), epsilon=1e-12)),
        "inverse": lambda x: mb.mul(x=x, y=mb.inverse(x=length(x), epsilon=1e-12)),
    }
    source = build_all(tmp_path, bodies, [(SHAPE, "fp16")])
    repaired, repairs = repair(source)
    assert len(repairs) == 2
    for scale in (0, 1e-7, 1):
        x = normal(*SHAPE, scale=scale)
        assert_close(predict(repaired, x=x), predict(source, x=x), 1e-5)


def test_a_norm_that_meets_other_rows_is_still_exact(tmp_path):
    def crossed(x):
        return over_root(x, plus(mean(mb.square(x=x), keep=False)))

    source = build_all(tmp_path, {"crossed": crossed}, [((8, 8), "fp16")])
    repaired, repairs = repair(source)
    x = normal(8, 8) * np.geomspace(1, 1000, 8, dtype=H)[:, None]
    assert len(repairs) == 1
    assert_close(predict(repaired, x=x), predict(source, x=x), 1e-5)


def test_norms_that_are_safe_or_cannot_be_kept_exact_are_left(tmp_path):
    def already_safe(x):
        largest = mb.reduce_max(x=mb.abs(x=x), axes=[-1], keep_dims=True)
        return rms(mb.real_div(x=x, y=mb.maximum(x=largest, y=H(1))))

    def in_fp32(x):
        x = to(x, "fp32")
        return over_root(x, plus(mean(mb.square(x=x)), 1e-6))

    def variance_read_twice(x):
        variance = mean(mb.square(x=x))
        return mb.add(x=over_root(x, plus(variance)), y=variance)

    def capped(x):
        return over_root(x, mb.clip(x=mean(mb.square(x=x)), alpha=EPSILON, beta=H(4)))

    bodies = {
        **{body.__name__: body for body in (already_safe, in_fp32, variance_read_twice, capped)},
        "cubed": lambda x: over_root(x, plus(mean(mb.pow(x=x, y=H(3))))),
        "epsilon_varies": lambda x: over_root(x, mb.add(x=mean(mb.square(x=x)), y=mean(x))),
        "never_divides": length,
        "fused": lambda x: mb.layer_norm(x=x, axes=[-1]),
    }
    source = build_all(tmp_path, bodies, [(SHAPE, "fp16")])
    assert repair(source) == (source, [])


@pytest.mark.slow
def test_our_own_conversion_needs_no_repair(llama_package):
    package = read_package(llama_package)
    assert repair(package) == (package, [])


def causal(value=INF):
    return np.triu(np.full((8, 8), value), 1)


def hidden(seen):
    return mb.sub(x=H(1), y=seen)


def is_hidden(seen):
    return mb.equal(x=seen, y=H(0))


def attend(x, *masks):
    for mask in masks:
        x = mb.add(x=x, y=mask)
    return mb.softmax(x=x)


def filled(x, seen):
    full = mb.fill(shape=[8, 8], value=INF)
    return attend(x, mb.select(cond=causal() < 0, a=full, b=np.zeros((8, 8), H)))


def fused(x, seen):
    x, eye = mb.expand_dims(x=x, axes=[0]), np.eye(8, dtype=H)[None]
    return mb.scaled_dot_product_attention(
        query=x, key=eye * H(8**0.5), value=eye, attn_mask=causal()
    )


def combined(x, seen):
    """As transformers joins a causal mask with padding."""
    mask = mb.const(val=causal(LOWEST))
    is_padding = mb.equal(x=mb.add(x=mask, y=seen), y=H(0))
    return attend(x, mb.select(cond=is_padding, a=LOWEST, b=mask))


def looked_up(x, seen):
    return attend(x, mb.gather(x=causal(), indices=np.arange(8, dtype=np.int32)))


def in_a_masked_branch(x, seen):
    mask, always = mb.const(val=causal()), mb.greater(x=mb.reduce_max(x=seen), y=H(0))
    return mb.cond(pred=always, _true_fn=lambda: attend(x, mask), _false_fn=lambda: attend(x))


def three(x, seen):
    padding = mb.mul(x=hidden(seen), y=LOWEST)
    return attend(x, causal(LOWEST), padding, padding)


SEEN = np.array([[1, 1, 1, 1, 1, 1, 0, 0]], H)
CAUSAL, PADDED = causal() < 0, np.broadcast_to(SEEN == 0, (8, 8))
MASKS = {
    "blob": (lambda x, seen: attend(x, causal()), CAUSAL),
    "lowest": (lambda x, seen: attend(x, causal(LOWEST)), CAUSAL),
    "times": (lambda x, seen: attend(x, mb.mul(x=hidden(seen), y=INF)), PADDED),
    "minus": (lambda x, seen: attend(mb.sub(x=x, y=mb.mul(x=hidden(seen), y=-INF))), PADDED),
    "selected": (lambda x, seen: attend(mb.select(cond=is_hidden(seen), a=INF, b=x)), PADDED),
    "narrowed": (
        lambda x, seen: attend(x, to(mb.mul(x=to(hidden(seen), "fp32"), y=-3.4e38), "fp16")),
        PADDED,
    ),
    "filled": (filled, CAUSAL),
    "fused": (fused, CAUSAL),
    "looked_up": (looked_up, CAUSAL),
    "in_a_branch": (in_a_masked_branch, CAUSAL),
    "combined": (combined, CAUSAL | PADDED),
    "three": (three, CAUSAL | PADDED),
}
MASK_INPUTS = [((8, 8), "fp16"), ((1, 8), "fp16")]


def softmax_without(x, is_left_out):
    weights = np.exp(np.where(is_left_out, -np.inf, x.astype(np.float64) - x.max()))
    return weights / weights.sum(-1, keepdims=True)


def float_constants(package):
    return [c.array() for c in package.literals() if c.type.dtype.is_float]


@pytest.mark.filterwarnings("ignore:overflow")
def test_masks_become_finite_and_hide_what_they_hid(tmp_path):
    source = build_all(tmp_path, {name: body for name, (body, _) in MASKS.items()}, MASK_INPUTS)
    repaired, repairs = repair(source)
    repaired = write_package(repaired, tmp_path / "out.mlpackage")
    assert {found.kind for found in repairs} == {"mask"}
    assert repair(repaired) == (repaired, [])
    reload_with_coremltools(repaired.path)
    # Three masks and a score must fit in fp16 together.
    assert max(np.abs(values).max() for values in float_constants(repaired)) == 15000
    x = normal(8, 8, scale=2) - 40
    for precision, tolerance in [("fp32", 1e-2), ("fp16", 3e-2)]:
        outputs = predict(repaired, precision, x=x, seen=SEEN)
        for name, (_, is_left_out) in MASKS.items():
            weights = outputs[name].reshape(8, 8)
            assert not weights[is_left_out].any(), name
            expected = softmax_without(x, is_left_out)
            tolerance_here = tolerance if name == "fused" or precision == "fp16" else 1e-5
            np.testing.assert_allclose(weights, expected, tolerance_here, 1e-6, err_msg=name)


def test_a_constant_that_is_also_a_bound_stays_infinite_there(tmp_path):
    def body(x, seen):
        infinite = mb.const(val=INF, name="infinite")
        x = mb.clip(x=x, alpha=infinite, beta=H(1))
        return attend(x, mb.mul(x=hidden(seen), y=infinite))

    repaired, [found] = repair(build_all(tmp_path, {"y": body}, MASK_INPUTS))
    assert (found.kind, found.op, found.function) == ("mask", "infinite", "main")
    assert sorted(float(v) for v in float_constants(repaired) if v < 0) == [-np.inf, -30000]
    x = normal(8, 8)
    y = predict(repaired, x=x, seen=SEEN)["y"]
    np.testing.assert_allclose(y, softmax_without(x, PADDED), 1e-5)


def test_huge_values_that_are_no_masks_or_cannot_overflow_are_left(tmp_path):
    def pooled(x, seen):
        padded = mb.pad(x=mb.reshape(x=x, shape=[1, 8, 8]), pad=[1, 1], constant_val=INF)
        return attend(mb.max_pool(x=padded, kernel_sizes=[3], strides=[1], pad_type="valid"))

    def read_twice(x, seen):
        scores = mb.add(x=x, y=causal(LOWEST))
        return mb.add(x=attend(scores), y=mb.reduce_min(x=scores))

    def compared(x, seen):
        mask = mb.mul(x=hidden(seen), y=LOWEST)
        return mb.select(cond=mb.equal(x=mask, y=LOWEST), a=x, b=attend(x, mask))

    def nan_to_zero(x, seen):
        weights = attend(mb.select(cond=is_hidden(seen), a=INF, b=x))
        return mb.select(cond=mb.not_equal(x=weights, y=weights), a=H(0), b=weights)

    bodies = {
        **{body.__name__: body for body in (pooled, read_twice, compared, nan_to_zero)},
        "bound": lambda x, _: attend(mb.maximum(x=mb.clip(x=x, alpha=INF, beta=-INF), y=INF)),
        "returned": lambda x, _: mb.add(x=x, y=causal()),
        "soft": lambda x, _: attend(mb.mul(x=mb.sigmoid(x=x), y=LOWEST)),
        "shrunk": lambda x, _: attend(mb.mul(x=mb.add(x=x, y=causal(LOWEST)), y=H(1e-4))),
        "graded": lambda x, _: attend(x, np.linspace(-65000, 0, 8, dtype=H)),
        "finite": lambda x, _: attend(x, causal(H(-30000))),
        "never_added": lambda x, seen: attend(mb.select(cond=is_hidden(seen), a=LOWEST, b=x)),
        "in_fp32": lambda x, _: attend(to(x, "fp32"), causal(np.float32(-1e9))),
    }
    source = build_all(tmp_path, bodies, MASK_INPUTS)
    assert repair(source) == (source, [])


def block(x):
    gain = mb.const(val=normal(64) + 1, name="gain")
    x = mb.linear(x=x, weight=mb.const(val=normal(64, 64), name="first"))
    x = mb.linear(x=mb.mul(x=gain, y=rms(x)), weight=mb.const(val=normal(64, 64, seed=1), name="w"))
    mask = mb.const(val=np.triu(np.full((64, 64), INF), 1), name="causal")
    return attend(mb.matmul(x=x, y=x, transpose_y=True), mask)


def test_weights_keep_their_names_roles_and_values_and_the_gain_still_folds(tmp_path):
    def facts(package):
        sites = survey(package).sites
        weights = [site for site in sites if site.is_weight]
        vectors = find_vectors(package.functions, sites)
        folds = find_folds(Model(package, device="cpu").executors, weights, vectors)
        return (
            [(site.name, site.roles) for site in sites],
            [next(site.ops[0].literals()).raw().tobytes() for site in weights],
            [vector.ops[0].output for vector in vectors if vector.is_gain],
            [[site.name for site in fold.readers] for fold in folds],
        )

    source = build_all(tmp_path, {"y": block}, [((64, 64), "fp16")])
    digest = source.digest
    repaired, repairs = repair(source)
    assert [found.kind for found in repairs] == ["mask", "norm"]
    assert facts(repaired) == facts(source)
    assert facts(repaired)[2:] == (["gain"], [["w"]])
    assert Package(source.path, source.spec, source.blobs).digest == digest != repaired.digest


@pytest.mark.slow
def test_every_part_function_and_stage_is_repaired(tmp_path):
    def save(name, body):
        return build(tmp_path / f"{name}.mlpackage", body, [(SHAPE, "fp16")])

    first = save("first", lambda x: mb.identity(x=rms(x), name="y"))
    second = save("second", lambda y: mb.identity(x=layer_norm(y), name="z"))
    functions = ct.utils.MultiFunctionDescriptor()
    functions.add_function(str(first), "main", "a")
    functions.add_function(str(second), "main", "b")
    functions.default_function_name = "a"
    ct.utils.save_multifunction(functions, str(tmp_path / "both.mlpackage"))
    stages = [ct.models.MLModel(str(path), skip_model_load=True) for path in (first, second)]
    ct.utils.make_pipeline(*stages).save(str(tmp_path / "chain.mlpackage"))
    save("plain", lambda x: mb.relu(x=x))
    parts = {n: read_package(tmp_path / f"{n}.mlpackage") for n in ("both", "chain", "plain")}

    repaired, repairs = repair(joined(parts))
    assert [(found.part, found.stage, found.function) for found in repairs] == [
        ("both", "", "a"),
        ("both", "", "b"),
        *(("chain", stage.name, "main") for stage in parts["chain"].stages),
    ]
    assert repaired.parts["plain"] is parts["plain"]
    written = write_package(repaired, tmp_path / "out")
    assert repair(written) == (written, [])
    x = normal(*SHAPE, scale=9000)
    assert_close(predict(written.parts["chain"], "fp16", x=x), predict(parts["chain"], x=x), 5e-3)


def test_a_malformed_op_gets_a_clear_error(tmp_path):
    source = build_all(tmp_path, {"y": rms}, [(SHAPE, "fp16")])
    spec = model_pb.Model()
    spec.CopyFrom(source.spec)
    main = spec.mlProgram.functions["main"]
    operations = main.block_specializations[main.opset].operations
    adding = next(op for op in operations if op.type == "add")
    adding.type = "mul"
    del adding.inputs["y"]
    with pytest.raises(InputError, match="lacks the required parameter 'y'"):
        repair(Package(source.path, spec, source.blobs))
