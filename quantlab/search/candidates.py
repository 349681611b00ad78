"""Each site's codes under each scheme, made once and kept in the cache.

Statistics come from the float model, so a site's codes do not depend on any other site's scheme,
and any plan can be put together from them.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from quantlab import progress
from quantlab.cache import cache_root, cached, fingerprint
from quantlab.calibrate.hessians import input_statistics
from quantlab.calibrate.statistics import Statistics
from quantlab.data.samples import Dataset
from quantlab.errors import warn
from quantlab.methods import METHODS, Encoder, Method, encode
from quantlab.quantize import rounded
from quantlab.schemes import Encoded, Scheme
from quantlab.schemes.affine import Affine, AffineCodes
from quantlab.sites import Site
from quantlab.tasks.runner import Runner


class Candidates:
    """Codes by one method. Without `runner` and `data`, only rounding is possible.

    Schemes given to it must already be fitted to their sites. `key` stands for all that the
    codes depend on.
    """

    def __init__(
        self,
        method: Method,
        runner: Runner | None = None,
        data: Dataset | None = None,
        *,
        negative_scales: bool = True,
    ) -> None:
        self._method = method
        self._runner = runner
        self._data = data
        self._negative_scales = negative_scales
        self.key = ""
        if runner is not None and data is not None:
            model = runner.model
            functions = [model.package.functions.index(e.function) for e in model.executors]
            options = method.name, method.version, negative_scales
            self.key = fingerprint(model.package.digest, functions, data.digest, options)

    def build(self, wanted: Mapping[Site, Sequence[Scheme]]) -> None:
        """Calibrate, if the cache lacks any of these."""
        fitted = {site: [s for s in wanted[site] if self._is_calibrated(s)] for site in wanted}
        missing = [
            site for site in fitted if not all(self._path(site, s).exists() for s in fitted[site])
        ]
        if missing:
            assert self._runner is not None and self._data is not None
            with progress.stage(f"Calibrating with {self._method.name}", len(missing)) as advance:
                for sites, statistics in input_statistics(
                    self._runner, self._data.samples, missing
                ):
                    method = self._method if statistics else METHODS["rtn"]
                    encoder = method.fit(statistics, negative_scales=self._negative_scales)
                    for site in sites:
                        for scheme in fitted[site]:
                            self._store(site, scheme, encoder, statistics)
                        advance()
        self._warn_of_few_rows({site: schemes[0] for site, schemes in fitted.items() if schemes})

    def codes(self, site: Site, scheme: Scheme) -> Encoded:
        if not self._is_calibrated(scheme):
            return rounded(site, scheme)
        with np.load(self._path(site, scheme)) as stored:
            return AffineCodes(stored["codes"], stored["scale"], stored["zero_point"])

    def method_of(self, site: Site, scheme: Scheme) -> str:
        """The method that made a site's codes: rounding, where there were no statistics."""
        return (
            self._method.name
            if self._is_calibrated(scheme) and self._seen(site, scheme)[0]
            else "rtn"
        )

    def _is_calibrated(self, scheme: Scheme) -> bool:
        return self._method.needs_calibration and isinstance(scheme, Affine)

    def _name(self, site: Site, scheme: Scheme) -> str:
        return f"candidates/{self.key}/{fingerprint(site.name)}.{scheme.name}.npz"

    def _path(self, site: Site, scheme: Scheme) -> Path:
        return cache_root() / self._name(site, scheme)

    def _store(
        self, site: Site, scheme: Scheme, encoder: Encoder, statistics: Statistics | None
    ) -> None:
        def write(out: Path) -> None:
            seen = (statistics.count, statistics.hessian.shape[-1]) if statistics else (0, 0)
            np.savez(out, seen=seen, **vars(encode(site.matrix(), scheme, site.layout, encoder)))

        cached(self._name(site, scheme), write)

    def _seen(self, site: Site, scheme: Scheme) -> list[int]:
        """How many rows calibration gave the site, and how many inputs each had."""
        with np.load(self._path(site, scheme)) as stored:
            return stored["seen"].tolist()

    def _warn_of_few_rows(self, built: Mapping[Site, Scheme]) -> None:
        seen = {site: self._seen(site, scheme) for site, scheme in built.items()}
        if starved := [site for site, (rows, inputs) in seen.items() if rows < inputs]:
            rows, inputs = seen[starved[0]]
            warn(
                f"calibration gives {len(starved)} site(s) fewer rows than layer inputs "
                f"('{starved[0].name}': {rows} rows, {inputs} inputs), so they may be overfitted; "
                "give more calibration data."
            )
