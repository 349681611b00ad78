"""The stages of one run, in order. Each takes values and returns a complete value."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantlab.mil.repair import summary
from quantlab.runs import folder
from quantlab.runs.advice import warn_of_target
from quantlab.runs.experiment import Experiment, checked_experiment
from quantlab.runs.outputs import (
    RunOutputs,
    staged_outputs,
    write_details,
    write_files_beside,
    write_packages,
    write_results,
    write_tokenizer,
)
from quantlab.runs.plans import choose_plans
from quantlab.runs.recipe import RecipeFile
from quantlab.runs.record import RunRecord
from quantlab.runs.repair_check import check_repair
from quantlab.runs.reports.notebook import as_html, as_text
from quantlab.runs.reports.report import write_report
from quantlab.runs.scoring import score_packages
from quantlab.runs.search import run_search
from quantlab.runs.variants import fit_variants, make_fitter
from quantlab.runs.writer import announce, writer_turn
from quantlab.runtime.coreml import require_coreml
from quantlab.support import filenames, progress
from quantlab.support.errors import recorded_warnings, warn, writing
from quantlab.support.files import scratch_folder


@dataclass(frozen=True, repr=False)
class Result:
    """`rows` are those of `results.csv`, by variant, and `samples` those of `samples.csv`.

    With `evaluate.sets`, rows are by `<variant>/<set>`. For a model of several packages,
    `package` is the folder that holds them.
    """

    folder: Path
    package: Path
    rows: Mapping[str, Mapping[str, Any]]
    warnings: tuple[str, ...]
    samples: Sequence[Mapping[str, Any]] = ()

    def __repr__(self) -> str:
        return as_text(list(self.rows.values()), self.warnings, self.folder)

    def _repr_html_(self) -> str:
        return as_html(list(self.rows.values()), self.warnings, self.folder)


def run_recipe(file: RecipeFile, out: Path, force: bool, notes: Sequence[str] = ()) -> Result:
    """Running into the same folder again resumes; `force` replaces another recipe's run.

    `notes` are warnings about how the recipe was made, which the results are to carry.
    """
    with recorded_warnings() as warnings, writing(out), ExitStack() as held:
        for note in notes:
            warn(note)

        # 1. Open the model and the data, check the recipe against them, and claim the folder.
        if file.recipe.backend == "coreml":
            require_coreml()
        experiment = held.enter_context(checked_experiment(file, out, force))
        if file.recipe.backend == "coreml":
            require_coreml(experiment.partition.package, file.recipe.function)
        held.enter_context(_claimed(file, experiment, out, force))
        for line in experiment.data.describe() if experiment.data else ():
            progress.say(line)
        warn_of_target(experiment)
        _check_repairs(experiment)

        # 2. Search, if the recipe asks. Of a shared study's workers, only one goes on.
        fitter = make_fitter(experiment)
        search = held.enter_context(run_search(experiment, fitter, out))
        if theirs := held.enter_context(writer_turn(experiment, search, force)):
            return _result(experiment, theirs, warnings)

        # 3. Choose a scheme for each site, then the codes.
        plans = choose_plans(experiment, search, out)
        variants = fit_variants(experiment, fitter, plans)

        # 4. Write the packages, score them as they were written, and report.
        with staged_outputs(out) as draft, scratch_folder() as scratch:
            packages = write_packages(experiment, variants, draft, scratch)
            write_tokenizer(experiment, out, draft)
            write_files_beside(experiment, packages["quantized"], out, draft)
            write_details(experiment, variants, packages["quantized"], draft)
            scores = score_packages(experiment, packages)
            rows = write_results(experiment, variants, packages, scores, warnings, draft)
        write_report(out)
        outputs = RunOutputs(out, rows, scores.samples)
        announce(experiment, search, outputs)
        return _result(experiment, outputs, warnings)


def _claimed(
    file: RecipeFile, experiment: Experiment, out: Path, force: bool
) -> AbstractContextManager[None]:
    recipe = experiment.recipe
    made = folder.what_is_made(recipe, experiment.digests)
    record = RunRecord(made, experiment.outputs, file.has_first_defaults)
    in_format_1 = folder.what_is_made(recipe, experiment.released_digests)
    return folder.claimed(out, recipe, record, force, [in_format_1])


def _check_repairs(experiment: Experiment) -> None:
    recipe, model, data = experiment.recipe, experiment.model, experiment.data
    if model.repairs:
        first = [dataset.samples[0] for dataset in experiment.sets.values()][:1]
        check_repair(
            model.source,
            model.repaired,
            data.task if data else None,
            first,
            function=recipe.function,
            device=recipe.device,
            seed=recipe.seed,
        )
        progress.say(f"{summary(model.repairs)}; {filenames.REPAIRS} lists them.")


def _result(experiment: Experiment, outputs: RunOutputs, warnings: Sequence[str]) -> Result:
    package = folder.model_path(outputs.folder, experiment.model.source)
    return Result(outputs.folder, package, outputs.rows, tuple(warnings), outputs.samples)
