"""Input Hessians of the float model, from one pass over the data.

All samples advance together from one site to the next, keeping only their live values. So a
Hessian is complete, handed over and dropped before the next one is begun.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from quantlab.calibrate.statistics import Statistics
from quantlab.calibrate.taps import Tap, find_taps
from quantlab.data.samples import Padding, Sample
from quantlab.errors import InputError
from quantlab.mil.program import Op
from quantlab.runtime.model import Model
from quantlab.sites import Site
from quantlab.tasks.runner import Runner, as_runner

_STRIP = 384
"""The Hessian is symmetric, so it is summed in strips that stop at the diagonal."""


@dataclass(eq=False)
class _Group:
    """Sites that read the same activations, and the sum that they share."""

    taps: list[Tap]
    sites: list[Site] = field(default_factory=list)
    lower: Tensor | None = None
    count: int = 0

    def add(self, tap: Tap, arguments: Mapping[str, Any], padding: Padding | None) -> None:
        X = tap.rows(arguments)
        if padding and X.shape[1] % padding.length == 0:
            X = X.unflatten(1, (-1, padding.length))[:, :, : padding.real].flatten(1, 2)
        problems, count, n = X.shape
        if self.lower is None:
            self.lower = torch.zeros(problems, n, n, device=X.device)
        for start in range(0, n, _STRIP):
            stop = start + _STRIP
            self.lower[:, start:stop, :stop] += X[:, :, start:stop].mT @ X[:, :, :stop]
        self.count += count

    def finish(self) -> Statistics | None:
        lower, self.lower = self.lower, None
        if lower is None:
            return None
        if not lower.isfinite().all():
            raise InputError(
                f"the inputs of '{self.sites[0].name}' hold NaN or inf on the calibration data; "
                "check the data and the float model."
            )
        return Statistics(lower.tril() + lower.tril(-1).mT, self.count, self.taps[0].split)


def input_statistics(
    model: Model | Runner, samples: Sequence[Sample], sites: Sequence[Site]
) -> Iterator[tuple[list[Site], Statistics | None]]:
    """Every site once, with those that share its statistics.

    They are None for a site that no product reads, or whose product the samples never reach.
    """
    runner = as_runner(model)
    called = {name for sample in samples for name in sample.parts}
    running = {function for function in runner.model.package.functions if function.name in called}
    running = running or {executor.function for executor in runner.executors}
    groups: dict[Hashable, _Group] = {}
    for site in sites:
        taps = [tap for tap in find_taps(site) if tap.use.function in running]
        groups.setdefault(frozenset(tap.key for tap in taps), _Group(taps)).sites.append(site)
    if untapped := groups.pop(frozenset(), None):
        yield untapped.sites, None

    tapped: dict[Op, list[tuple[_Group, Tap]]] = defaultdict(list)
    for group in groups.values():
        for tap in group.taps:
            tapped[tap.use.op].append((group, tap))

    def record(op: Op, sample: Sample, arguments: Mapping[str, Any]) -> None:
        for group, tap in tapped[op]:
            group.add(tap, arguments, sample.padding)

    waiting = {group: {tap.use.op for tap in group.taps} for group in groups.values()}
    for passed in runner.sweep(samples, set(tapped), record):
        for group in list(waiting):
            waiting[group] -= passed
            if not waiting[group]:
                del waiting[group]
                yield group.sites, group.finish()
    for group in waiting:
        yield group.sites, group.finish()
