"""`rebuild` on small programs whose real constants are known, and on public compiled models."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from builders import build, decoded_by_coremltools, normal, reload_with_coremltools
from coremltools.converters.mil import Builder as mb
from hypothesis import given, settings
from hypothesis import strategies as st
from mil_printer import compile_package

import quantlab
from quantlab.mil.constexpr import constant_value
from quantlab.mil.read import read_package
from quantlab.models.rebuild import rebuild
from quantlab.support.errors import InputError, QuantlabWarning

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")

HALF = np.float16


@pytest.fixture
def rebuilt(tmp_path):
    """Build a program, throw its weights away, and give the stand-in of a constant by name."""

    def call(body, inputs):
        compiled = compile_package(build(tmp_path / "real.mlpackage", body, inputs), tmp_path)
        shutil.rmtree(compiled / "weights")
        (function,) = rebuild(compiled, tmp_path / "rebuilt.mlpackage").functions
        return lambda name: constant_value(function, name).astype(np.float64)

    return call


def unknown(name, *shape, dtype=HALF):
    """A constant that is stored in the weight file, and differs from all others."""
    values = normal(*shape, seed=int.from_bytes(name.encode()), scale=20)
    return mb.const(val=values.astype(dtype), name=name)


def blob(dtype, shape, offset):
    place = f'path = string("@model_path/weights/weight.bin"), offset = uint64({offset})'
    return f"tensor<{dtype}, {list(shape)}>(BLOBFILE({place}))"


def linear_dump(path, statements, os=18):
    """A `linear` whose 64 by 96 weight `w` the statements define."""
    path.write_text(
        f"program(1.3) {{ func main<ios{os}>(tensor<fp16, [1, 96]> x) {{ {statements} "
        "tensor<fp16, [1, 64]> y = linear(weight = w, x = x); } -> (y); }"
    )
    return path


def both_weights(dump, decode=lambda package: decoded_by_coremltools(package.path)["w"]):
    """The weight `w`, rebuilt as it is and as float."""
    packages = [rebuild(dump, dump.with_name(f"{f}.mlpackage"), f) for f in (False, True)]
    assert {op.type for op in packages[1].functions[0].ops} == {"const", "linear"}
    return [decode(package).astype(np.float64) for package in packages]


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_layers_keep_the_size_of_their_inputs(rebuilt):
    def body(x, image, ids):
        return (
            mb.linear(x=x, weight=unknown("linear", 30, 400), bias=unknown("bias", 30)),
            mb.matmul(x=x, y=unknown("stacked", 9, 400, 20)),
            mb.matmul(x=x, y=mb.transpose(x=unknown("turned", 20, 400), perm=[1, 0])),
            mb.conv(x=image, weight=unknown("conv", 12, 16, 5, 5)),
            mb.conv_transpose(x=image, weight=unknown("up", 16, 7, 5, 5)),
            mb.mul(x=mb.gather(x=unknown("embedding", 50, 400), indices=ids), y=HALF(20)),
        )

    value = rebuilt(body, [((1, 400), "fp16"), ((1, 16, 8, 8), "fp16"), ((3,), "int32")])
    for name in ("linear", "stacked", "turned", "conv", "up", "embedding"):
        assert value(name).std() == pytest.approx(400**-0.5, rel=0.1), name
    assert 0 < np.abs(value("bias")).max() < 0.1


def test_what_must_be_positive_is(rebuilt):
    def body(x):
        norm = {name: unknown(name, 16) for name in ("mean", "variance", "gamma", "beta")}
        power = mb.matmul(x=mb.square(x=x), y=unknown("bank", 16, 12))
        return (
            mb.real_div(x=mb.batch_norm(x=x, **norm), y=unknown("divisor", 16)),
            mb.mul(x=x, y=unknown("gain", 16)),
            mb.log(x=mb.add(x=power, y=HALF(1e-4))),
        )

    value = rebuilt(body, [((1, 16, 16), "fp16")])
    for name in ("variance", "gamma", "divisor", "gain"):
        assert np.abs(value(name) - 1).max() < 0.35, name
    assert not np.array_equal(value("gamma"), value("gain"))
    assert np.abs(value("mean")).max() < 0.1
    assert value("bank").min() >= 0


def test_indices_are_valid(rebuilt):
    def body(x):
        return (
            mb.gather(x=x, indices=unknown("rows", 1, 12, dtype=np.int32), axis=0),
            mb.gather(x=x, indices=unknown("columns", 12, dtype=np.int32), axis=1),
            mb.gather_nd(x=x, indices=unknown("pairs", 12, 2, dtype=np.int32)),
        )

    value = rebuilt(body, [((500, 5), "fp16")])
    assert value("rows").tolist() == [list(range(12))]
    assert set(value("columns")) == set(value("pairs").flat) == set(range(5))


def test_masks_are_causal(rebuilt):
    def body(x, position):
        row = mb.gather(x=unknown("looked_up", 12, 12), indices=position)
        is_seen = mb.cast(x=unknown("flags", 12, 12), dtype="bool")
        return (
            mb.softmax(x=mb.add(x=x, y=unknown("added", 1, 1, 12, 12))),
            mb.softmax(x=mb.add(x=x, y=row)),
            mb.softmax(x=mb.select(cond=is_seen, a=HALF(-np.inf), b=x)),
            mb.scaled_dot_product_attention(
                query=x, key=x, value=x, attn_mask=unknown("m", 12, 12)
            ),
        )

    value = rebuilt(body, [((1, 2, 12, 12), "fp16"), ((1,), "int32")])
    for name in ("added", "looked_up", "m"):
        assert np.array_equal(np.exp(value(name)).squeeze(), np.tri(12)), name
    assert np.array_equal(value("flags"), 1 - np.tri(12))


@pytest.mark.parametrize(
    "condition",
    [
        lambda slots, at: mb.less_equal(x=slots, y=at),
        lambda slots, at: mb.greater(x=slots, y=at),
        lambda slots, at: mb.greater_equal(x=at, y=slots),
        lambda slots, at: mb.logical_not(x=mb.less(x=at, y=slots)),
    ],
)
def test_a_step_sees_the_slots_up_to_its_position(condition, rebuilt, tmp_path):
    def body(scores, at):
        cond = condition(unknown("slots", 1, 16), at)
        mask = mb.select(cond=cond, a=unknown("a", 1, 16), b=unknown("b", 1, 16))
        return mb.softmax(x=mb.add(x=scores, y=mask), name="weights")

    rebuilt(body, [((1, 16), "fp16"), ((1,), "fp16")])
    model = quantlab.load(tmp_path / "rebuilt.mlpackage", precision="fp16")
    weights = model.predict({"scores": np.zeros((1, 16)), "at": np.array([3])})["weights"]
    assert weights.tolist() == [[0.25] * 4 + [0] * 12]


@pytest.mark.parametrize("style", ["halves", "neighbours", "channels first", "half width"])
def test_rotary_tables_rotate(style, rebuilt):
    angles = np.outer(np.arange(20), 10000.0 ** -(np.arange(8) / 8))
    angles = {
        "halves": np.tile(angles, 2),
        "neighbours": angles.repeat(2, 1),
        "channels first": np.tile(angles, 2).T,
        "half width": angles,
    }[style]
    axis = int(style != "channels first")

    def body(x):
        cos, sin = unknown("cosine", *angles.shape), unknown("sine", *angles.shape)
        first, second = mb.split(x=x, num_splits=2, axis=axis)
        if style == "half width":
            return mb.sub(x=mb.mul(x=first, y=cos), y=mb.mul(x=second, y=sin))
        parts = mb.mul(x=second, y=HALF(-1)), first
        rotated = mb.concat(values=parts, axis=axis, interleave=style == "neighbours")
        return mb.add(x=mb.mul(x=rotated, y=sin), y=mb.mul(x=cos, y=x))

    value = rebuilt(body, [((20, 16) if axis else (16, 20), "fp16")])
    np.testing.assert_allclose(value("cosine"), np.cos(angles), atol=1e-3)
    np.testing.assert_allclose(value("sine"), np.sin(angles), atol=1e-3)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    dtype=st.sampled_from(["int4", "uint4", "int8", "uint8"]),
    blocks=st.sampled_from([(64, 1), (1, 96), (64, 3), (4, 12)]),
    offset=st.sampled_from(["codes", "fp16", None]),
)
def test_affine_codes_decode_to_the_float_weight(dtype, blocks, offset, tmp_path_factory):
    parameters = f"data = {blob(dtype, (64, 96), 64)}, scale = {blob('fp16', blocks, 9024)}"
    if offset or dtype.startswith("u"):
        parameters += f", offset = {blob('fp16' if offset == 'fp16' else dtype, blocks, 9984)}"
    statement = f"tensor<fp16, [64, 96]> w = constexpr_blockwise_shift_scale({parameters});"
    decoded, plain = both_weights(linear_dump(tmp_path_factory.mktemp("a") / "a.mil", statement))
    assert plain.std() == pytest.approx(96**-0.5, rel=0.1)
    assert 0 < error(decoded, plain) < (0.17 if "4" in dtype else 0.015)


W = "tensor<fp16, [64, 96]> w"
SHAPE = "shape = tensor<uint32, [2]>([64, 96])"
INDICES = f"indices = {blob('uint4', (64, 96), 64)}"
BIT_MASK, VALUES = blob("uint1", (64, 96), 64), "tensor<fp16, [3001]> values"
DENSE = f"{W} = constexpr_sparse_to_dense(mask = kept, nonzero_data = values);"

FITTED = {
    "affine on axis 1": (
        16,
        f"{W} = constexpr_affine_dequantize()[axis = int32(1), "
        f"quantized_data = {blob('uint8', (64, 96), 64)}, scale = {blob('fp16', [96], 128)}, "
        "zero_point = uint8(120)];",
    ),
    "packed palette": (
        16,
        f"{W} = constexpr_lut_to_dense()[indices = {blob('uint8', [4608], 64)}, "
        f"lut = {blob('fp16', [64], 128)}, {SHAPE}];",
    ),
    "grouped palette": (
        18,
        f"{W} = constexpr_lut_to_dense({INDICES}, lut = {blob('fp16', (4, 1, 16, 1), 128)});",
    ),
    "quantized palette": (
        18,
        "tensor<fp16, [1, 1, 16, 1]> table = constexpr_blockwise_shift_scale("
        f"data = {blob('int8', (1, 1, 16, 1), 128)}, "
        "scale = tensor<fp16, [1, 1, 1, 1]>([[[[0x1p-9]]]])); "
        f"{W} = constexpr_lut_to_dense({INDICES}, lut = table);",
    ),
    "scaled palette": (
        18,
        "tensor<fp16, [64, 96]> unit = "
        f"constexpr_lut_to_dense({INDICES}, lut = {blob('fp16', (1, 1, 16, 1), 128)}); "
        f"{W} = constexpr_blockwise_shift_scale(data = unit, "
        f"scale = {blob('fp16', (64, 1), 192)});",
    ),
}
UNFITTED = {
    "vector palette": (
        18,
        f"{W} = constexpr_lut_to_dense(indices = {blob('uint6', (32, 96), 64)}, "
        f"lut = {blob('fp16', (1, 1, 64, 2), 128)}, vector_axis = int32(0));",
    ),
    "packed sparse": (
        16,
        f"{W} = constexpr_sparse_to_dense()[mask = {blob('uint8', [768], 64)}, "
        f"nonzero_data = {blob('fp16', [3001], 128)}, {SHAPE}];",
    ),
    "sparse palette": (
        18,
        f"tensor<uint1, [64, 96]> kept, {VALUES} = constexpr_lut_to_sparse("
        f"indices_mask = {BIT_MASK}, indices_nonzero_data = {blob('uint4', [3001], 128)}, "
        f"lut = {blob('fp16', (1, 1, 16, 1), 192)}); {DENSE}",
    ),
    "sparse affine": (
        18,
        f"tensor<uint1, [64, 96]> kept, {VALUES} = constexpr_sparse_blockwise_shift_scale("
        f"data_mask = {BIT_MASK}, nonzero_data = {blob('int8', [3001], 128)}, "
        f"scale = {blob('fp16', (64, 1), 192)}); {DENSE}",
    ),
}


@pytest.mark.parametrize("kind", [*FITTED, *UNFITTED])
def test_every_storage_decodes_to_a_weight(kind, tmp_path):
    os, statements = (FITTED | UNFITTED)[kind]
    dump = linear_dump(tmp_path / "a.mil", statements, os)
    if kind == "quantized palette":  # coremltools cannot decode a table that is itself compressed.
        decoded, plain = both_weights(dump, lambda package: constant_value(*package.functions, "w"))
    else:
        decoded, plain = both_weights(dump)
    assert decoded[decoded != 0].std() == pytest.approx(96**-0.5, rel=0.2)
    assert error(decoded, plain) < (0.2 if kind in FITTED else 1e-3)
    if "sparse" in kind:
        assert 2900 < np.count_nonzero(decoded) <= 3001


@pytest.mark.slow
def test_the_same_dump_gives_the_same_bytes_without_torch(tmp_path):
    dump = linear_dump(tmp_path / "a.mil", FITTED["grouped palette"][1])
    here = rebuild(dump, tmp_path / "here.mlpackage")
    script = (
        "import sys, pathlib, quantlab.models.rebuild as r\n"
        "print(r.rebuild(*map(pathlib.Path, sys.argv[1:])).digest, 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, dump, tmp_path / "there.mlpackage"]
    assert subprocess.check_output(command, text=True).split() == [here.digest, "False"]
    assert here.metadata["quantlab.rebuilt"] == "a.mil"


def test_a_pasted_dump_is_rebuilt_by_the_command(cli, tmp_path):
    clean = linear_dump(tmp_path / "clean.mil", FITTED["scaled palette"][1])
    lines = clean.read_text().replace("; ", ";\n").splitlines()
    numbered = [f"{number} {line}" for number, line in enumerate(lines, 1)]
    (tmp_path / "pasted.txt").write_bytes("\r\n".join(["model.mil at main", *numbered]).encode())
    out = tmp_path / "pasted.mlpackage"
    status, _, errors = cli("rebuild", tmp_path / "pasted.txt", "--out", out, "--float")
    assert status == 0, errors
    assert read_package(out).digest == rebuild(clean, tmp_path / "clean.mlpackage", True).digest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("minilm_l6_v2_b", (1, 32)),
        ("parakeet_eou_decoder", ()),
        ("parakeet_eou_preprocessor", (1, 3200)),
        ("silero_v6_palette_4bit", ()),
        ("tiny_blockwise_uint8_offset", ()),
    ],
)
def test_compiled_models_run_finite_in_half_precision(name, sizes, shared, tmp_path):
    package = rebuild(shared / f"models/compiled/{name}.mlmodelc", tmp_path / "m.mlpackage")
    if name != "minilm_l6_v2_b":  # coremltools takes long over so many ops.
        reload_with_coremltools(package.path)
    inputs = {}
    for feature, declared in package.functions[0].inputs.items():
        shape = declared.shape if declared.is_fixed else sizes
        inputs[feature] = normal(*shape, scale=1) if declared.dtype.is_float else np.ones(shape)
    outputs = quantlab.load(package.path, precision="fp16").predict(inputs)
    assert all(np.isfinite(output).all() and output.any() for output in outputs.values())


@pytest.mark.slow
def test_repairs_are_announced(shared, tmp_path):
    with pytest.warns(QuantlabWarning) as caught:
        rebuild(shared / "models/compiled/minilm_l6_v2_b.mlmodelc", tmp_path / "m.mlpackage", True)
    messages = "\n".join(str(warning.message) for warning in caught)
    for part in ("multiply by infinity", "scale that is not finite", "dequantize ops, which stay"):
        assert part in messages


@pytest.mark.parametrize(
    ("name", "length", "reason"),
    [
        ("tts_step.mil", None, r"cannot be rebuilt: it has lost its <\.\.\.> types"),
        ("vision_tower.fx.txt", None, "cannot be rebuilt: it is a printed torch graph"),
        *(("depth_decoder.mil", length, "cut off") for length in range(150, 88000, 7919)),
    ],
)
def test_a_dump_that_cannot_be_rebuilt_says_why(name, length, reason, shared, tmp_path):
    dump = tmp_path / name
    dump.write_bytes((shared / "dumps" / name).read_bytes()[:length])
    with pytest.raises(InputError, match=reason):
        rebuild(dump, tmp_path / "m.mlpackage")
    assert list(tmp_path.iterdir()) == [dump]


def test_other_bad_input_is_refused(tmp_path):
    out = tmp_path / "m.mlpackage"
    twice = f"{W} = constexpr_blockwise_shift_scale(data = {blob('int8', (64, 96), 64)}, scale = "
    with pytest.raises(InputError, match="the dump is damaged"):
        rebuild(linear_dump(tmp_path / "a.mil", f"{twice}{blob('fp16', (64, 1), 64)});"), out)
    with pytest.raises(InputError, match="do not tile"):
        rebuild(linear_dump(tmp_path / "a.mil", f"{twice}{blob('fp16', (60, 1), 128)});"), out)
    with pytest.raises(InputError, match="does not exist"):
        rebuild(tmp_path / "absent.mil", out)
    rebuild(linear_dump(tmp_path / "a.mil", FITTED["grouped palette"][1]), out)
    with pytest.raises(InputError, match="a package already"):
        rebuild(out, tmp_path / "again.mlpackage")
