"""The grid of the affine schemes. Each group takes the best of several scales."""

from collections.abc import Mapping
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from quantlab.fitting.grids import Grid, ParameterKind, Snap, row_chunks
from quantlab.fitting.methods.interface import Format
from quantlab.weights.schemes.affine import Affine, AffineCodes
from quantlab.weights.schemes.rtn import float_parameters

_CANDIDATES = 13


class AffineGrid(Grid):
    """`scale` and `zero` are [rows, blocks], and hold values that can be stored."""

    tunable: ClassVar = {"scale": "scale", "offset": "zero_point"}

    def __init__(self, form: Format, weight: Tensor, importance: Tensor) -> None:
        self._scheme = cast(Affine, form.scheme)
        self._form, self._width = form, weight.shape[1] // form.groups
        self._is_pruned = form.pruned(weight) is not None
        self.scale, self.zero = _search_scales(weight, importance, form, self._is_pruned)

    def refit_rows(self, rows: Tensor, values: Tensor, importance: Tensor) -> None:
        found = _search_scales(values, importance, self._form, self._is_pruned)
        self.scale[rows], self.zero[rows] = found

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
        has_offset = start.zero_point.any() or start.zero_point.dtype.kind == "f"
        shift = -scale * zero if has_offset else zero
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


def _search_scales(
    weight: Tensor, importance: Tensor, form: Format, is_pruned: bool
) -> tuple[Tensor, Tensor]:
    """The storable scales and zero points, [rows, blocks], with the least weighted squared error.

    A symmetric scheme has one more code on one side of zero. With `negative_scales`, a 4-bit
    scale takes the sign that gives that code to the largest value; at 8 bits it gains too little.
    """
    blocks = (t.expand_as(weight).unflatten(1, (form.groups, -1)) for t in (weight, importance))
    found = (_search(w, h, form, is_pruned) for w, h in row_chunks(*blocks))
    scales, zeros = zip(*found, strict=True)
    return torch.cat(scales), torch.cat(zeros)


def _search(
    weight: Tensor, importance: Tensor, form: Format, is_pruned: bool
) -> tuple[Tensor, Tensor]:
    scheme = cast(Affine, form.scheme)
    candidates = _float_candidates if scheme.float_offset else _integer_candidates
    scales, zeros = candidates(weight, scheme, form)
    lowest, highest = scheme.code_range
    if is_pruned:
        has_zero = (weight == 0).any(2, keepdim=True)
        zeros = torch.where(has_zero, zeros.round().clamp(lowest, highest), zeros)
    errors = []
    for scale, zero, factor in zip(scales, zeros, scales / scales[-1], strict=True):
        steps = weight / scale if scheme.signed else (weight / scale).add_(zero)
        rounded = steps.round().clamp_(lowest, highest)
        error = rounded.sub_(steps).square_().mul_(importance).sum(2, keepdim=True)
        errors.append(error * factor.square())
    best = torch.stack(errors).min(dim=0, keepdim=True).indices
    return scales.gather(0, best)[0, :, :, 0], zeros.gather(0, best)[0, :, :, 0]


def _float_candidates(weight: Tensor, scheme: Affine, form: Format) -> tuple[Tensor, Tensor]:
    """Ranges that shrink about the middle of each group's values."""
    low, high = weight.amin(2, keepdim=True) / 2, weight.amax(2, keepdim=True) / 2
    factors = _factors(scheme.bits, weight.shape[2]).clamp(max=1).to(weight.device)
    reach = factors[:, None, None, None] * (high - low)
    least, most = ((low + high + side * reach).cpu().numpy() for side in (-1, 1))
    found = float_parameters(least, most, scheme, form.dtype)
    scales, zeros = (torch.from_numpy(array).to(weight) for array in found)
    return scales, zeros


def _integer_candidates(weight: Tensor, scheme: Affine, form: Format) -> tuple[Tensor, Tensor]:
    lowest, highest = scheme.code_range
    low, high = weight.amin(2, keepdim=True).clamp(max=0), weight.amax(2, keepdim=True).clamp(min=0)
    if scheme.symmetric:
        below, above = lowest - scheme.fixed_zero_point, highest - scheme.fixed_zero_point
        full = torch.maximum(low / below, high / above)
        if form.negative_scales and scheme.bits < 8:
            full = torch.where(-low > high, low, high) / max(below, above, key=abs)
    else:
        full = high / (highest - lowest) - low / (highest - lowest)
    factors = _factors(scheme.bits, weight.shape[2]).to(weight.device)
    scales = _storable(factors[:, None, None, None] * full, form.dtype == np.float16)
    if scheme.symmetric:
        zeros = torch.full_like(scales, scheme.fixed_zero_point)
    else:
        # Centre the codes on the values, so that a narrower range clips both ends alike.
        zeros = ((lowest + highest) / 2 - (low / 2 + high / 2) / scales).round()
        zeros.clamp_(lowest, highest)
    return scales, zeros


def _factors(bits: int, group_size: int) -> Tensor:
    """Multiples of the scale that just covers a group. Long 4-bit groups gain most by clipping."""
    if bits == 8:
        return torch.linspace(0.88, 1.0, _CANDIDATES)
    if group_size <= 64:
        return torch.linspace(0.7, 1.06, _CANDIDATES)
    return torch.linspace(0.34, 1.0, _CANDIDATES)


def _storable(scale: Tensor, half: bool) -> Tensor:
    """Rounded as it will be stored, and never zero."""
    smallest = 2.0**-24 if half else torch.finfo(torch.float32).tiny
    size = scale.abs().clamp(min=smallest)
    size = size.half().float() if half else size
    return torch.where(scale < 0, -size, size)
