"""The factors of a damped Hessian, H = U D U^T with U unit upper triangular."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantlab.fitting.statistics.statistics import Statistics
from quantlab.runtime.accelerators import add_product, at_once, in_float64

_BLOCK = 384


@dataclass(frozen=True)
class Factors:
    """`order` and `D` are [problems, n]. `Ut` is U^T without its diagonal, and only it has its
    columns in `order`, which puts the largest inputs first. `diagonal` is the damped Hessian's.
    It and `D` are divided by `mean`, so that its mean is 1."""

    order: Tensor
    Ut: Tensor
    D: Tensor
    diagonal: Tensor
    mean: Tensor


def factor(statistics: Statistics) -> Factors:
    """float32 is twice as fast, and about as exact as the sums were. If rounding leaves it with no
    factors, as under hardly any damping, the work is done again in float64."""
    H, diagonal = statistics.hessian, statistics.damped_diagonal()
    order = diagonal.argsort(dim=1, descending=True, stable=True)
    # Factoring the reversed matrix gives an upper factor.
    reverse, mean = order.flip(1), diagonal.mean(dim=1, keepdim=True)
    sizes = diagonal.gather(1, reverse).sqrt()
    try:
        L = _cholesky(_unit_diagonal(H, reverse, sizes))
    except torch.linalg.LinAlgError:
        exact = in_float64(H)
        L = _cholesky(_unit_diagonal(exact, reverse.to(exact.device), in_float64(sizes)))
        L = L.float().to(H.device)
    roots = L.diagonal(dim1=1, dim2=2) * sizes
    L.tril_(-1).mul_(sizes[:, :, None]).div_(roots[:, None, :])
    D = torch.empty_like(roots).scatter_(1, reverse, (roots / mean.sqrt()).square())
    return Factors(order, L.flip(1, 2).mT, D, diagonal / mean, mean)


def whitened(rows: Tensor, factors: Factors, back: bool = False) -> Tensor:
    """`rows` S, or with `back`, `rows` S^T, where S S^T is the inverse of the damped Hessian."""
    order, Ut = factors.order[:, None].expand_as(rows), factors.Ut
    scales = (factors.D * factors.mean).gather(1, factors.order).rsqrt()[:, None]
    X, n = rows * scales if back else rows.gather(2, order), rows.shape[2]
    step = max(_BLOCK, at_once(0, X.device) // n)
    for start in range(0, n, step)[:: 1 if back else -1]:
        own = slice(start, start + step)
        known, T = (slice(start), Ut.mT) if back else (slice(own.stop, n), Ut)
        if X[..., known].numel():
            add_product(X[..., own], X[..., known], T[:, known, own], -1)
        X[..., own] = torch.linalg.solve_triangular(
            T[:, own, own], X[..., own], upper=back, left=False, unitriangular=True
        )
    return torch.empty_like(X).scatter_(2, order, X) if back else X.mul_(scales)


def _unit_diagonal(H: Tensor, order: Tensor, sizes: Tensor) -> Tensor:
    """The damped Hessian in this order, and scaled on both sides."""
    scaled = H.gather(1, order[:, :, None].expand_as(H))
    for rows in scaled.split(_BLOCK, dim=1):
        rows.copy_(rows.gather(2, order[:, None].expand_as(rows)))
    scaled.div_(sizes[:, :, None]).div_(sizes[:, None, :]).diagonal(dim1=1, dim2=2).fill_(1)
    return scaled


def _cholesky(H: Tensor) -> Tensor:
    """Overwrite the lower triangle with its factor. The library's routine makes two copies, and
    is slower than its matrix product."""
    step = max(_BLOCK, at_once(0, H.device) // H.shape[1])
    for start in range(0, H.shape[1], step):
        own, below = slice(start, start + step), slice(start + step, None)
        if start:
            add_product(H[:, start:, own], H[:, start:, :start], H[:, own, :start].mT, -1)
        H[:, own, own] = corner = torch.linalg.cholesky(H[:, own, own])
        if own.stop < H.shape[1]:
            rest = H[:, below, own]
            rest.copy_(torch.linalg.solve_triangular(corner.mT, rest, upper=True, left=False))
    return H
