"""Score a plan on each sample, using cached candidates."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from quantlab.fitting.chain.candidates import Candidates
from quantlab.fitting.chain.scorer import WeightScorer
from quantlab.fitting.statistics.matrices import decoded_weight
from quantlab.mil.package import Package
from quantlab.runtime.lazy_weights import LazyWeights
from quantlab.runtime.prefixes import Prefixes
from quantlab.support.errors import QuantlabWarning, recorded_warnings
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.runner import Outputs, Runner
from quantlab.tasks.task import Measures, Task
from quantlab.weights.plan import Plan, changes
from quantlab.weights.schemes import Scheme
from quantlab.weights.sites import Site
from quantlab.weights.write import write_plan


class PlanScorer:
    """Writes no package. Between plans, only the sites whose scheme differs are decoded again,
    and the ops before the first of them are not run again."""

    def __init__(
        self, scorer: WeightScorer, candidates: Candidates, sites: Collection[Site]
    ) -> None:
        self._scorer, self._candidates = scorer, candidates
        self._schemes: Plan = {}
        self._weights = LazyWeights()
        self._prefixes = Prefixes({op for site in sites for op in site.ops}, len(scorer.samples))

    def measures(self, plan: Plan) -> Iterator[Measures]:
        schemes, device = changes(plan), self._scorer.model.model.device
        for site in {*schemes, *self._schemes}:
            if (scheme := schemes.get(site)) != self._schemes.get(site):
                make = partial(_decoded, self._candidates, site, device)
                self._weights.put(site.ops, partial(make, scheme) if scheme else None)
        self._schemes = schemes
        versions = {op: scheme.name for site, scheme in schemes.items() for op in site.ops}
        return self._scorer.measures(self._weights, partial(self._prefixes.reused, versions))


def _decoded(candidates: Candidates, site: Site, device: torch.device, scheme: Scheme) -> Tensor:
    return decoded_weight(site, candidates.codes(site, scheme), device)


@dataclass(frozen=True)
class PackageScorer:
    """Writes each plan at `place` and runs that. Free decoding, and so WER, needs a real package.

    The float model's outputs stay in memory, as those of speech are small.
    """

    task: Task
    reference: Runner
    runner_of: Callable[[Package], Runner]
    samples: Sequence[Sample]
    candidates: Candidates
    place: Path
    unsigned_codes: bool = False
    _expected: dict[int, Outputs] = field(default_factory=dict)

    def measures(self, plan: Plan) -> Iterator[Measures]:
        source, codes = self.reference.model.package, self.candidates.codes
        # Only a package that the run keeps is worth a warning.
        with (
            recorded_warnings(),
            warnings.catch_warnings(action="ignore", category=QuantlabWarning),
        ):
            written = write_plan(
                source, plan, self.place, codes, unsigned_codes=self.unsigned_codes
            )
        runner = self.runner_of(written)
        for index, sample in enumerate(self.samples):
            with torch.inference_mode():
                if index not in self._expected:
                    self._expected[index] = self.reference.run(sample)
                measured = self.task.measure(sample, runner.run(sample), self._expected[index])
            yield measured
