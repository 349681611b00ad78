"""Correcting upstream error, as in Qronos (Zhang et al. 2025, arXiv:2505.11695), GPTAQ (Li et al.
2025, arXiv:2504.02692) and QEP (Arai and Ichikawa 2025, arXiv:2504.09629).

A layer should give the float model's output from the quantized model's input x'. With H the sum
of x' x'^T and C that of (W x - W x') x'^T, the best matrix is W + C H^-1, and rounding that
under H solves the whole problem. Where the output is added to a residual stream, C also holds
the stream's own error.

Most of that error cannot be predicted from x', and a plain least-squares fit would add its noise
to every layer. So C is taken on two halves of the samples, and in each band of H's spectrum it is
shrunk to the share on which the halves agree.

A pruned weight gets the best correction that leaves its zeros alone, by conjugate gradients.
"""

import torch
from torch import Tensor

from quantlab.fitting.methods.interface import LARGEST_PART, Layer
from quantlab.fitting.statistics.statistics import Statistics

_BAND_ENDS = (1 / 64, 1 / 16, 1 / 4, 1 / 2, 1)
"""As shares of the eigenvalues, from the largest."""

_ITERATIONS = 16


def correct(layer: Layer) -> Layer:
    statistics, W = layer.statistics, layer.weight
    if statistics is None or statistics.drift is None or layer.format.exact(W) is not None:
        return layer
    rows, columns = statistics.problems(*W.shape)
    drift, whitening, c = statistics.drift, statistics.derived(_whitening), columns[:, None, :]
    step = max(1, LARGEST_PART // W.shape[1])
    parts = [slice(start, start + step) for start in range(0, rows.shape[1], step)]
    totals, agreed, energy = [], W.new_zeros(columns.shape), W.new_zeros(columns.shape)
    for part in parts:
        r = rows[:, part, None]
        C = W[r, c] @ drift.inputs
        if drift.residual is not None:
            C += drift.residual[:, :, part]
        even, odd = C = C @ whitening
        weights = 1 if layer.row_weights is None else layer.row_weights[r]
        totals.append(total := even + odd)
        agreed += (even * (4 * odd) * weights).sum(dim=1)
        energy += (total * total * weights).sum(dim=1)
    n, start, trust = columns.shape[1], 0, torch.empty_like(agreed)
    for stop in (round(share * n) for share in _BAND_ENDS):
        band = agreed[:, start:stop].sum(1) / energy[:, start:stop].sum(1)
        trust[:, start:stop], start = band.nan_to_num(0.0).clamp(0, 1)[:, None], stop
    corrected, pruned = W.clone(), layer.format.pruned(W)
    for part in parts:
        r, change = rows[:, part, None], totals.pop(0).mul_(trust[:, None]) @ whitening.mT
        if pruned is not None:
            change = _nearest_within(change, ~pruned[r, c], statistics.damped())
        corrected[r, c] += change
    return layer.with_weight(corrected)


def _nearest_within(wanted: Tensor, free: Tensor, H: Tensor) -> Tensor:
    """For each row, about the x that is zero outside `free`, with least (x - wanted) H (...)^T."""
    H = (H / H.amax(dim=(1, 2), keepdim=True)).float().to(wanted.device)
    inverse = free / H.diagonal(dim1=1, dim2=2)[:, None, :]
    x, direction, residual = torch.zeros_like(wanted), torch.zeros_like(wanted), wanted @ H
    before = torch.ones_like(wanted[..., :1])
    for _ in range(_ITERATIONS):
        size = (residual.square() * inverse).sum(2, keepdim=True)
        direction = residual * inverse + (size / before).nan_to_num(0, 0, 0) * direction
        moved = direction @ H
        step = (size / (direction * moved).sum(2, keepdim=True)).nan_to_num(0, 0, 0)
        x, residual, before = x + step * direction, residual - step * moved, size
    return x


def _whitening(statistics: Statistics) -> Tensor:
    """S with S S^T the inverse of the damped Hessian, and the strongest direction first."""
    H = statistics.damped()
    # With a unit diagonal, the damped matrix is well enough conditioned for float32.
    sizes = H.diagonal(dim1=1, dim2=2).rsqrt()[:, :, None]
    H = H.mul_(sizes).mul_(sizes.mT).float()
    values, H = torch.linalg.eigh(H)
    inverse_roots = values.clamp(min=1e-6 * values.max().item()).rsqrt()[:, None, :]
    return H.mul_(sizes.float()).mul_(inverse_roots).flip(2).to(statistics.hessian.device)
