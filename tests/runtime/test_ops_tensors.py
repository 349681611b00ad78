"""Arithmetic, shapes and indexing: the modes and opset differences that recorded cases miss."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from op_calls import assert_close, call, defined, floats, ints, positive

from quantlab.support.errors import QuantlabWarning

X = floats(2, 3, 4)
HUGE = 2**20
BOXES = {"boxes": floats(1, 4, 5), "scores": floats(1, 1, 5), "max_boxes": 2}
BOXES |= {"iou_threshold": 0.5, "score_threshold": 0.0}

SCATTER_MODES = {
    "update": lambda old, new: new,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": np.maximum,
    "min": np.minimum,
}


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "bool"])
def test_narrow_casts_wrap_like_numpy(dtype):
    x = ints([-70000, -32769, -129, -128, -1, 0, 127, 128, 256, 32768, 70000])
    np.testing.assert_array_equal(call("cast", x=x, dtype=dtype), x.astype(dtype))


def test_casts_truncate_to_integers_but_leave_fp16_rounding_to_the_executor():
    x = np.float32([-1.9, -0.1, 0.1, 2.9])
    assert call("cast", x=x, dtype="int32").tolist() == [-1, 0, 0, 2]
    np.testing.assert_array_equal(call("cast", x=x, dtype="fp16"), x)


def test_integer_arithmetic_is_exact_beyond_fp32():
    big = 2**24 + 1
    x, y = ints([3 * big, -7, 7]), ints([3, 2, -2])
    assert call("real_div", x=x, y=y).tolist() == [big, -3, -3]
    assert call("floor_div", x=x, y=y).tolist() == [big, -4, -4]
    assert call("mod", x=x, y=y).tolist() == [0, 1, -1]
    assert call("matmul", x=x, y=y) == 9 * big - 28
    assert call("reduce_mean", x=ints([big, big, big + 2])) == big
    assert call("fill", shape=[1], value=big).tolist() == [big]


@pytest.mark.parametrize("exponent", [2.0, 3.0, 0.5, -1.0, [[[[2.0]]]], [1.0, 2.0, 3.0, 0.5]])
def test_pow_broadcasts_on_either_path(exponent):
    x, y = positive(3, 4), np.float32(exponent)
    assert_close(call("pow", x=x, y=y), x**y)


def test_reducing_no_axes_reduces_each_element_alone():
    assert_close(call("reduce_l1_norm", x=X, axes=ints([])), np.abs(X).sum(axis=()))


def test_exclusive_reverse_cumsum():
    assert call("cumsum", x=ints([1, 2, 4]), exclusive=True, reverse=True).tolist() == [6, 4, 0]


@pytest.mark.parametrize("mask", [np.float32([[0], [-np.inf], [0]]), [[True], [False], [True]]])
def test_attention_makes_nan_for_a_row_that_is_wholly_masked(mask):
    result = call("scaled_dot_product_attention", query=X, key=X, value=X, attn_mask=mask)
    unmasked = defined("scaled_dot_product_attention", query=X, key=X, value=X).val
    assert np.isnan(result[:, 1]).all()
    assert_close(result[:, ::2], unmasked[:, ::2])


def test_zeros_in_a_shape_line_up_at_the_last_axis_from_ios17():
    assert call("reshape", 15, x=X, shape=[0, -1, 2]).shape == (2, 6, 2)
    assert call("reshape", 17, x=X, shape=[-1, 0]).shape == (6, 4)
    with pytest.raises(RuntimeError):
        call("reshape", 16, x=X, shape=[-1, 0])


def test_concat_interleaves_and_takes_scalars():
    expected = np.empty((2, 6, 4), np.float32)
    expected[:, ::2], expected[:, 1::2] = X, -X
    assert_close(call("concat", values=(X, -X), axis=-2, interleave=True), expected)
    assert call("concat", values=(1, 2), axis=0).tolist() == [1, 2]


bounds = st.none() | st.integers(-6, 6)
slices = st.builds(slice, bounds, bounds, st.sampled_from([-3, -2, -1, 1, 2, 3]))


@given(st.tuples(*[slices | st.integers(-2, 1)] * 3))
def test_slices_read_and_write_like_numpy(index):
    parts = [part if isinstance(part, slice) else slice(part, 0, 1) for part in index]
    where = {
        "begin": [1 if part.start is None else part.start for part in parts],
        "end": [1 if part.stop is None else part.stop for part in parts],
        "stride": [part.step for part in parts],
        "begin_mask": [part.start is None for part in parts],
        "end_mask": [part.stop is None for part in parts],
        "squeeze_mask": [isinstance(part, int) for part in index],
    }
    assert_close(call("slice_by_index", x=X, **where), X[index])
    expected = X.copy()
    expected[index] = X[index] + 10
    assert_close(call("slice_update", x=X, update=X[index] + 10, **where), expected)


@pytest.mark.parametrize("mode", SCATTER_MODES)
def test_scatters_apply_repeated_indices_in_turn(mode):
    indices, updates = ints([2, 0, 2]), positive(2, 3, 4, seed=1)
    expected = X.copy()
    for source, index in enumerate(indices):
        expected[:, index] = SCATTER_MODES[mode](expected[:, index], updates[:, source])
    common = {"data": X, "updates": updates, "mode": mode}
    assert_close(call("scatter", indices=indices, axis=-2, **common), expected)
    spread = np.broadcast_to(indices[:, None], X.shape).copy()
    assert_close(call("scatter_along_axis", indices=spread, axis=1, **common), expected)
    pairs = ints([[[row, index] for index in indices] for row in range(2)])
    assert_close(call("scatter_nd", indices=pairs, **common), expected)


def test_gather_nd_with_a_batch():
    indices = ints([[[2, 3], [0, 1]], [[1, 0], [2, 2]]])
    expected = [[X[batch][tuple(pair)] for pair in pairs] for batch, pairs in enumerate(indices)]
    assert_close(call("gather_nd", x=X, indices=indices, batch_dims=1), expected)


def test_negative_indices_by_opset():
    assert_close(call("gather", 16, x=X, indices=[-1], axis=1), X[:, -1:])
    with pytest.warns(QuantlabWarning, match="undefined from iOS 17"):
        assert_close(call("gather", 17, x=X, indices=[-1], axis=1), X[:, -1:])
    with pytest.raises(ValueError, match="index -1 is outside 0 to 2"):
        call("gather", 17, x=X, indices=[-1], axis=1, validate_indices=True)


def test_topk_gives_ties_to_the_lower_index_and_takes_all_for_minus_one():
    values, indices = call("topk", x=np.float32([1, 3, 1, 3]), k=-1)
    assert (values.tolist(), indices.tolist()) == ([3, 3, 1, 1], [1, 3, 0, 2])


def test_one_hot_leaves_an_index_out_of_range_off():
    result = call("one_hot", indices=[1, -1, 2], one_hot_vector_size=2, on_value=5, off_value=-1)
    assert result.tolist() == [[-1, 5], [-1, -1], [-1, -1]]


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_pad_covers_every_axis(mode):
    arguments = {"x": X, "pad": [1, 1, 0, 2, 3, 1], "mode": mode, "constant_val": 1.5}
    assert_close(call("pad", **arguments), defined("pad", **arguments).val)


def test_quantize_rounds_halves_to_even_and_clips():
    x = np.float32([-100, 0.25, 0.75, 1.25, 200])
    codes = call("quantize", input=x, scale=0.5, zero_point=3, output_dtype="uint8")
    assert codes.tolist() == [0, 3, 5, 5, 255]


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("fill", {"shape": [HUGE, HUGE]}),
        ("tile", {"x": X, "reps": [HUGE, HUGE, 1]}),
        ("range_1d", {"start": 0.0, "end": 1e12, "step": 1.0}),
        ("one_hot", {"indices": [0] * 8, "one_hot_vector_size": 2**30}),
        ("pad", {"x": X, "pad": [0, HUGE, 0, HUGE]}),
        ("pad", {"x": X, "pad": [0, HUGE, 0, HUGE], "mode": "replicate"}),
        ("resize", {"x": X, "shape": [HUGE, HUGE], "resized_dims": 2}),
        ("upsample_nearest_neighbor", {"x": X, "scale_factor_height": 1e12}),
        ("conv_transpose", {"x": X, "weight": floats(3, 1, 1), "strides": [2**30]}),
        ("random_normal", {"shape": [HUGE, HUGE]}),
        ("random_categorical", {"x": X, "size": 2**30}),
        ("make_list", {"init_length": HUGE, "elem_shape": (HUGE,)}),
    ],
)
def test_sizes_are_checked_before_allocating(op, arguments):
    with pytest.raises(ValueError, match="past the limit"):
        call(op, **arguments)


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("gelu", {"x": X, "mode": "FAST"}, "mode is 'FAST', but must be one of EXACT"),
        ("cast", {"x": X, "dtype": "fp8"}, "dtype is 'fp8'"),
        ("gather", {"x": X, "indices": [2]}, "index 2 is outside 0 to 1"),
        ("gather_nd", {"x": X, "indices": [[0, 3]]}, "index 3 is outside 0 to 2"),
        ("range_1d", {"start": 0, "end": 4, "step": 0}, "has no length"),
        ("split", {"x": X, "axis": 1, "num_splits": 2}, "divides 3"),
        ("tile", {"x": X, "reps": [2]}, "needs 3 counts"),
        ("tile", {"x": X, "reps": [1, 0, 1]}, "reps must be positive"),
        ("slice_by_size", {"x": X, "begin": [0, -5, 0], "size": [1, 1, 1]}, "begins at -5"),
        ("gather", {"x": X, "indices": [[0, 1]], "axis": 1, "batch_dims": 1}, "its indices must"),
        ("gather_nd", {"x": X, "indices": [[0]], "batch_dims": 1}, "its indices must"),
        ("gather_along_axis", {"x": X, "indices": [[[0]]]}, r"the shape \[1, 3, 4\]"),
        ("scatter", {"data": X, "indices": [0, 1], "updates": X.T.copy()}, "its updates must"),
        ("scatter_nd", {"data": X, "indices": [[0], [1]], "updates": X.T.copy()}, "updates must"),
        ("scatter_along_axis", {"data": X[0], "indices": [[0] * 4], "updates": X[0]}, "updates"),
        ("reverse_sequence", {"x": X, "lengths": [1], "seq_axis": 1}, "its lengths must have"),
        ("one_hot", {"indices": [1], "one_hot_vector_size": 0}, "size must be positive"),
        ("sliding_windows", {"x": X, "axis": 1, "size": 0}, "must be positive"),
        ("flatten2d", {"x": X, "axis": 4}, "out of range"),
        ("non_maximum_suppression", BOXES | {"max_boxes": 0}, "max_boxes must be positive"),
        ("non_maximum_suppression", BOXES | {"scores": floats(1, 1, 3)}, "the same numbers"),
        ("fill", {"shape": [2, 0]}, "shape must be positive"),
        ("random_uniform", {"shape": [-2, -1]}, "shape must be positive"),
        ("slice_by_index", {"x": X, "begin": [0] * 4, "end": [1] * 4}, "must each hold 3"),
        ("crop", {"x": X, "crop_height": [0, 4], "crop_width": [0, 0]}, "cannot crop"),
        ("crop", {"x": X, "crop_height": [0, 0], "crop_width": [-1, 0]}, "cannot crop"),
        ("batch_to_space", {"x": X[None], "block_shape": [1, 1], "crops": [0, 0, 0, 5]}, "crop"),
        (
            "space_to_batch",
            {"x": X[None], "block_shape": [1, 1], "paddings": [-1, 0, 0, 0]},
            "must not be negative",
        ),
        ("pad", {"x": X, "pad": [4, 0], "mode": "reflect"}, "too few elements"),
        ("slice_update", {"x": X, "update": X, "begin": [1, 0, 0], "end": [3, 3, 4]}, "its update"),
        ("max_pool", {"x": X, "kernel_sizes": [2], "pad_type": "same", "strides": [0]}, "positive"),
    ],
)
def test_bad_arguments_are_explained(op, arguments, message):
    with pytest.raises(ValueError, match=message):
        call(op, **arguments)
