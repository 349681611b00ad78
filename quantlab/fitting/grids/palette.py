"""The grid of the palette schemes."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from quantlab.fitting.grids import Grid, ParameterKind, Snap, row_chunks
from quantlab.fitting.methods.interface import Format
from quantlab.weights.schemes.kmeans import fit_tables, nearest_codes
from quantlab.weights.schemes.palette import PaletteCodes

_MOST_COMPARED = 64


class PaletteGrid(Grid):
    """`tables` is [tables, entries], sorted, and holds values that can be stored."""

    tunable: ClassVar = {"table": "tables"}

    def __init__(self, form: Format, weight: Tensor, importance: Tensor) -> None:
        self._dtype, self._group = form.dtype, len(weight) // form.groups
        self.refits = form.scheme.bits < 6
        values, limit = weight.contiguous().cpu().numpy(), np.finfo(form.dtype).max
        tables = fit_tables(values, form.groups, 2**form.scheme.bits, importance.cpu().numpy())
        self.tables = torch.from_numpy(tables.clip(-limit, limit).astype(form.dtype)).to(weight)

    def snapper(self, rows: Tensor, columns: Tensor) -> Snap:
        tables = self.tables[rows[:, 0] // self._group]
        edges = tables[..., 1:] / 2 + tables[..., :-1] / 2
        if not tables.is_cpu or tables.shape[2] > _MOST_COMPARED:
            return lambda _, x: tables.gather(2, torch.searchsorted(edges, x.mT.contiguous())).mT
        # A binary search mispredicts its branches. It is faster to count the edges below a value.
        edges, entries = edges.mT.contiguous(), tables.mT.contiguous()
        is_below, ones = torch.empty_like(edges), torch.ones_like(edges[:, None, :, 0])

        def snap(_: int, x: Tensor) -> Tensor:
            return entries.gather(1, ones.bmm(torch.lt(edges, x, out=is_below)).long())

        return snap

    def encode(self, values: Tensor) -> PaletteCodes:
        tables = self.tables.cpu().numpy().astype(self._dtype)
        return PaletteCodes(nearest_codes(values.contiguous().cpu().numpy(), tables), tables)

    def keep_better(self, old: Self, old_values: Tensor, values: Tensor, cost: Tensor) -> Tensor:
        before, after = (
            (grid.rounded(own) - own).square_().mul_(cost).view(len(grid.tables), -1).sum(1, True)
            for grid, own in ((old, old_values), (self, values))
        )
        self.tables = torch.where(before < after, old.tables, self.tables)
        return torch.where((before < after).repeat_interleave(self._group, 0), old_values, values)

    @staticmethod
    def differentiable(
        start: Any, codes: Tensor, parameters: Mapping[ParameterKind, Tensor], dtype: torch.dtype
    ) -> Tensor:
        tables = parameters["table"]
        return LookedUp.apply(tables.repeat_interleave(len(codes) // len(tables), 0), codes, dtype)


class LookedUp(torch.autograd.Function):
    """Each row of codes looked up in its own row of `tables`."""

    @staticmethod
    def forward(context: Any, tables: Tensor, codes: Tensor, dtype: Any) -> Tensor:
        context.codes, context.shape = codes, tables.shape
        out = torch.empty_like(codes, dtype=dtype)
        for part, values, entries in row_chunks(codes, out, tables.to(dtype)):
            torch.gather(entries, 1, part.long(), out=values)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        sums = gradient.new_zeros(context.shape, dtype=torch.float32)
        for part, own, total in row_chunks(context.codes, gradient, sums):
            total.scatter_add_(1, part.long(), own.float())
        return sums, None, None
