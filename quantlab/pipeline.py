"""Running a recipe: calibrate, search, write the package, score it as written, and report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantlab import cache, folder
from quantlab.comparison import score_packages
from quantlab.errors import recorded_warnings, writing
from quantlab.experiment import Experiment, set_up
from quantlab.files import scratch_folder, user_path
from quantlab.fitting.chain import OwnMethods
from quantlab.mil.package import Package
from quantlab.mil.parts import file_names
from quantlab.recipe import Loaded, load_recipe
from quantlab.reports import tables
from quantlab.searching import searched
from quantlab.sites.parts import survey_parts
from quantlab.tasks.score import is_rebuilt
from quantlab.trust import trusting
from quantlab.variants import Builder, Variant, baselines, planned
from quantlab.written import Written, write_once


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
    recipe, source = loaded.recipe, loaded.document.path
    with (
        recorded_warnings() as warnings,
        cache.session(),
        trusting(recipe.trust_remote_code),
        writing(out),
    ):
        folder.check_folder(out, recipe, source, force)
        experiment = set_up(loaded)
        packages = file_names(experiment.source)
        folder.check_folder(out, recipe, source, force, packages)
        with folder.claimed(out, experiment.recipe, experiment.digests, force, packages):
            builder = Builder(experiment) if experiment.calibration else None

            def finish(variants: dict[str, Variant]) -> Written:
                variants |= baselines(experiment, builder, variants["quantized"].plan)
                return _write(experiment, variants, out, warnings)

            if experiment.goal and builder:
                with searched(experiment, builder, out) as search:
                    written = write_once(search, experiment, out, finish, force)
            else:
                written = finish({"quantized": planned(experiment, builder)})
    package = folder.model_path(written.folder, experiment.source)
    return Result(written.folder, package, written.rows, tuple(warnings), written.samples)


def _write(
    experiment: Experiment, variants: Mapping[str, Variant], out: Path, warnings: Sequence[str]
) -> Written:
    prepared, chosen = experiment.prepared, variants["quantized"]
    for name in folder.ABOUT_THE_PACKAGE:
        (out / name).unlink(missing_ok=True)
    with scratch_folder() as scratch:
        packages = {"float": experiment.source}
        for name, variant in variants.items():
            twin = next(other for other, v in variants.items() if v.is_same_package(variant))
            place = folder.model_path(
                out if variant is chosen else scratch / name, prepared.package
            )
            packages[name] = packages.get(twin) or variant.write(place)
        layers = tables.layer_rows(
            prepared.survey.sites, chosen.plan, chosen.codes, chosen.method_of, chosen.method
        )
        tables.write_csv(out / folder.LAYERS, layers)
        steps = {name: variant.steps for name, variant in variants.items() if variant.steps}
        if steps and experiment.task:
            tables.write_csv(out / folder.STEPS, tables.step_rows(steps, experiment.task.objective))
        scores, samples = score_packages(experiment, packages)
        rows = {
            name: {"variant": name}
            | tables.size_columns(package, prepared.survey.weight_count)
            | scores.get(name, {})
            | _provenance(experiment, variants.get(name), package)
            | tables.version_columns()
            | {"warnings": " | ".join(warnings)}
            for name, package in packages.items()
        }
    if samples:
        tables.write_csv(out / folder.SAMPLES, samples)
    tables.write_csv(out / folder.RESULTS, list(rows.values()))
    return Written(out, rows, samples)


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
        **(variant.columns if variant else {}),
    }
