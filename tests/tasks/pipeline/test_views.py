import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from quantlab.tasks.pipeline.views import Sought, Source


def found(source, wanted):
    """The places in the source that a view takes."""
    sought = Sought(wanted)
    view = sought.as_whole(Source(source)) or sought.within(Source(source))
    if view is None:
        return None
    return view.offset + np.tensordot(view.strides, np.indices(view.shape), 1)


@given(array_shapes(min_dims=1, max_dims=4, max_side=6), st.data())
def test_a_copy_of_any_slice_and_transposition_is_found(shape, data):
    source = np.random.default_rng(0).standard_normal(shape, np.float32)
    starts = [data.draw(st.integers(0, size - 1)) for size in shape]
    cut = [
        slice(at, data.draw(st.integers(at + 1, n))) for at, n in zip(starts, shape, strict=True)
    ]
    order = data.draw(st.permutations(range(len(shape))))
    places = np.arange(source.size).reshape(shape)[tuple(cut)].transpose(order)[None]
    assert np.array_equal(found(source, source.ravel()[places]), places)


@pytest.mark.parametrize(
    "take",
    [
        lambda x: x.reshape(-1),
        lambda x: x[0, 70].reshape(8, 16),
        lambda x: np.concatenate([x, x]),
        lambda x: x[:, :, 5],
    ],
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_rounding_and_zeros_do_not_mislead(take, dtype):
    source = np.random.default_rng(1).standard_normal((1, 200, 128), np.float32).clip(0)
    places = take(np.arange(source.size).reshape(source.shape))
    assert np.array_equal(found(source, take(source).astype(dtype)), places)


def test_other_values_are_not_found():
    source = np.random.default_rng(2).standard_normal((9, 12), np.float32)
    changed = source[2:6].copy()
    changed.flat[np.abs(changed).argmin()] = 0
    for other in (changed, 2 * source, np.pad(source, 1), source[[0, 5, 6]], source * np.nan):
        assert found(source, other) is None


def test_a_mask_or_a_few_values_are_not_looked_for():
    for plain in (np.zeros((4, 64)), np.tri(20), np.arange(3.0), np.zeros((0, 4))):
        assert not Sought(plain).is_distinctive
    assert Sought(np.arange(8.0)).is_distinctive
