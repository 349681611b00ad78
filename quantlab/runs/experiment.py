"""Open and check all that a recipe needs, so that a fault shows before the long work starts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantlab.mil.parts import file_names
from quantlab.mil.provenance import RUNTIME
from quantlab.models.convert import is_hugging_face, pinned
from quantlab.runs import folder
from quantlab.runs.data import RunData, open_data
from quantlab.runs.goals import fix_unjudged, make_goal
from quantlab.runs.memory import Needs, checked_needs, needs_before_converting, sizes_of
from quantlab.runs.model import FloatModel, open_float_model
from quantlab.runs.recipe import RecipeFile
from quantlab.runs.recipe.first_defaults import warn_of_first_defaults
from quantlab.runs.recipe.schema import Recipe
from quantlab.runs.recipe.search import SearchConfig
from quantlab.runs.texts import TextWork, open_text_work
from quantlab.search.goal import Goal
from quantlab.search.space import make_space
from quantlab.support import cache
from quantlab.support.memory import limited_to
from quantlab.support.trust import trusting
from quantlab.tasks import TASKS
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.runner import Runner
from quantlab.tasks.task import Task
from quantlab.tasks.tokenizer_files import TokenizerFiles, tokenizer_files
from quantlab.weights.plan import Plan
from quantlab.weights.prepare import SitePartition
from quantlab.weights.schemes import parse_scheme


@dataclass(frozen=True)
class SearchProblem:
    """Candidates are fitted on `calibration`, and trials are scored on `samples`.

    `spare` gives up to so many samples that are in neither set.
    """

    config: SearchConfig
    goal: Goal
    task: Task
    reference: Runner
    calibration: Dataset
    samples: Dataset
    spare: Callable[[int], Sequence[Sample]]


@dataclass(frozen=True)
class Experiment:
    """`recipe` has every default filled in. `data` and `search` are None if it has none."""

    recipe: Recipe
    model: FloatModel
    data: RunData | None
    search: SearchProblem | None
    needs: Needs
    tokenizer: TokenizerFiles
    text_work: TextWork | None

    @property
    def partition(self) -> SitePartition:
        return self.search.goal.space.partition if self.search else self.model.partition

    @property
    def uniform_plan(self) -> Plan:
        """`quantize.scheme` for every site that no rule fixes."""
        return self.partition.uniform(parse_scheme(self.recipe.quantize.scheme))

    @property
    def sets(self) -> dict[str, Dataset]:
        return self.data.sets if self.data else {}

    @property
    def outputs(self) -> list[str]:
        return folder.outputs_of(self.recipe, file_names(self.model.source))

    @property
    def digests(self) -> dict[str, str]:
        """Of the inputs that decide what is written. Run folders and studies store these."""
        return self._digests(lambda data: data.digest)

    @property
    def harness_digests(self) -> list[str]:
        """One if lm-eval's tasks are scored, and else none."""
        return [self.text_work.harness.digest] if self.text_work and self.text_work.harness else []

    @property
    def released_digests(self) -> dict[str, str]:
        """The same, as format 1 stored them."""
        return self._digests(lambda data: data.released_digest)

    def _digests(self, digest: Callable[[Dataset], str]) -> dict[str, str]:
        fitted_on = map(digest, self.data.fitted_on.values() if self.data else ())
        fed = "pipeline or calibration data" if self.recipe.pipeline else "calibration data"
        return {"model": self.model.source.digest, fed: " ".join(fitted_on)}


def set_up(file: RecipeFile, writes: bool = True) -> Experiment:
    """Generated text takes long to write, so all is first checked with a stand-in for it. Unless it
    `writes`, that is the data of the result."""
    if is_hugging_face(file.recipe.model):
        needs_before_converting(file)
    recipe, model = file.recipe, open_float_model(file)
    needs = checked_needs(recipe, sizes_of(model.partition.survey), model.chains.values())
    with needs.applied():
        for is_real in (False, True) if writes and recipe.generates else (False,):
            data = open_data(recipe, model.partition.package, is_real)
            search = _search_problem(recipe, model, data) if data else None
        work = open_text_work(recipe, model.repaired, data)
    reads_text = work or (data and "text" in TASKS[data.task.name].reads and data.task.takes_text)
    files = TokenizerFiles()
    if reads_text or RUNTIME in model.source.metadata:
        files = tokenizer_files(model.source, recipe.tokenizer)
    return Experiment(_resolved(recipe, model, data), model, data, search, needs, files, work)


@contextmanager
def checked_experiment(
    file: RecipeFile, out: Path, force: bool, writes: bool = True
) -> Iterator[Experiment]:
    """The experiment, once it is known that it may write to `out`. Nothing is written there."""
    recipe, path = file.recipe, file.document.path
    with trusting(recipe.trust_remote_code), cache.session(), limited_to(recipe.memory):
        folder.check_folder(out, recipe, path, force, folder.outputs_of(recipe))
        warn_of_first_defaults(file)
        experiment = set_up(file, writes)
        folder.check_folder(out, recipe, path, force, experiment.outputs)
        with experiment.needs.applied():
            yield experiment


def _search_problem(recipe: Recipe, model: FloatModel, data: RunData) -> SearchProblem | None:
    if not (recipe.search and data.division and data.search):
        return None
    scheme, inputs = parse_scheme(recipe.quantize.scheme), (data.division.calibration, data.search)
    partition = fix_unjudged(model.partition, scheme, data, *inputs)
    goal = make_goal(recipe.search, make_space(partition, model.schemes))
    return SearchProblem(
        recipe.search, goal, data.task, data.reference, *inputs, data.division.spare
    )


def _resolved(recipe: Recipe, model: FloatModel, data: RunData | None) -> Recipe:
    """The recipe with the values that the model and the data decided."""
    sections: dict[str, dict[str, Any]] = {"target": {"os": f"ios{model.partition.package.os}"}}
    for use, dataset in (data.fitted_on if data else {}).items():
        sections[use] = {"samples": len(dataset.samples)}
    if data and data.evaluations and recipe.evaluate:
        counts = {name: {"samples": len(own.samples)} for name, own in data.evaluations.items()}
        named = {n: s.model_copy(update=counts[n]) for n, s in (recipe.evaluate.sets or {}).items()}
        sections["evaluate"] = {"sets": named} if named else counts[""]
    if recipe.search:
        sections["search"]["schemes"] = [scheme.name for scheme in model.schemes]
    update = {key: getattr(recipe, key).model_copy(update=own) for key, own in sections.items()}
    update |= {"convert": model.convert, "quantize": model.quantize, "repair": recipe.repairs}
    update["task"] = data.task.name if data else recipe.task
    update["model"] = pinned(recipe.model) if isinstance(recipe.model, str) else recipe.model
    return recipe.model_copy(update=update)
