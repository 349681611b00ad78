"""Give each plan its codes. The results are the variants that a run writes and compares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from quantlab.fitting.chain.candidates import Candidates
from quantlab.fitting.chain.layers import Calibration
from quantlab.fitting.chain.run import ChainResult, fit_plan, split_off
from quantlab.fitting.chain.state import Record
from quantlab.fitting.chain.steps import ROUNDING, candidate_step, is_single_pass
from quantlab.mil.package import Package
from quantlab.mil.write import Replacement
from quantlab.runs.data import RunData
from quantlab.runs.experiment import Experiment
from quantlab.tasks.data.samples import Dataset
from quantlab.weights.plan import Plan, changes
from quantlab.weights.schemes import Codes, Scheme
from quantlab.weights.sites import Site
from quantlab.weights.write import rounded, write_plan


class CodeSource(Protocol):
    """Plain rounding, cached candidates, or the result of a chain of methods."""

    def codes(self, site: Site, scheme: Scheme) -> Codes: ...

    def method_of(self, site: Site, scheme: Scheme) -> str: ...


@dataclass(frozen=True)
class Rounding:
    def codes(self, site: Site, scheme: Scheme) -> Codes:
        return rounded(site, scheme)

    def method_of(self, site: Site, scheme: Scheme) -> str:
        return ROUNDING.name


@dataclass(frozen=True)
class ChosenPlan:
    """A plan that has no codes yet. With no `method`, it takes the search's candidates."""

    plan: Plan
    method: str | None
    columns: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Variant:
    """A plan for `package`, with the codes that `method` made from `calibration`.

    `extra` holds the gains and biases that changed, and `columns` go into its row of the results.
    """

    package: Package
    plan: Plan
    method: str = ROUNDING.name
    source: CodeSource = field(default_factory=Rounding)
    calibration: Dataset | None = None
    extra: Sequence[Replacement] = ()
    steps: Sequence[Record] = ()
    columns: Mapping[str, object] = field(default_factory=dict)

    def write(
        self, out: Path, unsigned_codes: bool, metadata: Mapping[str, str] | None = None
    ) -> Package:
        codes = self.source.codes
        return write_plan(self.package, self.plan, out, codes, metadata, self.extra, unsigned_codes)

    def is_same_package(self, other: "Variant") -> bool:
        is_alike = self.source is other.source or self.source == Rounding() == other.source
        return is_alike and self.package is other.package and self.plan == other.plan


class Fitter:
    """Fits codes on a run's calibration samples. Each plan is fitted once by each method."""

    def __init__(self, experiment: Experiment, data: RunData, samples: Dataset) -> None:
        recipe, partition = experiment.recipe, experiment.partition
        self._package, self._chains = partition.package, experiment.model.chains
        self._samples, self._is_searched = samples, recipe.search is not None
        self._results: dict[object, ChainResult] = {}
        self.method, steps = next(iter(self._chains.items()))
        self.is_single_pass = is_single_pass(steps)
        sites = [s for s in partition.survey.sites if s.is_weight or s in partition.fixed]
        options = sites, recipe.seed, recipe.quantize.negative_scales
        whole = Calibration(data.reference, data.task, samples, *options)
        fitted_on, self._validation_samples = split_off(samples)
        self._calibration = replace(whole, data=fitted_on)
        # A chain's candidates are fitted on the chain's own samples, to share its gradients.
        self.candidates = Candidates(
            candidate_step(steps), whole if self.is_single_pass else self._calibration
        )

    def fit(self, plan: Plan, method: str | None) -> Variant:
        if method is None or (method == self.method and self.is_single_pass):
            return self._from_candidates(plan)
        steps, key = self._chains[method], (method, frozenset(plan.items()))
        if steps == [ROUNDING]:
            return Variant(self._package, plan)
        if key not in self._results:
            # A baseline must show its own method, and a user's method is what they came to see.
            is_replaceable = method == self.method and all(step.identity for step in steps)
            rival = self.candidates if self._is_searched and is_replaceable else None
            inputs = self._calibration, self._validation_samples
            self._results[key] = fit_plan(*inputs, steps, plan, rival)
        result = self._results[key]
        changed, records = result.replacements(), result.state.records
        return Variant(self._package, plan, method, result, self._samples, changed, records)

    def _from_candidates(self, plan: Plan) -> Variant:
        own = self.candidates
        own.build({site: [scheme] for site, scheme in changes(plan).items()})
        used = self._samples if own.step.needs_data or self._is_searched else None
        return Variant(self._package, plan, own.step.name, own, used)


def make_fitter(experiment: Experiment) -> Fitter | None:
    """None if the run has no calibration samples."""
    data = experiment.data
    return Fitter(experiment, data, data.calibration) if data and data.calibration else None


def fit_variants(
    experiment: Experiment, fitter: Fitter | None, plans: Mapping[str, ChosenPlan]
) -> dict[str, Variant]:
    """The chosen plans, then the baselines: the first plan by other methods, and plain schemes."""
    model, variants = experiment.model, {}
    others = {name: ChosenPlan(plans["quantized"].plan, name) for name in list(model.chains)[1:]}
    for name, chosen in {**plans, **others}.items():
        plain = Variant(experiment.partition.package, chosen.plan)
        fitted = fitter.fit(chosen.plan, chosen.method) if fitter else plain
        variants[name] = replace(fitted, columns=chosen.columns)
    for scheme, partition in model.baselines.items():
        variants[scheme.name] = Variant(partition.package, partition.uniform(scheme))
    return variants
