"""How values are held while a program runs, and on which device.

Every float is a float32 tensor, every integer an int32 tensor, and every bool a bool tensor.
Strings and class labels stay NumPy arrays.
"""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlab.mil.dtypes import DType
from quantlab.runtime.names import DEVICES
from quantlab.support.errors import InputError, unknown


def pick_device(name: str) -> torch.device:
    if name not in DEVICES:
        raise unknown("device", name, DEVICES)
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    if name == "auto":
        return torch.device(next(kind for kind, present in available.items() if present))
    if not available[name]:
        raise InputError(f"torch finds no {name} device on this machine; use 'auto' or 'cpu'.")
    return torch.device(name)


def keep_freed_memory() -> None:
    """Have glibc reuse the memory of freed activations, and not hand it back to the system.

    Its thresholds follow the largest block that was ever freed, up to 32 MiB. Left low, a
    transformer's layers fault the same pages in over and over.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


def carrier(dtype: DType) -> torch.dtype:
    """The torch type that holds values of a MIL type."""
    if dtype.is_float:
        return torch.float32
    return torch.bool if dtype.name == "bool" else torch.int32


def to_tensor(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy of an array, in its carrier type."""
    dtype = {"f": torch.float32, "b": torch.bool}.get(array.dtype.kind, torch.int32)
    if any(stride < 0 for stride in array.strides):
        array = array.copy()
    with warnings.catch_warnings():
        # Mapped weights are read-only, which torch warns of. They are only copied from.
        warnings.simplefilter("ignore", UserWarning)
        view = torch.from_numpy(array)
    return view.to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def to_value(array: np.ndarray, device: torch.device) -> Any:
    """A constant as ops take it."""
    is_label = array.dtype.kind == "U" or array.dtype == np.int64
    return array if is_label else to_tensor(array, device)
