"""How values are held while a program runs, and on which device.

Every float is a float32 tensor, every integer an int32 tensor, and every bool a bool tensor.
Strings and class labels stay NumPy arrays.
"""

import math
import re
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlab.mil.dtypes import DType
from quantlab.runtime.names import DEVICES
from quantlab.support.errors import InputError, first_line, unknown, warn

_HAS_NO_GPU = re.compile("not compiled with CUDA|no NVIDIA driver|No CUDA GPUs", re.IGNORECASE)
"""The reasons that a machine gives if it simply has no CUDA, which need no warning."""


def pick_device(name: str) -> torch.device:
    """`auto` is CUDA or the CPU. MPS has not been tested, so it is used only on request."""
    if name not in DEVICES:
        raise unknown("device", name, DEVICES)
    if name == "mps" and not torch.backends.mps.is_available():
        raise InputError("torch finds no mps device on this machine; use 'auto' or 'cpu'.")
    if name in ("cpu", "mps"):
        return torch.device(name)
    if (reason := _why_no_cuda()) is None:
        return torch.device("cuda")
    if name == "cuda":
        raise InputError(
            f"torch finds no cuda device on this machine ({reason}); use 'auto' or 'cpu'."
        )
    if not _HAS_NO_GPU.search(reason):
        warn(f"torch cannot use CUDA, so the work runs on the CPU. It says: {reason}.")
    return torch.device("cpu")


def _why_no_cuda() -> str | None:
    """torch's reason, or None if it has a CUDA device."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available():
            return None
    if caught:
        return first_line(UserWarning(caught[0].message)).partition(" (Triggered")[0].rstrip(".")
    # torch warns once, and another library may have asked first. Starting CUDA fails each time.
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return first_line(error)
    return "No CUDA GPUs are available"


def free_gpu_bytes(name: str) -> float:
    """What torch can still use of the CUDA device that `name` picks. Infinite if it picks none."""
    if name not in ("auto", "cuda") or _why_no_cuda() is not None:
        return math.inf
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()


def describe_device(device: torch.device) -> str:
    """The device in words, such as "the CPU (8 threads)"."""
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return f"the CPU ({threads} thread{'s' * (threads > 1)})"
    if device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        return f"CUDA ({found.name}, {found.total_memory / 2**30:.0f} GiB)"
    return f"{device.type.upper()} (untested)"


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


def to_tensor(
    array: np.ndarray, device: torch.device, floats: torch.dtype = torch.float32
) -> Tensor:
    """A copy of an array, in its carrier type."""
    dtype = {"f": floats, "b": torch.bool}.get(array.dtype.kind, torch.int32)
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
