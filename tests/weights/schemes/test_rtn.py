import numpy as np
import pytest
from coremltools.optimize import _utils as apple
from hypothesis import given
from hypothesis import strategies as st

from quantlab.mil.constexpr import constexpr_blockwise_shift_scale
from quantlab.weights.schemes import parse_scheme

FAMILIES = ["int8", "uint8", "uint8-sym", "int4", "uint4", "uint4-sym"]


def by_coremltools(weight, scheme, block):
    mode = "LINEAR_SYMMETRIC" if scheme.symmetric else "LINEAR"
    return apple.compute_qparams(weight, scheme.bits, scheme.signed, mode, None, [1, block])


@given(
    family=st.sampled_from(FAMILIES),
    block=st.sampled_from([16, 32, 96]),
    dtype=st.sampled_from([np.float16, np.float32]),
    size=st.sampled_from([3e-5, 1e-3, 0.05, 1.0, 30.0]),
    shift=st.sampled_from([0, 0, 4, -4]),
    seed=st.integers(0, 999),
)
def test_codes_scales_and_zero_points_equal_coremltools(family, block, dtype, size, shift, seed):
    weight = ((np.random.default_rng(seed).standard_normal((40, 96)) + shift) * size).astype(dtype)
    scheme = parse_scheme(family)
    codes, scale, zero_point = by_coremltools(weight, scheme, block)
    ours = scheme.encode(weight, 96 // block)
    np.testing.assert_array_equal(ours.scale, scale, strict=True)
    np.testing.assert_array_equal(ours.codes, codes)
    np.testing.assert_array_equal(ours.zero_point, 0 if zero_point is None else zero_point)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_matrix_of_several_chunks_equals_coremltools(family):
    weight = np.random.default_rng(0).standard_t(4, (1500, 320)).astype(np.float16).T
    scheme = parse_scheme(family)
    expected = by_coremltools(weight, scheme, 0)[0]
    np.testing.assert_array_equal(scheme.encode(weight, 1).codes, expected)


def test_uint8_sym_has_the_constant_zero_point_127():
    weight = np.random.default_rng(0).standard_normal((8, 32)).astype(np.float16) + 1
    assert (parse_scheme("uint8-sym").encode(weight, 1).zero_point == 127).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["uint4-float", "uint8-float"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("centre", [0, 1e-6, 0.01, -3, 500, -60_000, 65_504])
def test_a_float_offset_spans_only_the_blocks_own_range(name, dtype, centre):
    widths = np.array([0, 1e-7, 1e-5, 1e-3, 0.1, 2, 900, 65_504, 1e6]).repeat(20)[:, None]
    spread = np.random.default_rng(0).uniform(-1, 1, (len(widths), 32)) * widths
    weight = (centre + spread).clip(-65_504, 65_504).astype(dtype)
    scheme, limits, exact = parse_scheme(name), np.finfo(dtype), weight.astype(np.float64)
    encoded = scheme.encode(weight, 1)
    assert encoded.scale.dtype == encoded.zero_point.dtype == dtype
    assert (encoded.scale > 0).all()
    decoded = constexpr_blockwise_shift_scale(encoded.codes, encoded.scale, encoded.zero_point)
    np.testing.assert_array_equal(decoded, encoded.decode().astype(dtype))
    np.testing.assert_array_equal(decoded[:20], weight[:20])
    step, peak = np.ptp(exact, axis=1) / (2**scheme.bits - 1), np.abs(exact).max(axis=1)
    # At the very end of fp16's range, the nearest code can overflow, and the next is taken.
    allowed = step * np.where(peak > 65_000, 1, 0.5) + 2 * peak * float(limits.eps)
    assert (np.abs(decoded - exact).max(axis=1) <= allowed + limits.smallest_subnormal).all()
