"""Reductions along axes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Kernel = Callable[[Tensor, list[int], bool], Tensor]


def _mean(x: Tensor, axes: list[int], keep_dims: bool) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keep_dims)
    count = math.prod(x.shape[axis] for axis in axes)
    return torch.div(x.sum(axes, keep_dims), count, rounding_mode="trunc")


def _prod(x: Tensor, axes: list[int], keep_dims: bool) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x if keep_dims else x.squeeze(axes)


_KERNELS: dict[str, Kernel] = {
    "reduce_l1_norm": lambda x, axes, keep: x.abs().sum(axes, keep),
    "reduce_l2_norm": lambda x, axes, keep: torch.linalg.vector_norm(x.float(), 2, axes, keep),
    "reduce_log_sum": lambda x, axes, keep: x.sum(axes, keep).log(),
    "reduce_log_sum_exp": torch.logsumexp,
    "reduce_max": torch.amax,
    "reduce_mean": _mean,
    "reduce_min": torch.amin,
    "reduce_prod": _prod,
    "reduce_sum": lambda x, axes, keep: x.sum(axes, keep),
    "reduce_sum_square": lambda x, axes, keep: x.square().sum(axes, keep),
}


def _reduction(kernel: Kernel) -> Callable[..., Tensor]:
    def op(x: Tensor, axes: list[int] | None = None, keep_dims: bool = False) -> Tensor:
        axes = list(range(x.ndim)) if axes is None else axes
        if not axes:
            # MIL then reduces each element alone, where torch would reduce them all together.
            return kernel(x[None], [0], False)
        return kernel(x, axes, keep_dims)

    return op


def reduce_argmax(
    x: Tensor, axis: int = -1, keep_dims: bool = False, output_dtype: str = "int32"
) -> Tensor:
    return x.argmax(axis, keep_dims)


def reduce_argmin(
    x: Tensor, axis: int = -1, keep_dims: bool = False, output_dtype: str = "int32"
) -> Tensor:
    return x.argmin(axis, keep_dims)


def cumsum(x: Tensor, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Tensor:
    if reverse:
        return cumsum(x.flip(axis), axis, exclusive).flip(axis)
    if exclusive and x.shape[axis]:
        zeros = torch.zeros_like(x.narrow(axis, 0, 1))
        x = torch.cat([zeros, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    return x.cumsum(axis, dtype=x.dtype)


KERNEL_OPS = {name: _reduction(kernel) for name, kernel in _KERNELS.items()}
