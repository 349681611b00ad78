"""Present a chain's state to methods as a `Network`, and to the executor as weights."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlab.fitting.chain.layers import Calibration
from quantlab.fitting.chain.scorer import WeightScorer
from quantlab.fitting.chain.state import ChainState
from quantlab.fitting.methods.interface import Format, Layer
from quantlab.fitting.statistics.folds import find_folds
from quantlab.fitting.statistics.hessians import input_statistics
from quantlab.fitting.statistics.matrices import (
    as_weight,
    kept_codes,
    product_dtype,
    stored_weights,
)
from quantlab.fitting.statistics.statistics import Fold, Statistics
from quantlab.fitting.statistics.vectors import Vector
from quantlab.runtime.half import HalfPrecisionError
from quantlab.runtime.lazy_weights import LazyWeights, TrackedWeights
from quantlab.runtime.saved_work import SavedWork
from quantlab.runtime.tensors import to_tensor
from quantlab.tasks.runner import release_constants, whole
from quantlab.tasks.task import NonFiniteOutputError
from quantlab.weights.sites import Site

_SCALING_SHARE = 4
"""Channel scales are a few numbers per layer, so one sample in this many is enough."""

_FEWEST_SCALING_SAMPLES = 8


class SiteNetwork:
    """The `Network` of one step. Its keys are sites and vectors, and it changes `state`."""

    def __init__(
        self,
        calibration: Calibration,
        formats: Mapping[Site, Format],
        vectors: Sequence[Vector],
        scorer: WeightScorer | None,
        state: ChainState,
        saved: SavedWork,
    ) -> None:
        self._calibration, self._vectors, self.scorer = calibration, vectors, scorer
        self.state, self.device = state, calibration.runner.model.device
        self.saved, self.settings = saved, calibration.settings
        self.formats: Mapping[Any, Format] = formats
        self.codes: dict[Any, Any] = state.codes
        self.gains: dict[Any, np.ndarray] = {
            vector: state.vectors.get(vector, vector.values) for vector in vectors if vector.is_gain
        }
        self.samples, self.seed = len(calibration.data.samples), calibration.seed
        # bfloat16 has 8 bits, so its own error would hide that of 8-bit weights.
        self._is_coarse = any(form.scheme.bits < 8 for form in formats.values())
        self._rescaled: set[Site] = set()
        self._measured = [] if state.loss is None else [(self._contents(), state.loss)]

    def folds(self) -> Sequence[Fold]:
        return list(find_folds(self._calibration.runner.executors, self.formats, self._vectors))

    def weight(self, key: Any) -> Tensor:
        matrix = to_tensor(key.matrix(), self.device)
        if key in self.state.rows:
            matrix *= to_tensor(self.state.rows[key], self.device)[:, None]
        if key in self.state.columns:
            matrix *= to_tensor(self.state.columns[key], self.device)
        return matrix

    def layer(self, site: Site, statistics: Statistics | None, with_gradients: bool) -> Layer:
        gradients = self._calibration.profile.gradients(site) if with_gradients else None
        if gradients and gradients.rows is not None and site in self.state.rows:
            factors = to_tensor(self.state.rows[site], self.device)
            gradients = replace(gradients, rows=gradients.rows / factors**2)
        form, codes = self.formats[site], self.codes.get(site)
        given = site.name, self.weight(site), form, statistics, gradients, codes
        return Layer(*given, settings=self.settings, shrinkage=self._calibration.shrinkage)

    def layers(
        self, keys: Sequence[Any], done: Collection[Any] = ()
    ) -> Iterator[tuple[Hashable, Layer]]:
        calibration = self._calibration
        count = max(self.samples // _SCALING_SHARE, min(self.samples, _FEWEST_SCALING_SAMPLES))
        for sites, statistics in input_statistics(
            calibration.runner,
            calibration.data.take(count).samples,
            keys,
            weights=self.float_weights(),
            profile=calibration.profile,
            done=done,
        ):
            yield from (
                (site, self.layer(site, statistics, True)) for site in sites if site not in done
            )

    def rescale(self, fold: Fold, factors: Tensor) -> None:
        scales, state = factors.cpu().numpy(), self.state
        if (scales == 1).all():
            return
        mappings: Sequence[Mapping[Any, Tensor]] = fold.readers, fold.writers, fold.vectors
        readers, writers, vectors = ({k: scales[c.numpy()] for k, c in m.items()} for m in mappings)
        values = {v: state.vectors.get(v, v.values) / own for v, own in vectors.items()}
        if any(np.abs(new).max() > np.finfo(v.values.dtype).max for v, new in values.items()):
            return
        for vector, new in values.items():
            state.vectors[vector] = new.astype(vector.values.dtype)
            if vector in self.gains:
                self.gains[vector] = state.vectors[vector]
        for site, own in readers.items():
            state.columns[site] = state.columns.get(site, 1) * own
        for site, own in writers.items():
            state.rows[site] = state.rows.get(site, 1) / own
        self._rescaled.update(readers, writers)

    def product_dtype(self, key: Any) -> torch.dtype:
        return product_dtype(key, self.device) if self._is_coarse else torch.float32

    def loss(self, sample: int, values: Callable[[Hashable], Tensor]) -> Tensor:
        runner, own = self._calibration.runner, self._calibration.data.samples[sample]
        with torch.no_grad():
            expected = {name: whole(v) for name, v in runner.run(own, self._teacher).items()}

        def make(key: Site | Vector) -> Tensor:
            if isinstance(key, Site):
                return as_weight(key.layout, values(key))
            if key in self.gains:
                return values(key)
            return to_tensor(self.state.vectors[key], self.device)

        keys = {*self.codes, *self.state.vectors, *self.gains}
        weights = TrackedWeights().of(keys, make)
        return self._calibration.task.divergence(own, runner.run(own, weights), expected)

    def validation_loss(self) -> float:
        """Infinite if the model overflows or gives NaN."""
        assert self.scorer is not None
        self.settle()
        contents = self._contents()
        for earlier, loss in self._measured:
            if all(a is b for a, b in zip(earlier, contents, strict=True)):
                return loss
        try:
            loss = float(np.mean(list(self.scorer.losses(self.state.weights(self.device)))))
        except (HalfPrecisionError, NonFiniteOutputError):
            loss = np.inf
        self._measured.append((contents, loss))
        return loss

    def settle(self) -> None:
        """Bring the state up to date with what a method rescaled, and the gains that it changed."""
        for site in self._rescaled:
            layer = Layer(site.name, self.weight(site), self.formats[site])
            self.codes[site] = kept_codes(layer.encoded())
        self._rescaled.clear()
        self.state.vectors.update({v: new for v, new in self.gains.items() if new is not v.values})

    def float_weights(self) -> LazyWeights:
        """The float weights and vectors, with their channels rescaled."""
        return self.state.vector_weights(self.device).of(
            self.formats, lambda s: as_weight(s.layout, self.weight(s)).to(self.product_dtype(s))
        )

    def _contents(self) -> list[Any]:
        return [*(self.codes.get(site) for site in self.formats), *self.gains.values()]

    @cached_property
    def _teacher(self) -> LazyWeights:
        release_constants(self._calibration.runner)
        return stored_weights(self.formats, self.device, self.product_dtype)
