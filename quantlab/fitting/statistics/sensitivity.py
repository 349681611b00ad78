"""Estimate how much each site's loss would rise under each scheme, from a few backward passes.

For a small change D of one weight, the loss is E[<G, D>^2], where G is the gradient of the task's
random probe. One sample gives only one draw of that. But the rounding errors of different rows
are as good as independent, so the cross terms average out, and summing <G[r], D[r]>^2 over rows
gives the same mean from hundreds of draws. It needs nothing but the weight's gradient, so it
serves lookups, convolutions and tied weights alike.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from quantlab.fitting.statistics.matrices import as_matrix, stored_weights
from quantlab.runtime.accelerators import repeatable
from quantlab.support import progress
from quantlab.support.errors import InputError
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.runner import Runner
from quantlab.tasks.task import Task
from quantlab.weights.sites import Site

Alternatives = Callable[[Site], Iterable[Tensor | None]]
"""A site's matrix as each scheme would store it; None where the scheme leaves it unchanged.
The tensors are overwritten."""


def estimate_losses(
    runner: Runner,
    task: Task,
    samples: Sequence[Sample],
    sites: Sequence[Site],
    alternatives: Alternatives,
    schemes: int,
    seed: int,
) -> np.ndarray:
    """[samples, sites, schemes]: the loss if that site alone took that scheme."""
    losses = np.zeros((len(samples), len(sites), schemes))
    weights = stored_weights(sites, runner.model.device, lambda _: torch.float32)
    leaves = [weights[site.ops[0]].requires_grad_() for site in sites]

    def consume(out: np.ndarray, site: Site, leaf: Tensor) -> None:
        """Use a gradient as soon as it is whole, so that they are never all held at once."""
        assert leaf.grad is not None
        G, W = (as_matrix(site.layout, tensor) for tensor in (leaf.grad, leaf.detach()))
        leaf.grad = None
        for index, matrix in enumerate(alternatives(site)):
            if matrix is not None:
                out[index] = matrix.sub_(W).mul_(G).sum(1).square().sum().item()

    generator = torch.Generator().manual_seed(seed)
    for index, sample in enumerate(progress.track(samples, "Estimating sensitivity")):
        hooks = [
            leaf.register_post_accumulate_grad_hook(partial(consume, out, site))
            for out, site, leaf in zip(losses[index], sites, leaves, strict=True)
        ]
        with torch.enable_grad(), repeatable(runner.model.device):
            probe = task.probe(sample, runner.run(sample, weights), generator)
            if not probe.requires_grad:
                raise InputError(
                    "no output of the model has a gradient in its weights, so the search cannot "
                    "rank them; quantize with one scheme instead."
                )
            probe.backward()
        for hook in hooks:
            hook.remove()
    if broken := [
        site
        for site, rows in zip(sites, losses.swapaxes(0, 1), strict=True)
        if not np.isfinite(rows).all()
    ]:
        raise InputError(
            f"the gradient of '{broken[0].name}' holds NaN or inf on the calibration data; fix "
            "its scheme by a rule, to leave it out of the search."
        )
    return losses
