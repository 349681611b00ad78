"""The second stage of a run: choose the task, and read three separate sets of samples."""

from dataclasses import dataclass, replace

from quantlab.mil.package import Package
from quantlab.runs.recipe.data import Evaluate
from quantlab.runs.recipe.schema import Recipe
from quantlab.runs.samples import Division, divide
from quantlab.runtime.model import Model
from quantlab.runtime.tensors import describe_device
from quantlab.support.errors import warn
from quantlab.tasks import TASKS, infer_task
from quantlab.tasks.data.samples import Dataset
from quantlab.tasks.runner import Runner
from quantlab.tasks.task import Task


@dataclass(frozen=True)
class RunData:
    """`reference` runs the float model in fp32. A set is None if the recipe does not use it."""

    task: Task
    reference: Runner
    division: Division | None
    evaluation: Dataset | None

    @property
    def calibration(self) -> Dataset | None:
        return self.division.calibration if self.division else None

    @property
    def search(self) -> Dataset | None:
        return self.division.search if self.division else None

    @property
    def sets(self) -> dict[str, Dataset]:
        named = {
            "calibration": self.calibration,
            "search": self.search,
            "evaluation": self.evaluation,
        }
        return {purpose: data for purpose, data in named.items() if data}

    def describe(self) -> list[str]:
        """Where the work runs and how its data begins, for the user to check."""
        sources = [*(self.division.parts if self.division else ()), self.evaluation]
        firsts = [first_sample(self.task, data) for data in sources if data and data.samples]
        return [f"Computing on {describe_device(self.reference.model.device)}.", *firsts]


def first_sample(task: Task, data: Dataset) -> str:
    column = f" (column {data.column})" if data.column else ""
    return f"First sample of {data.name}{column}: {task.preview(data.samples[0])!r}"


def open_data(recipe: Recipe, package: Package) -> RunData | None:
    """None if the recipe reads no data."""
    if not recipe.sources:
        if recipe.function:
            warn("`function` is ignored, as the recipe reads no data; all functions are quantized.")
        return None
    name = recipe.task or infer_task(recipe.sources[0], package)
    model = load_model(package, recipe, "fp32")
    names = recipe.interface.names if recipe.interface else None
    task = TASKS[name](
        model, recipe.tokenizer, names, language=recipe.language, prompt=recipe.prompt
    )
    reference = task.runner(model)
    if recipe.search and recipe.search.limit:
        recipe.search.limit.check(task)
    division = _divided(task, recipe)
    data = RunData(
        task, reference, division, recipe.evaluate and _evaluation(task, recipe.evaluate)
    )
    _check(data)
    return data


def load_model(package: Package, recipe: Recipe, precision: str | None = None) -> Model:
    """At the recipe's precision, unless another is given."""
    precision = precision or recipe.precision
    return Model(package, recipe.function, precision, recipe.device, leading_programs=True)


def _divided(task: Task, recipe: Recipe) -> Division | None:
    if recipe.calibration and (recipe.search or recipe.calibrated_method):
        return divide(task, recipe.calibration, recipe.search)
    if recipe.calibration:
        warn("`calibration` is not used by the method rtn; gptq and best use it.")
    return None


def _evaluation(task: Task, data: Evaluate) -> Dataset:
    source = replace(data.sources[0], needed=data.samples)
    return task.read(source, "evaluation", data.context).take(data.samples)


def _check(data: RunData) -> None:
    task, calibration, evaluation = data.task, data.calibration, data.evaluation
    for dataset in data.sets.values():
        task.check(dataset)
    if calibration and evaluation:
        seen = [*calibration.samples, *(data.search.samples if data.search else ())]
        share = task.overlap(seen, evaluation.samples)
        if share > task.tolerated_overlap:
            warn(
                f"calibration and evaluation data overlap: {max(share, 0.01):.0%} of what is "
                "scored was also calibrated or searched on, so the scores are too good; use "
                "separate data."
            )
