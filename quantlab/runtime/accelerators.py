"""Where work on a GPU must differ from work on a CPU: its pieces, its precision and its order."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_AT_ONCE = 2**24


def at_once(for_cpu: int, device: torch.device) -> int:
    """How many values to work on together. A CPU is fastest on as few as fit its cache, but on a
    GPU each piece costs a launch."""
    return for_cpu if device.type == "cpu" else max(for_cpu, _AT_ONCE)


def add_product(total: Tensor, left: Tensor, right: Tensor, sign: int = 1) -> None:
    """Add a batched product in place. MPS is reported to mishandle a product into a view."""
    if total.is_mps or not total.dtype == left.dtype == right.dtype:
        total.add_(left @ right, alpha=sign)
    else:
        total.baddbmm_(left, right, alpha=sign)


def in_float64(tensor: Tensor) -> Tensor:
    """A copy, on the CPU if the tensor is on mps, which has no float64."""
    return (tensor.cpu() if tensor.is_mps else tensor).to(torch.float64, copy=True)


@contextmanager
def full_convolutions() -> Iterator[None]:
    """By default cuDNN rounds operands to 11 bits, which is about the error of 8-bit weights."""
    settings = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Have CUDA add in a fixed order, since a last bit can decide a code.

    An op that torch cannot order still runs, with torch's warning. Attention is spelt out, as
    torch would only warn of its fused gradient.
    """
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.use_deterministic_algorithms(False)
