"""How much the end loss depends on each layer's output, from a backward pass over the data.

The loss is the task's random probe, so squared gradients estimate its curvature at the float
model (the Fisher information). No gradient of a weight is needed, which saves a third of the work.
"""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlab.fitting.statistics.matrices import product_dtype, stored_weight, stored_weights
from quantlab.fitting.statistics.statistics import Gradients
from quantlab.fitting.statistics.taps import Tap, find_lookups, find_taps
from quantlab.mil.program import Op
from quantlab.runtime.accelerators import repeatable
from quantlab.runtime.executor import Observer, observed
from quantlab.runtime.saved_work import SavedWork
from quantlab.runtime.store import kept
from quantlab.runtime.tensors import to_tensor
from quantlab.support import progress
from quantlab.support.cache import reading
from quantlab.support.errors import InputError
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.runner import Runner, release_constants
from quantlab.tasks.task import Task
from quantlab.weights.sites import Site

VERSION = 1
"""Part of the cache key: raise it when the same input would give another profile."""

MAX_CORRELATED_ROWS = 2048
"""Beyond this, a matrix of correlations between rows would be larger than most weights."""

_ROWS_PER_CORRELATED_ROW = 6
_FEWEST_CORRELATED = 8192

_POWER = 0.7
"""Each position's gradient is one random draw, so its weight is drawn towards the mean."""

_LEAST_WEIGHT = 0.02


class Profile:
    """A file that `write_profile` made, read an array at a time."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self._entry, self._device = path.parent, device
        with reading(self._entry):
            self._stored = np.load(path)
        self._names = set(self._stored)
        weakref.finalize(self, self._stored.close)

    def gradients(self, site: Site) -> Gradients:
        parts = ("rows", "correlation", "lookups", "products")
        return Gradients(*(self._read(f"{part} {site.name}") for part in parts))

    def position_weights(self, site: Site, tap: Tap) -> dict[str, Tensor]:
        """By sample's digest, a weight of about 1 for each input row of one of the site's taps."""
        name = f"{find_taps(site).index(tap)} {site.name}"
        if (weights := self._read(f"positions {name}")) is None:
            return {}
        digests, counts = (self._array(f"{part} {name}").tolist() for part in ("samples", "counts"))
        return dict(zip(digests, weights.split(counts), strict=True))

    def _read(self, name: str) -> Tensor | None:
        return to_tensor(self._array(name), self._device) if name in self._names else None

    def _array(self, name: str) -> np.ndarray:
        with reading(self._entry):
            return self._stored[name]


def digest_for(tap: Tap, sample: Sample) -> str:
    """That of the sample, or of its part that the tap's function runs."""
    return sample.parts.get(tap.use.function.name, sample).digest


class _Sums:
    """One site's part of the profile, as it builds up."""

    def __init__(self, site: Site, device: torch.device) -> None:
        self.site, self._dtype = site, product_dtype(site, device)
        self.energy = stored_weight(site, device).square_().mean().item()
        self.taps, self.lookups = find_taps(site), find_lookups(site)
        self.sums: dict[str, Tensor] = {}
        self.positions: dict[tuple[Hashable, str], list[Tensor]] = defaultdict(list)
        self._wanted = max(_FEWEST_CORRELATED, _ROWS_PER_CORRELATED_ROW * site.layout.rows)

    def observers(self, sample: Sample) -> dict[Op, Observer]:
        found: dict[Op, Observer] = dict.fromkeys(self.lookups, self._at_lookup)
        for tap in self.taps:
            if (key := (tap.key, digest_for(tap, sample))) not in self.positions:
                found[tap.use.op] = partial(self._at_product, tap, self.positions[key])
        return found

    def _at_lookup(self, arguments: Mapping[str, Any], result: Tensor) -> None:
        def add(gradient: Tensor) -> None:
            D = gradient.reshape(-1, self.site.layout.columns)
            self._add("lookups", D.T @ D)

        result.requires_grad_().register_hook(add)

    def _at_product(
        self, tap: Tap, calls: list[Tensor], arguments: Mapping[str, Any], result: Tensor
    ) -> None:
        if tap.split != "rows":
            return
        with torch.no_grad():
            X = tap.rows(arguments).detach()
        sizes = torch.linalg.vector_norm(X, dim=(0, 2))
        inputs = X[0] if self.lookups and len(X) == 1 else None
        # Gradients arrive in the reverse order of the calls, so each call's place is kept.
        calls.append(norms := torch.zeros_like(sizes))

        def add(gradient: Tensor) -> None:
            D = tap.output_rows(gradient).reshape(len(sizes), -1)
            norms.copy_(torch.linalg.vector_norm(D, dim=1).square_())
            if inputs is not None:
                self._add("products", (inputs.T * norms) @ inputs)
            rows = [sizes.square() @ part.square() for part in D.split(2**10, dim=1)]
            self._add("rows", torch.cat(rows))
            if self._wanted > 0 and tap.problems == 1 and D.shape[1] <= MAX_CORRELATED_ROWS:
                weighted = (D * sizes[:, None]).to(self._dtype)
                self._add("correlation", weighted.T @ weighted)
                self._wanted -= len(D)

        result.requires_grad_().register_hook(add)

    def _add(self, name: str, term: Tensor) -> None:
        self.sums[name] = (
            self.sums[name].add_(term) if name in self.sums else kept(term.float(), True)
        )

    def state(self) -> tuple[Any, ...]:
        keys = [tap.key for tap in self.taps]
        positions = [
            (keys.index(key), digest, calls) for (key, digest), calls in self.positions.items()
        ]
        return self.sums, positions, self._wanted

    def restore(self, state: tuple[Any, ...], device: torch.device) -> None:
        sums, positions, self._wanted = state
        self.sums = {name: kept(total.to(device, copy=True), True) for name, total in sums.items()}
        for index, digest, calls in positions:
            self.positions[self.taps[index].key, digest] = [call.to(device) for call in calls]

    def arrays(self) -> dict[str, np.ndarray]:
        if not all(total.isfinite().all() for total in self.sums.values()):
            raise InputError(
                f"the gradient at '{self.site.name}' holds NaN or inf on the calibration data; "
                "use `method: gptq`, which needs none."
            )
        if (covariance := self.sums.get("correlation")) is not None:
            sizes = covariance.diagonal().sqrt().clamp(min=1e-18)
            self.sums["correlation"] = kept((covariance / sizes / sizes[:, None]).half(), True)
        return {f"{name} {self.site.name}": t.cpu().numpy() for name, t in self.sums.items()}


def write_profile(
    out: Path,
    runner: Runner,
    task: Task,
    samples: Sequence[Sample],
    sites: Sequence[Site],
    seed: int,
    saved: SavedWork,
) -> None:
    device = runner.model.device
    release_constants(runner)
    found = [_Sums(site, device) for site in sites]
    weights = stored_weights(sites, device, lambda site: product_dtype(site, device))
    generator = torch.Generator().manual_seed(seed)
    # Correlations come from the first samples alone, which should be from all over the data.
    shuffled = [samples[index] for index in torch.randperm(len(samples), generator=generator)]
    done = 0
    if saved.state:
        done, random, states = saved.state
        generator.set_state(random.clone())
        for sums, stored in zip(found, states, strict=True):
            sums.restore(stored, device)

    def state() -> tuple[Any, ...]:
        return done, generator.get_state(), [sums.state() for sums in found]

    for sample in progress.track(shuffled[done:], "Taking gradients"):
        observers = {op: own for sums in found for op, own in sums.observers(sample).items()}
        with torch.enable_grad(), observed(observers), repeatable(device):
            probe = task.probe(sample, runner.run(sample, weights), generator)
            if probe.requires_grad:
                probe.backward()
        done += 1
        saved.offer(state)
    arrays: dict[str, Any] = _position_weights(found)
    for sums in found:
        arrays |= sums.arrays()
    np.savez(out, **arrays)


def _position_weights(found: Sequence[_Sums]) -> dict[str, np.ndarray]:
    """Sites that read one activation share a Hessian, so they share their weights too. A site
    counts by the size of its values, as its rounding errors do."""
    totals: dict[Hashable, dict[str, Tensor]] = defaultdict(dict)
    for sums in found:
        for (key, digest), calls in sums.positions.items():
            if calls:
                totals[key][digest] = totals[key].get(digest, 0) + sums.energy * torch.cat(calls)
    arrays = {}
    for sums in found:
        for index, tap in enumerate(sums.taps):
            by_sample = totals[tap.key]
            if by_sample and (squares := torch.cat(list(by_sample.values()))).sum() > 0:
                weights = (squares / squares.mean()) ** _POWER
                name = f"{index} {sums.site.name}"
                weights = weights / weights.mean() + _LEAST_WEIGHT
                arrays[f"positions {name}"] = weights.cpu().numpy()
                arrays[f"samples {name}"] = np.array(list(by_sample))
                arrays[f"counts {name}"] = np.array([len(own) for own in by_sample.values()])
    return arrays
