"""Channel scaling, after AWQ (Lin et al. 2023, arXiv:2306.00978).

Multiplying a column by s, and its input by 1 / s, gives that column a finer grid and the rest of
its group a coarser one. The division goes into the gain or the weight that writes the input, where
it also changes how alike the rows that share a table are.

For each fold, a few factors of the form (cost / size^2)^p are tried, first from the readers'
columns and then from the writer's rows. Each is judged by really rounding some rows of the weights
involved, and counting each error by its effect on the loss. No scaling is always one of the tries.
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantlab.fitting.grids import fit_grid
from quantlab.fitting.methods.interface import Format, Network, exact_weights
from quantlab.fitting.statistics.factors import factor
from quantlab.fitting.statistics.statistics import Fold
from quantlab.support import progress

MAX_FACTOR = 8.0
"""Activations grow as a factor shrinks, and must stay within fp16's range."""

_POWERS = ((0.25, 0.25), (0.125, 0.25), (0.125, 0.125), (0.0, 0.25), (0.125, 0.5))
"""Of a channel's cost, and of its squared size. The first is best for a uniform grid."""

_ROWS_TRIED = 128
_LEAST_GAIN = 0.02


@dataclass
class Costs:
    """An error e in row i and column j adds rows[i] * columns[j] * e^2 to the loss."""

    rows: Tensor
    columns: Tensor


def scale_channels(network: Network) -> None:
    coarse = {key for key, form in network.formats.items() if form.scheme.bits < 8}
    folds = [f for f in network.folds() if not coarse.isdisjoint([*f.readers, *f.writers])]
    exact = exact_weights(network)
    folds = [fold for fold in folds if exact.isdisjoint([*fold.readers, *fold.writers])]
    keys = list(dict.fromkeys(key for fold in folds for key in (*fold.readers, *fold.writers)))
    saved = (network.saved.state or {}).items()
    costs = {keys[i]: Costs(*(t.to(network.device, copy=True) for t in own)) for i, own in saved}
    for key, layer in network.layers(keys, set(costs)):
        rows = None if layer.gradients is None else layer.gradients.rows
        if layer.statistics is not None and rows is not None and rows.any():
            # Under GPTQ, an error costs only what the columns after it cannot make up for.
            columns = layer.statistics.derived(factor).D[0] / layer.weight.shape[1]
            costs[key] = Costs(rows + 0.1 * rows.mean(), columns)
        network.saved.offer(lambda: {keys.index(k): (c.rows, c.columns) for k, c in costs.items()})
    for fold in progress.track(folds, "Scaling channels"):
        if all(key in costs for key in (*fold.readers, *fold.writers)):
            factors = FoldSearch(network, fold, costs).best()
            network.rescale(fold, factors)
            for key, channels in fold.readers.items():
                costs[key].columns /= factors[channels] ** 2
            for key, channels in fold.writers.items():
                costs[key].rows *= factors[channels] ** 2


class FoldSearch:
    def __init__(self, network: Network, fold: Fold, costs: Mapping[Hashable, Costs]) -> None:
        self._fold, self._costs, self._formats = fold, costs, network.formats
        # A scale per row absorbs any factor on that row, so only a table's rows can gain.
        schemes = {key: self._formats[key].scheme for key in fold.writers}
        self._writers = [key for key, own in schemes.items() if own.uses_tables and not own.scaled]
        self._weights = {key: network.weight(key) for key in (*fold.readers, *self._writers)}
        self._ones = torch.ones(len(fold.pinned), device=network.device)

    def best(self) -> Tensor:
        plain = self.loss(self._ones)
        best, least = self._ones, plain
        for tries in (self._for_readers, self._for_writers):
            for factors in [self._usable(best * step) for step in tries()]:
                if (loss := self.loss(factors)) < least:
                    best, least = factors, loss
        return best if least < (1 - _LEAST_GAIN) * plain else self._ones

    def _for_readers(self) -> Iterator[Tensor]:
        cost, size = torch.zeros_like(self._ones), torch.zeros_like(self._ones)
        for key, channels in self._fold.readers.items():
            own, channels = self._costs[key], channels.to(cost.device)
            squares = own.rows @ self._weights[key].square()
            cost.index_add_(0, channels, own.columns * squares.sum())
            size.index_add_(0, channels, squares * own.columns.sum())
        return (_floored(cost) ** p / _floored(size) ** q for p, q in _POWERS)

    def _for_writers(self) -> Iterator[Tensor]:
        for key in self._writers:
            own = self._costs[key]
            size = self._weights[key].square() @ own.columns
            yield from (_floored(size) ** q / _floored(own.rows) ** p for p, q in _POWERS)

    def _usable(self, factors: Tensor) -> Tensor:
        free = ~self._fold.pinned.to(factors.device)
        centred = factors / factors[free].log().mean().exp()
        return torch.where(free, centred.clamp(1 / MAX_FACTOR, MAX_FACTOR), 1.0)

    def loss(self, factors: Tensor) -> float:
        """What rounding the fold's weights would cost under these factors."""
        total = 0.0
        for key, weight in self._weights.items():
            form, rows = _some_rows(self._formats[key], len(weight))
            own = self._costs[key]
            if key in self._fold.readers:
                scale = factors[self._fold.readers[key]][None]
            else:
                scale = 1 / factors[rows, None]
            scaled, cost = weight[rows] * scale, own.rows[rows, None] * own.columns / scale**2
            if scaled.abs().max() > torch.finfo(torch.float16).max:
                return float("inf")
            rounded = fit_grid(form, scaled, cost / cost.mean()).rounded(scaled)
            error = (rounded - scaled).square_().mul_(cost).sum()
            total += error.item() * len(weight) / len(rows)
        return total


def _floored(values: Tensor) -> Tensor:
    """Relative to their mean, and never so small that a dead channel takes an extreme factor."""
    return (values / values.mean()).nan_to_num(1.0).clamp(min=1e-3)


def _some_rows(form: Format, count: int) -> tuple[Format, Tensor]:
    """Evenly spaced rows, with whole tables where there are several."""
    is_grouped = form.scheme.uses_tables and form.groups > 1
    runs = torch.arange(count).view(form.groups if is_grouped else count // form.scheme.width, -1)
    chosen = runs[:: max(1, count // _ROWS_TRIED)]
    return replace(form, groups=len(chosen)) if is_grouped else form, chosen.flatten()
