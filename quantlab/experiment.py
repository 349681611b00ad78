"""Everything that a recipe needs, opened and checked, so that no fault waits for the long work."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from quantlab.convert import CONVERTERS, is_hugging_face, open_model
from quantlab.data.samples import Dataset
from quantlab.errors import InputError, warn
from quantlab.fitting.chain import Step, label, resolve
from quantlab.mil.dtypes import DTYPES
from quantlab.mil.package import Package
from quantlab.quantize import Prepared, divide, prepare
from quantlab.recipe import Loaded
from quantlab.recipe.schema import Convert, Data, Recipe
from quantlab.runtime.graph import differentiable_ops
from quantlab.runtime.model import Model
from quantlab.schemes import Scheme, parse_scheme
from quantlab.schemes.palette import Palette
from quantlab.schemes.targets import search_schemes
from quantlab.search.space import BudgetError, Space, make_space
from quantlab.tasks import TASKS, implied_task, infer_task
from quantlab.tasks.runner import Runner
from quantlab.tasks.task import Task

CALIBRATION_SAMPLES = 32
SEARCH_SAMPLES = 8

_OVERLAP = 0.02
"""Unrelated texts share a few stock passages; more than this share is worth a warning."""


@dataclass(frozen=True)
class Experiment:
    """`recipe` has every default filled in. `source` is the float package as it was given.

    `chains` holds the steps of each method, the recipe's own first, and `rounded` the package
    made ready for each baseline scheme. `reference`, the float model in fp32, and `task` exist only
    if the recipe reads data.
    """

    recipe: Recipe
    source: Package
    prepared: Prepared
    space: Space | None
    chains: Mapping[str, Sequence[Step]]
    rounded: Mapping[Scheme, Prepared]
    reference: Runner | None = None
    task: Task | None = None
    calibration: Dataset | None = None
    held_out: Dataset | None = None
    evaluation: Dataset | None = None

    @property
    def digests(self) -> dict[str, str]:
        """Of the inputs that decide what is written."""
        fitted_on = [data.digest for data in (self.calibration, self.held_out) if data]
        return {"model": self.source.digest, "calibration data": " ".join(fitted_on)}


def runnable(package: Package, recipe: Recipe, precision: str) -> Model:
    return Model(package, recipe.function, precision, recipe.device, leading_programs=True)


def set_up(loaded: Loaded) -> Experiment:
    recipe = loaded.recipe
    source, convert = _open(recipe)
    loaded.check_parts(source.parts)
    schemes = _schemes(loaded, source)
    prepared = prepare(source, schemes, loaded.rules, recipe.target.os_number)
    search = recipe.search
    space = make_space(prepared, schemes, **search.budget.model_dump()) if search else None
    recipe = recipe.model_copy(
        update={
            "convert": convert,
            "target": recipe.target.model_copy(update={"os": f"ios{prepared.package.os}"}),
            "search": search and search.model_copy(update={"schemes": [s.name for s in schemes]}),
        }
    )
    used, baselines = [*schemes, *prepared.fixed.values()], recipe.baselines
    chains = {
        label(method): resolve(method, used, loaded.methods)
        for method in (recipe.quantize.method, *(b.method for b in baselines if b.method))
    }
    rounded = {
        scheme: prepare(source, [scheme], [], loaded.recipe.target.os_number)
        for scheme in (parse_scheme(b.scheme) for b in baselines if b.scheme)
    }
    experiment = Experiment(recipe, source, prepared, space, chains, rounded)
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
    recipe, prepared, space = experiment.recipe, experiment.prepared, experiment.space
    model = runnable(prepared.package, recipe, "fp32")
    names = recipe.interface.names if recipe.interface else None
    task = TASKS[task_name](model, recipe.tokenizer, names, recipe.language)
    reference = task.runner(model)
    calibration, held_out, evaluation = _read_data(task, recipe)
    if recipe.search and space and calibration and held_out:
        if unjudged := _called(calibration) - _called(held_out):
            warn(
                f"the search's trials have no held-out data for the function '{min(unjudged)}', so "
                "only estimates guard it; give it as many files as the others."
            )
        prepared = _without_unjudged(prepared, reference, calibration, recipe)
        space = make_space(prepared, space.schemes, **recipe.search.budget.model_dump())
    counted = {"calibration": calibration, "search": held_out, "evaluate": evaluation}
    update = {
        key: getattr(recipe, key).model_copy(update={"samples": len(dataset.samples)})
        for key, dataset in counted.items()
        if dataset
    }
    return replace(
        experiment,
        recipe=recipe.model_copy(update=update | {"task": task.name}),
        prepared=prepared,
        space=space,
        reference=reference,
        task=task,
        calibration=calibration,
        held_out=held_out,
        evaluation=evaluation,
    )


def _read_data(task: Task, recipe: Recipe) -> tuple[Dataset | None, Dataset | None, Dataset | None]:
    """The samples to calibrate on, to score trials on, and to score the result on."""
    calibration = held_out = evaluation = None
    if recipe.calibration and (recipe.search or recipe.calibrated_method):
        calibration, held_out = _calibration_data(task, recipe, recipe.calibration)
    elif recipe.calibration:
        warn("`calibration` is not used by the method rtn; gptq and best use it.")
    if recipe.evaluate:
        everything = task.read(recipe.evaluate.source, "evaluation", recipe.evaluate.context)
        evaluation = everything.take(recipe.evaluate.samples)
    for dataset in filter(None, (calibration, held_out, evaluation)):
        task.check(dataset)
    if calibration and evaluation:
        seen = [*calibration.samples, *(held_out.samples if held_out else ())]
        share = task.overlap(seen, evaluation.samples)
        if share > getattr(task, "tolerated_overlap", _OVERLAP):
            warn(
                f"calibration and evaluation data overlap: {max(share, 0.01):.0%} of what is "
                "scored was also calibrated or searched on, so the scores are too good; use "
                "separate data."
            )
    return calibration, held_out, evaluation


def _schemes(loaded: Loaded, source: Package) -> list[Scheme]:
    """The schemes that the sites which no rule fixes may take."""
    recipe, search = loaded.recipe, loaded.recipe.search
    own = parse_scheme(recipe.quantize.scheme)
    if search is None:
        return [own]
    if search.schemes is not None:
        return [parse_scheme(name) for name in dict.fromkeys(search.schemes)]

    def suiting(os: int | None) -> list[Scheme]:
        return list(dict.fromkeys([*search_schemes(os, recipe.target.compute), own]))

    asked = [own, *(rule.scheme for rule in loaded.rules if rule.scheme)]
    os = max(source.os, *(scheme.min_os(DTYPES["fp16"]) for scheme in asked))
    if recipe.target.os is None and os < 18:
        # The package keeps its OS unless the budget would force one table on a whole weight.
        with suppress(BudgetError):
            affine = [s for s in suiting(os) if s == own or not isinstance(s, Palette)]
            make_space(divide(source, loaded.rules), affine, **search.budget.model_dump())
            return suiting(os)
    return suiting(recipe.target.os_number)


def _called(data: Dataset) -> set[str]:
    return {function for sample in data.samples for function in sample.parts}


def _without_unjudged(
    prepared: Prepared, runner: Runner, data: Dataset, recipe: Recipe
) -> Prepared:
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


def _calibration_data(task: Task, recipe: Recipe, data: Data) -> tuple[Dataset, Dataset | None]:
    """The samples to calibrate on and, for a search, others to score its trials on."""
    everything = task.read(data.source, "calibration", data.context)
    total = len(everything.samples)
    to_fit = getattr(task, "calibration_samples", CALIBRATION_SAMPLES)
    to_search = getattr(task, "search_samples", SEARCH_SAMPLES)
    if recipe.search is None:
        return everything.take(data.samples or min(to_fit, total)), None
    reserved = recipe.search.samples or min(to_search, max(1, total // 4))
    calibration = everything.take(data.samples or max(1, min(to_fit, total - reserved)))
    rest = everything.without(calibration)
    if not rest.samples:
        raise InputError(
            f"the search scores on samples that it did not calibrate on, but calibration takes all "
            f"{total} of {everything.name}; lower `calibration.samples`, or give more data."
        )
    return calibration, rest.take(recipe.search.samples or min(to_search, len(rest.samples)))
