"""One pass over samples that shows ops' values, and the gradient of the task's probe at each.

Squared gradients say what an error in a value costs. They are exactly zero wherever a value cannot
reach what is scored, so padding is known in any graph, along any axis.
"""

from collections.abc import Mapping, Sequence

import torch

from quantlab.mil.program import Op
from quantlab.runtime.accelerators import repeatable
from quantlab.runtime.executor import Observer, Weights, observed
from quantlab.support import progress
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.runner import Runner, release_constants
from quantlab.tasks.task import Task


def observe(
    runner: Runner,
    task: Task,
    samples: Sequence[Sample],
    observers: Mapping[Op, Observer],
    weights: Weights,
    seed: int,
    description: str,
) -> None:
    """There is a backward pass only if an observer asks for a gradient."""
    generator = torch.Generator().manual_seed(seed)
    for sample in progress.track(samples, description):
        with torch.enable_grad(), observed(observers), repeatable(runner.model.device):
            probe = task.probe(sample, runner.run(sample, weights), generator)
            if probe.requires_grad:
                probe.backward()
    release_constants(runner)
