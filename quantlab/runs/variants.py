"""Give each plan its codes. The results are the variants that a run writes and compares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from quantlab.fitting.activations.eligible import Eligible, find_eligible
from quantlab.fitting.activations.fit import Options, fit_pairs
from quantlab.fitting.activations.plan import ActivationPlan
from quantlab.fitting.activations.smoothing import with_smoothing
from quantlab.fitting.chain.candidates import Candidates
from quantlab.fitting.chain.layers import Calibration
from quantlab.fitting.chain.run import ChainResult, fit_plan, split_off
from quantlab.fitting.chain.state import Record
from quantlab.fitting.chain.steps import ROUNDING, candidate_step, is_single_pass
from quantlab.fitting.methods.settings import Settings
from quantlab.mil.package import Package
from quantlab.mil.write import Replacement
from quantlab.runs.activations import options_of, tell_of
from quantlab.runs.data import RunData, load_model
from quantlab.runs.experiment import Experiment
from quantlab.runs.folder import model_path
from quantlab.support.files import scratch_folder
from quantlab.tasks.data.samples import Dataset
from quantlab.tasks.runner import Runner, release_constants
from quantlab.weights.plan import Plan, changes
from quantlab.weights.schemes import Codes, Scheme, parse_scheme
from quantlab.weights.sites import Site
from quantlab.weights.write import rounded, write_plan

_USUAL = Settings()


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
    settings: Settings = _USUAL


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
    activations: ActivationPlan | None = None

    def write(
        self, out: Path, unsigned_codes: bool, metadata: Mapping[str, str] | None = None
    ) -> Package:
        paired = self.activations.applied(self.package) if self.activations else None
        options = metadata, self.extra, unsigned_codes, paired
        return write_plan(self.package, self.plan, out, self.source.codes, *options)

    def matrix(self, site: Site) -> np.ndarray:
        """The float matrix that a site's codes stand for, whose channels may be rescaled."""
        if not isinstance(self.source, ChainResult):
            return site.matrix()
        rows, columns = self.source.state.rows.get(site), self.source.state.columns.get(site)
        matrix = site.matrix() if rows is None else site.matrix() * rows[:, None]
        return matrix if columns is None else matrix * columns

    def is_same_package(self, other: "Variant") -> bool:
        is_alike = self.source is other.source or self.source == Rounding() == other.source
        is_alike &= self.activations is other.activations
        return is_alike and self.package is other.package and self.plan == other.plan


class Fitter:
    """Fits codes on a run's calibration samples. Each plan is fitted once by each method."""

    def __init__(self, experiment: Experiment, data: RunData, samples: Dataset) -> None:
        recipe, partition = experiment.recipe, experiment.partition
        self._recipe, self._package = recipe, partition.package
        self._chains, self._eligible = experiment.model.chains, experiment.model.eligible
        self._samples, self._is_searched = samples, recipe.search is not None
        self._results: dict[object, ChainResult] = {}
        self._paired: dict[object, Variant] = {}
        sites = [s for s in partition.survey.sites if s.is_weight or s in partition.fixed]
        own = recipe.quantize
        options = sites, recipe.seed, own.negative_scales, own.shrinkage
        self._whole = whole = Calibration(data.reference, data.task, samples, *options)
        fitted_on, self._validation_samples = split_off(samples)
        self._calibration = replace(whole, data=fitted_on)
        if recipe.quantize.activations and recipe.quantize.activations.value("smooth"):
            self._chains = {
                method: with_smoothing(steps, self._calibration, self._eligible)
                for method, steps in self._chains.items()
            }
        self.method, steps = next(iter(self._chains.items()))
        self.is_single_pass = is_single_pass(steps)
        self.method_names = {method.name for step in steps for method in step.methods}
        # A chain's candidates are fitted on the chain's own samples, to share its gradients.
        self.candidates = Candidates(
            candidate_step(steps), whole if self.is_single_pass else self._calibration
        )

    def fit(self, plan: Plan, method: str | None, settings: Settings = _USUAL) -> Variant:
        """With the recipe's activations, unless it takes the search's candidates as they are."""
        config, key = self._recipe.quantize.activations, (method, settings, frozenset(plan.items()))
        if config is None or method is None:
            return self._fit_weights(plan, method, settings)
        if key not in self._paired:
            variant = self._fit_weights(plan, method, settings)
            self._paired[key] = self.paired(variant, self._eligible, options_of(config))
        return self._paired[key]

    def paired(self, variant: Variant, ops: Sequence[Eligible], options: Options) -> Variant:
        """The variant with pairs, which are fitted to its weights as they will be written."""
        task = self._whole.task

        def runner(package: Package) -> Runner:
            return task.runner(load_model(package, self._recipe, "fp32"))

        release_constants(self._whole.runner)
        with scratch_folder() as scratch:
            written = variant.write(model_path(scratch / "weights", variant.package), False)
            plan = fit_pairs(written, ops, options, self._whole, runner)
        return replace(variant, activations=plan, calibration=self._samples)

    def chain(self, plan: Plan, method: str, settings: Settings) -> ChainResult:
        steps = self._chains[method]
        # A baseline must show its own method, and a user's method is what they came to see.
        is_replaceable = method == self.method and all(step.identity for step in steps)
        # The candidates are not smoothed, and the loss that they compete on would not show it.
        is_replaceable &= all(step.kind != "prepares" for step in steps)
        rival = self.candidates if self._is_searched and is_replaceable else None
        own = self._calibration.with_settings(settings)
        return fit_plan(own, self._validation_samples, steps, plan, rival)

    def _fit_weights(self, plan: Plan, method: str | None, settings: Settings) -> Variant:
        if method is None or (method == self.method and self.is_single_pass):
            return self._from_candidates(plan)
        if self._chains[method] == [ROUNDING]:
            return Variant(self._package, plan)
        if (key := (method, settings, frozenset(plan.items()))) not in self._results:
            self._results[key] = self.chain(plan, method, settings)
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
        fitted = fitter.fit(chosen.plan, chosen.method, chosen.settings) if fitter else plain
        variants[name] = replace(fitted, columns=chosen.columns)
    for baseline in (own for own in experiment.recipe.baselines if own.scheme):
        partition = model.baselines[scheme := parse_scheme(str(baseline.scheme))]
        plain = Variant(partition.package, partition.uniform(scheme))
        if fitter and baseline.activations:
            ops = find_eligible(partition.package, partition.survey.sites)
            plain = fitter.paired(plain, ops, Options(baseline.activations, is_plain=True))
        variants[baseline.name] = plain
    own, config = variants["quantized"].activations, experiment.recipe.quantize.activations
    if own and config and experiment.data:
        tell_of(own, config, experiment.data.task.objective)
    return variants
