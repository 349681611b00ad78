"""MIL's lists of tensors. Writing to a list gives a new one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantlab.runtime.ops.arguments import check_size


@dataclass(frozen=True, eq=False)
class TensorList:
    """`blank` is what a slot holds before it is written: zeros, or None if no shape is known."""

    length: int
    can_grow: bool
    blank: Tensor | None
    written: Mapping[int, Tensor]


def make_list(
    elem_shape: Sequence[Any],
    init_length: int = 1,
    dynamic_length: bool = True,
    dtype: str = "fp32",
    *,
    device: torch.device,
) -> TensorList:
    # A size that is known only at run time is given as the name of a symbol.
    sizes = [int(size) for size in elem_shape if isinstance(size, Tensor)]
    if init_length < 0:
        raise ValueError(f"its init_length is {init_length}, but must not be negative")
    check_size([max(1, init_length), *sizes])
    blank = None
    if len(sizes) == len(elem_shape):
        kind = {"bool": torch.bool, "int32": torch.int32}.get(dtype, torch.float32)
        blank = torch.zeros((), dtype=kind, device=device).expand(sizes)
    return TensorList(init_length, dynamic_length, blank, {})


def list_length(ls: TensorList, *, device: torch.device) -> Tensor:
    return torch.tensor(ls.length, device=device)


def list_read(ls: TensorList, index: int) -> Tensor:
    if not 0 <= index < ls.length:
        raise ValueError(f"the index {index} is outside a list of {ls.length}")
    item = ls.written.get(index, ls.blank)
    if item is None:
        raise ValueError(f"it reads slot {index} of a list before anything gives it a shape")
    return item


def list_gather(ls: TensorList, indices: list[int]) -> Tensor:
    if not indices and ls.blank is not None:
        return ls.blank[None][:0]
    return torch.stack([list_read(ls, index) for index in indices])


def list_write(ls: TensorList, index: int, value: Tensor) -> TensorList:
    return list_scatter(ls, [index], value[None])


def list_scatter(ls: TensorList, indices: list[int], value: Tensor) -> TensorList:
    for index in indices:
        if index < 0 or (index >= ls.length and not ls.can_grow):
            raise ValueError(f"the index {index} is outside a list of {ls.length}")
    return replace(
        ls,
        length=max([ls.length, *(index + 1 for index in indices)]),
        blank=value.new_zeros(()).expand(value.shape[1:]) if ls.blank is None else ls.blank,
        written={**ls.written, **dict(zip(indices, value.unbind(), strict=True))},
    )
