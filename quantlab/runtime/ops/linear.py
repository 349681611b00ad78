"""Matrix products."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


OPS: dict[str, Callable[..., Any]] = {op.__name__: op for op in (linear,)}
