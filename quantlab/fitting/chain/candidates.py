"""Each site's codes under each scheme, made once and kept in the cache.

Statistics come from the float model, so a site's codes do not depend on any other site's scheme,
and any plan can be put together from them.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from quantlab.fitting.chain.layers import (
    Calibration,
    Seen,
    seen_by,
    site_statistics,
    through,
    warn_of_few_rows,
)
from quantlab.fitting.chain.state import codes_of
from quantlab.fitting.chain.steps import Step
from quantlab.fitting.methods.interface import Layer
from quantlab.fitting.statistics.matrices import float_matrix
from quantlab.fitting.statistics.statistics import Statistics
from quantlab.runtime.accelerators import repeatable
from quantlab.support import progress
from quantlab.support.cache import cached, entry_path, fingerprint, reading
from quantlab.weights.schemes import Codes, Scheme
from quantlab.weights.schemes.affine import Affine
from quantlab.weights.schemes.palette import Palette
from quantlab.weights.sites import Site
from quantlab.weights.write import rounded


class Candidates:
    """Codes by one step. Schemes given to it must already be fitted to their sites.

    `key` stands for all that the codes depend on.
    """

    def __init__(self, step: Step, calibration: Calibration) -> None:
        self.step = step
        self._calibration = calibration
        uses_gradients = calibration.needs_profile(step)
        options = calibration.negative_scales, uses_gradients and calibration.profile_key
        self.key = fingerprint(calibration.key, step.identity, options)

    def build(self, wanted: Mapping[Site, Sequence[Scheme]]) -> None:
        """Calibrate, if the cache lacks any of these."""
        stored = {site: [s for s in wanted[site] if self._is_stored(s)] for site in wanted}
        missing = [s for s in stored if not all(self._path(s, to).exists() for to in stored[s])]
        if missing:
            with (
                progress.stage(f"Calibrating with {self.step.name}", len(missing)) as advance,
                repeatable(self._calibration.runner.model.device),
            ):
                found = (
                    ((site, None) for site in missing)
                    if self.step.name == "rtn"
                    else site_statistics(self._calibration, self.step, missing)
                )
                for site, statistics in found:
                    for scheme in stored[site]:
                        write = partial(self._write, site, scheme, statistics)
                        cached(self._name(site, scheme), write)
                    advance()
        warn_of_few_rows({site: self._seen(site, own[0]) for site, own in stored.items() if own})

    def codes(self, site: Site, scheme: Scheme) -> Codes:
        if not self._is_stored(scheme):
            return rounded(site, scheme)
        with reading(self._path(site, scheme)) as entry, np.load(entry) as stored:
            return codes_of({name: stored[name] for name in stored if name != "seen"})

    def method_of(self, site: Site, scheme: Scheme) -> str:
        """What made a site's codes: rounding, where there were no statistics."""
        return self.step.name if self._is_stored(scheme) and self._seen(site, scheme)[0] else "rtn"

    def _is_stored(self, scheme: Scheme) -> bool:
        """Affine rounding is faster than reading its result."""
        return isinstance(scheme, Palette if self.step.name == "rtn" else Palette | Affine)

    def _name(self, site: Site, scheme: Scheme) -> str:
        return f"candidates/{self.key}/{fingerprint(site.name)}.{scheme.name}.npz"

    def _path(self, site: Site, scheme: Scheme) -> Path:
        return entry_path(self._name(site, scheme))

    def _write(self, site: Site, scheme: Scheme, statistics: Statistics | None, out: Path) -> None:
        assert isinstance(scheme, Affine | Palette)
        own = self._calibration
        weight = float_matrix(site, own.runner.model.device)
        gradients = own.profile.gradients(site) if own.needs_profile(self.step) else None
        layer = Layer(site.name, weight, own.format_of(site, scheme), statistics, gradients)
        layer = through(self.step, layer)
        np.savez(out, seen=seen_by(layer), **vars(layer.encoded()))

    def _seen(self, site: Site, scheme: Scheme) -> Seen:
        with reading(self._path(site, scheme)) as entry, np.load(entry) as stored:
            rows, inputs = stored["seen"].tolist()
        return rows, inputs
