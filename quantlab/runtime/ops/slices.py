"""Reading and replacing rectangular parts of a tensor."""

from torch import Tensor


def slice_by_index(
    x: Tensor,
    begin: list[int],
    end: list[int],
    stride: list[int] | None = None,
    begin_mask: list[bool] | None = None,
    end_mask: list[bool] | None = None,
    squeeze_mask: list[bool] | None = None,
) -> Tensor:
    index, backward = _locate(x, begin, end, stride, begin_mask, end_mask, squeeze_mask)
    return x[index].flip(backward) if backward else x[index]


def slice_update(
    x: Tensor,
    update: Tensor,
    begin: list[int],
    end: list[int],
    stride: list[int] | None = None,
    begin_mask: list[bool] | None = None,
    end_mask: list[bool] | None = None,
    squeeze_mask: list[bool] | None = None,
) -> Tensor:
    index, backward = _locate(x, begin, end, stride, begin_mask, end_mask, squeeze_mask)
    if update.shape != x[index].shape:
        raise ValueError(
            f"its update has the shape {list(update.shape)}, but the slice of its "
            f"{list(x.shape)} input has {list(x[index].shape)}"
        )
    result = x.clone()
    result[index] = update.flip(backward) if backward else update
    return result


def slice_by_size(x: Tensor, begin: list[int], size: list[int]) -> Tensor:
    if not len(begin) == len(size) == x.ndim:
        raise ValueError(f"its begin and size must each hold {x.ndim} numbers")
    for axis, (start, count) in enumerate(zip(begin, size, strict=True)):
        if start < -x.shape[axis]:
            raise ValueError(f"it begins at {start} on an axis of size {x.shape[axis]}")
        start += x.shape[axis] if start < 0 else 0
        x = x.narrow(axis, start, x.shape[axis] - start if count == -1 else count)
    return x


def crop(x: Tensor, crop_height: list[int], crop_width: list[int]) -> Tensor:
    (top, bottom), (left, right) = crop_height, crop_width
    height, width = x.shape[-2:]
    if min(top, bottom, left, right, height - top - bottom, width - left - right) < 0:
        raise ValueError(f"it cannot crop {crop_height} and {crop_width} from {height} x {width}")
    return x[..., top : height - bottom, left : width - right]


def _locate(
    x: Tensor,
    begin: list[int],
    end: list[int],
    stride: list[int] | None,
    begin_mask: list[bool] | None,
    end_mask: list[bool] | None,
    squeeze_mask: list[bool] | None,
) -> tuple[tuple[int | slice, ...], list[int]]:
    """A slice as an index that only steps forward, as torch needs, and the axes to flip after."""
    if not len(begin) == len(end) == x.ndim:
        raise ValueError(f"its begin and end must each hold {x.ndim} numbers")
    index: list[int | slice] = []
    backward = []
    kept = 0
    for axis, size in enumerate(x.shape):
        start = None if begin_mask and begin_mask[axis] else begin[axis]
        if squeeze_mask and squeeze_mask[axis]:
            index.append(start or 0)
            continue
        stop = None if end_mask and end_mask[axis] else end[axis]
        step = stride[axis] if stride else 1
        if step < 0:
            places = range(size)[start:stop:step]
            index.append(slice(places[-1], places[0] + 1, -step) if places else slice(0))
            backward.append(kept)
        else:
            index.append(slice(start, stop, step))
        kept += 1
    return tuple(index), backward
