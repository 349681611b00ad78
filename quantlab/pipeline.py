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
from quantlab.fitting.candidates import Candidates
from quantlab.fitting.chain import OwnMethods
from quantlab.mil.package import Package
from quantlab.mil.parts import file_names
from quantlab.plan import Plan, warn_of_surprises
from quantlab.recipe import Loaded, load_recipe
from quantlab.reports import tables
from quantlab.schemes import parse_scheme
from quantlab.search.run import Search
from quantlab.sites.parts import survey_parts
from quantlab.tasks.score import is_rebuilt, score, warn_if_half_breaks
from quantlab.tasks.task import Metrics
from quantlab.variants import Builder, Variant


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
    methods: OwnMethods | None = None,
    force: bool = False,
) -> Result:
    """Run a recipe file or a shipped recipe into the folder `out`, by default `runs/<its name>`.

    `overrides` maps dotted keys, such as `search.trials`, to values. `methods` gives functions of
    a `Layer` names that `quantize.method` may list. Running into the same folder again resumes;
    `force` replaces a run that another recipe made.
    """
    loaded = load_recipe(recipe, overrides, methods)
    default = Path("runs", loaded.document.path.stem)
    return run_loaded(loaded, default if out is None else user_path(out), force)


def run_loaded(loaded: Loaded, out: Path, force: bool) -> Result:
    with recorded_warnings() as warnings:
        source = loaded.document.path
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
    prepared, variants = experiment.prepared, _variants(experiment, out)
    chosen = variants["quantized"]

    # Results never stand beside a package that they do not describe.
    for name in (folder.RESULTS, folder.SAMPLES, folder.STEPS):
        (out / name).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="quantlab-") as scratch:
        packages = {"float": experiment.source}
        for name, variant in variants.items():
            place = out if variant is chosen else Path(scratch, name)
            packages[name] = variant.write(folder.model_path(place, prepared.package))
        layers = tables.layer_rows(
            prepared.survey.sites, chosen.plan, chosen.codes, chosen.method_of, chosen.method
        )
        tables.write_csv(out / folder.LAYERS, layers)
        steps = {name: variant.steps for name, variant in variants.items() if variant.steps}
        if steps and experiment.task:
            tables.write_csv(out / folder.STEPS, tables.step_rows(steps, experiment.task.objective))
        scores = _score(experiment, packages, samples)
        return {
            name: {"variant": name}
            | tables.size_columns(package, prepared.survey.weight_count)
            | scores.get(name, {})
            | _provenance(experiment, variants.get(name), package)
            for name, package in packages.items()
        }


def _variants(experiment: Experiment, out: Path) -> dict[str, Variant]:
    recipe, prepared = experiment.recipe, experiment.prepared
    builder = Builder(experiment) if experiment.calibration else None
    if recipe.search and builder:
        plans = _search(experiment, builder.candidates, out)
    else:
        plans = {"quantized": prepared.uniform(parse_scheme(recipe.quantize.scheme))}
    plan = plans.pop("quantized")
    warn_of_surprises(plan, recipe.target.compute)
    variants = {"quantized": Variant(prepared.package, plan)}
    if builder:
        variants["quantized"] = builder.by_own_method(plan)
        variants |= {name: builder.from_candidates(other) for name, other in plans.items()}
    for method in list(experiment.chains)[1:]:
        variants[method] = Variant(prepared.package, plan)
        if builder and method != "rtn":
            variants[method] = builder.by(method, plan)
    for scheme, own in experiment.rounded.items():
        variants[scheme.name] = Variant(own.package, own.uniform(scheme))
    return variants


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


def _provenance(experiment: Experiment, variant: Variant | None, package: Package) -> tables.Row:
    recipe = experiment.recipe
    calibration = experiment.calibration if variant and variant.is_calibrated else None
    names = (Path(m).name if Path(m).is_absolute() else m for m in recipe.model_paths)
    return {
        "model": " + ".join(names),
        "revision": experiment.source.metadata.get("quantlab.revision"),
        "os": f"ios{package.os}",
        "schemes": tables.scheme_counts(
            [s.scheme for s in survey_parts(package).sites if s.is_weight]
        ),
        "method": variant and variant.method,
        "calibration": calibration and calibration.name,
        "calibration_samples": calibration and len(calibration.samples),
        "fit_cpu_seconds": sum(step.cpu_seconds for step in variant.steps) or None
        if variant
        else None,
        "seed": recipe.seed,
        "rebuilt": is_rebuilt(experiment.source),
    }
