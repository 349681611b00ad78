"""Gathers, scatters, and the ops that find indices."""

import math

import torch
from torch import Tensor

from quantlab.runtime.ops.arguments import along, bad_choice, check_shape, check_size, positive_axis
from quantlab.runtime.ops.elementwise import real_div
from quantlab.support.errors import warn

_REDUCTIONS = {"mul": "prod", "max": "amax", "min": "amin"}


def gather(
    x: Tensor,
    indices: Tensor,
    axis: int = 0,
    batch_dims: int = 0,
    validate_indices: bool = False,
    *,
    os: int,
) -> Tensor:
    axis = positive_axis(axis, x.ndim)
    if not 0 <= batch_dims <= axis:
        raise ValueError(f"its batch_dims is {batch_dims}, but must be from 0 to its axis, {axis}")
    check_shape("indices", indices.shape, [*x.shape[:batch_dims], *indices.shape[batch_dims:]])
    places = _checked(indices, x.shape[axis], validate_indices, os)
    sizes = [*x.shape[:axis], *indices.shape[batch_dims:], *x.shape[axis + 1 :]]
    check_size(sizes)
    if not batch_dims:
        return x.index_select(axis, places.reshape(-1)).reshape(sizes)
    count = math.prod(indices.shape[batch_dims:])
    between, after = [1] * (axis - batch_dims), [1] * (x.ndim - axis - 1)
    places = places.reshape(*x.shape[:batch_dims], *between, count, *after)
    return torch.take_along_dim(x, places, axis).reshape(sizes)


def gather_along_axis(
    x: Tensor, indices: Tensor, axis: int = 0, validate_indices: bool = False, *, os: int
) -> Tensor:
    _check_across(indices, x, axis)
    return x.gather(axis, _checked(indices, x.shape[axis], validate_indices, os))


def gather_nd(
    x: Tensor, indices: Tensor, batch_dims: int = 0, validate_indices: bool = False, *, os: int
) -> Tensor:
    check_shape("indices", indices.shape, [*x.shape[:batch_dims], *indices.shape[batch_dims:]])
    rest = x.shape[batch_dims + indices.shape[-1] :]
    check_size([*indices.shape[:-1], *rest])
    rows = _row_numbers(x, indices, batch_dims, validate_indices, os)
    table = x.reshape(math.prod(x.shape[: x.ndim - len(rest)]), *rest)
    return table.index_select(0, rows.reshape(-1)).reshape((*rows.shape, *rest))


def scatter(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool = False,
    *,
    os: int,
) -> Tensor:
    axis = positive_axis(axis, data.ndim)
    sizes = [*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]]
    check_shape("updates", updates.shape, sizes)
    places = _checked(indices, data.shape[axis], validate_indices, os)
    return _scatter_slices(data, axis, places, updates, mode)


def scatter_along_axis(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool = False,
    *,
    os: int,
) -> Tensor:
    _check_across(indices, data, axis)
    check_shape("updates", updates.shape, indices.shape)
    places = _checked(indices, data.shape[axis], validate_indices, os)
    return _scatter_elements(data, axis, places, updates, mode)


def scatter_nd(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    mode: str = "add",
    validate_indices: bool = False,
    *,
    os: int,
) -> Tensor:
    depth = indices.shape[-1]
    check_shape("updates", updates.shape, [*indices.shape[:-1], *data.shape[depth:]])
    rows = _row_numbers(data, indices, 0, validate_indices, os)
    table = data.reshape(math.prod(data.shape[:depth]), *data.shape[depth:])
    return _scatter_slices(table, 0, rows, updates, mode).reshape(data.shape)


def reverse_sequence(x: Tensor, lengths: Tensor, seq_axis: int = 0, batch_axis: int = 0) -> Tensor:
    check_shape("lengths", lengths.shape, [x.shape[batch_axis]])
    size = x.shape[seq_axis]
    if ((lengths < 0) | (lengths > size)).any():
        raise ValueError(f"its lengths must be from 0 to {size}")
    places = along(torch.arange(size, device=x.device), seq_axis, x.ndim)
    ends = along(lengths, batch_axis, x.ndim)
    return x.gather(seq_axis, torch.where(places < ends, ends - 1 - places, places).expand_as(x))


def non_zero(x: Tensor) -> Tensor:
    return x.nonzero()


def argsort(x: Tensor, axis: int = -1, ascending: bool = False) -> Tensor:
    return x.argsort(dim=axis, descending=not ascending, stable=True)


def topk(
    x: Tensor,
    k: int = 1,
    axis: int = -1,
    ascending: bool = False,
    sort: bool = True,
    return_indices: bool = True,
    output_indices_dtype: str = "int32",
) -> Tensor | tuple[Tensor, Tensor]:
    # A stable sort gives ties to the lower index on every device, which torch.topk does not.
    indices = argsort(x, axis, ascending).narrow(axis, 0, x.shape[axis] if k == -1 else k)
    values = x.gather(axis, indices)
    return (values, indices) if return_indices else values


def _check_across(indices: Tensor, data: Tensor, axis: int) -> None:
    """Indices along an axis must span the data on every other axis."""
    sizes = list(data.shape)
    sizes[axis] = indices.shape[axis]
    check_shape("indices", indices.shape, sizes)


def _checked(indices: Tensor, size: int, validate: bool, os: int) -> Tensor:
    """Indices from 0 up. They are checked here, as a bad one would end a whole CUDA process."""
    if not indices.numel():
        return indices.long()
    low, high = torch.stack(indices.aminmax()).tolist()
    least = 0 if validate else -size
    if low < least or high >= size:
        raise ValueError(f"the index {low if low < least else high} is outside 0 to {size - 1}")
    if low >= 0:
        return indices.long()
    if os >= 17:
        warn(
            "a gather or scatter has negative indices, which are undefined from iOS 17 on; "
            "quantlab counts them from the end, but a device may not."
        )
    return indices.long() % size


def _row_numbers(x: Tensor, indices: Tensor, batch_dims: int, validate: bool, os: int) -> Tensor:
    """Each index tuple, with its batch position, as one index into x's flattened leading axes."""
    batch = x.shape[:batch_dims]
    rows = torch.arange(math.prod(batch), device=x.device)
    rows = rows.reshape((*batch, *[1] * (indices.ndim - 1 - batch_dims))).expand(indices.shape[:-1])
    for axis, column in enumerate(indices.unbind(-1), batch_dims):
        rows = rows * x.shape[axis] + _checked(column, x.shape[axis], validate, os)
    return rows


def _scatter_slices(data: Tensor, axis: int, places: Tensor, updates: Tensor, mode: str) -> Tensor:
    updates = updates.reshape(*data.shape[:axis], places.numel(), *data.shape[axis + 1 :])
    spread = along(places, axis, data.ndim).expand_as(updates)
    return _scatter_elements(data, axis, spread, updates, mode)


def _scatter_elements(
    data: Tensor, axis: int, places: Tensor, updates: Tensor, mode: str
) -> Tensor:
    if mode == "update":
        return data.scatter(axis, places, updates)
    if mode in ("add", "sub"):
        return data.scatter_add(axis, places, updates if mode == "add" else -updates)
    if mode == "div":
        divisors = torch.ones_like(data).scatter_reduce(axis, places, updates, "prod")
        return real_div(data, divisors)
    if mode not in _REDUCTIONS:
        raise bad_choice("mode", mode, ["update", "add", "sub", "div", *_REDUCTIONS])
    return data.scatter_reduce(axis, places, updates, _REDUCTIONS[mode])
