"""The second stage of a run: choose the task, and read three separate sets of samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from quantlab.mil.package import Package
from quantlab.runs.generated import generated
from quantlab.runs.recipe.data import Data
from quantlab.runs.recipe.schema import Recipe
from quantlab.runs.samples import Division, divide
from quantlab.runtime.model import Model
from quantlab.runtime.tensors import describe_device
from quantlab.support.errors import warn
from quantlab.tasks import TASKS, infer_task
from quantlab.tasks.data.samples import Dataset
from quantlab.tasks.data.source import HELD_OUT
from quantlab.tasks.runner import Runner
from quantlab.tasks.task import Task


@dataclass(frozen=True)
class RunData:
    """`reference` runs the float model in fp32. A set is None if the recipe does not use it.

    `evaluations` has the sets that are scored. That of a plain `evaluate.data` has the empty name.
    """

    task: Task
    reference: Runner
    division: Division | None
    evaluations: Mapping[str, Dataset]

    @property
    def calibration(self) -> Dataset | None:
        return self.division.calibration if self.division else None

    @property
    def search(self) -> Dataset | None:
        return self.division.search if self.division else None

    @property
    def evaluation(self) -> Dataset | None:
        """The first set that is scored."""
        return next(iter(self.evaluations.values()), None)

    @property
    def fitted_on(self) -> dict[str, Dataset]:
        named = {"calibration": self.calibration, "search": self.search}
        return {purpose: data for purpose, data in named.items() if data}

    @property
    def sets(self) -> dict[str, Dataset]:
        """By purpose. One of `evaluate.sets` is `evaluation.NAME`."""
        scored = self.evaluations.items()
        return self.fitted_on | {f"evaluation{name and '.'}{name}": data for name, data in scored}

    def describe(self) -> list[str]:
        """Where the work runs and how its data begins, for the user to check."""
        sources = [*(self.division.parts if self.division else ()), *self.evaluations.values()]
        firsts = [first_sample(self.task, data) for data in sources if data.samples]
        return [f"Computing on {describe_device(self.reference.model.device)}.", *firsts]


def first_sample(task: Task, data: Dataset) -> str:
    column = f" (column {data.column})" if data.column else ""
    return f"First sample of {data.name}{column}: {task.preview(data.samples[0])!r}"


def open_data(recipe: Recipe, package: Package, writes: bool) -> RunData | None:
    """None if the recipe reads no data. Unless it `writes`, generated text has a stand-in."""
    if not recipe.sources:
        if recipe.function and not recipe.evaluate:
            warn("`function` is ignored, as the recipe reads no data; all functions are quantized.")
        return None
    task, model = open_task(recipe, package)
    reference = task.runner(model)
    if recipe.search and recipe.search.limit:
        recipe.search.limit.check(task)
    division = _divided(task, recipe, partial(generated, recipe, task, package, writes))
    sets = recipe.evaluate.each if recipe.evaluate else {}
    data = RunData(
        task, reference, division, {n: _evaluation(task, s, division) for n, s in sets.items()}
    )
    _check(data, recipe.generates)
    return data


def open_task(recipe: Recipe, package: Package) -> tuple[Task, Model]:
    """The task, and the model in fp32."""
    name = recipe.task or infer_task(recipe.sources[0], package)
    model = load_model(package, recipe, "fp32")
    names = recipe.interface.names if recipe.interface else None
    options = {"language": recipe.language, "prompt": recipe.prompt, "pipeline": recipe.settings}
    return TASKS[name](model, recipe.tokenizer, names, **options), model


def load_model(package: Package, recipe: Recipe, precision: str | None = None) -> Model:
    """At the recipe's precision, unless another is given."""
    precision = precision or recipe.precision
    return Model(package, recipe.function, precision, recipe.device, leading_programs=True)


def _divided(task: Task, recipe: Recipe, written: Callable[[], Dataset]) -> Division | None:
    if recipe.calibration and recipe.calibrates:
        own, held = recipe.calibration, recipe.held_out
        if held and (held.context not in (None, own.context) or held.bos < own.bos):
            warn(
                f"`{HELD_OUT}` is read with the `context` and `bos` of `calibration`, not its own."
            )
        count = (held.samples or task.search_samples) if held else 0
        return divide(task, own, recipe.search, written, count)
    if recipe.calibration:
        warn("`calibration` is not used by the method rtn; gptq and best use it.")
    return None


def _evaluation(task: Task, data: Data, division: Division | None) -> Dataset:
    if data.data == HELD_OUT:
        assert division and division.held_out
        return division.held_out
    source = replace(data.source(data.bos), needed=data.samples)
    return task.read(source, "evaluation", data.context).take(data.samples)


def _check(data: RunData, generates: bool) -> None:
    """Generated passages share their prompts by design, and those that repeat are dropped."""
    for dataset in data.sets.values():
        data.task.check(dataset)
    if data.calibration and (idle := data.task.uncalled(data.calibration)):
        warn(
            f"the pipeline never calls {', '.join(map(repr, idle))} on the calibration samples, so "
            "the weights there are rounded, not calibrated."
        )
    seen = [sample for dataset in data.fitted_on.values() for sample in dataset.samples]
    for name, evaluation in data.evaluations.items() if seen else ():
        if generates and data.division and evaluation is data.division.held_out:
            continue
        share = data.task.overlap(seen, evaluation.samples)
        if share > data.task.tolerated_overlap:
            warn(
                f"calibration and evaluation data overlap: {max(share, 0.01):.0%} of what is "
                f"scored{name and f' in the set {name}'} was also calibrated or searched on, so "
                "the scores are too good; use separate data."
            )
