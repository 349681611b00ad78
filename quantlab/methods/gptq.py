"""GPTQ (Frantar et al. 2022, arXiv:2210.17323) with activation order and static groups.

Scales are chosen first, from the float weights. Then columns are rounded one at a time, those
with the largest inputs first, each making up for the errors of the ones before it.

The paper pushes each error forward through the Cholesky factor of the inverse Hessian. This
uses the equivalent form of QuIP (Chee et al. 2023, arXiv:2307.13304), which needs no inverse:
with H = U D U^T and U unit upper triangular, Q[i] = round(W[i] + sum_{j<i} U[j, i] (W[j] - Q[j])).
"""

import numpy as np
import torch
from torch import Tensor

from quantlab.calibrate.statistics import Statistics
from quantlab.methods.scales import search_scales
from quantlab.schemes.affine import Affine, AffineCodes

DAMPING = 0.01

_PANEL = 64
"""Columns rounded between two matrix products that update all the later ones."""

_ROWS_AT_ONCE = 4096


class Gptq:
    """Factors a Hessian once, for all the weights and schemes that share it."""

    def __init__(self, statistics: Statistics, *, negative_scales: bool) -> None:
        H = statistics.hessian
        self._statistics = statistics
        self._negative_scales = negative_scales
        diagonal = H.diagonal(dim1=1, dim2=2)
        self._order = diagonal.argsort(dim=1, descending=True, stable=True)
        self._feedback = _feedback(H, self._order)
        # Damping keeps an input that calibration never excited from counting for nothing.
        mean = diagonal.mean(dim=1, keepdim=True)
        self._importance = torch.where(mean > 0, diagonal / mean, 1.0) + DAMPING

    def __call__(self, weight: np.ndarray, scheme: Affine, blocks: int) -> AffineCodes:
        device = self._feedback.device
        W = torch.tensor(weight).to(device, torch.float32)
        rows, columns = self._statistics.problems(*weight.shape)
        importance = torch.zeros(len(rows), W.shape[1], device=device)
        importance.scatter_(1, columns, self._importance)
        if self._statistics.split == "rows":
            importance = importance.repeat_interleave(rows.shape[1], dim=0)
        else:
            importance = importance.sum(dim=0).expand_as(W)
        half = weight.dtype == np.float16
        scale, zero = search_scales(W, importance, scheme, blocks, half, self._negative_scales)

        codes = torch.empty(W.shape, dtype=torch.int16, device=device)
        c = columns.gather(1, self._order)[:, :, None]
        block = c // (W.shape[1] // blocks)
        for part in rows.split(_ROWS_AT_ONCE, dim=1):
            r = part[:, None, :]
            Q = _solve(W[r, c], scale[r, block], zero[r, block], self._feedback, scheme.code_range)
            codes[r, c] = Q.to(codes.dtype)
        return AffineCodes(
            codes.cpu().numpy().astype(scheme.dtype.numpy),
            scale.cpu().numpy().astype(weight.dtype),
            zero.cpu().numpy().astype(scheme.dtype.numpy),
        ).kept_finite()


def _feedback(H: Tensor, order: Tensor) -> Tensor:
    """U^T for the damped Hessians [problems, n, n], with their columns in `order`."""
    # Factoring the reversed matrix gives an upper factor. mps has no float64.
    reverse = order.flip(1).cpu()
    problem = torch.arange(len(H))[:, None, None]
    damped = H.cpu().double()[problem, reverse[:, :, None], reverse[:, None, :]]
    diagonal = damped.diagonal(dim1=1, dim2=2)
    mean = diagonal.mean(dim=1, keepdim=True)
    diagonal += torch.where(mean > 0, DAMPING * mean, 1.0)
    L = torch.linalg.cholesky(damped)
    U = (L / L.diagonal(dim1=1, dim2=2)[:, None, :]).flip(1, 2)
    return U.mT.float().contiguous().to(H.device)


def _solve(W: Tensor, S: Tensor, Z: Tensor, Ut: Tensor, code_range: tuple[int, int]) -> Tensor:
    """Codes for W, with a scale S and zero point Z per element; all are [problems, n, rows]."""
    lowest, highest = code_range
    target, error = W.clone(), torch.empty_like(W)
    n = W.shape[1]
    for start in range(0, n, _PANEL):
        stop = min(start + _PANEL, n)
        target[:, start:stop].baddbmm_(Ut[:, start:stop, :start], error[:, :start])
        panel = (tensor[:, start:stop].split(1, dim=1) for tensor in (target, W, S, Z, error))
        for i, (q, w, s, z, e) in enumerate(zip(*panel, strict=True), start):
            q.baddbmm_(Ut[:, i : i + 1, start:i], error[:, start:i])
            q.div_(s).round_().add_(z).clamp_(lowest, highest)
            torch.addcmul(w, q - z, s, value=-1, out=e)
    return target
