"""Everything that a recipe needs, opened and checked, so that no fault waits for the long work."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from quantlab.fitting.chain.steps import Step, label, resolve
from quantlab.mil.dtypes import DTYPES
from quantlab.mil.package import Package
from quantlab.models.convert import CONVERTERS, is_hugging_face, open_model
from quantlab.runs.recipe import RecipeFile
from quantlab.runs.recipe.schema import Convert, Recipe
from quantlab.runs.samples import read_data
from quantlab.runtime.graph import differentiable_ops
from quantlab.runtime.model import Model
from quantlab.search.goal import LIMITS, BudgetError, Goal, Limit
from quantlab.search.space import Space, make_space
from quantlab.support.errors import InputError, warn
from quantlab.tasks import TASKS, implied_task, infer_task
from quantlab.tasks.data.samples import Dataset
from quantlab.tasks.runner import Runner
from quantlab.tasks.task import Task
from quantlab.weights.prepare import SitePartition, divide, prepare
from quantlab.weights.schemes import Scheme, parse_scheme
from quantlab.weights.schemes.palette import Palette
from quantlab.weights.schemes.targets import search_schemes


@dataclass(frozen=True)
class Experiment:
    """`recipe` has every default filled in. `source` is the float package as it was given.

    `chains` holds the steps of each method, the recipe's own first, and `rounded` the package
    made ready for each baseline scheme. `reference`, the float model in fp32, and `task` exist only
    if the recipe reads data.
    """

    recipe: Recipe
    source: Package
    prepared: SitePartition
    goal: Goal | None
    chains: Mapping[str, Sequence[Step]]
    rounded: Mapping[Scheme, SitePartition]
    reference: Runner | None = None
    task: Task | None = None
    calibration: Dataset | None = None
    search_samples: Dataset | None = None
    evaluation: Dataset | None = None

    @property
    def space(self) -> Space | None:
        return self.goal.space if self.goal else None

    def runner(self, package: Package, precision: str | None = None) -> Runner:
        """For a package like the source, at the recipe's precision unless another is given."""
        assert self.task
        return self.task.runner(runnable(package, self.recipe, precision or self.recipe.precision))

    @property
    def digests(self) -> dict[str, str]:
        """Of the inputs that decide what is written."""
        fitted_on = [data.digest for data in (self.calibration, self.search_samples) if data]
        return {"model": self.source.digest, "calibration data": " ".join(fitted_on)}


def runnable(package: Package, recipe: Recipe, precision: str) -> Model:
    return Model(package, recipe.function, precision, recipe.device, leading_programs=True)


def set_up(loaded: RecipeFile) -> Experiment:
    recipe = loaded.recipe
    source, convert = _open(recipe)
    loaded.check_parts(source.parts)
    schemes = _schemes(loaded, source)
    prepared = prepare(source, schemes, loaded.rules, recipe.target.os_number)
    search = recipe.search
    goal = search.goal(make_space(prepared, schemes)) if search else None
    recipe = recipe.model_copy(
        update={
            "convert": convert,
            "target": recipe.target.model_copy(update={"os": f"ios{prepared.package.os}"}),
            "search": search and search.model_copy(update={"schemes": [s.name for s in schemes]}),
        }
    )
    used, baselines = (
        [*(goal.space.schemes if goal else schemes), *prepared.fixed.values()],
        recipe.baselines,
    )
    chains = {
        label(method): resolve(method, used, loaded.methods)
        for method in (recipe.quantize.method, *(b.method for b in baselines if b.method))
    }
    rounded = {
        scheme: prepare(source, [scheme], [], loaded.recipe.target.os_number)
        for scheme in (parse_scheme(b.scheme) for b in baselines if b.scheme)
    }
    experiment = Experiment(recipe, source, prepared, goal, chains, rounded)
    if data := recipe.calibration or recipe.evaluate:
        return _with_data(experiment, recipe.task or infer_task(data.source, source))
    if recipe.function:
        warn("`function` is ignored, as the recipe reads no data; all functions are quantized.")
    return experiment


def _open(recipe: Recipe) -> tuple[Package, Convert | None]:
    """The float package, and the options that it was converted with."""
    if not is_hugging_face(recipe.model):
        if recipe.convert is not None:
            warn("`convert` is ignored, as it applies only to Hugging Face models.")
        return open_model(recipe.model, os=recipe.target.os_number), None
    data = recipe.calibration or recipe.evaluate
    task = recipe.task or (implied_task(data.source) if data else None)
    given = (recipe.convert or Convert()).model_dump(exclude_none=True)
    source = open_model(recipe.model, **given, os=recipe.target.os_number, task=task)
    if source.metadata.get("quantlab.task") == "causal-lm":
        return source, Convert(**{**CONVERTERS["causal-lm"].options, **given})
    return source, recipe.convert


def _with_data(experiment: Experiment, task_name: str) -> Experiment:
    recipe, prepared, goal = experiment.recipe, experiment.prepared, experiment.goal
    model = runnable(prepared.package, recipe, "fp32")
    names = recipe.interface.names if recipe.interface else None
    task = TASKS[task_name](model, recipe.tokenizer, names, recipe.language)
    reference = task.runner(model)
    if goal and goal.limit:
        _check_limit(goal.limit, task)
    calibration, search_samples, evaluation = read_data(task, recipe)
    if recipe.search and goal and calibration and search_samples:
        if unjudged := _called(calibration) - _called(search_samples):
            warn(
                f"the search's trials have no held-out data for the function '{min(unjudged)}', so "
                "only estimates guard it; give it as many files as the others."
            )
        judged = _without_unjudged(prepared, reference, calibration, recipe)
        if judged is not prepared:
            schemes = [parse_scheme(name) for name in recipe.search.schemes or ()]
            prepared, goal = judged, recipe.search.goal(make_space(judged, schemes))
    counted = {"calibration": calibration, "search": search_samples, "evaluate": evaluation}
    update = {
        key: getattr(recipe, key).model_copy(update={"samples": len(dataset.samples)})
        for key, dataset in counted.items()
        if dataset
    }
    return replace(
        experiment,
        recipe=recipe.model_copy(update=update | {"task": task.name}),
        prepared=prepared,
        goal=goal,
        reference=reference,
        task=task,
        calibration=calibration,
        search_samples=search_samples,
        evaluation=evaluation,
    )


def _check_limit(limit: Limit, task: Task) -> None:
    offered = [name for name, own in LIMITS.items() if own in (None, task.name)]
    if task.objective != "kl":
        raise InputError(
            f"the {task.name} task has no {limit.metric} to limit; give a budget of size, or set "
            "`search.pareto: true` and choose a point."
        )
    if limit.metric not in offered:
        raise InputError(
            f"the {task.name} task has no {limit.metric}; limit one of {', '.join(offered)}."
        )


def _schemes(loaded: RecipeFile, source: Package) -> list[Scheme]:
    """The schemes that the sites which no rule fixes may take."""
    recipe, search = loaded.recipe, loaded.recipe.search
    own = parse_scheme(recipe.quantize.scheme)
    if search is None:
        return [own]
    if search.schemes is not None:
        return [parse_scheme(name) for name in dict.fromkeys(search.schemes)]

    def suiting(os: int | None) -> list[Scheme]:
        return list(dict.fromkeys([*search_schemes(os, recipe.target.compute), own]))

    asked = [own, *(s for rule in loaded.rules for s in (rule.scheme, *rule.schemes) if s)]
    os = max(source.os, *(scheme.min_os(DTYPES["fp16"]) for scheme in asked))
    if recipe.target.os is None and os < 18:
        # The package keeps its OS unless the budget would force one table on a whole weight.
        with suppress(BudgetError):
            affine = [s for s in suiting(os) if s == own or not isinstance(s, Palette)]
            search.goal(make_space(divide(source, loaded.rules), affine))
            return suiting(os)
    return suiting(recipe.target.os_number)


def _called(data: Dataset) -> set[str]:
    return {function for sample in data.samples for function in sample.parts}


def _without_unjudged(
    prepared: SitePartition, runner: Runner, data: Dataset, recipe: Recipe
) -> SitePartition:
    """Fix the weights that get no gradient, which a search would take to be harmless."""
    named = [prepared.package.stages[0].functions[name] for name in _called(data)]
    functions = named or [executor.function for executor in runner.executors]
    judged = {op for function in functions for op in differentiable_ops(function)}
    unseen = [site for site in prepared.free if judged.isdisjoint(use.op for use in site.uses)]
    if not unseen:
        return prepared
    reason = "are in functions with no data, or reach a float output only through integers"
    if len(unseen) == len(prepared.free):
        raise InputError(
            f"the search cannot judge any weight, as all {reason}; remove `search` and choose "
            "one `quantize.scheme`."
        )
    scheme = parse_scheme(recipe.quantize.scheme)
    warn(
        f"the search cannot judge the {len(unseen)} weight(s) that {reason}, so they take "
        f"`quantize.scheme`, {scheme.name}."
    )
    return replace(
        prepared,
        fixed={**dict.fromkeys(unseen, scheme), **prepared.fixed},
        free=tuple(site for site in prepared.free if site not in unseen),
    )
