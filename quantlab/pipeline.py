"""Running a recipe: calibrate, search, write the package, score it as written, and report."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantlab import folder
from quantlab.errors import recorded_warnings
from quantlab.experiment import Experiment, runnable, set_up
from quantlab.files import user_path
from quantlab.methods import METHODS
from quantlab.mil.package import Package
from quantlab.mil.parts import file_names
from quantlab.plan import Plan, changes, warn_of_surprises
from quantlab.quantize import write_plan
from quantlab.recipe import load_recipe
from quantlab.reports import tables
from quantlab.schemes import parse_scheme
from quantlab.search.candidates import Candidates
from quantlab.search.run import Search
from quantlab.sites.parts import survey_parts
from quantlab.tasks.score import is_rebuilt, score, warn_if_half_breaks
from quantlab.tasks.task import Metrics


@dataclass(frozen=True)
class Result:
    """`rows` are those of `results.csv`, by variant, and `samples` those of `samples.csv`.

    For a model of several packages, `package` is the folder that holds them.
    """

    folder: Path
    package: Path
    rows: Mapping[str, Mapping[str, Any]]
    warnings: tuple[str, ...]
    samples: Sequence[Mapping[str, Any]] = ()


def run(
    recipe: str | Path,
    out: str | Path | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    force: bool = False,
) -> Result:
    """Run a recipe file or a shipped recipe into the folder `out`, by default `runs/<its name>`.

    `overrides` maps dotted keys, such as `search.trials`, to values. Running into the same folder
    again resumes; `force` replaces a run that another recipe made.
    """
    with recorded_warnings() as warnings:
        loaded = load_recipe(recipe, overrides)
        source = loaded.document.path
        out = Path("runs", source.stem) if out is None else user_path(out)
        folder.check_folder(out, loaded.recipe, source, force)
        experiment = set_up(loaded)
        packages = file_names(experiment.source)
        folder.check_folder(out, loaded.recipe, source, force, packages)
        with folder.claimed(out, experiment.recipe, experiment.digests, force, packages):
            samples: list[tables.Row] = []
            rows = _carry_out(experiment, out, samples)
            if samples:
                tables.write_csv(out / folder.SAMPLES, samples)
            for row in rows.values():
                row |= tables.version_columns() | {"warnings": " | ".join(warnings)}
            tables.write_csv(out / folder.RESULTS, list(rows.values()))
    return Result(out, folder.model_path(out, experiment.source), rows, tuple(warnings), samples)


def _carry_out(
    experiment: Experiment, out: Path, samples: list[tables.Row]
) -> dict[str, tables.Row]:
    """The rows of the results. Each sample's are added to `samples`."""
    recipe, prepared = experiment.recipe, experiment.prepared
    candidates = Candidates(
        METHODS[recipe.quantize.method],
        experiment.reference,
        experiment.calibration,
        negative_scales=recipe.quantize.negative_scales,
    )
    if recipe.search is None:
        plans = {"quantized": prepared.uniform(parse_scheme(recipe.quantize.scheme))}
        warn_of_surprises(plans["quantized"], recipe.target.compute)
        candidates.build({site: [scheme] for site, scheme in changes(plans["quantized"]).items()})
    else:
        plans = _search(experiment, candidates, out)
        warn_of_surprises(plans["quantized"], recipe.target.compute)

    # Results never stand beside a package that they do not describe.
    for name in (folder.RESULTS, folder.SAMPLES):
        (out / name).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="quantlab-") as scratch:
        packages = {"float": experiment.source}
        for variant, plan in plans.items():
            place = out if variant == "quantized" else Path(scratch, variant)
            path = folder.model_path(place, prepared.package)
            packages[variant] = write_plan(prepared.package, plan, path, candidates.codes)
        layers = tables.layer_rows(
            prepared.survey.sites,
            plans["quantized"],
            candidates.codes,
            candidates.method_of,
            recipe.quantize.method,
        )
        tables.write_csv(out / folder.LAYERS, layers)
        scores = _score(experiment, packages, samples)
        return {
            variant: {"variant": variant}
            | tables.size_columns(package, prepared.survey.weight_count)
            | scores.get(variant, {})
            | _provenance(experiment, variant, package)
            for variant, package in packages.items()
        }


def _search(experiment: Experiment, candidates: Candidates, out: Path) -> dict[str, Plan]:
    """The winning plan, and the best uniform one that fits as a baseline."""
    recipe, space, task = experiment.recipe, experiment.space, experiment.task
    assert recipe.search and space and task and experiment.reference
    assert experiment.calibration and experiment.held_out
    search = Search(
        space,
        candidates,
        task,
        experiment.reference,
        task.runner(runnable(experiment.prepared.package, recipe, recipe.precision)),
        experiment.calibration,
        experiment.held_out,
        recipe.seed,
    )
    outcome = search.run(
        out / folder.STUDY,
        recipe.search.trials,
        lambda trials: tables.write_csv(
            out / folder.TRIALS, tables.trial_rows(trials, task.objective)
        ),
    )
    plans = {"quantized": space.plan(outcome.choices)}
    return plans if outcome.uniform is None else plans | {"uniform": space.plan(outcome.uniform)}


def _score(
    experiment: Experiment, packages: Mapping[str, Package], samples: list[tables.Row]
) -> dict[str, Metrics]:
    recipe, task, reference = experiment.recipe, experiment.task, experiment.reference
    data = experiment.evaluation or experiment.calibration
    if task is None or reference is None or data is None:
        return {}
    if recipe.precision == "fp32" or experiment.evaluation is None:
        warn_if_half_breaks(
            task.runner(runnable(packages["quantized"], recipe, "fp16")), data.samples[0]
        )
    if experiment.evaluation is None:
        return {}
    models = {
        variant: reference
        if (variant, recipe.precision) == ("float", "fp32")
        else task.runner(runnable(package, recipe, recipe.precision))
        for variant, package in packages.items()
    }
    return score(
        task,
        models,
        reference,
        experiment.evaluation,
        lambda *scored: samples.append(tables.sample_row(*scored)),
    )


def _provenance(experiment: Experiment, variant: str, package: Package) -> tables.Row:
    recipe, calibration = experiment.recipe, experiment.calibration
    is_source = variant == "float"
    names = (Path(m).name if Path(m).is_absolute() else m for m in recipe.model_paths)
    return {
        "model": " + ".join(names),
        "revision": experiment.source.metadata.get("quantlab.revision"),
        "os": f"ios{package.os}",
        "schemes": tables.scheme_counts(
            [s.scheme for s in survey_parts(package).sites if s.is_weight]
        ),
        "method": None if is_source else recipe.quantize.method,
        "calibration": None if is_source or not calibration else calibration.name,
        "calibration_samples": None if is_source or not calibration else len(calibration.samples),
        "seed": recipe.seed,
        "rebuilt": is_rebuilt(experiment.source),
    }
