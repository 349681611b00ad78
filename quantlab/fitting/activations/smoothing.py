"""Move outlier channels out of activations, after SmoothQuant (Xiao et al. 2022, arXiv:2211.10438).

A pair has one scale, so a few large channels leave the others few codes. Where a fold lets a
channel shrink while the weights that read it grow, several strengths are tried. Each is judged by
the loss of rounding both the activations and the weights, and no smoothing is always one of them.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantlab.fitting.activations.eligible import Eligible
from quantlab.fitting.activations.observing import observe
from quantlab.fitting.activations.placement import quantized
from quantlab.fitting.chain.layers import Calibration
from quantlab.fitting.chain.network import SiteNetwork
from quantlab.fitting.chain.steps import Step
from quantlab.fitting.methods import Method
from quantlab.fitting.methods.awq import Costs, FoldSearch
from quantlab.fitting.methods.interface import exact_weights
from quantlab.fitting.statistics.statistics import Fold
from quantlab.runtime.store import kept
from quantlab.support.cache import fingerprint
from quantlab.weights.sites import Site

_VERSION = 1
"""Part of the cache key: raise it when the same input would give other factors."""

SAMPLES = 16

MAX_FACTOR = 64.0
"""Gains shrink by a factor, and must keep their precision in fp16."""

_POWERS = (0.25, 0.5, 0.75, 1.0)
_LEAST_GAIN = 0.1


def with_smoothing(
    steps: Sequence[Step], calibration: Calibration, ops: Sequence[Eligible]
) -> list[Step]:
    """A chain that smooths after any other rescaling, and before it chooses codes."""
    chosen = [op for op in quantized(ops, ()) if op.site]
    inputs = [op.site.name for op in chosen if op.site]
    results = [op.site.name for op in chosen if op.site and op.result == op.key]
    # The ops that get pairs decide the factors, so they are part of the step's identity.
    version = int(fingerprint(_VERSION, inputs, results), 16)
    smooth = partial(_smooth, calibration, set(inputs), set(results))
    first = sum(step.kind == "rescales" for step in steps)
    own = Step((Method("smooth", "prepares", smooth, version=version),))
    return [*steps[:first], own, *steps[first:]]


@dataclass
class _Channels:
    """Of one product, by channel, over the positions that have a gradient: the `largest` input, the
    sums of inputs' `squares`, how many are `nonzero`, the largest result, and the sums of the
    results' squared gradients."""

    largest: Tensor
    squares: Tensor
    nonzero: Tensor
    largest_result: Tensor
    slopes: Tensor
    positions: int = 0

    @classmethod
    def of(cls, site: Site, device: torch.device) -> "_Channels":
        largest, squares, nonzero = torch.zeros(3, site.layout.inputs, device=device)
        largest_result, slopes = torch.zeros(2, site.layout.rows, device=device)
        return cls(largest, squares, nonzero, largest_result, slopes)

    def see(self, is_conv: bool, arguments: Mapping[str, Any], result: Tensor) -> None:
        x = arguments["x"].mT if arguments.get("transpose_x") else arguments["x"]
        held = kept(x.detach()), kept(result.detach())

        def add(gradient: Tensor) -> None:
            X, Y, D = (
                (t.movedim(1, -1) if is_conv else t)
                .reshape(-1, t.shape[1 if is_conv else -1])
                .float()
                for t in (*held, gradient)
            )
            # A convolution's inputs reach other positions too, so all of them count.
            X = X if is_conv or len(X) != len(D) else X[D.any(1)]
            if len(X):
                self.largest = self.largest.maximum(X.abs().amax(0))
                self.squares += X.square().sum(0)
                self.nonzero += (X != 0).sum(0)
                self.largest_result = self.largest_result.maximum((Y.abs() * (D != 0)).amax(0))
                self.slopes += D.square().sum(0)
                self.positions += len(X)

        result.requires_grad_().register_hook(add)

    @property
    def is_usable(self) -> bool:
        return bool(self.slopes.any() and (self.slopes.sum() + self.squares.sum()).isfinite())


def _smooth(
    calibration: Calibration,
    inputs: Collection[str],
    results: Collection[str],
    network: SiteNetwork,
) -> None:
    """`inputs` and `results` name the weights whose ops have a pair before, and right after."""
    folds = [f for f in network.folds() if any(s.name in inputs for s in _sites(f.readers))]
    exact = exact_weights(network) if folds else set()
    folds = [fold for fold in folds if exact.isdisjoint([*fold.readers, *fold.writers])]
    sites = (site for fold in folds for site in _sites(fold.readers, fold.writers))
    seen = {site: _Channels.of(site, network.device) for site in sites}
    if not seen:
        return
    observers = {
        s.uses[0].op: partial(own.see, s.uses[0].op.type == "conv") for s, own in seen.items()
    }
    runner, task, data = calibration.runner, calibration.task, calibration.data
    samples = data.take(min(SAMPLES, len(data.samples))).samples
    observe(runner, task, samples, observers, network.float_weights(), network.seed, "Smoothing")
    for fold in folds:
        if all(seen[site].is_usable for site in _sites(fold.readers, fold.writers)):
            factors = _best(network, fold, seen, inputs, results)
            network.rescale(fold, factors)
            # A weight may read one fold and write the next.
            for site in _sites(fold.readers):
                own = factors[_input_labels(fold, site)]
                seen[site].largest /= own
                seen[site].squares /= own**2
            for site in _sites(fold.writers):
                seen[site].largest_result /= factors
                seen[site].slopes *= factors**2


def _best(
    network: SiteNetwork,
    fold: Fold,
    seen: Mapping[Site, _Channels],
    inputs: Collection[str],
    results: Collection[str],
) -> Tensor:
    costs, paired = {}, []
    for site in _sites(fold.readers, fold.writers):
        own, taps = seen[site], site.layout.columns // site.layout.inputs
        costs[site] = Costs(
            own.slopes, (own.squares / own.positions + 1e-12).repeat_interleave(taps)
        )
        if site in fold.readers and site.name in inputs:
            slopes = (own.slopes @ network.weight(site).square()).view(-1, taps).sum(1)
            slopes *= own.nonzero / own.positions
            paired.append((_input_labels(fold, site), own.largest, slopes))
        elif site in fold.writers and site.name in results:
            paired.append((fold.writers[site], own.largest_result, own.slopes))
    weights = FoldSearch(network, fold, costs)  # type: ignore[arg-type]

    def loss(factors: Tensor) -> float:
        total = weights.loss(factors)
        for labels, largest, slopes in paired:
            step = (largest / factors[labels]).max() / 127
            total += float(step**2 / 12 * (slopes @ factors[labels] ** 2))
        return total

    ones = torch.ones(len(fold.pinned), device=network.device)
    labels, largest, _ = paired[0]
    sizes = torch.zeros_like(ones).scatter_reduce(0, labels.to(ones.device), largest, "amax")
    tries = [torch.where(fold.pinned.to(ones.device), 1.0, own) for own in _tries(sizes)]
    least, best = min(((loss(own), own) for own in tries), key=lambda t: t[0], default=(0, ones))
    return best if least < (1 - _LEAST_GAIN) * loss(ones) else ones


def _tries(sizes: Tensor) -> Iterator[Tensor]:
    """Only channels above the median shrink. One that is small here may be large on other data."""
    if sizes.any():
        excess = (sizes / sizes[sizes > 0].median()).clamp(min=1)
        yield from ((excess**power).clamp(max=MAX_FACTOR) for power in _POWERS)


def _input_labels(fold: Fold, site: Site) -> Tensor:
    return fold.readers[site][:: site.layout.columns // site.layout.inputs]


def _sites(*mappings: Mapping[Any, Tensor]) -> list[Site]:
    return [site for mapping in mappings for site in mapping]
