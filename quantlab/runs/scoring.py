"""Scoring a run's packages, as they were written, on its evaluation data."""

from collections.abc import Mapping

from quantlab.mil.package import Package
from quantlab.runs.experiment import Experiment
from quantlab.runs.reports import tables
from quantlab.runtime.coreml import CoreMLModel
from quantlab.search.goal import Limit
from quantlab.support.errors import warn
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.runner import Runner
from quantlab.tasks.score import score, warn_if_half_breaks
from quantlab.tasks.task import Measures, Metrics

_AGAINST_THE_WINNER = ("allocation", "uniform")


def score_packages(
    experiment: Experiment, packages: Mapping[str, Package]
) -> tuple[dict[str, Metrics], list[tables.Row]]:
    """Each variant's metrics, and the rows of `samples.csv`."""
    recipe, task, reference = experiment.recipe, experiment.task, experiment.reference
    data = experiment.evaluation or experiment.calibration
    if task is None or reference is None or data is None:
        return {}, []
    if recipe.precision == "fp32" or experiment.evaluation is None:
        warn_if_half_breaks(experiment.runner(packages["quantized"], "fp16"), data.samples[0])
    if experiment.evaluation is None:
        return {}, []
    samples: list[tables.Row] = []
    losses: dict[str, list[float]] = {name: [] for name in packages}

    def keep(name: str, sample: Sample, measures: Measures) -> None:
        samples.append(tables.sample_row(name, sample, measures))
        losses[name].append(task.loss(measures))

    scores = score(task, _runners(experiment, packages), reference, experiment.evaluation, keep)
    for name in scores.keys() & _AGAINST_THE_WINNER if experiment.goal else ():
        scores[name] |= tables.paired_columns(task.objective, losses[name], losses["winner"])
    if experiment.goal and experiment.goal.limit:
        _warn_if_past(experiment.goal.limit, scores["quantized"])
    return scores, samples


def _runners(experiment: Experiment, packages: Mapping[str, Package]) -> dict[str, Runner]:
    """Variants that are one package share a runner, and so are scored once."""
    recipe, known = experiment.recipe, dict[int, Runner]()
    if experiment.reference and (recipe.backend, recipe.precision) == ("torch", "fp32"):
        known[id(packages["float"])] = experiment.reference
    for package in packages.values():
        if id(package) not in known:
            known[id(package)] = _runner(experiment, package)
    return {name: known[id(package)] for name, package in packages.items()}


def _runner(experiment: Experiment, package: Package) -> Runner:
    recipe = experiment.recipe
    if recipe.backend == "torch":
        return experiment.runner(package)
    assert experiment.task
    unit = recipe.target.compute or "all"
    return experiment.task.runner(CoreMLModel(package, recipe.function, unit, recipe.device))


def _warn_if_past(limit: Limit, metrics: Metrics) -> None:
    figure = metrics[limit.metric]
    if isinstance(figure, float) and figure > limit.most:
        warn(
            f"the package keeps {limit.metric} within {limit.most:g} on the search's samples, but "
            f"has {figure:.4g} on the evaluation data, which the search never sees; calibrate on "
            "data more like it, or raise `search.samples`."
        )
