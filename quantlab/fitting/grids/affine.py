"""The grid of the affine schemes."""

from collections.abc import Mapping
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from quantlab.fitting.grids import Grid, ParameterKind, Snap, row_chunks
from quantlab.fitting.grids.scales import search_scales
from quantlab.fitting.methods.interface import Format
from quantlab.weights.schemes.affine import Affine, AffineCodes


class AffineGrid(Grid):
    """`scale` and `zero` are [rows, blocks], and hold values that can be stored."""

    tunable: ClassVar = {"scale": "scale", "offset": "zero_point"}

    def __init__(self, form: Format, weight: Tensor, importance: Tensor) -> None:
        self._scheme = cast(Affine, form.scheme)
        self._form, self._width = form, weight.shape[1] // form.groups
        self.scale, self.zero = self._search(weight, importance)

    def _search(self, weight: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
        form, importance = self._form, importance.expand_as(weight)
        half, negative = form.dtype == np.float16, form.negative_scales
        return search_scales(weight, importance, self._scheme, form.groups, half, negative)

    def refit_rows(self, rows: Tensor, values: Tensor, importance: Tensor) -> None:
        self.scale[rows], self.zero[rows] = self._search(values, importance)

    def snapper(self, rows: Tensor, columns: Tensor) -> Snap:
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

    @staticmethod
    def differentiable(
        start: Any, codes: Tensor, parameters: Mapping[ParameterKind, Tensor], dtype: torch.dtype
    ) -> Tensor:
        scale, zero = parameters["scale"], parameters["offset"]
        shift = -scale * zero if start.zero_point.any() or zero.requires_grad else zero
        return _Scaled.apply(scale, shift, codes.reshape(*scale.shape, -1), dtype).flatten(1)


class _Scaled(torch.autograd.Function):
    """scale * code + shift, for codes of [rows, blocks, width]. Autograd would hold three copies
    of every weight in float32."""

    @staticmethod
    def forward(context: Any, scale: Tensor, shift: Tensor, codes: Tensor, dtype: Any) -> Tensor:
        context.codes, context.is_shifted = codes, bool(shift.requires_grad or shift.any())
        out = torch.empty_like(codes, dtype=dtype)
        for part, values, factor, added in row_chunks(codes, out, scale, shift):
            product = part.float().mul_(factor[..., None])
            values.copy_(product.add_(added[..., None]) if context.is_shifted else product)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        parts = row_chunks(context.codes, gradient)
        by_scale = torch.cat([part.float().mul_(own.float()).sum(2) for part, own in parts])
        by_shift = gradient.sum(2, dtype=torch.float32) if context.is_shifted else None
        return by_scale, by_shift, None, None
