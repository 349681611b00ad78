"""The second stage of a run: choose the task, and read three separate sets of samples."""

from dataclasses import dataclass, replace

from quantlab.mil.package import Package
from quantlab.runs.recipe.schema import Data, Recipe
from quantlab.runtime.model import Model
from quantlab.runtime.tensors import describe_device
from quantlab.support.errors import InputError, warn
from quantlab.tasks import TASKS, infer_task
from quantlab.tasks.data.samples import Dataset
from quantlab.tasks.runner import Runner
from quantlab.tasks.task import Task


@dataclass(frozen=True)
class RunData:
    """`reference` runs the float model in fp32. A set is None if the recipe does not use it."""

    task: Task
    reference: Runner
    calibration: Dataset | None
    search: Dataset | None
    evaluation: Dataset | None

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
        firsts = [
            first_sample(self.task, data) for data in (self.calibration, self.evaluation) if data
        ]
        return [f"Computing on {describe_device(self.reference.model.device)}.", *firsts]


def first_sample(task: Task, data: Dataset) -> str:
    column = f" (column {data.column})" if data.column else ""
    return f"First sample of {data.name}{column}: {task.preview(data.samples[0])!r}"


def open_data(recipe: Recipe, package: Package) -> RunData | None:
    """None if the recipe reads no data."""
    data = recipe.calibration or recipe.evaluate
    if data is None:
        if recipe.function:
            warn("`function` is ignored, as the recipe reads no data; all functions are quantized.")
        return None
    name = recipe.task or infer_task(data.source, package)
    model = load_model(package, recipe, "fp32")
    names = recipe.interface.names if recipe.interface else None
    task = TASKS[name](
        model, recipe.tokenizer, names, language=recipe.language, prompt=recipe.prompt
    )
    reference = task.runner(model)
    if recipe.search and recipe.search.limit:
        recipe.search.limit.check(task)
    return RunData(task, reference, *_read(task, recipe))


def load_model(package: Package, recipe: Recipe, precision: str | None = None) -> Model:
    """At the recipe's precision, unless another is given."""
    precision = precision or recipe.precision
    return Model(package, recipe.function, precision, recipe.device, leading_programs=True)


def _read(task: Task, recipe: Recipe) -> tuple[Dataset | None, Dataset | None, Dataset | None]:
    calibration = search_samples = evaluation = None
    if recipe.calibration and (recipe.search or recipe.calibrated_method):
        calibration, search_samples = _calibration_data(task, recipe, recipe.calibration)
    elif recipe.calibration:
        warn("`calibration` is not used by the method rtn; gptq and best use it.")
    if recipe.evaluate:
        source = replace(recipe.evaluate.source, needed=recipe.evaluate.samples)
        everything = task.read(source, "evaluation", recipe.evaluate.context)
        evaluation = everything.take(recipe.evaluate.samples)
    for dataset in filter(None, (calibration, search_samples, evaluation)):
        task.check(dataset)
    if calibration and evaluation:
        seen = [*calibration.samples, *(search_samples.samples if search_samples else ())]
        share = task.overlap(seen, evaluation.samples)
        if share > task.tolerated_overlap:
            warn(
                f"calibration and evaluation data overlap: {max(share, 0.01):.0%} of what is "
                "scored was also calibrated or searched on, so the scores are too good; use "
                "separate data."
            )
    return calibration, search_samples, evaluation


def _calibration_data(task: Task, recipe: Recipe, data: Data) -> tuple[Dataset, Dataset | None]:
    """The samples to calibrate on and, for a search, others to score its trials on."""
    search, needed = recipe.search, data.samples or task.calibration_samples
    needed += (search.samples or task.search_samples) if search else 0
    everything = task.read(replace(data.source, needed=needed), "calibration", data.context)
    total = len(everything.samples)
    if search is None:
        return everything.take(data.samples or min(task.calibration_samples, total)), None
    reserved = search.samples or min(task.search_samples, max(1, total // 4))
    usual = max(1, min(task.calibration_samples, total - reserved))
    calibration = everything.take(data.samples or usual)
    rest = everything.without(calibration)
    if not rest.samples:
        raise InputError(
            f"the search scores on samples that it did not calibrate on, but calibration takes all "
            f"{total} of {everything.name}; lower `calibration.samples`, or give more data."
        )
    if search.limit and search.limit.needs_transcripts:
        scored = task.read(data.source, "evaluation", data.context)
        unused = [s for s in scored.samples if not task.overlap(calibration.samples, [s])]
        rest = replace(scored, samples=unused)
    return calibration, rest.take(search.samples or min(task.search_samples, len(rest.samples)))
