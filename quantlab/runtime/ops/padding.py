"""The `pad` op, and the padding that convolutions and pools share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlab.runtime.ops.arguments import bad_choice, check_size

Margins = list[tuple[int, int]]
"""For each of a tensor's last axes, the number of elements added before it and after it."""


def pad(x: Tensor, pad: list[int], mode: str = "constant", constant_val: float = 0.0) -> Tensor:
    margins = pairs(pad)
    if min(pad, default=0) < 0:
        raise ValueError(f"its pad is {pad}, but must not be negative")
    if mode == "constant":
        return pad_last(x, margins, constant_val)
    if mode not in ("reflect", "replicate"):
        raise bad_choice("mode", mode, ("constant", "reflect", "replicate"))
    _check_padded_size(x, margins)
    # F.pad has these modes only for a few ranks, and only for floats.
    for axis, (before, after) in enumerate(margins, x.ndim - len(margins)):
        last = x.shape[axis] - 1
        if not before and not after:
            continue
        if last < 0 or (mode == "reflect" and max(before, after) > last):
            raise ValueError(f"axis {axis} has too few elements to {mode} {max(before, after)}")
        places = torch.arange(-before, last + 1 + after, device=x.device)
        sources = last - (last - places.abs()).abs() if mode == "reflect" else places.clamp(0, last)
        x = x.index_select(axis, sources)
    return x


def pairs(amounts: list[int]) -> Margins:
    if len(amounts) % 2:
        raise ValueError(f"its padding {amounts} must hold two numbers for each axis")
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def pad_last(x: Tensor, margins: Margins, value: float = 0.0) -> Tensor:
    """Pad the last axes with a constant. A negative margin crops."""
    if not any(before or after for before, after in margins):
        return x
    _check_padded_size(x, margins)
    return F.pad(x, [amount for pair in reversed(margins) for amount in pair], value=value)


def window_margins(
    pad_type: str,
    pad: list[int] | None,
    sizes: Sequence[int],
    extents: Sequence[int],
    strides: Sequence[int],
) -> Margins:
    """The padding of an input for windows that span `extents`, dilation included."""
    if min(strides, default=0) < 1:
        raise ValueError(f"its strides are {strides}, but must be positive")
    if pad_type == "valid" or (pad_type == "custom" and pad is None):
        return [(0, 0)] * len(sizes)
    if pad_type == "custom" and pad is not None:
        if len(pad) != 2 * len(sizes):
            raise ValueError(f"its pad {pad} must hold {2 * len(sizes)} numbers")
        return pairs(pad)
    if pad_type not in ("same", "same_lower"):
        raise bad_choice("pad_type", pad_type, ("valid", "custom", "same", "same_lower"))
    margins = []
    for size, extent, stride in zip(sizes, extents, strides, strict=True):
        total = max(0, -size % stride + extent - stride)
        less, more = total // 2, total - total // 2
        margins.append((less, more) if pad_type == "same" else (more, less))
    return margins


def _check_padded_size(x: Tensor, margins: Margins) -> None:
    if len(margins) > x.ndim:
        raise ValueError(f"it pads {len(margins)} axes of a tensor that has {x.ndim}")
    added = [0] * (x.ndim - len(margins)) + [before + after for before, after in margins]
    sizes = [size + more for size, more in zip(x.shape, added, strict=True)]
    check_size(sizes)
