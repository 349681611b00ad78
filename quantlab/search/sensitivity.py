"""Estimate each site's loss when it alone takes each scheme. Allocations are solved from this.

The whole table is estimated from gradients, and the least reliable entries are also measured.
Both are cached scheme by scheme, and neither depends on the budget.

For a small change D of one weight, the loss is E[<G, D>^2], where G is the gradient of the task's
random probe. One sample gives only one draw of that. But the rounding errors of different rows
are as good as independent, so the cross terms average out, and summing <G[r], D[r]>^2 over rows
gives the same mean from hundreds of draws. It needs nothing but the weight's gradient, so it
serves lookups, convolutions and tied weights alike.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlab.fitting.chain.candidates import Candidates
from quantlab.fitting.chain.scorer import WeightScorer
from quantlab.fitting.statistics.matrices import as_matrix, decoded_matrix, stored_weights
from quantlab.runtime.accelerators import repeatable
from quantlab.runtime.lazy_weights import TrackedWeights
from quantlab.runtime.saved_work import SavedWork, saved_work
from quantlab.search.measure import PlanScorer
from quantlab.search.space import Space
from quantlab.support import progress
from quantlab.support.cache import cached, fingerprint, is_cached, reading
from quantlab.support.errors import InputError, warn
from quantlab.support.files import scratch_folder
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.runner import Runner
from quantlab.tasks.task import NonFiniteOutputError, Task
from quantlab.weights.plan import Plan, stays, would_grow
from quantlab.weights.schemes import Scheme
from quantlab.weights.sites import Site

SAMPLES = 8
PROBE_SAMPLES = 4

_VERSION = 3
"""Part of the cache key: raise it when the same input would give another table."""

_OUTLIER = 8
"""A site is an outlier if its loss per weight is this many times the median site's."""

_OUTLIERS_PROBED = 3
_LOW_BITS = 3
_LOW_BIT_QUANTILES = (0.3, 0.5, 0.7, 0.9)


@dataclass(frozen=True)
class Sensitivity:
    """`estimates` is [samples, sites, schemes], and `measured` [sites, schemes], NaN if unprobed.

    `losses` are the estimates, each scaled by what the probes found.
    """

    estimates: np.ndarray
    measured: np.ndarray
    losses: np.ndarray


@dataclass(frozen=True)
class Estimator:
    """`reference` runs the float model in fp32. The candidates must not have been fitted on `data`:
    there their errors cancel, most of all in wide layers, which would then look the safest."""

    space: Space
    candidates: Candidates
    task: Task
    reference: Runner
    data: Dataset
    seed: int

    def table(self, probes: bool) -> Sensitivity:
        estimates = self._estimates()
        self._warn_of_idle(estimates)
        mean = estimates.mean(axis=0)
        measured = np.full_like(mean, np.nan)
        if probes:
            self._probe(doubtful(self.space, mean), measured)
        return Sensitivity(estimates, measured, estimates * corrections(self.space, mean, measured))

    def _taken(self, count: int) -> Dataset:
        return self.data.take(min(count, len(self.data.samples)))

    def _name(self, *parts: object) -> str:
        codes = self.candidates.entry_key
        key = fingerprint(_VERSION, codes, self.data.digest, self.task.name, parts)
        return f"sensitivity/{key}.npy"

    def _estimates(self) -> np.ndarray:
        space, samples = self.space, self._taken(SAMPLES).samples
        allowed = space.nearest == np.arange(len(space.schemes))
        number = {site: index for index, site in enumerate(space.sites)}

        def listed(scheme: Scheme) -> list[str]:
            return [f"{s.name} kept" if would_grow(s, scheme) else s.name for s in space.sites]

        names = [
            self._name(listed(scheme), column.tolist(), scheme.name, self.seed)
            for scheme, column in zip(space.schemes, allowed.T, strict=True)
        ]
        found: dict[int, np.ndarray] = {}
        device = self.reference.model.device

        def alternatives(wanted: Sequence[int], site: Site) -> Iterator[Tensor | None]:
            for index in wanted:
                fitted = space.schemes[index].fitted(site.layout)
                is_new = allowed[number[site], index] and not stays(site, fitted)
                codes = self.candidates.codes(site, fitted) if is_new else None
                yield None if codes is None else decoded_matrix(codes, device)

        def write(index: int, out: Path) -> None:
            if index not in found:
                # The same backward passes serve every scheme that the cache lacks.
                later = range(index + 1, len(names))
                wanted = [index, *(i for i in later if not is_cached(names[i]))]
                arguments = samples, space.sites, partial(alternatives, wanted), len(wanted)
                with saved_work(" ".join(names[i] for i in wanted)) as saved:
                    losses = estimate_losses(
                        self.reference, self.task, *arguments, self.seed, saved
                    )
                found.update(zip(wanted, np.moveaxis(losses, 2, 0), strict=True))
            np.save(out, found[index])

        files = (cached(name, partial(write, index)) for index, name in enumerate(names))
        return np.stack([_load(file) for file in files], axis=2)

    def _probe(self, pairs: Sequence[tuple[int, int]], measured: np.ndarray) -> None:
        space, samples = self.space, self._taken(PROBE_SAMPLES).samples
        with scratch_folder() as scratch:
            plain = WeightScorer(self.reference, self.reference, self.task, samples, scratch)
            scorer = PlanScorer(plain, self.candidates, space.sites)
            # Probe the last site first, so that each probe reuses the float values before it.
            for row, column in progress.track(sorted(pairs, reverse=True), "Probing sensitivity"):
                site, scheme = space.sites[row], space.schemes[column]
                write = partial(self._write_probe, scorer, {site: scheme})
                measured[row, column] = _load(cached(self._name(site.name, scheme.name), write))

    def _write_probe(self, scorer: PlanScorer, plan: Plan, out: Path) -> None:
        try:
            np.save(out, np.mean([self.task.loss(own) for own in scorer.measures(plan)]))
        except NonFiniteOutputError:
            np.save(out, np.inf)

    def _warn_of_idle(self, estimates: np.ndarray) -> None:
        by_site = zip(self.space.sites, estimates.swapaxes(0, 1), strict=True)
        schemes = self.space.candidates()
        unmoved = [site for site, own in by_site if site in schemes and not own.any()]
        if idle := [site for site in unmoved if not _is_exact(site, schemes[site][0])]:
            warn(
                f"{len(idle)} weight(s), such as '{idle[0].name}', have no effect on the "
                "search samples, so they take the smallest scheme; fix them by a rule if "
                "other data uses them."
            )


def _is_exact(site: Site, scheme: Scheme) -> bool:
    return scheme.exact(site.matrix(), scheme.groups(site.layout)) is not None


def estimate_losses(
    runner: Runner,
    task: Task,
    samples: Sequence[Sample],
    sites: Sequence[Site],
    alternatives: Callable[[Site], Iterable[Tensor | None]],
    schemes: int,
    seed: int,
    saved: SavedWork,
) -> np.ndarray:
    """[samples, sites, schemes]: the loss if that site alone took that scheme.

    `alternatives` yields a site's matrix under each scheme, or None where the scheme leaves it
    unchanged. Those tensors are overwritten.
    """
    losses = np.zeros((len(samples), len(sites), schemes))
    floats = stored_weights(sites, runner.model.device, lambda _: torch.float32)
    number, anchor = {site: i for i, site in enumerate(sites)}, torch.zeros((), requires_grad=True)

    def consume(out: np.ndarray, site: Site, gradient: Tensor) -> None:
        """Use a gradient as soon as it is whole, so that they are never all held at once."""
        G, W = (as_matrix(site.layout, tensor) for tensor in (gradient, floats[site.ops[0]]))
        for index, matrix in enumerate(alternatives(site)):
            if matrix is not None:
                out[number[site], index] = matrix.sub_(W).mul_(G).sum(1).square().sum().item()
            del matrix

    def watched(out: np.ndarray, site: Site) -> Tensor:
        return _Watched.apply(anchor, floats[site.ops[0]], partial(consume, out, site))

    def state() -> tuple[Any, ...]:
        return done, torch.from_numpy(losses), generator.get_state()

    done, generator = 0, torch.Generator().manual_seed(seed)
    if saved.state:
        done, losses[:], random = saved.state
        generator.set_state(random.clone())
    for sample in progress.track(samples[done:], "Estimating sensitivity"):
        weights = TrackedWeights().of(sites, partial(watched, losses[done]))
        with torch.enable_grad(), repeatable(runner.model.device):
            probe = task.probe(sample, runner.run(sample, weights), generator)
            if not probe.requires_grad:
                raise InputError(
                    "no output of the model has a gradient in its weights, so the search cannot "
                    "rank them; quantize with one scheme instead."
                )
            probe.backward()
        done += 1
        saved.offer(state)
    if (broken := ~np.isfinite(losses).all(axis=(0, 2))).any():
        raise InputError(
            f"the gradient of '{sites[int(broken.argmax())].name}' holds NaN or inf on the "
            "calibration data; fix its scheme by a rule, to leave it out of the search."
        )
    return losses


class _Watched(torch.autograd.Function):
    """A weight whose gradient goes to a function. A leaf tensor could not leave the store."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, weight: Tensor, consume: Any) -> Tensor:
        context.consume = consume
        return weight.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        context.consume(gradient)
        return None, None, None


def doubtful(space: Space, estimates: np.ndarray) -> list[tuple[int, int]]:
    """The pairs of site and scheme to measure. The estimate holds for small changes, so these are
    the large ones: the outlier sites below 8 bits, and a spread of sites at 3 bits or fewer."""
    elements = np.array([site.layout.size for site in space.sites])
    pairs: list[tuple[int, int]] = []
    for column, scheme in enumerate(space.schemes):
        own = estimates[:, column]
        ranked = [int(site) for site in np.argsort(own, kind="stable") if own[site] > 0]
        if scheme.bits >= 8 or not ranked:
            continue
        usual = np.median(own[ranked] / elements[ranked])
        sites = [s for s in ranked if own[s] / elements[s] > _OUTLIER * usual][-_OUTLIERS_PROBED:]
        if scheme.bits <= _LOW_BITS:
            sites += [ranked[int(share * len(ranked))] for share in _LOW_BIT_QUANTILES]
        pairs += [(site, column) for site in dict.fromkeys(sites)]
    return pairs


def corrections(space: Space, estimates: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """[sites, schemes] factors: each probe's own, and at low bits their median for the rest.

    That median never lowers an estimate. A site that is overestimated, as queries and keys often
    are, is so in all its schemes, and a discount on the coarsest alone would draw every site to it.
    """
    factors, is_probed = np.ones_like(estimates), ~np.isnan(measured)
    # A probe that gave NaN costs more than all the other losses together, so is a last resort.
    found = np.where(np.isinf(measured), 10 * estimates.sum(), np.maximum(measured, 0))
    ratios = np.divide(found, estimates, out=factors.copy(), where=is_probed)
    for column, scheme in enumerate(space.schemes):
        if scheme.bits <= _LOW_BITS and (sound := np.isfinite(measured[:, column])).any():
            factors[:, column] = max(1.0, np.median(ratios[sound, column]))
    return np.where(is_probed, ratios, factors)


def _load(entry: Path) -> np.ndarray:
    with reading(entry):
        return np.load(entry)
