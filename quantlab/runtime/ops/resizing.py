"""Resizing a whole image, one axis at a time."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from quantlab.runtime.ops.arguments import along, bad_choice, check_size


def sample_places(span: Tensor, count: int, mode: str) -> Tensor:
    """Where `count` samples fall, from a first pixel at 0 to a last one at `span`."""
    steps = torch.arange(count, dtype=span.dtype, device=span.device)
    length = span.abs()
    if mode == "ALIGN_CORNERS" and count == 1:
        places = steps + length / 2
    elif mode in ("ALIGN_CORNERS", "STRICT_ALIGN_CORNERS"):
        places = steps * length / max(1, count - 1)
    elif mode == "DEFAULT":
        places = steps * (length + 1) / count
    elif mode == "OFFSET_CORNERS":
        places = (steps + 0.5) * length.clamp(min=1) / count
    elif mode == "UNALIGN_CORNERS":
        places = (steps + 0.5) * (length + 1) / count - 0.5
    else:
        modes = ("STRICT_ALIGN", "ALIGN", "OFFSET", "UNALIGN")
        raise bad_choice("sampling_mode", mode, ["DEFAULT", *(f"{m}_CORNERS" for m in modes)])
    return torch.minimum(places.clamp(min=0), length) * span.sign()


def resize(
    x: Tensor,
    shape: list[int],
    resized_dims: int,
    interpolation_mode: str = "LINEAR",
    sampling_mode: str = "DEFAULT",
) -> Tensor:
    if interpolation_mode not in ("LINEAR", "NEAREST_NEIGHBOR"):
        raise bad_choice("interpolation_mode", interpolation_mode, ("LINEAR", "NEAREST_NEIGHBOR"))
    sizes = [shape[axis] or x.shape[axis] for axis in range(-resized_dims, 0)]
    if interpolation_mode == "LINEAR":
        return _resize(x, sizes, partial(_linear, mode=sampling_mode))
    # With the default mode this op stands in for `resize_nearest_neighbor`.
    mode = "UNALIGN_CORNERS" if sampling_mode == "DEFAULT" else sampling_mode
    return _resize(x, sizes, partial(_nearest, mode=mode))


def resize_bilinear(
    x: Tensor,
    target_size_height: int = 1,
    target_size_width: int = 1,
    sampling_mode: str = "DEFAULT",
) -> Tensor:
    return _resize(x, [target_size_height, target_size_width], partial(_linear, mode=sampling_mode))


def resize_nearest_neighbor(x: Tensor, target_size_height: int, target_size_width: int) -> Tensor:
    sizes = [target_size_height, target_size_width]
    return _resize(x, sizes, partial(_nearest, mode="UNALIGN_CORNERS"))


def upsample_bilinear(
    x: Tensor,
    scale_factor_height: float = 1,
    scale_factor_width: float = 1,
    align_corners: bool = True,
    half_pixel_centers: bool | None = None,
) -> Tensor:
    if align_corners and half_pixel_centers:
        raise ValueError("align_corners and half_pixel_centers cannot both be true")
    unaligned = "DEFAULT" if half_pixel_centers is False else "UNALIGN_CORNERS"
    mode = "STRICT_ALIGN_CORNERS" if align_corners else unaligned
    sizes = _scaled(x, scale_factor_height, scale_factor_width)
    return _resize(x, sizes, partial(_linear, mode=mode))


def upsample_nearest_neighbor(
    x: Tensor, scale_factor_height: float = 1, scale_factor_width: float = 1
) -> Tensor:
    sizes = _scaled(x, scale_factor_height, scale_factor_width)
    return _resize(x, sizes, partial(_nearest, mode="DEFAULT"))


def _scaled(x: Tensor, height: float, width: float) -> list[int]:
    if not (0 < height < math.inf and 0 < width < math.inf):
        raise ValueError(f"its scale factors are {height} and {width}, but must be positive")
    # In fp32, as the declared shape was: 10 times the fp32 nearest to 0.7 is then 7, not 6.
    return [int(np.float32(height) * x.shape[-2]), int(np.float32(width) * x.shape[-1])]


def _resize(
    x: Tensor, sizes: Sequence[int], resize_axis: Callable[[Tensor, int, int], Tensor]
) -> Tensor:
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        if size < 1:
            raise ValueError(f"it resizes to {sizes}, but every size must be positive")
        check_size([*x.shape[:axis], size, *x.shape[axis + 1 :]])
        x = resize_axis(x, axis, size)
    return x


def _places(x: Tensor, axis: int, size: int, mode: str) -> Tensor:
    # In fp64, so that a sample that falls on a pixel is exact. Only the CPU is sure to have it.
    span = torch.tensor(x.shape[axis] - 1, dtype=torch.float64, device="cpu")
    return sample_places(span, size, mode)


def _linear(x: Tensor, axis: int, size: int, mode: str) -> Tensor:
    places = _places(x, axis, size, mode)
    below = x.index_select(axis, places.floor().long().to(x.device))
    above = x.index_select(axis, places.ceil().long().to(x.device))
    fractions = along(places.frac().float().to(x.device), axis, x.ndim)
    return torch.lerp(below.float(), above.float(), fractions)


def _nearest(x: Tensor, axis: int, size: int, mode: str) -> Tensor:
    # DEFAULT places samples by the pixels' left edges, and the other modes by their centres.
    places = _places(x, axis, size, mode) + (0 if mode == "DEFAULT" else 0.5)
    return x.index_select(axis, places.long().to(x.device))
