"""A run's quantized activations: its options, what it tells the user, and `activations.csv`."""

from collections import Counter
from collections.abc import Sequence

from quantlab.fitting.activations.eligible import Eligible, Rule, find_eligible
from quantlab.fitting.activations.fit import UNREACHED, Options
from quantlab.fitting.activations.plan import ActivationPlan, Choice
from quantlab.mil.package import Package
from quantlab.mil.pairs import MIN_OS, Pair
from quantlab.models.inspect.activations import count_inputs, describe_counts
from quantlab.runs.recipe import RecipeFile
from quantlab.runs.recipe.activations import FLOAT, ActivationsConfig
from quantlab.runs.reports.tables import Row
from quantlab.support import filenames, progress
from quantlab.support.amounts import counted
from quantlab.support.errors import warn
from quantlab.weights.prepare import SitePartition, raised_to
from quantlab.weights.sites.parts import in_part

_FAR_PAST = 10
"""The tolerance only says when to stop, so a warning needs this many times as much loss."""


def raised_for_pairs(package: Package) -> Package:
    if package.os >= MIN_OS:
        return package
    warn(
        f"quantized activations need iOS {MIN_OS}, so the package is raised from iOS {package.os} "
        f"to iOS {MIN_OS}."
    )
    return raised_to(package, MIN_OS)


def eligible_ops(file: RecipeFile, partition: SitePartition) -> list[Eligible]:
    """With the recipe's rules applied."""
    rules = [
        Rule(
            rule.activations == FLOAT,
            rule.role,
            rule.name if rule.part is None else in_part(rule.part, rule.name or "*"),
            file.document.origin(("quantize", "rules", index)),
        )
        for index, rule in enumerate(file.recipe.quantize.rules)
        if rule.activations
    ]
    ops = find_eligible(partition.package, partition.survey.sites, partition.fixed, rules)
    if done := sum(op.is_done for op in ops):
        warn(f"{done} of {counted(len(ops), 'op')} came with quantized inputs, whose ranges stay.")
    return ops


def options_of(config: ActivationsConfig) -> Options:
    limits = (float(config.value(key)) for key in ("tolerance", "max_float"))
    return Options(config.scheme, config.is_plain, *limits)


def tell_of(plan: ActivationPlan, config: ActivationsConfig, objective: str) -> None:
    reasons = Counter(map(plan.reason, plan.ops))
    added = "" if plan.loss is None else f", which adds {objective} {plan.loss:.3g} in calibration"
    progress.say(f"{reasons[None]} of {counted(len(plan.ops), 'op')} take 8-bit inputs{added}.")
    if not reasons[None]:
        warn(f"no op takes quantized activations; {filenames.ACTIVATIONS} says why.")
    elif unreached := [op.name for op in plan.ops if plan.reason(op) == UNREACHED]:
        warn(
            f"{counted(len(unreached), 'op')}, such as '{unreached[0]}', stay in float, as "
            "calibration never reaches them; give data for every function and part."
        )
    if plan.loss is not None and all(own.cost is None for own in plan.choices.values()):
        warn(
            "the model's outputs have no usable gradient, so activations get minimum and maximum "
            "ranges, and none is left in float for its loss."
        )
    if plan.loss is not None and plan.loss > _FAR_PAST * config.value("tolerance") > 0:
        warn(
            f"quantized activations add {objective} {plan.loss:.3g} on the calibration samples; "
            f"raise `quantize.activations.max_float`, try `uint8`, or keep the costliest ops of "
            f"{filenames.ACTIVATIONS} in float with a rule."
        )


def activation_columns(package: Package) -> Row:
    """For `results.csv`, from the package as it was written. Empty if it has no pairs."""
    counts = count_inputs(package.functions)
    if not counts:
        return {}
    quantized, total = (sum(column) for column in zip(*counts.values(), strict=True))
    return {
        "activations": describe_counts(counts),
        "quantized_ops": quantized,
        "float_ops": total - quantized,
    }


def activation_rows(plan: ActivationPlan, package: Package) -> list[Row]:
    paired = plan.readers(package)

    def total(choices: Sequence[Choice]) -> float | None:
        costs = [own.cost for own in choices if own.cost is not None]
        return sum(costs) if costs else None

    def scheme(op: Eligible, pair: Pair | None) -> str:
        return "as given" if op.is_done else pair.scheme if pair else FLOAT

    rows = []
    for op in plan.ops:
        reason = plan.reason(op)
        inputs = [] if op.reason else [plan.choices[variable] for variable in op.inputs]
        result = plan.choices.get(op.result) if op.result and not reason else None
        note = "it came with quantized inputs" if op.is_done else reason
        if result and result.reason:
            note = result.reason.replace("its input", "its result")
        pair = inputs[0].pair if inputs and not reason else None
        rows.append(
            {
                "op": op.name,
                "type": op.type,
                "weight": op.site and op.site.name,
                "inputs": scheme(op, pair),
                "result": scheme(op, result.pair if result and op.result in paired else None),
                "scale": pair and pair.scale,
                "zero_point": pair and pair.zero_point,
                "input_loss": total(inputs),
                "result_loss": result and result.cost,
                "note": note,
            }
        )
    return rows
