"""Normalization."""

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlab.runtime.ops.arguments import along, positive_axis


def layer_norm(
    x: Tensor,
    axes: list[int] | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    normalized = sorted(range(x.ndim) if axes is None else (positive_axis(a, x.ndim) for a in axes))
    shape = [x.shape[axis] for axis in normalized]
    gamma, beta = (None if t is None else t.reshape(shape) for t in (gamma, beta))
    last = list(range(x.ndim - len(shape), x.ndim))
    if normalized == last:
        return F.layer_norm(x, shape, gamma, beta, epsilon)
    moved = F.layer_norm(x.movedim(normalized, last), shape, gamma, beta, epsilon)
    return moved.movedim(last, normalized)


def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    # F.batch_norm has no gradient for the mean and variance.
    scale = torch.rsqrt(variance + epsilon)
    return _per_channel(x - along(mean, 1, x.ndim), scale if gamma is None else scale * gamma, beta)


def instance_norm(
    x: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None, epsilon: float = 1e-5
) -> Tensor:
    # F.instance_norm refuses an input with a single position.
    return _per_channel(F.layer_norm(x, x.shape[2:], eps=epsilon), gamma, beta)


def l2_norm(x: Tensor, epsilon: float = 1e-6) -> Tensor:
    return x * torch.rsqrt(x.square().sum((-3, -2, -1), keepdim=True) + epsilon)


def local_response_norm(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    return F.local_response_norm(x, size, alpha, beta, k)


def _per_channel(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    x = x if scale is None else x * along(scale, 1, x.ndim)
    return x if shift is None else x + along(shift, 1, x.ndim)
