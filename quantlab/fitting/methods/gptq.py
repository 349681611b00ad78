"""GPTQ (Frantar et al. 2022, arXiv:2210.17323) with activation order and static groups.

Scales or tables are chosen first. Then columns are rounded one at a time, those with the largest
inputs first, each making up for the errors of the ones before it.

The paper pushes each error forward through the Cholesky factor of the inverse Hessian. This
uses the equivalent form of QuIP (Chee et al. 2023, arXiv:2307.13304), which needs no inverse:
with H = U D U^T and U unit upper triangular, Q[i] = round(T[i]) for the target
T[i] = W[i] + sum_{j<i} U[j, i] (W[j] - Q[j]), and the loss is sum_i D[i] (T[i] - Q[i])^2.

That loss is k-means' own, with T for the values and D for their weights. So a palette alternates:
codes for the tables, tables for the targets, and codes again.

Where the loss ties rows together through a matrix G, it is tr(G E H E^T) for the error E, as in
YAQA (Tseng et al. 2025, arXiv:2505.22988). Rows are then rounded in a few blocks, each of which
makes up for the errors of the blocks before it.

A pruned value is rounded to zero whatever its target, and the later columns make up for that too,
as in SparseGPT (Frantar and Alistarh 2023, arXiv:2301.00774).
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from quantlab.fitting.grids import Grid, fit_grid
from quantlab.fitting.methods.interface import Layer
from quantlab.fitting.statistics.statistics import Statistics
from quantlab.runtime.accelerators import at_once, in_float64

_PANEL = 64
"""Columns rounded between two matrix products that update all the later ones."""

_ROWS_AT_ONCE = 4096
_ROW_BLOCKS = 6
_NEGLIGIBLE_ENERGY = 1e-3


@dataclass(frozen=True)
class Factors:
    """`order` and `D` are [problems, n], and `Ut` is U^T; only `Ut` has its columns in `order`.
    `diagonal` is the damped Hessian's. It and `D` are scaled so that its mean is 1."""

    order: Tensor
    Ut: Tensor
    D: Tensor
    diagonal: Tensor


def factor(statistics: Statistics) -> Factors:
    H, device = statistics.damped(), statistics.hessian.device
    diagonal = H.diagonal(dim1=1, dim2=2).clone()
    order = diagonal.argsort(dim=1, descending=True, stable=True)
    # Factoring the reversed matrix gives an upper factor. Each result replaces the last, so that
    # only two matrices in float64 are ever held.
    reverse, problem = order.flip(1), torch.arange(len(H), device=H.device)[:, None, None]
    H = H[problem, reverse[:, :, None], reverse[:, None, :]]
    H = torch.linalg.cholesky(H)
    roots, mean = H.diagonal(dim1=1, dim2=2).clone(), diagonal.mean(dim=1, keepdim=True)
    H = H.div_(roots[:, None, :]).float()
    Ut = H.flip(1, 2).mT.contiguous()
    D = torch.empty_like(roots).scatter_(1, reverse, roots.square())
    floats = (tensor.float().to(device) for tensor in (Ut, D / mean, diagonal / mean))
    return Factors(order.to(device), *floats)


def gptq(layer: Layer) -> Layer:
    if layer.statistics is None or len(parts := layer.parts()) == 1:
        return _encoded(layer)
    codes = [_encoded(part).encoded() for part in parts]
    arrays = {name: np.concatenate([vars(own)[name] for own in codes]) for name in vars(codes[0])}
    return replace(layer, codes=replace(codes[0], **arrays))


def _encoded(layer: Layer) -> Layer:
    if (exact := layer.format.exact(layer.weight)) is not None:
        return replace(layer, codes=exact)
    if (statistics := layer.statistics) is None:
        return layer
    W, form, factors = layer.weight, layer.format, statistics.derived(factor)
    if form.scheme.uses_tables:
        cost = statistics.spread(factors.D, *W.shape)
        cost = cost if layer.row_weights is None else cost * layer.row_weights[:, None]
    elif layer.row_weights is None:
        cost = statistics.spread(factors.diagonal, *W.shape)
    else:
        # D is right only if the Hessian is the loss's own. Even then a clipped value can be made
        # up for only in part, so scales use the whole diagonal too.
        cost = statistics.spread((factors.D * factors.diagonal).sqrt(), *W.shape)
    grid, pruned = fit_grid(form, W, cost), form.pruned(W)
    rows = torch.arange(len(W), device=W.device)

    def targets_on(grid: Grid) -> Tensor:
        return _round(W, rows, grid, statistics, pruned)[0]

    is_coupled = layer.row_correlation is not None and form.scheme.bits < 8
    if grid.refits:
        first, targets = grid, targets_on(grid)
        grid = fit_grid(form, targets, cost)
        if not is_coupled:
            targets = grid.keep_better(first, targets, targets_on(grid), cost)
            return replace(layer, codes=grid.encode(targets))
    if is_coupled:
        return replace(layer, codes=grid.encode(_targets_by_blocks(layer, grid, cost, pruned)))
    return replace(layer, codes=grid.encode(targets_on(grid)))


def _targets_by_blocks(layer: Layer, grid: Grid, cost: Tensor, pruned: Tensor | None) -> Tensor:
    """With G = R^T R and R lower triangular, a block's error should cancel R^-1 R E of the rest."""
    W, statistics, sizes = layer.weight, layer.statistics, layer.row_weights
    assert statistics is not None and sizes is not None and layer.row_correlation is not None
    energy = W.square().mean(dim=1)
    order = (sizes * energy).argsort(descending=True, stable=True)
    # A row that is all but zero would be swamped by the errors of the others.
    roots = sizes.sqrt() * (energy > _NEGLIGIBLE_ENERGY * energy.quantile(0.75))
    G = layer.row_correlation * roots * roots[:, None]
    G.diagonal().copy_(sizes)
    R = torch.linalg.cholesky(in_float64(G[order][:, order].flip(0, 1))).flip(0, 1).T
    targets, errors, done = torch.empty_like(W), torch.empty_like(W), 0
    for rows in order.chunk(_ROW_BLOCKS):
        block = slice(done, done + len(rows))
        moved = W[rows]
        if done:
            feedback = torch.linalg.solve_triangular(R[block, block], R[block, :done], upper=False)
            moved += feedback.float().to(W.device) @ errors[:done]
            kept = moved if pruned is None else moved.masked_fill(pruned[rows], 0)
            grid.refit_rows(rows, kept, cost[: len(rows)])
        targets[rows], rounded = _round(moved, rows, grid, statistics, pruned)
        errors[block], done = W[rows] - rounded, block.stop
    return targets


def _round(
    W: Tensor, rows: Tensor, grid: Grid, statistics: Statistics, pruned: Tensor | None
) -> tuple[Tensor, Tensor]:
    """T and Q for a matrix that holds these `rows` of the grid, and of `pruned`."""
    factors, (places, columns) = statistics.derived(factor), statistics.problems(*W.shape)
    targets, rounded = torch.empty_like(W), torch.empty_like(W)
    c, Ut = columns.gather(1, factors.order)[:, :, None], factors.Ut
    step = max(_ROWS_AT_ONCE, at_once(0, W.device) // W.shape[1])
    for part in places.split(step, dim=1):
        r = part[:, None, :]
        snap, own = grid.snapper(rows[r], c), W[r, c]
        zeros = None if pruned is None else pruned[rows[r], c].split(1, dim=1)
        T, E = own.clone(), torch.empty_like(own)
        for start in range(0, own.shape[1], _PANEL):
            stop = min(start + _PANEL, own.shape[1])
            # MPS is reported to mishandle products that are empty, or written in place to a view.
            if start:
                T[:, start:stop] = T[:, start:stop].baddbmm(Ut[:, start:stop, :start], E[:, :start])
            # The panel's errors start at zero, so that each column can take the whole panel.
            errors = E[:, start:stop].zero_()
            panel = (t[:, start:stop].split(1, dim=1) for t in (T, own, E, Ut[:, :, start:stop]))
            for i, (t, w, e, u) in enumerate(zip(*panel, strict=True), start):
                t.copy_(t.baddbmm(u, errors))
                torch.sub(w, snap(i, t if zeros is None else t.masked_fill_(zeros[i], 0)), out=e)
        targets[r, c], rounded[r, c] = T, own - E
    return targets, rounded
