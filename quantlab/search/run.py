"""A whole search: candidates, then sensitivity, then the study."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from optuna.trial import FrozenTrial

from quantlab.cache import cached, fingerprint
from quantlab.calibrate.sensitivity import estimate_losses
from quantlab.data.samples import Dataset
from quantlab.errors import warn
from quantlab.fitting.bench import Bench
from quantlab.fitting.candidates import Candidates
from quantlab.search.measure import PlanBench
from quantlab.search.space import Space
from quantlab.search.study import Outcome, open_study, optimize
from quantlab.sites import Site
from quantlab.tasks.runner import Runner
from quantlab.tasks.task import Task

SENSITIVITY_SAMPLES = 8

_SENSITIVITY_VERSION = 1
"""Part of the cache key: raise it when the same input would give other estimates."""


@dataclass(frozen=True)
class Search:
    """`reference` runs the float model in fp32, and `trial_runner` at the precision of trials."""

    space: Space
    candidates: Candidates
    task: Task
    reference: Runner
    trial_runner: Runner
    calibration: Dataset
    held_out: Dataset
    seed: int

    def run(
        self, file: Path, trials: int, report: Callable[[Sequence[FrozenTrial]], None]
    ) -> Outcome:
        """Run or resume the study in `file`. `report` gets its trials, however the run ends."""
        with open_study(file, self._identity(), self.seed) as study:
            study.set_user_attr("sites", [site.name for site in self.space.sites])
            self.candidates.build(self.space.candidates())
            losses = self._sensitivity()
            self._warn_of_idle(losses)
            with tempfile.TemporaryDirectory(prefix="quantlab-") as scratch:
                samples = self.held_out.samples
                bench = PlanBench(
                    Bench(self.trial_runner, self.reference, self.task, samples, Path(scratch)),
                    self.candidates,
                )
                try:
                    return optimize(
                        study, self.space, losses, lambda c: bench.loss(self.space.plan(c)), trials
                    )
                finally:
                    report(study.trials)

    def _warn_of_idle(self, losses: np.ndarray) -> None:
        by_site = zip(self.space.sites, losses.swapaxes(0, 1), strict=True)
        if idle := [site for site, own in by_site if not own.any()]:
            warn(
                f"{len(idle)} weight(s), such as '{idle[0].name}', have no effect on the "
                "calibration data, so they take the smallest scheme; fix them by a rule if "
                "other data uses them."
            )

    def _identity(self) -> dict[str, str]:
        fixed = {site.name: scheme.name for site, scheme in self.space.prepared.fixed.items()}
        return {
            "the model": self.reference.model.package.digest,
            "the data": fingerprint(self.calibration.digest, self.held_out.digest),
            "the method or what it is fitted on": self.candidates.key,
            "the schemes": ", ".join(scheme.name for scheme in self.space.schemes),
            "the rules": fingerprint(fixed),
            "the budget": str(self.space.budget_bytes),
            "the precision": self.trial_runner.model.precision,
            "the seed": str(self.seed),
        }

    def _sensitivity(self) -> np.ndarray:
        sites, schemes = self.space.sites, self.space.schemes
        samples = self.calibration.take(
            min(SENSITIVITY_SAMPLES, len(self.calibration.samples))
        ).samples

        def alternatives(site: Site) -> Iterator[np.ndarray | None]:
            for fitted in (scheme.fitted(site.layout) for scheme in schemes):
                is_same = site.is_stored_in(fitted)
                yield None if is_same else self.candidates.codes(site, fitted).decode()

        def write(out: Path) -> None:
            losses = estimate_losses(
                self.reference, self.task, samples, sites, alternatives, len(schemes), self.seed
            )
            np.save(out, losses)

        names = [site.name for site in sites], [scheme.name for scheme in schemes]
        key = fingerprint(
            _SENSITIVITY_VERSION, self.candidates.key, self.task.name, names, self.seed
        )
        return np.load(cached(f"sensitivity/{key}.npy", write))
