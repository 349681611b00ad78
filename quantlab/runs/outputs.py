"""Write a run's packages, and the tables and cases that describe them."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from quantlab.mil import provenance
from quantlab.mil.package import Package
from quantlab.mil.part_files import files_beside, holds
from quantlab.mil.write import write_package
from quantlab.runs import folder
from quantlab.runs.activations import activation_columns, activation_rows
from quantlab.runs.advice import why_plan_unsuited
from quantlab.runs.experiment import Experiment
from quantlab.runs.record import read_record
from quantlab.runs.reports import tables
from quantlab.runs.scoring import Scores
from quantlab.runs.variants import Variant
from quantlab.runs.verify.recording import store_cases
from quantlab.support import filenames
from quantlab.support.cache import file_digest, fingerprint
from quantlab.support.errors import warn
from quantlab.support.files import staged_together
from quantlab.support.hub import split_revision
from quantlab.tasks.score import is_rebuilt
from quantlab.weights.sites.parts import survey_parts


@dataclass(frozen=True)
class RunOutputs:
    folder: Path
    rows: Mapping[str, tables.Row]
    samples: Sequence[tables.Row] = ()


@contextmanager
def staged_outputs(out: Path) -> Iterator[Path]:
    """A folder to write in. An earlier run's outputs stay in `out` until the new ones are whole."""
    with staged_together(out) as draft:
        yield draft
        record, new = read_record(out).as_found(out), {path.name for path in draft.iterdir()}
        stale = {*filenames.ABOUT_THE_PACKAGE, *record.copies}.intersection(record.files) - new
        for name in stale:
            (out / name).unlink()
        # The report comes next, and is made from the files that the record lists.
        files = sorted({*record.files, *new} - stale | {filenames.REPORT})
        others = (draft / name for name in new.difference(filenames.OF_A_RUN))
        copies = {path.name: file_digest(path) for path in others if path.is_file()}
        replace(record, files=files, copies=copies).write(out)


def write_tokenizer(experiment: Experiment, out: Path, draft: Path) -> None:
    """A user's own files stay, even under `force`: a `config.json` may be anyone's."""
    own, files = read_record(out).as_found(out).files, experiment.tokenizer
    if others := files.in_the_way(out, own):
        warn(
            f"the tokenizer is not written beside the package, as the folder has another "
            f"{others[0]}; move that, and run again."
        )
    else:
        files.write(draft, [n for n in files.contents if n not in own and (out / n).exists()])


def write_files_beside(experiment: Experiment, written: Package, out: Path, draft: Path) -> None:
    """Those of a model in parts, but for the tokenizer if the run has written its own."""
    own, has_tokenizer = read_record(out).as_found(out).files, experiment.tokenizer.contents
    for name, data in files_beside(experiment.model.source, written).items():
        if has_tokenizer and name in filenames.TOKENIZER:
            continue
        if name in own or not os.path.lexists(out / name):
            (draft / name).write_bytes(data)
        elif not holds(out / name, data):
            warn(
                f"the model's {name} is not written, as the folder has another; move that, and "
                "run again."
            )


def write_packages(
    experiment: Experiment, variants: Mapping[str, Variant], out: Path, scratch: Path
) -> dict[str, Package]:
    """Each variant as it is read back from disk. Only `quantized` is written to `out`."""
    source, unsigned = experiment.model.source, experiment.recipe.quantize.unsigned_codes
    metadata, packages = provenance.as_metadata(source, _record(experiment)), {"float": source}
    metadata |= experiment.tokenizer.metadata
    if experiment.model.repairs:
        packages["float"] = repaired = experiment.model.repaired
        if experiment.recipe.backend == "coreml":
            packages["float"] = write_package(
                repaired, folder.model_path(scratch / "float", source)
            )
    for name, variant in variants.items():
        twin = next(other for other, v in variants.items() if v.is_same_package(variant))
        place = folder.model_path(out if name == "quantized" else scratch / name, variant.package)
        packages[name] = packages.get(twin) or variant.write(place, unsigned, metadata)
    return packages


def write_details(
    experiment: Experiment, variants: Mapping[str, Variant], package: Package, out: Path
) -> None:
    """Write the tables of layers, steps and repairs, and the cases that `verify` replays."""
    recipe, data, chosen = experiment.recipe, experiment.data, variants["quantized"]
    sites, source = experiment.partition.survey.sites, chosen.source
    layers = tables.layer_rows(
        sites, chosen.plan, source.codes, source.method_of, chosen.method, chosen.matrix
    )
    tables.write_csv(out / filenames.LAYERS, layers)
    if chosen.activations:
        ops = activation_rows(chosen.activations, chosen.package)
        tables.write_csv(out / filenames.ACTIVATIONS, ops)
    steps = {name: variant.steps for name, variant in variants.items() if variant.steps}
    if steps and data:
        tables.write_csv(out / filenames.STEPS, tables.step_rows(steps, data.task.objective))
    if repairs := experiment.model.repairs:
        tables.write_csv(out / filenames.REPAIRS, [asdict(one) for one in repairs])
    inputs = data and (data.evaluation or data.calibration)
    store_cases(
        out / filenames.CASES,
        package,
        task=data.task if data and inputs else None,
        samples=inputs.samples if inputs else (),
        function=recipe.function,
        device=recipe.device,
        seed=recipe.seed,
    )


def write_results(
    experiment: Experiment,
    variants: Mapping[str, Variant],
    packages: Mapping[str, Package],
    scores: Scores,
    warnings: Sequence[str],
    out: Path,
) -> dict[str, tables.Row]:
    """Write `recipe.yaml`, the tables of scores and `results.csv`, and return that one's rows."""
    shared = _record_columns(_record(experiment)) | tables.version_columns()
    rows = {}
    for name, package in packages.items():
        harness = scores.harness.get(name, {})
        sizes = tables.size_columns(package, experiment.partition.survey.weight_count)
        made = _variant_columns(experiment, variants.get(name), package) | shared
        for set_name, metrics in (scores.metrics or {"": {}}).items():
            row = tables.naming_columns(name, set_name) | sizes | metrics.get(name, {})
            row |= harness | made
            rows[tables.row_name(row)] = row | {"warnings": " | ".join(warnings)}
    folder.write_recipe(out, experiment.recipe)
    if scores.samples:
        tables.write_csv(out / filenames.SAMPLES, scores.samples)
    if scores.generations:
        tables.write_csv(out / filenames.GENERATIONS, scores.generations)
    tables.write_results_csv(out / filenames.RESULTS, list(rows.values()))
    return rows


def _record(experiment: Experiment) -> dict[str, Any]:
    hashes = {use: data.content_digest for use, data in experiment.sets.items()}
    recipe = experiment.recipe.model_dump(mode="json", exclude_none=True)
    return provenance.describe(experiment.model.source, recipe, hashes)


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
    calibration = variant and variant.calibration
    paths = experiment.recipe.model_paths
    names = (Path(m).name if Path(m).is_absolute() else split_revision(m)[0] for m in paths)
    schemes = [site.scheme for site in survey_parts(package).sites if site.is_weight]
    return {
        "model": " + ".join(names),
        "os": f"ios{package.os}",
        "schemes": tables.scheme_counts(schemes),
        **activation_columns(package),
        "method": variant and variant.method,
        "calibration": calibration and calibration.name,
        "calibration_samples": calibration and len(calibration.samples),
        "fit_cpu_seconds": variant and (sum(step.cpu_seconds for step in variant.steps) or None),
        "unsuited": variant and why_plan_unsuited(variant.plan, experiment.recipe.target.compute),
        "repairs": len(experiment.model.repairs),
        "rebuilt": is_rebuilt(experiment.model.source),
        **(variant.columns if variant else {}),
    }
