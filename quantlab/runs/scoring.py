"""Score a run's packages, as they were written, on its evaluation samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from quantlab.mil.package import Package
from quantlab.runs.advice import warn_if_poor
from quantlab.runs.data import RunData, load_model
from quantlab.runs.experiment import Experiment
from quantlab.runs.recipe.schema import Recipe
from quantlab.runs.reports import tables
from quantlab.runtime.coreml import CoreMLModel
from quantlab.runtime.model import Model
from quantlab.search.goal import Limit
from quantlab.support.errors import warn
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.runner import Runner, release_constants
from quantlab.tasks.score import is_rebuilt, score, warn_if_half_breaks
from quantlab.tasks.task import Measures, Metrics

_RIVALS = {"allocation": "winner", "uniform": "winner", "plain": "quantized"}
"""The variants that a search adds, each with the winner's variant that is built the same way."""


@dataclass(frozen=True)
class Scores:
    """The metrics by set and then by variant, and the rows of `samples.csv`.

    A language model also has lm-eval's columns by variant, and the rows of `generations.csv`.
    """

    metrics: Mapping[str, Mapping[str, Metrics]] = field(default_factory=dict)
    samples: Sequence[tables.Row] = ()
    harness: Mapping[str, Metrics] = field(default_factory=dict)
    generations: Sequence[tables.Row] = ()


def score_packages(experiment: Experiment, packages: Mapping[str, Package]) -> Scores:
    recipe, data, work = experiment.recipe, experiment.data, experiment.text_work
    inputs = data and (data.evaluation or data.calibration)
    if data and inputs and (recipe.precision == "fp32" or data.evaluation is None):
        written = load_model(packages["quantized"], recipe, "fp16")
        warn_if_half_breaks(data.task.runner(written), inputs.samples[0])
        written.release_constants()
    if recipe.evaluate is None:
        return Scores()
    if data and recipe.quantize.rotate:
        # The scores are against the model as it was given, so they also check the rotation.
        release_constants(data.reference)
        unrotated = load_model(experiment.model.repaired, recipe, "fp32")
        data = replace(data, reference=data.task.runner(unrotated))
    models, scores = _models(recipe, data, packages), Scores()
    if data and data.evaluations:
        scores = _score_data(experiment, data, models)
        if work:
            scored = [metrics["float"] for metrics in scores.metrics.values()]
            pairs = work.pairs(data, models, scored, experiment.partition.survey.weight_count)
            scores = replace(scores, generations=pairs)
    return replace(scores, harness=work.harness_columns(models)) if work else scores


def _score_data(experiment: Experiment, data: RunData, models: Mapping[str, Model]) -> Scores:
    recipe, search = experiment.recipe, experiment.search
    runner_of = cache(
        lambda m: data.reference if m is data.reference.model else data.task.runner(m)
    )
    runners, metrics, samples = {name: runner_of(m) for name, m in models.items()}, {}, []
    for name in data.evaluations:
        metrics[name], own = _score_set(data, name, runners, is_search=search is not None)
        samples += own
        chosen = metrics[name]["quantized"] | {"set": name}
        if search and search.goal.limit:
            _warn_if_past(search.goal.limit, chosen)
        elif not is_rebuilt(experiment.model.source):
            warn_if_poor(chosen, recipe)
    return Scores(metrics, samples)


def _score_set(
    data: RunData, set_name: str, runners: Mapping[str, Runner], is_search: bool
) -> tuple[dict[str, Metrics], list[tables.Row]]:
    task = data.task
    samples: list[tables.Row] = []
    losses: dict[str, list[float]] = {name: [] for name in runners}

    def keep(name: str, sample: Sample, measures: Measures) -> None:
        samples.append(tables.sample_row(name, sample, measures, set_name))
        losses[name].append(task.loss(measures))

    metrics = score(task, runners, data.reference, data.evaluations[set_name], keep)
    for name in metrics.keys() & _RIVALS if is_search else ():
        metrics[name] |= tables.paired_columns(task.objective, losses[name], losses[_RIVALS[name]])
    return metrics, samples


def _models(
    recipe: Recipe, data: RunData | None, packages: Mapping[str, Package]
) -> dict[str, Model]:
    """Variants that are one package share a model, and so are scored once."""
    known: dict[Package, Model] = {}
    if data and (recipe.backend, recipe.precision) == ("torch", "fp32"):
        known[packages["float"]] = data.reference.model
    for package in packages.values():
        if package not in known:
            known[package] = (
                load_model(package, recipe)
                if recipe.backend == "torch"
                else CoreMLModel(
                    package, recipe.function, recipe.target.compute or "all", recipe.device
                )
            )
    return {name: known[package] for name, package in packages.items()}


def _warn_if_past(limit: Limit, metrics: Metrics) -> None:
    figure = metrics[limit.metric]
    if isinstance(figure, float) and limit.excess(figure) > 0:
        scored = f"the set {metrics['set']}" if metrics["set"] else "the evaluation data"
        warn(
            f"the package keeps {limit} on the search samples, but "
            f"has {figure:.4g} on {scored}, which the search never sees; calibrate on "
            "data more like it, or raise `search.samples`."
        )
