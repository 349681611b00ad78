"""Score a run's packages, as they were written, on its evaluation samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from quantlab.mil.package import Package
from quantlab.runs.advice import warn_if_poor
from quantlab.runs.data import RunData, load_model, scored_model
from quantlab.runs.experiment import Experiment
from quantlab.runs.recipe.schema import Recipe
from quantlab.runs.reports import tables
from quantlab.search.goal import Limit
from quantlab.support.errors import InputError, warn
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.runner import Runner
from quantlab.tasks.score import is_rebuilt, score, warn_if_half_breaks
from quantlab.tasks.task import Measures, Metrics

_AGAINST_THE_WINNER = ("allocation", "uniform")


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
    scores, work, data = _score_data(experiment, packages), experiment.text_work, experiment.data
    if work is None:
        return scores
    scored = [metrics["float"] for metrics in scores.metrics.values()]
    weights = max(1, experiment.partition.survey.weight_count)
    try:
        pairs = work.pairs(data, packages, scored, weights) if data and scored else []
    except InputError as error:  # The scores are made, and should not be lost for this.
        warn(f"the report has no texts, as writing them failed: {error}")
        pairs = []
    return replace(scores, harness=work.harness_columns(packages), generations=pairs)


def _score_data(experiment: Experiment, packages: Mapping[str, Package]) -> Scores:
    recipe, data, search = experiment.recipe, experiment.data, experiment.search
    if data is None or (inputs := data.evaluation or data.calibration) is None:
        return Scores()
    task = data.task
    if recipe.precision == "fp32" or data.evaluation is None:
        written = packages["quantized"]
        warn_if_half_breaks(task.runner(load_model(written, recipe, "fp16")), inputs.samples[0])
    if data.evaluation is None:
        return Scores()
    runners, metrics, samples = _runners(recipe, data, packages), {}, []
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
    for name in metrics.keys() & _AGAINST_THE_WINNER if is_search else ():
        metrics[name] |= tables.paired_columns(task.objective, losses[name], losses["winner"])
    return metrics, samples


def _runners(recipe: Recipe, data: RunData, packages: Mapping[str, Package]) -> dict[str, Runner]:
    """Variants that are one package share a runner, and so are scored once."""
    known: dict[int, Runner] = {}
    if (recipe.backend, recipe.precision) == ("torch", "fp32"):
        known[id(packages["float"])] = data.reference
    for package in packages.values():
        if id(package) not in known:
            known[id(package)] = data.task.runner(scored_model(package, recipe))
    return {name: known[id(package)] for name, package in packages.items()}


def _warn_if_past(limit: Limit, metrics: Metrics) -> None:
    figure = metrics[limit.metric]
    if isinstance(figure, float) and figure > limit.most:
        scored = f"the set {metrics['set']}" if metrics["set"] else "the evaluation data"
        warn(
            f"the package keeps {limit.metric} within {limit.most:g} on the search samples, but "
            f"has {figure:.4g} on {scored}, which the search never sees; calibrate on "
            "data more like it, or raise `search.samples`."
        )
