"""The grid of the schemes with one table for a whole weight."""

from collections.abc import Mapping
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from quantlab.fitting.grids import Grid, ParameterKind, Snap
from quantlab.fitting.grids.palette import LookedUp
from quantlab.fitting.methods.interface import Format
from quantlab.weights.schemes.one_table import OneTable, OneTableCodes
from quantlab.weights.schemes.vector_kmeans import LEAST_SHARE


class OneTableGrid(Grid):
    """The rows of a pair share their codes, so the row whose errors cost more gets the say."""

    tunable: ClassVar = {"table": "tables", "scale": "scale"}

    def __init__(self, form: Format, weight: Tensor, importance: Tensor) -> None:
        self._scheme, self.refits = cast(OneTable, form.scheme), form.scheme.bits < 6
        arrays = weight.contiguous().cpu().numpy(), form.dtype, importance.cpu().numpy()
        self._stored = tables, scale = self._scheme.fit(*arrays)
        self._tables = torch.from_numpy(tables).to(weight)
        self._scale = torch.from_numpy(scale).to(weight).prod(dim=1)
        costs = importance.expand_as(weight).mean(dim=1) * self._scale.square()
        costs = costs.view(-1, self._scheme.width)
        shares = (costs / costs.amax(dim=1, keepdim=True)).nan_to_num(1.0)
        self._shares = shares.clamp(min=LEAST_SHARE).flatten()

    def snapper(self, rows: Tensor, columns: Tensor) -> Snap:
        tables, scale = self._tables, self._scale[rows]
        inverse = 1 / scale.masked_fill(scale == 0, 1)
        if len(tables) == 1:
            table, edges = tables[0], tables[0, 1:] / 2 + tables[0, :-1] / 2
            return lambda _, x: table[torch.bucketize(x * inverse, edges)].mul_(scale)
        # The scores are those of `vector_kmeans.nearest_vectors`.
        shares = self._shares[rows].view(-1, 2)
        own, factors = shares.repeat(1, 2), shares * inverse.view(-1, 2)
        theirs, entries = torch.cat([-2 * tables, tables.square()]), tables.T.contiguous()
        weighted, scores = own[:, :2], own.new_empty(len(own), len(entries))

        def snap(_: int, x: Tensor) -> Tensor:
            torch.mul(x.reshape(-1, 2), factors, out=weighted)
            codes = _least(torch.mm(own, theirs, out=scores))
            return entries.index_select(0, codes).view_as(x).mul_(scale)

        return snap

    def encode(self, values: Tensor) -> OneTableCodes:
        matrix = values.contiguous().cpu().numpy()
        return self._scheme.nearest(matrix, *self._stored, self._shares.cpu().numpy())

    @staticmethod
    def differentiable(
        start: Any, codes: Tensor, parameters: Mapping[ParameterKind, Tensor], dtype: torch.dtype
    ) -> Tensor:
        tables, scale = parameters["table"], parameters["scale"]
        own = tables.repeat(len(codes), 1)
        own = own * scale if scale.numel() else own
        return LookedUp.apply(own, codes.repeat_interleave(len(tables), 0), dtype)


def _least(scores: Tensor) -> Tensor:
    """On a CPU, NumPy's `argmin` is several times as fast as torch's."""
    return torch.from_numpy(scores.numpy().argmin(1)) if scores.is_cpu else scores.argmin(1)
