"""The values that each element of a matrix may take, once its scales or tables are chosen."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from quantlab.fitting.methods.interface import Format
from quantlab.fitting.methods.scales import search_scales
from quantlab.fitting.statistics.matrices import decoded_matrix
from quantlab.weights.schemes.affine import Affine, AffineCodes
from quantlab.weights.schemes.kmeans import fit_tables, nearest_codes
from quantlab.weights.schemes.palette import Palette, PaletteCodes

Snap = Callable[[int, Tensor], Tensor]
"""From the number of a column and values for it, [problems, 1, rows], to the nearest allowed."""


class AffineGrid:
    """`scale` and `zero` are [rows, blocks], and hold values that can be stored."""

    def __init__(self, scheme: Affine, form: Format, weight: Tensor, importance: Tensor) -> None:
        self._scheme, self._form, self._width = scheme, form, weight.shape[1] // form.groups
        half = form.dtype == np.float16
        self.scale, self.zero = search_scales(
            weight, importance, scheme, form.groups, half, form.negative_scales
        )

    def snapper(self, rows: Tensor, columns: Tensor) -> Snap:
        """For `rows`, [problems, 1, rows], and `columns`, [problems, n, 1], in that order."""
        lowest, highest = self._scheme.code_range
        scales = self.scale[rows, columns // self._width].split(1, dim=1)
        if self._scheme.signed:
            return lambda i, x: (x / scales[i]).round_().clamp_(lowest, highest).mul_(scales[i])
        zeros = self.zero[rows, columns // self._width].split(1, dim=1)

        def snap(i: int, x: Tensor) -> Tensor:
            codes = (x / scales[i]).add_(zeros[i]).round_().clamp_(lowest, highest)
            return codes.sub_(zeros[i]).mul_(scales[i])

        return snap

    def encode(self, values: Tensor) -> AffineCodes:
        scheme, dtype = self._scheme, self._form.dtype
        codes = values.unflatten(1, (-1, self._width)) / self.scale[..., None]
        codes.add_(self.zero[..., None]).round_().clamp_(*scheme.code_range)
        return AffineCodes(
            codes.flatten(1).to(torch.int8 if scheme.signed else torch.uint8).cpu().numpy(),
            self.scale.cpu().numpy().astype(dtype),
            self.zero.cpu().numpy().astype(dtype if scheme.float_offset else scheme.dtype.numpy),
        ).kept_finite()

    def rounded(self, values: Tensor) -> Tensor:
        return decoded_matrix(self.encode(values), values.device)


class PaletteGrid:
    """`tables` is [tables, entries], sorted, and holds values that can be stored."""

    def __init__(self, scheme: Palette, form: Format, weight: Tensor, importance: Tensor) -> None:
        self._dtype, self._group = form.dtype, len(weight) // form.groups
        values, limit = weight.contiguous().cpu().numpy(), np.finfo(form.dtype).max
        tables = fit_tables(values, form.groups, scheme.entries, importance.cpu().numpy())
        self.tables = torch.from_numpy(tables.clip(-limit, limit).astype(form.dtype)).to(weight)

    def snapper(self, rows: Tensor, columns: Tensor) -> Snap:
        tables = self.tables[rows[:, 0] // self._group]
        edges = tables[..., 1:] / 2 + tables[..., :-1] / 2
        return lambda _, x: tables.gather(2, torch.searchsorted(edges, x.mT.contiguous())).mT

    def encode(self, values: Tensor) -> PaletteCodes:
        tables = self.tables.cpu().numpy().astype(self._dtype)
        return PaletteCodes(nearest_codes(values.contiguous().cpu().numpy(), tables), tables)

    def rounded(self, values: Tensor) -> Tensor:
        return decoded_matrix(self.encode(values), values.device)


Grid = AffineGrid | PaletteGrid


def fit_grid(form: Format, weight: Tensor, importance: Tensor) -> Grid:
    """The grid with about the least squared error, each element counting by `importance`."""
    if isinstance(form.scheme, Affine):
        return AffineGrid(form.scheme, form, weight, importance.expand_as(weight))
    return PaletteGrid(form.scheme, form, weight, importance)
