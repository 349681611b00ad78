"""Choose each group's scale by trying several and weighting the error of each input."""

import numpy as np
import torch
from torch import Tensor

from quantlab.runtime.accelerators import at_once
from quantlab.weights.schemes.affine import Affine
from quantlab.weights.schemes.rtn import float_parameters

CANDIDATES = 13

_CHUNK = 2**18


def search_scales(
    weight: Tensor, importance: Tensor, scheme: Affine, blocks: int, half: bool, negative: bool
) -> tuple[Tensor, Tensor]:
    """The scales and zero points, [rows, blocks], with the least weighted squared error.

    `importance` has the shape of `weight`. With `half`, scales are values that fp16 holds.

    A symmetric scheme has one more code on one side of zero. With `negative`, a 4-bit group's
    scale takes the sign that gives that code to its largest value; at 8 bits it is not worth it.
    """
    step = max(1, at_once(_CHUNK, weight.device) // weight.shape[1])
    found = [
        _search(w.unflatten(1, (blocks, -1)), h.unflatten(1, (blocks, -1)), scheme, half, negative)
        for w, h in zip(weight.split(step), importance.split(step), strict=True)
    ]
    return torch.cat([scale for scale, _ in found]), torch.cat([zero for _, zero in found])


def _search(
    weight: Tensor, importance: Tensor, scheme: Affine, half: bool, negative: bool
) -> tuple[Tensor, Tensor]:
    if scheme.float_offset:
        scales, zeros = _float_candidates(weight, scheme, half)
    else:
        scales, zeros = _integer_candidates(weight, scheme, half, negative)
    lowest, highest = scheme.code_range
    errors = []
    for scale, zero, factor in zip(scales, zeros, scales / scales[-1], strict=True):
        steps = weight / scale
        if scheme.signed:
            rounded = steps.round().clamp_(lowest, highest)
        else:
            rounded = steps.add_(zero).round().clamp_(lowest, highest)
        error = rounded.sub_(steps).square_().mul_(importance).sum(2, keepdim=True)
        errors.append(error * factor.square())
    best = torch.stack(errors).min(dim=0, keepdim=True).indices
    return scales.gather(0, best)[0, :, :, 0], zeros.gather(0, best)[0, :, :, 0]


def _float_candidates(weight: Tensor, scheme: Affine, half: bool) -> tuple[Tensor, Tensor]:
    """Ranges that shrink about the middle of each group's values."""
    low, high = weight.amin(2, keepdim=True) / 2, weight.amax(2, keepdim=True) / 2
    factors = _factors(scheme.bits, weight.shape[2]).clamp(max=1).to(weight.device)
    reach = factors[:, None, None, None] * (high - low)
    least, most = ((low + high + side * reach).cpu().numpy() for side in (-1, 1))
    found = float_parameters(least, most, scheme, np.dtype(np.float16 if half else np.float32))
    scales, zeros = (torch.from_numpy(array).to(weight) for array in found)
    return scales, zeros


def _integer_candidates(
    weight: Tensor, scheme: Affine, half: bool, negative: bool
) -> tuple[Tensor, Tensor]:
    lowest, highest = scheme.code_range
    low, high = weight.amin(2, keepdim=True).clamp(max=0), weight.amax(2, keepdim=True).clamp(min=0)
    if scheme.symmetric:
        below, above = lowest - scheme.fixed_zero_point, highest - scheme.fixed_zero_point
        full = torch.maximum(low / below, high / above)
        if negative and scheme.bits < 8:
            full = torch.where(-low > high, low, high) / max(below, above, key=abs)
    else:
        full = high / (highest - lowest) - low / (highest - lowest)
    factors = _factors(scheme.bits, weight.shape[2]).to(weight.device)
    scales = _storable(factors[:, None, None, None] * full, half)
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
        return torch.linspace(0.88, 1.0, CANDIDATES)
    if group_size <= 64:
        return torch.linspace(0.7, 1.06, CANDIDATES)
    return torch.linspace(0.34, 1.0, CANDIDATES)


def _storable(scale: Tensor, half: bool) -> Tensor:
    """Rounded as it will be stored, and never zero."""
    smallest = 2.0**-24 if half else torch.finfo(torch.float32).tiny
    size = scale.abs().clamp(min=smallest)
    size = size.half().float() if half else size
    return torch.where(scale < 0, -size, size)
