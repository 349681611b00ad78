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

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from quantlab.fitting.grids import Grid, Snap, fit_grid
from quantlab.fitting.methods.interface import Layer
from quantlab.fitting.statistics.factors import factor
from quantlab.fitting.statistics.statistics import Statistics
from quantlab.runtime.accelerators import add_product, at_once

_PANEL = 12
"""The most columns that are rounded between two matrix products."""

_ROWS_AT_ONCE = 4096
_ROW_BLOCKS = 6
_NEGLIGIBLE_ENERGY = 1e-3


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
    if statistics.problems(*W.shape)[0].shape[1] % form.scheme.width:
        # Rows that share codes have different inputs, as in a depthwise convolution.
        return replace(layer, codes=grid.encode(W))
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
    energy, width = W.square().mean(dim=1), layer.format.scheme.width
    units = (sizes * energy).view(-1, width).sum(dim=1).argsort(descending=True, stable=True)
    units = units[:, None] * width + torch.arange(width, device=W.device)
    order = units.flatten()
    # A row that is all but zero would be swamped by the errors of the others.
    roots = sizes.sqrt() * (energy > _NEGLIGIBLE_ENERGY * energy.quantile(0.75))
    back = order.flip(0)
    G = layer.row_correlation.index_select(0, back).index_select(1, back)
    G.mul_(roots[back]).mul_(roots[back, None]).diagonal().copy_(sizes[back])
    # The correlation is drawn towards the identity, so float32 is enough.
    R = torch.linalg.cholesky(G).flip(0, 1).T
    targets, errors, done = torch.empty_like(W), torch.empty_like(W), 0
    for rows in (own.flatten() for own in units.chunk(_ROW_BLOCKS)):
        block = slice(done, done + len(rows))
        moved = W[rows]
        if done:
            feedback = torch.linalg.solve_triangular(R[block, block], R[block, :done], upper=False)
            moved += feedback @ errors[:done]
            kept = moved if pruned is None else moved.masked_fill(pruned[rows], 0)
            grid.refit_rows(rows, kept, cost[: len(rows)])
        targets[rows], own = _round(moved, rows, grid, statistics, pruned)
        errors[block], done = own.add_(W[rows]).sub_(moved), block.stop
    return targets


def _round(
    W: Tensor, rows: Tensor, grid: Grid, statistics: Statistics, pruned: Tensor | None
) -> tuple[Tensor, Tensor]:
    """T and W - Q for a matrix that holds these `rows` of the grid, and of `pruned`."""
    factors, (places, columns) = statistics.derived(factor), statistics.problems(*W.shape)
    targets, errors = torch.empty_like(W), torch.empty_like(W)
    c = columns.gather(1, factors.order)[:, :, None]
    step, start = _ROWS_AT_ONCE * max(1, at_once(0, W.device) // W.shape[1] // _ROWS_AT_ONCE), 0
    for part in places.split(step, dim=1):
        r, run = part[:, None, :], slice(start, start := start + part.shape[1])
        # Indexing by row and column at once is slow, and only several problems need it.
        own = W[r, c] if len(c) > 1 else W[run].T.contiguous()[c[..., 0]]
        zeros = None if pruned is None else pruned[rows[r], c]
        T, E = own.clone(), own
        _round_columns(T, E, factors.Ut, 0, T.shape[1], grid.snapper(rows[r], c), zeros)
        if len(c) > 1:
            targets[r, c], errors[r, c] = T, E
        else:
            back = c.flatten().argsort()
            targets[run], errors[run] = T[0, back].T, E[0, back].T
    return targets, errors


def _round_columns(
    T: Tensor, E: Tensor, Ut: Tensor, start: int, stop: int, snap: Snap, zeros: Tensor | None
) -> None:
    """Turn the values in T into targets, and those in E into errors. Both are [problems, columns,
    rows]. Halving the columns leaves nearly all the work to a few large matrix products."""
    if stop - start > _PANEL:
        middle = (start + stop) // 2
        _round_columns(T, E, Ut, start, middle, snap, zeros)
        add_product(T[:, middle:stop], Ut[:, middle:stop, start:middle], E[:, start:middle])
        _round_columns(T, E, Ut, middle, stop, snap, zeros)
        return
    panel, own = T[:, start:stop], slice(start, stop)
    shares = Ut[:, own, own, None].unbind(2)
    columns = zip(panel[:, :, None].unbind(1), E[:, own, None].unbind(1), shares, strict=True)
    for i, (t, e, u) in enumerate(columns, start):
        e.sub_(snap(i, t if zeros is None else t.masked_fill_(zeros[:, i, None], 0)))
        panel.addcmul_(u, e)
