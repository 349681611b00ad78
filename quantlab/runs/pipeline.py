"""The order of one run: check the recipe, claim its folder, choose the variants, write them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantlab.mil.parts import file_names
from quantlab.runs import folder
from quantlab.runs.experiment import set_up
from quantlab.runs.outputs import write_products
from quantlab.runs.recipe import RecipeFile
from quantlab.runs.search import searched
from quantlab.runs.variants import Builder, Variant, baselines, planned
from quantlab.runs.written import RunOutputs, write_once
from quantlab.runtime.coreml import require_coreml
from quantlab.support import cache
from quantlab.support.errors import recorded_warnings, writing
from quantlab.support.trust import trusting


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


def run_loaded(loaded: RecipeFile, out: Path, force: bool) -> Result:
    """Running into the same folder again resumes; `force` replaces another recipe's run."""
    recipe, source = loaded.recipe, loaded.document.path
    with (
        recorded_warnings() as warnings,
        cache.session(),
        trusting(recipe.trust_remote_code),
        writing(out),
    ):
        folder.check_folder(out, recipe, source, force)
        if recipe.backend == "coreml":
            require_coreml()
        experiment = set_up(loaded)
        if recipe.backend == "coreml":
            require_coreml(experiment.prepared.package, recipe.function)
        packages = file_names(experiment.source)
        folder.check_folder(out, recipe, source, force, packages)
        with folder.claimed(out, experiment.recipe, experiment.digests, force, packages):
            builder = Builder(experiment) if experiment.calibration else None

            def finish(variants: dict[str, Variant]) -> RunOutputs:
                variants |= baselines(experiment, builder, variants["quantized"].plan)
                return write_products(experiment, variants, out, warnings)

            if experiment.goal and builder:
                with searched(experiment, builder, out) as search:
                    written = write_once(search, experiment, out, finish, force)
            else:
                written = finish({"quantized": planned(experiment, builder)})
    package = folder.model_path(written.folder, experiment.source)
    return Result(written.folder, package, written.rows, tuple(warnings), written.samples)
