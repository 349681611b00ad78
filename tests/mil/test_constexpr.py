"""Compressed constants decode to the very bits that coremltools' decompression gives."""

import tracemalloc

import numpy as np
import pytest
from builders import build, normal
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types
from coremltools.converters.mil.mil.ops.defs import iOS16, iOS18
from coremltools.optimize._utils import pack_elements_into_bits
from hypothesis import given
from hypothesis import strategies as st

from quantlab.mil import constexpr
from quantlab.mil.program import Op
from quantlab.mil.read import read_package
from quantlab.support.errors import InputError

OLD, NEW = iOS16.constexpr_ops, iOS18.compression

rngs = st.integers(0, 2**32 - 1).map(np.random.default_rng)
float_types = st.sampled_from([np.float16, np.float32])
code_types = st.sampled_from([np.int8, np.uint8])
# For each axis, the number of blocks and the size of one.
layouts = st.lists(st.tuples(st.integers(1, 3), st.integers(1, 4)), min_size=1, max_size=4)


def draw(rng, shape, dtype):
    if np.issubdtype(dtype, np.integer):
        return rng.integers(0, 256, shape).astype(dtype)
    return np.asarray(rng.standard_normal(shape) * 10.0 ** rng.integers(-6, 2, shape), dtype)


def sizes(layout):
    return [count * size for count, size in layout], [count for count, _ in layout]


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


@given(rngs, code_types, float_types, st.integers(-3, 2), st.booleans(), st.booleans())
def test_affine_dequantize(rng, code_type, float_type, axis, per_channel, float_zero):
    data = draw(rng, (2, 3, 4), code_type)
    scale = draw(rng, data.shape[axis] if per_channel else (), float_type)
    zero = draw(rng, scale.shape, np.float32 if float_zero else code_type)
    expected = OLD.constexpr_affine_dequantize.decompress(data, zero, scale, axis)
    decoded = constexpr.constexpr_affine_dequantize(data, zero, scale, np.array(axis))
    assert_same_bits(decoded, expected)


@pytest.mark.parametrize("offset_type", [None, "data", np.float16, np.float32])
@given(rngs, layouts, code_types | float_types, float_types)
def test_shift_scale_dense_and_sparse(offset_type, rng, layout, data_type, float_type):
    shape, counts = sizes(layout)
    data, scale = draw(rng, shape, data_type), draw(rng, counts, float_type)
    offset = offset_type and draw(rng, counts, data_type if offset_type == "data" else offset_type)
    # With an fp32 offset, coremltools leaves its result in fp32 whatever type the op declares.
    expected = NEW.constexpr_blockwise_shift_scale.decompress(data, scale, offset)
    decoded = constexpr.constexpr_blockwise_shift_scale(data, scale, offset)
    assert_same_bits(decoded, expected.astype(float_type))
    mask = rng.integers(0, 2, shape).astype(np.uint8)
    sparse = mask, data[mask == 1], scale, offset
    expected = NEW.constexpr_sparse_blockwise_shift_scale.decompress(*sparse)
    decoded = constexpr.constexpr_sparse_blockwise_shift_scale(*sparse)
    assert_same_bits(decoded[0], expected[0])
    assert_same_bits(decoded[1], expected[1].astype(float_type))


@given(
    rngs, layouts, st.sampled_from([1, 2, 3, 4, 6, 8]), st.integers(1, 3), code_types | float_types
)
def test_palettes_dense_and_sparse(rng, layout, bits, vector_size, dtype):
    shape, counts = sizes(layout)
    indices = rng.integers(0, 2**bits, shape).astype(np.uint8)
    lut = draw(rng, (*counts, 2**bits, vector_size), dtype)
    axis = rng.integers(-len(shape), len(shape)) if vector_size > 1 else None
    expected = NEW.constexpr_lut_to_dense.decompress(indices, lut, axis)
    assert_same_bits(constexpr.constexpr_lut_to_dense(indices, lut, axis), expected)
    mask = rng.integers(0, 2, shape).astype(np.uint8)
    sparse = mask, indices[mask == 1], lut, axis
    expected = NEW.constexpr_lut_to_sparse.decompress(*sparse)
    for pair in zip(constexpr.constexpr_lut_to_sparse(*sparse), expected, strict=True):
        assert_same_bits(*pair)


@given(rngs, layouts, st.sampled_from([1, 2, 4, 6, 8]), code_types | float_types)
def test_packed_palettes_before_ios18(rng, layout, bits, dtype):
    shape = np.array(sizes(layout)[0], np.uint32)
    packed = pack_elements_into_bits(rng.integers(0, 2**bits, shape.prod()).astype(np.uint8), bits)
    lut = draw(rng, 2**bits, dtype)
    expected = OLD.constexpr_lut_to_dense.decompress(lut, packed, shape)
    assert_same_bits(constexpr.constexpr_lut_to_dense(packed, lut, shape=shape), expected)


@given(rngs, layouts, code_types | float_types)
def test_sparse_in_both_forms(rng, layout, dtype):
    shape = np.array(sizes(layout)[0], np.uint32)
    mask = rng.integers(0, 2, shape).astype(np.uint8)
    values, packed = draw(rng, int(mask.sum()), dtype), np.packbits(mask, bitorder="little")
    expected = OLD.constexpr_sparse_to_dense.decompress(values, packed, shape)
    assert_same_bits(constexpr.constexpr_sparse_to_dense(values, packed, shape), expected)
    assert_same_bits(constexpr.constexpr_sparse_to_dense(values, mask), expected)


def test_a_palette_needs_little_more_memory_than_its_result():
    indices, lut = np.zeros((1024, 1024), np.uint8), normal(64, 1, 256, 1)
    tracemalloc.start()
    dense = constexpr.constexpr_lut_to_dense(indices, lut)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * dense.nbytes


@pytest.fixture(scope="module")
def chained(tmp_path_factory):
    """A function whose sparse palette has a quantized table, and the weight that it stands for."""
    rng = np.random.default_rng(0)
    mask, indices = rng.integers(0, 2, (4, 8)), rng.integers(0, 4, (4, 8))
    codes, scale = draw(rng, (1, 1, 4, 1), np.int8), np.full((1, 1, 1, 1), 0.25, np.float16)

    def body(x):
        kept, values = mb.constexpr_lut_to_sparse(
            indices_mask=mask.astype(types.np_uint1_dtype),
            indices_nonzero_data=indices[mask == 1].astype(types.np_uint2_dtype),
            lut=mb.constexpr_blockwise_shift_scale(data=codes, scale=scale),
        )
        return mb.add(x=x, y=mb.constexpr_sparse_to_dense(nonzero_data=values, mask=kept, name="w"))

    path = build(tmp_path_factory.mktemp("chain") / "m.mlpackage", body, [((4, 8), "fp16")])
    return read_package(path).stages[0].functions["main"], mask * codes.ravel()[indices] / 4


def test_a_chain_of_constant_ops_decodes(chained):
    function, expected = chained
    np.testing.assert_array_equal(constexpr.constant_value(function, "w"), expected)


@pytest.mark.parametrize(
    ("parameter", "message"), [("mask", "its mask sets"), (None, "is not a constant")]
)
def test_a_malformed_op_is_named(chained, parameter, message):
    function, _ = chained
    op = function.producers["w"]
    inputs = {**op.inputs, "nonzero_data": op.inputs.get(parameter, ("x",))}
    with pytest.raises(InputError, match=f"op 'w' is malformed: .*{message}"):
        constexpr.decode(function, Op(op.type, inputs, op.attributes, op.outputs))


def test_sizes_that_disagree_are_refused_before_allocating():
    packed, huge = np.zeros(4, np.uint8), np.array([2**20, 2**20], np.uint32)
    with pytest.raises(ValueError, match="4 bytes do not hold"):
        constexpr.constexpr_lut_to_dense(packed, normal(4), shape=huge)
    with pytest.raises(ValueError, match="do not divide"):
        constexpr.constexpr_blockwise_shift_scale(packed, normal(3))
