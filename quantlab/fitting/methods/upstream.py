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

from quantlab.fitting.methods.interface import Layer
from quantlab.fitting.statistics.statistics import Statistics

_BAND_ENDS = (1 / 64, 1 / 16, 1 / 4, 1 / 2, 1)
"""As shares of the eigenvalues, from the largest."""

_ITERATIONS = 16


def correct(layer: Layer) -> Layer:
    statistics, W = layer.statistics, layer.weight
    if statistics is None or statistics.drift is None or layer.format.exact(W) is not None:
        return layer
    rows, columns = statistics.problems(*W.shape)
    r, c = rows[:, :, None], columns[:, None, :]
    C = W[r, c] @ statistics.drift.inputs
    if statistics.drift.residual is not None:
        C += statistics.drift.residual
    whitening = statistics.derived(_whitening)
    even, odd = C @ whitening
    weights = 1 if layer.row_weights is None else layer.row_weights[r]
    total = even + odd
    agreed, energy = ((a * b * weights).sum(dim=1) for a, b in ((even, 4 * odd), (total, total)))
    n, start = total.shape[2], 0
    for stop in (round(share * n) for share in _BAND_ENDS):
        trust = agreed[:, start:stop].sum(1) / energy[:, start:stop].sum(1)
        total[:, :, start:stop] *= trust.nan_to_num(0.0).clamp(0, 1)[:, None, None]
        start = stop
    change, corrected = total @ whitening.mT, W.clone()
    if (pruned := layer.format.pruned(W)) is not None:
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
    values, vectors = torch.linalg.eigh((H * sizes * sizes.mT).float())
    inverse_roots = values.clamp(min=1e-6 * values.max().item()).rsqrt()[:, None, :]
    return (sizes.float() * vectors * inverse_roots).flip(2).to(statistics.hessian.device)
