"""The packages that a run writes and compares: the one asked for, and its baselines."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from quantlab.fitting.chain.candidates import Candidates
from quantlab.fitting.chain.layers import Calibration
from quantlab.fitting.chain.run import fit_plan, split_off
from quantlab.fitting.chain.state import Record
from quantlab.fitting.chain.steps import candidate_step, is_single_pass
from quantlab.mil.package import Package
from quantlab.mil.write import Replacement
from quantlab.runs.experiment import Experiment
from quantlab.weights.plan import Plan, changes, warn_of_surprises
from quantlab.weights.schemes import Codes, Scheme, parse_scheme
from quantlab.weights.sites import Site
from quantlab.weights.write import rounded, write_plan


@dataclass(frozen=True)
class Variant:
    """A plan for `package`, with the codes that `method` made. `extra` are its gains and biases.

    `columns` go into its row of the results.
    """

    package: Package
    plan: Plan
    method: str = "rtn"
    codes: Callable[[Site, Scheme], Codes] = rounded
    method_of: Callable[[Site, Scheme], str] = lambda site, scheme: "rtn"
    extra: Sequence[Replacement] = ()
    steps: Sequence[Record] = ()
    is_calibrated: bool = False
    columns: Mapping[str, object] = field(default_factory=dict)

    def write(self, out: Path, metadata: Mapping[str, str] | None = None) -> Package:
        return write_plan(self.package, self.plan, out, self.codes, metadata, self.extra)

    def is_same_package(self, other: "Variant") -> bool:
        alike = self.package is other.package and self.codes == other.codes
        return alike and self.plan == other.plan


class Builder:
    """Gives an experiment's plans their codes. It must have calibration data."""

    def __init__(self, experiment: Experiment) -> None:
        recipe, data = experiment.recipe, experiment.calibration
        assert data and experiment.reference and experiment.task
        self._experiment, prepared = experiment, experiment.prepared
        self._method, steps = next(iter(experiment.chains.items()))
        sites = [site for site in prepared.survey.sites if site.is_weight or site in prepared.fixed]
        options = sites, recipe.seed, recipe.quantize.negative_scales
        whole = Calibration(experiment.reference, experiment.task, data, *options)
        fitted_on, self._validation_samples = split_off(data)
        self._calibration = replace(whole, data=fitted_on)
        self.is_single_pass = is_single_pass(steps)
        # A chain's candidates are fitted on the chain's own samples, to share its gradients.
        self.candidates = Candidates(
            candidate_step(steps), whole if self.is_single_pass else self._calibration
        )

    def from_candidates(self, plan: Plan) -> Variant:
        own, package = self.candidates, self._experiment.prepared.package
        own.build({site: [scheme] for site, scheme in changes(plan).items()})
        used = own.step.name != "rtn" or self._experiment.recipe.search is not None
        return Variant(package, plan, own.step.name, own.codes, own.method_of, is_calibrated=used)

    def by_own_method(self, plan: Plan) -> Variant:
        return self.from_candidates(plan) if self.is_single_pass else self.by(self._method, plan)

    def by(self, method: str, plan: Plan) -> Variant:
        experiment = self._experiment
        fitted = fit_plan(
            self._calibration, self._validation_samples, experiment.chains[method], plan
        )
        return Variant(
            experiment.prepared.package,
            plan,
            method,
            fitted.codes,
            fitted.method_of,
            fitted.replacements(),
            fitted.state.records,
            is_calibrated=True,
        )


def planned(experiment: Experiment, builder: Builder | None) -> Variant:
    """The package of a recipe that has no search."""
    recipe, prepared = experiment.recipe, experiment.prepared
    plan = prepared.uniform(parse_scheme(recipe.quantize.scheme))
    warn_of_surprises(plan, recipe.target.compute)
    return builder.by_own_method(plan) if builder else Variant(prepared.package, plan)


def baselines(experiment: Experiment, builder: Builder | None, plan: Plan) -> dict[str, Variant]:
    """Those that the recipe lists: `plan` by other methods, and schemes rounded on every weight."""
    variants = {}
    for method in list(experiment.chains)[1:]:
        plain = Variant(experiment.prepared.package, plan)
        variants[method] = builder.by(method, plan) if builder and method != "rtn" else plain
    for scheme, own in experiment.rounded.items():
        variants[scheme.name] = Variant(own.package, own.uniform(scheme))
    return variants
