"""Each warning on a small package that earns it, and on one that does not."""

import coremltools as ct
import numpy as np
import pytest
from builders import build, linear_package, normal
from coremltools.converters.mil import Builder as mb

from quantlab.mil.read import read_package
from quantlab.models.inspect import inspect_model
from quantlab.models.inspect.hazards import find_norms
from quantlab.models.inspect.programs import inspect_text

HALF = np.float16


@pytest.fixture
def warnings_of(tmp_path):
    def call(body, *shapes, dtype="fp16"):
        inputs = [(shape, dtype) for shape in shapes]
        return inspect_model(build(tmp_path / "m.mlpackage", body, inputs)).warnings

    return call


def int8(weight, name, blocks=1):
    scale = np.full((len(weight), blocks), np.abs(weight).max() / 127, HALF)
    codes = np.rint(weight / scale[:, :1]).clip(-127, 127).astype(np.int8)
    return mb.constexpr_blockwise_shift_scale(data=codes, scale=scale, name=name)


def test_our_own_conversion_gets_no_warning(llama_package):
    norms = find_norms(read_package(llama_package).functions[0])
    assert len(norms) >= 3
    assert inspect_model(llama_package).warnings == []


SQUARES = {
    "pow": lambda x, dtype: mb.pow(x=x, y=dtype(2)),
    "mul": lambda x, dtype: mb.mul(x=x, y=x),
    "square": lambda x, dtype: mb.square(x=x),
}


@pytest.mark.parametrize("square", SQUARES)
@pytest.mark.parametrize(
    ("dtype", "is_scaled", "count"), [("fp16", False, 1), ("fp16", True, 0), ("fp32", False, 0)]
)
def test_a_norm_is_unsafe_if_it_squares_unscaled_fp16(warnings_of, square, dtype, is_scaled, count):
    def body(x):
        number = HALF if dtype == "fp16" else np.float32
        if is_scaled:
            x = mb.real_div(x=x, y=mb.reduce_max(x=mb.abs(x=x), axes=[-1], keep_dims=True))
        mean = mb.reduce_mean(x=SQUARES[square](x, number), axes=[-1], keep_dims=True)
        return mb.real_div(x=x, y=mb.sqrt(x=mb.add(x=mean, y=number(1e-3))))

    found = warnings_of(body, (2, 8), dtype=dtype)
    assert [text[:27] for text in found] == ["1 of 1 norm squares in fp16"] * count


@pytest.mark.parametrize(
    ("mask", "count"),
    [
        (lambda x: mb.mul(x=x, y=HALF(-np.inf)), 1),
        (lambda x: mb.mul(x=np.triu(np.full((8, 8), -np.inf, HALF), 1), y=x), 1),
        (lambda x: mb.mul(x=x, y=mb.cast(x=np.float32(-3e38), dtype="fp16")), 1),
        (lambda x: mb.mul(x=x, y=HALF(-1e4)), 0),
        (lambda x: mb.add(x=x, y=np.triu(np.full((8, 8), -np.inf, HALF), 1)), 0),
        (lambda x: mb.select(cond=mb.less(x=x, y=HALF(0)), a=HALF(-np.inf), b=x), 0),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_only_an_infinite_mask_that_is_multiplied_is_named(warnings_of, mask, count):
    found = warnings_of(lambda x: mb.softmax(x=mb.mul(x=mask(x), y=HALF(0.5))), (8, 8))
    assert [text[:30] for text in found] == ["an infinite mask is multiplied"] * count


def test_a_quantized_mask_is_named(warnings_of):
    mask = np.triu(np.full((64, 64), -1e4, HALF), 1)
    [found] = warnings_of(lambda x: mb.softmax(x=mb.add(x=x, y=int8(mask, "causal"))), (64, 64))
    assert found.startswith("1 mask quantized like a weight ('causal')")


def test_a_float_weight_is_named_if_large_or_among_quantized_ones(warnings_of, tmp_path):
    def body(x):
        x = mb.linear(x=x, weight=int8(normal(64, 64), "small"))
        return mb.linear(x=x, weight=mb.const(val=normal(256, 64), name="forgotten"))

    [found] = warnings_of(body, (1, 64))
    assert found.startswith("1 large weight left in float ('forgotten')")
    assert inspect_model(linear_package(tmp_path / "a.mlpackage", normal(1024, 1024))).warnings
    assert not inspect_model(linear_package(tmp_path / "b.mlpackage", normal(256, 64))).warnings


@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 0)])
def test_a_head_that_repeats_the_embedding_is_named(warnings_of, seed, count):
    def body(x):
        x = mb.gather(x=int8(normal(100, 64), "embedding"), indices=x)
        return mb.linear(x=x, weight=int8(normal(100, 64, seed=seed, scale=0.11), "head"))

    found = warnings_of(body, (4,), dtype="int32")
    assert [text[:29] for text in found] == ["a tied weight is stored twice"] * count


def test_equal_blobs_are_one_weight_stored_twice(tmp_path):
    first, second = normal(64, 64), normal(64, 64, seed=1)

    def body(x):
        x = mb.linear(x=x, weight=mb.const(val=first, name="a"))
        return mb.linear(x=x, weight=mb.const(val=second, name="b"))

    path = build(tmp_path / "m.mlpackage", body, [((1, 64), "fp16")])
    assert not inspect_model(path).warnings
    file = path / "Data/com.apple.CoreML/weights/weight.bin"
    file.write_bytes(file.read_bytes().replace(second.tobytes(), first.tobytes()))
    report = inspect_model(path)
    assert len(report.weights) == 1
    assert report.warnings[0].startswith("a weight is stored twice ('a', 'b')")


def test_functions_that_repeat_a_name_at_two_offsets_probably_store_it_twice():
    def function(name, offset):
        blob = f'BLOBFILE(path = string("@model_path/w.bin"), offset = uint64({offset}))'
        return f"""func {name}<ios18>(tensor<fp16, [1, 64]> x) {{
            tensor<fp16, [64, 64]> w = const()[val = tensor<fp16, [64, 64]>({blob})];
            tensor<fp16, [1, 64]> y = linear(weight = w, x = x);
        }} -> (y);"""

    def warnings_with(offset):
        text = f"program(1.3) {{ {function('a', 64)} {function('b', offset)} }}"
        return inspect_text(text, "dump", "MIL text").warnings

    assert warnings_with(64) == []
    assert warnings_with(8320)[0].startswith("1 weight probably stored twice ('w')")


def test_a_table_followed_by_a_scale_is_named(warnings_of):
    def body(x):
        indices = (np.arange(64 * 64).reshape(64, 64) % 256).astype(np.uint8)
        dense = mb.constexpr_lut_to_dense(indices=indices, lut=normal(1, 1, 256, 1))
        weight = mb.constexpr_blockwise_shift_scale(data=dense, scale=normal(64, 1), name="w")
        return mb.linear(x=x, weight=weight)

    [found] = warnings_of(body, (1, 64))
    assert "abort on the Neural Engine" in found


def test_blocks_leave_the_neural_engine(warnings_of):
    [found] = warnings_of(lambda x: mb.linear(x=x, weight=int8(normal(64, 64), "w", 2)), (1, 64))
    assert "leave the Neural Engine" in found
    assert "not measured" in found


@pytest.mark.parametrize(
    ("options", "scheme", "words"),
    [
        ({}, "lut4", []),
        ({"granularity": "per_grouped_channel", "group_size": 16}, "lut4-g16", []),
        ({"granularity": "per_grouped_channel", "group_size": 4}, "lut4-g4", ["fewer than 8"]),
    ],
)
def test_palettes_are_named_and_judged(tmp_path, options, scheme, words):
    from coremltools.optimize import coreml

    source = linear_package(tmp_path / "float.mlpackage", normal(64, 64))
    config = coreml.OptimizationConfig(coreml.OpPalettizerConfig("uniform", 4, **options))
    model = ct.models.MLModel(str(source), skip_model_load=True)
    coreml.palettize_weights(model, config).save(str(tmp_path / "m.mlpackage"))
    report = inspect_model(tmp_path / "m.mlpackage")
    assert [weight.scheme for weight in report.weights] == [scheme]
    assert all(word in text for word, text in zip(words, report.warnings, strict=True))
