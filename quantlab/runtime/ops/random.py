"""Random tensors.

An op draws the same values on every run and every device, so that a quantized model meets the
same noise as the float model that it is compared with.
"""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from quantlab.runtime.ops.arguments import bad_choice, check_positive, check_size

_UNSEEDED = -1


def random_bernoulli(
    shape: list[int],
    prob: float = 0.5,
    seed: int = _UNSEEDED,
    *,
    device: torch.device,
    name: str = "",
) -> Tensor:
    return (_draw(torch.rand, shape, seed, name, device) < prob).float()


def random_normal(
    shape: list[int],
    mean: float = 0.0,
    stddev: float = 1.0,
    seed: int = _UNSEEDED,
    *,
    device: torch.device,
    name: str = "",
) -> Tensor:
    return mean + stddev * _draw(torch.randn, shape, seed, name, device)


def random_uniform(
    shape: list[int],
    low: float = 0.0,
    high: float = 1.0,
    seed: int = _UNSEEDED,
    *,
    device: torch.device,
    name: str = "",
) -> Tensor:
    return low + (high - low) * _draw(torch.rand, shape, seed, name, device)


def random_categorical(
    x: Tensor, mode: str = "logits", size: int = 1, seed: int = _UNSEEDED, *, name: str = ""
) -> Tensor:
    if mode not in ("logits", "probs"):
        raise bad_choice("mode", mode, ("logits", "probs"))
    bounds = (x.softmax(-1) if mode == "logits" else x).detach().cumsum(-1).contiguous()
    draws = _draw(torch.rand, [*x.shape[:-1], size], seed, name, x.device) * bounds[..., -1:]
    return torch.searchsorted(bounds, draws, right=True).clamp(max=x.shape[-1] - 1)


def _draw(
    sampler: Callable[..., Tensor], shape: list[int], seed: int, name: str, device: torch.device
) -> Tensor:
    check_positive("shape", shape)
    check_size(shape)
    # Ops without a seed take one from their names, so that their draws are independent.
    seed = zlib.crc32(name.encode()) if seed == _UNSEEDED else seed
    return sampler(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(device)
