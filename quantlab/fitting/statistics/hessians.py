"""Input Hessians, from one pass over the data.

All samples advance together from one site to the next, keeping only their live values. So a
Hessian is complete, handed over and dropped before the next one is begun.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from quantlab.fitting.statistics.drift import FloatStream
from quantlab.fitting.statistics.gradients import Profile, digest_for
from quantlab.fitting.statistics.matrices import product_dtype
from quantlab.fitting.statistics.statistics import Drift, Statistics
from quantlab.fitting.statistics.taps import Tap, find_taps
from quantlab.mil.program import Op
from quantlab.runtime.accelerators import add_product, at_once
from quantlab.runtime.executor import Weights
from quantlab.support.errors import InputError
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.runner import Runner
from quantlab.weights.sites import Site

_STRIP = 192
"""The Hessian is symmetric, so it is summed in strips that stop at the diagonal."""


@dataclass(eq=False)
class _Group:
    """Sites that read the same activations, and the sums that they share."""

    taps: list[Tap]
    profile: Profile | None
    sites: list[Site] = field(default_factory=list)
    lower: Tensor | None = None
    count: int = 0
    drifts: dict[str, Tensor] = field(default_factory=dict)
    _weights: dict[Hashable, dict[str, Tensor]] = field(default_factory=dict)
    _taken: Counter[Hashable] = field(default_factory=Counter)

    def add(
        self, tap: Tap, sample: Sample, X: Tensor, gaps: Mapping[str, Tensor], half: int
    ) -> None:
        """`gaps` are the float model's values less these, by `Drift`'s names."""
        roots = self._weights_of(tap, sample, X)

        def counted(rows: Tensor) -> Tensor:
            rows, padding = rows if roots is None else rows * roots, sample.padding
            if padding and rows.shape[1] % padding.length == 0:
                return rows.unflatten(1, (-1, padding.length))[:, :, : padding.real].flatten(1, 2)
            return rows

        X = counted(X)
        problems, count, n = X.shape
        if self.lower is None:
            self.lower = torch.zeros(problems, n, n, device=X.device)
        strip = max(_STRIP, at_once(0, X.device) // n)
        for start in range(0, n, strip):
            stop = start + strip
            add_product(self.lower[:, start:stop, :stop], X[:, :, start:stop].mT, X[:, :, :stop])
        self.count += count
        for name, gap in gaps.items():
            if name not in self.drifts:
                self.drifts[name] = X.new_zeros(2, problems, gap.shape[2], n)
            dtype = product_dtype(self.sites[0], X.device)
            add_product(self.drifts[name][half], counted(gap).to(dtype).mT, X.to(dtype))

    def _weights_of(self, tap: Tap, sample: Sample, X: Tensor) -> Tensor | None:
        """The square roots of the weights of the next rows of a sample."""
        if self.profile is None:
            return None
        if tap.key not in self._weights:
            self._weights[tap.key] = self.profile.position_weights(self.sites[0], tap)
        digest, weights = digest_for(tap, sample), X.new_ones(X.shape[1])
        known = self._weights[tap.key].get(digest, weights[:0])
        # A sample may take several calls, and the data may hold it twice.
        start = self._taken[tap.key, digest] if self._taken[tap.key, digest] < len(known) else 0
        self._taken[tap.key, digest] = start + len(weights)
        # A row that no loss was taken on, such as a window's last, keeps the mean weight.
        known = known[start : start + len(weights)]
        weights[: len(known)] = known
        return weights.sqrt_()[:, None]

    def finish(self) -> Statistics | None:
        lower, drifts = self.lower, self.drifts
        self.lower, self.drifts, self._weights = None, {}, {}
        if lower is None:
            return None
        if not all(
            torch.stack(total.aminmax()).isfinite().all() for total in (lower, *drifts.values())
        ):
            raise InputError(
                f"the inputs of '{self.sites[0].name}' hold NaN or inf on the calibration data; "
                "check the data and the float model."
            )
        hessian = _mirrored(lower)
        drift = Drift(**drifts) if drifts else None
        return Statistics(hessian, self.count, self.taps[0].split, drift)


def _mirrored(lower: Tensor) -> Tensor:
    """In place, and by strips, which stay in the processor's cache."""
    for start in range(0, lower.shape[1], _STRIP):
        own = slice(start, start + _STRIP)
        corner = lower[:, own, own]
        corner.copy_(corner.tril() + corner.tril(-1).mT)
        lower[:, :start, own] = lower[:, own, :start].mT
    return lower


def input_statistics(
    runner: Runner,
    samples: Sequence[Sample],
    sites: Sequence[Site],
    *,
    weights: Weights | None = None,
    profile: Profile | None = None,
    float_weights: Weights | None = None,
    done: Collection[Site] = (),
) -> Iterator[tuple[list[Site], Statistics | None]]:
    """Every site once, with those that share its statistics.

    They are None for a site that no product reads, or whose product the samples never reach.
    The model runs with `weights`, to which a caller may add each site as it is yielded. With
    `float_weights`, it runs a second time with those, and statistics include the drift between
    the two. With `profile`, each input row counts by its effect on the loss. Sites that are
    `done` need no statistics, but are yielded in their turn.
    """
    called = {name for sample in samples for name in sample.parts}
    running = {function for function in runner.model.package.functions if function.name in called}
    running = running or {executor.function for executor in runner.executors}
    groups: dict[Hashable, _Group] = {}
    for site in sites:
        taps = [tap for tap in find_taps(site) if tap.use.function in running]
        key = frozenset(tap.key for tap in taps)
        groups.setdefault(key, _Group(taps, profile)).sites.append(site)
    if untapped := groups.pop(frozenset(), None):
        yield untapped.sites, None

    tapped: dict[Op, list[tuple[_Group, Tap]]] = defaultdict(list)
    for group in groups.values():
        for tap in group.taps:
            tapped[tap.use.op].append((group, tap))
    stream = None
    if float_weights is not None:
        alone = {g.taps[0] for g in groups.values() if len(g.sites) == len(g.taps) == 1}
        every = [tap for group in groups.values() for tap in group.taps]
        stream = FloatStream(runner, samples, every, alone, float_weights)
    halves: dict[str, int] = {}

    def record(op: Op, sample: Sample, arguments: Mapping[str, Any]) -> None:
        half = halves.setdefault(sample.digest, len(halves) % 2)
        if stream:
            stream.compare(op, arguments)
        for group, tap in tapped.get(op, ()):
            X = tap.rows(arguments)
            gaps = stream.gaps(tap, arguments, X) if stream else {}
            if not all(site in done for site in group.sites):
                group.add(tap, sample, X, gaps, half)

    waiting = {group: {tap.use.op for tap in group.taps} for group in groups.values()}
    passes = runner.record_ops(samples, stream.ops if stream else set(tapped), record, weights)
    for passed in stream.ahead_of(passes) if stream else passes:
        for group in list(waiting):
            waiting[group] -= passed
            if not waiting[group]:
                del waiting[group]
                yield group.sites, group.finish()
    for group in waiting:
        yield group.sites, group.finish()
