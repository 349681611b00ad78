"""KL and its curvature for logits of shape [positions, classes], with few copies of them."""

from typing import Any

import torch
from torch import Tensor

from quantlab.runtime.accelerators import at_once

_AT_ONCE = 2**18
"""Logits worked on together, few enough to stay in the processor's cache."""


class _RowLoss(torch.autograd.Function):
    """A loss whose gradient is already known. Autograd would keep several copies of the logits."""

    @staticmethod
    def forward(context: Any, logits: Tensor, loss: Tensor, gradient: Tensor) -> Tensor:
        context.save_for_backward(gradient)
        return loss.clone()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = context.saved_tensors
        return gradient if upstream.item() == 1 else gradient * upstream, None, None


def mean_kl(logits: Tensor, reference: Tensor) -> Tensor:
    """KL(reference || logits) in nats per position, differentiable in `logits`."""
    with torch.no_grad():
        total, gradient = logits.new_zeros(()), torch.empty_like(logits)
        for ours, theirs, out in zip(*map(_pieces, (logits, reference, gradient)), strict=True):
            log_q, log_p = ours.log_softmax(-1), theirs.float().log_softmax(-1)
            p = log_p.exp()
            # A class that both models rule out with -inf would give 0 * NaN.
            total += log_p.sub_(log_q).mul_(p).masked_fill_(p == 0, 0.0).sum()
            torch.div(log_q.exp_().sub_(p), len(logits), out=out)
    return _RowLoss.apply(logits, total / len(logits), gradient)


def fisher_probe(logits: Tensor, generator: torch.Generator) -> Tensor:
    """KL's gradient is zero at the float model, but its curvature is the Fisher information:
    the squared gradient of the log-likelihood of labels drawn from the model itself."""
    with torch.no_grad():
        draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
        scale, gradient = (2 * len(logits)) ** -0.5, torch.empty_like(logits)
        total, pieces = logits.new_zeros(()), _pieces(logits)
        for piece, draw, out in zip(
            pieces, draws.split(len(pieces[0])), _pieces(gradient), strict=True
        ):
            p = piece.softmax(-1)
            cumulative = p.cumsum(-1)
            labels = torch.searchsorted(cumulative, draw * cumulative[:, -1:])
            total -= p.gather(1, labels).log().sum()
            torch.mul(p.scatter_add_(1, labels, -torch.ones_like(draw)), scale, out=out)
    return _RowLoss.apply(logits, total * scale, gradient)


def _pieces(logits: Tensor) -> tuple[Tensor, ...]:
    return logits.split(max(1, at_once(_AT_ONCE, logits.device) // logits.shape[1]))
