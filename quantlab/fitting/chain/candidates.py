"""Compute each site's codes under each scheme once, and keep them in the cache.

Statistics come from the float model, so a site's codes do not depend on any other site's scheme,
and any plan can be put together from them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from quantlab.fitting.chain import layers
from quantlab.fitting.chain.steps import ROUNDING, Step
from quantlab.fitting.methods.interface import Layer
from quantlab.fitting.statistics.statistics import Statistics
from quantlab.runtime.accelerators import repeatable
from quantlab.runtime.tensors import to_tensor
from quantlab.support import progress
from quantlab.support.cache import cached, entry_path, fingerprint, is_cached, reading
from quantlab.weights.schemes import Codes, Scheme
from quantlab.weights.sites import Site
from quantlab.weights.write import rounded

_VERSION = 5
"""Part of the cache key, but not of a study's: raise it when the same step would give other codes
and the trials that studies hold are still of use."""


class Candidates:
    """The codes that one step makes. Schemes must already be fitted to their sites.

    `key` identifies the inputs, and a study stores it. `entry_key` names the cache entries, and
    also says whether gradients were computed in bfloat16.
    """

    def __init__(self, step: Step, calibration: layers.Calibration) -> None:
        self.step = step
        self._calibration = calibration
        uses_gradients = calibration.needs_profile(step)
        options = calibration.negative_scales, uses_gradients and calibration.profile_key
        # Left out where it is off, so that the studies of format 1 keep their key.
        shrinkage = ["shrinkage"] if uses_gradients and calibration.shrinkage else []
        self.key = fingerprint(calibration.key, step.identity, options, *shrinkage)
        versioned = fingerprint(_VERSION, self.key)
        self.entry_key = calibration.entry_key(versioned) if uses_gradients else versioned

    def build(self, wanted: Mapping[Site, Sequence[Scheme]]) -> None:
        """Compute the codes that the cache lacks."""
        calibration = self._calibration
        stored = {site: [s for s in wanted[site] if self._is_stored(s)] for site in wanted}
        lacking = {s: [to for to in stored[s] if not is_cached(self._name(s, to))] for s in stored}
        missing = [site for site, schemes in lacking.items() if schemes]
        if work := sum(site.layout.size for site in missing):
            if calibration.needs_profile(self.step):
                _ = calibration.profile  # Taken first, or it would count towards the time left.
            with (
                progress.stage(f"Calibrating with {self.step.name}", len(missing), work) as advance,
                repeatable(calibration.runner.model.device),
            ):
                for site, statistics in layers.site_statistics(calibration, self.step, missing):
                    for scheme in lacking[site]:
                        write = partial(self._write, site, scheme, statistics)
                        cached(self._name(site, scheme), write)
                    advance(site.layout.size)
        layers.warn_of_few_rows({s: self._seen(s, own[0]) for s, own in stored.items() if own})

    def codes(self, site: Site, scheme: Scheme) -> Codes:
        if not self._is_stored(scheme):
            return rounded(site, scheme)
        with reading(self._path(site, scheme)) as entry, np.load(entry) as stored:
            return scheme.codes_type(**{name: stored[name] for name in stored if name != "seen"})

    def method_of(self, site: Site, scheme: Scheme) -> str:
        """The name of the step, or of rounding if the site had no statistics."""
        is_fitted = self._is_stored(scheme) and self._seen(site, scheme)[0]
        return (self.step if is_fitted else ROUNDING).name

    def _is_stored(self, scheme: Scheme) -> bool:
        """Rounding is faster than reading its result, unless it has to fit tables."""
        return scheme.has_codes and (self.step.needs_data or scheme.uses_tables)

    def _name(self, site: Site, scheme: Scheme) -> str:
        return f"candidates/{self.entry_key}/{fingerprint(site.name)}.{scheme.name}.npz"

    def _path(self, site: Site, scheme: Scheme) -> Path:
        return entry_path(self._name(site, scheme))

    def _write(self, site: Site, scheme: Scheme, statistics: Statistics | None, out: Path) -> None:
        own = self._calibration
        weight = to_tensor(site.matrix(), own.runner.model.device)
        gradients = own.profile.gradients(site) if own.needs_profile(self.step) else None
        layer = Layer(site.name, weight, own.format_of(site, scheme), statistics, gradients)
        layer = layers.through(self.step, replace(layer, shrinkage=own.shrinkage))
        np.savez(out, seen=layers.seen_by(layer), **vars(layer.encoded()))

    def _seen(self, site: Site, scheme: Scheme) -> layers.Seen:
        with reading(self._path(site, scheme)) as entry, np.load(entry) as stored:
            rows, inputs = stored["seen"].tolist()
        return rows, inputs
