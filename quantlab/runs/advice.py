"""Say in words when a run's package is poor or may not suit its target, and what to try."""

from collections.abc import Iterator

from quantlab.models.inspect.neural_engine import neural_engine_findings
from quantlab.runs.experiment import Experiment
from quantlab.runs.recipe.schema import Recipe
from quantlab.runs.reports.judging import faults
from quantlab.runs.reports.metrics import Cells
from quantlab.support.errors import warn
from quantlab.weights.plan import Plan, changes
from quantlab.weights.schemes.targets import why_unsuited


def warn_of_target(experiment: Experiment) -> None:
    """Name what is reported not to run on `target.compute`, in the graph and in the baselines."""
    compute = experiment.recipe.target.compute
    for finding in neural_engine_findings(experiment.partition.package) if compute == "ane" else ():
        warn(str(finding))
    for scheme, partition in experiment.model.baselines.items():
        if reason := why_plan_unsuited(partition.uniform(scheme), compute):
            warn(f"the baseline {scheme.name} does not suit the target: {reason}")


def why_plan_unsuited(plan: Plan, compute: str | None) -> str | None:
    return next(filter(None, (why_unsuited(s, compute) for s in changes(plan).values())), None)


def warn_if_poor(row: Cells, recipe: Recipe | None = None) -> None:
    if found := list(faults(row)):
        remedies = (
            "; or ".join(_remedies(recipe)) if recipe else "more bits, or a calibrated method"
        )
        where = f" on {row['set']}" if row.get("set") else ""
        warn(f"the result{where} is poor: {', and '.join(found[:2])}. Try {remedies}.")


def _remedies(recipe: Recipe) -> Iterator[str]:
    needs = "" if recipe.calibration else " with `calibration` data"
    if recipe.quantize.activations:
        yield "keeping the costliest ops of activations.csv in float with a rule"
    if recipe.quantize.method in ("rtn", "gptq"):
        better = "gptq" if recipe.quantize.method == "rtn" else "best"
        yield f"`quantize.method: {better}`{needs}"
    elif recipe.calibration:
        yield "more `calibration.samples`, of data like the evaluation's"
    if recipe.search:
        yield "a larger size in `search`"
    else:
        yield f"a `search`{needs}, which gives the sensitive weights more bits"
        yield "a scheme with more bits, or a rule for the worst weights in layers.csv"
