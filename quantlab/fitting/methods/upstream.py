"""Correcting upstream error, as in Qronos (Zhang et al. 2025, arXiv:2505.11695), GPTAQ (Li et al.
2025, arXiv:2504.02692) and QEP (Arai and Ichikawa 2025, arXiv:2504.09629).

A layer should give the float model's output from the quantized model's input x'. With H the sum
of x' x'^T and C that of (W x - W x') x'^T, the best matrix is W + C H^-1, and rounding that
under H solves the whole problem. Where the output is added to a residual stream, C also holds
the stream's own error.

Most of that error cannot be predicted from x', and a plain least-squares fit would add its noise
to every layer. So C is taken on two halves of the samples, and shrunk to the share on which the
halves agree. That share is highest along H's strongest directions, so it is found separately for
two bands of those and for the rest. Finding all the directions would take longer than GPTQ.

A pruned weight gets the best correction that leaves its zeros alone, by conjugate gradients.
"""

import torch
from torch import Tensor

from quantlab.fitting.methods.interface import LARGEST_PART, Layer
from quantlab.fitting.statistics.factors import factor, whitened
from quantlab.fitting.statistics.statistics import Drift, Statistics
from quantlab.runtime.accelerators import in_float64

_STRONGEST_SHARE, _FIRST_BAND_SHARE = 16, 4
"""One direction in 16 is strong, and a quarter of those form the first band."""

_ROWS_COMPARED = 512
_POWER_STEPS = 2
_ITERATIONS = 16


def correct(layer: Layer) -> Layer:
    statistics, W = layer.statistics, layer.weight
    if statistics is None or statistics.drift is None or layer.format.exact(W) is not None:
        return layer
    rows, columns = statistics.problems(*W.shape)
    drift, c = statistics.drift, columns[:, None, :]
    factors, strongest = statistics.derived(factor), statistics.derived(_strongest)
    trust, rest = _trust(layer, statistics, drift)

    def solved(C: Tensor) -> Tensor:
        whole = whitened(whitened(C, factors), factors, back=True).mul_(rest)
        return whole.add_((C @ strongest).mul_(trust - rest) @ strongest.mT)

    inputs = None if drift.inputs is None else drift.inputs.sum(0)
    # Solving is linear, so for a tall weight it is done before the product with it.
    is_solved = drift.residual is None and rows.shape[1] > columns.shape[1]
    if inputs is not None and is_solved:
        inputs = solved(inputs)
    corrected, pruned = W.clone(), layer.format.pruned(W)
    step = max(1, LARGEST_PART // W.shape[1])
    for part in (slice(start, start + step) for start in range(0, rows.shape[1], step)):
        # Indexing by row and column at once is slow, and only several problems need it.
        own = (rows[:, part, None], c) if len(c) > 1 else (None, part)
        change = torch.zeros_like(W[own]) if inputs is None else W[own] @ inputs
        if drift.residual is not None:
            change += drift.residual[:, :, part].sum(0)
        change = change if is_solved else solved(change)
        if pruned is not None:
            change = _nearest_within(change, ~pruned[own], statistics.damped())
        corrected[own] += layer.settings.correction * change
    return layer.with_weight(corrected)


def _trust(layer: Layer, statistics: Statistics, drift: Drift) -> tuple[Tensor, Tensor]:
    """The share of C that the halves agree on: along each strong direction, and along the rest."""
    rows, columns = statistics.problems(*layer.weight.shape)
    some = slice(None, None, max(1, rows.shape[1] // _ROWS_COMPARED))
    r = rows[:, some, None]
    W = layer.weight[r, columns[:, None, :]]
    halves = W.new_zeros(2, *W.shape) if drift.inputs is None else W @ drift.inputs
    if drift.residual is not None:
        halves += drift.residual[:, :, some]
    weights = 1 if layer.row_weights is None else layer.row_weights[r]
    strongest, factors = statistics.derived(_strongest), statistics.derived(factor)
    first = strongest.shape[2] // _FIRST_BAND_SHARE

    def energies(C: Tensor) -> Tensor:
        strong, whole = (X.square_().mul_(weights) for X in (C @ strongest, whitened(C, factors)))
        bands = [part.sum((1, 2)) for part in (strong[..., :first], strong[..., first:], whole)]
        return torch.stack([*bands[:2], bands[2] - bands[0] - bands[1]], dim=1)

    noise, total = energies(halves[0] - halves[1]), energies(halves.sum(0))
    shares = (1 - noise / total).nan_to_num(0.0).clamp(0, 1)[:, None]
    is_first = torch.arange(strongest.shape[2], device=W.device) < first
    return torch.where(is_first, shares[..., :1], shares[..., 1:2]), shares[..., 2:]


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


def _strongest(statistics: Statistics) -> Tensor:
    """Q, with Q^T H Q the identity, whose columns are about the leading eigenvectors of the damped
    Hessian when that is scaled to a unit diagonal. They come from subspace iteration."""
    H, diagonal = statistics.hessian, statistics.damped_diagonal()[:, :, None]
    damping, sizes = diagonal - H.diagonal(dim1=1, dim2=2)[:, :, None], diagonal.rsqrt()

    def times(Y: Tensor) -> Tensor:
        return (H @ (Y := Y * sizes)).addcmul_(damping, Y).mul_(sizes)

    shape = H.shape[1], -(-H.shape[1] // _STRONGEST_SHARE)
    Y = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(H.device)
    for _ in range(_POWER_STEPS):
        Y = torch.linalg.qr(in_float64(times(Y))).Q.float().to(H.device)
    values, turn = torch.linalg.eigh(in_float64(Y.mT @ times(Y)))
    turn = (turn * values.clamp(min=1e-6).rsqrt()[:, None]).flip(2)
    return (Y @ turn.float().to(H.device)).mul_(sizes)
