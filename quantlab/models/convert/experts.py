"""Run a mixture of experts in a form whose shapes do not depend on the router's choice."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor


def _experts(model: torch.nn.Module) -> dict[str, Any]:
    """The modules that follow transformers' interface for experts."""
    marks = ("has_gate", "is_transposed")
    return {name: m for name, m in model.named_modules() if all(hasattr(m, k) for k in marks)}


def named_weights(model: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters, and the stacks of experts as the converter may have transposed them."""
    yield from model.named_parameters()
    for path, module in _experts(model).items():
        yield from ((name, p.mT) for name, p in module.named_parameters(path) if p.ndim == 3)


@contextmanager
def dense_experts(model: torch.nn.Module) -> Iterator[None]:
    found = _experts(model).values()
    for module in found:
        module.forward = partial(_every_expert, module)
    try:
        yield
    finally:
        for module in found:
            del module.forward


def _every_expert(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Every expert takes every token, and one that was not chosen has a share of zero."""

    def product(x: Tensor, name: str, share: Tensor | None = None) -> Tensor:
        stack = getattr(experts, name)
        # With the share applied first, calibration sees only the tokens that an expert serves.
        y = (x if share is None else x * share) @ (stack if experts.is_transposed else stack.mT)
        if not experts.has_bias:
            return y
        bias = getattr(experts, f"{name}_bias")[:, None]
        return y + (bias if share is None else bias * share)

    numbers = torch.arange(len(experts.down_proj))
    shares = ((top_k_index == numbers[:, None, None]).float() * top_k_weights).sum(-1, keepdim=True)
    if experts.has_gate:
        inner = experts._apply_gate(product(hidden_states[None], "gate_up_proj"))
    else:
        inner = experts.act_fn(product(hidden_states[None], "up_proj"))
    if not getattr(experts, "has_post_expert_norm", False):
        return product(inner, "down_proj", shares).sum(0)
    normed = experts._apply_post_expert_norm(product(inner, "down_proj"), numbers[:, None])
    return (normed * shares).sum(0)
