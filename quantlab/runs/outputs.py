"""What a run leaves in its folder once its variants are chosen: package, tables, cases, report."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quantlab.mil import provenance
from quantlab.mil.package import Package
from quantlab.runs import folder
from quantlab.runs.experiment import Experiment
from quantlab.runs.reports import tables
from quantlab.runs.reports.report import write_report
from quantlab.runs.scoring import score_packages
from quantlab.runs.variants import Variant
from quantlab.runs.verify.recording import store_cases
from quantlab.runs.written import RunOutputs
from quantlab.support import filenames
from quantlab.support.cache import fingerprint
from quantlab.support.files import scratch_folder, staged_together
from quantlab.tasks.score import is_rebuilt
from quantlab.weights.sites.parts import survey_parts


def write_products(
    experiment: Experiment, variants: Mapping[str, Variant], out: Path, warnings: Sequence[str]
) -> RunOutputs:
    """An earlier run's products stay until these are all whole. `warnings` may go on growing."""
    with staged_together(out) as draft:
        rows, samples = _write_into(draft, experiment, variants, warnings)
        for name in filenames.ABOUT_THE_PACKAGE:
            if not (draft / name).exists():
                (out / name).unlink(missing_ok=True)
    write_report(out)
    return RunOutputs(out, rows, samples)


def _write_into(
    out: Path, experiment: Experiment, variants: Mapping[str, Variant], warnings: Sequence[str]
) -> tuple[dict[str, tables.Row], list[tables.Row]]:
    """Returns the rows of the results, and those of the samples."""
    prepared, chosen, record = experiment.prepared, variants["quantized"], _record(experiment)
    metadata = provenance.as_metadata(experiment.source, record)
    with scratch_folder() as scratch:
        packages = {"float": experiment.source}
        for name, variant in variants.items():
            twin = next(other for other, v in variants.items() if v.is_same_package(variant))
            place = folder.model_path(
                out if variant is chosen else scratch / name, prepared.package
            )
            packages[name] = packages.get(twin) or variant.write(place, metadata)
        _write_fitting(experiment, variants, out)
        _write_cases(experiment, packages["quantized"], out)
        scores, samples = score_packages(experiment, packages)
        rows = {
            name: {"variant": name}
            | tables.size_columns(package, prepared.survey.weight_count)
            | scores.get(name, {})
            | _variant_columns(experiment, variants.get(name), package)
            | _record_columns(record)
            | tables.version_columns()
            | {"warnings": " | ".join(warnings)}
            for name, package in packages.items()
        }
    folder.write_recipe(out, experiment.recipe)
    if samples:
        tables.write_csv(out / filenames.SAMPLES, samples)
    tables.write_csv(out / filenames.RESULTS, list(rows.values()))
    return rows, samples


def _write_fitting(experiment: Experiment, variants: Mapping[str, Variant], out: Path) -> None:
    chosen, sites = variants["quantized"], experiment.prepared.survey.sites
    layers = tables.layer_rows(sites, chosen.plan, chosen.codes, chosen.method_of, chosen.method)
    tables.write_csv(out / filenames.LAYERS, layers)
    steps = {name: variant.steps for name, variant in variants.items() if variant.steps}
    if steps and experiment.task:
        tables.write_csv(out / filenames.STEPS, tables.step_rows(steps, experiment.task.objective))


def _write_cases(experiment: Experiment, package: Package, out: Path) -> None:
    recipe, data = experiment.recipe, experiment.evaluation or experiment.calibration
    store_cases(
        out / filenames.CASES,
        package,
        task=experiment.task if data else None,
        samples=data.samples if data else (),
        function=recipe.function,
        device=recipe.device,
        seed=recipe.seed,
    )


def _record(experiment: Experiment) -> dict[str, Any]:
    data = {
        "calibration": experiment.calibration,
        "search": experiment.search_samples,
        "evaluation": experiment.evaluation,
    }
    hashes = {purpose: samples.digest for purpose, samples in data.items() if samples}
    recipe = experiment.recipe.model_dump(mode="json", exclude_none=True)
    return provenance.describe(experiment.source, recipe, hashes)


def _record_columns(record: Mapping[str, Any]) -> tables.Row:
    """The evaluation's hash is part of the protocol, as `data_hash`."""
    return {key: record[key] for key in ("seed", "revision", "model_hash")} | {
        "calibration_hash": record["data_hashes"].get("calibration"),
        "search_hash": record["data_hashes"].get("search"),
        "recipe_hash": fingerprint(record["recipe"]),
        "recipe": json.dumps(record["recipe"], ensure_ascii=False),
    }


def _variant_columns(
    experiment: Experiment, variant: Variant | None, package: Package
) -> tables.Row:
    calibration = experiment.calibration if variant and variant.is_calibrated else None
    names = (Path(m).name if Path(m).is_absolute() else m for m in experiment.recipe.model_paths)
    return {
        "model": " + ".join(names),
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
        "rebuilt": is_rebuilt(experiment.source),
        **(variant.columns if variant else {}),
    }
