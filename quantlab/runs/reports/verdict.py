"""Summarize a run: its size, its change in quality, and the gain from its search."""

from collections.abc import Iterator, Sequence

from quantlab.runs.reports.answers import answers
from quantlab.runs.reports.metrics import (
    OBJECTIVES,
    Cells,
    bounds,
    change,
    change_text,
    counted,
    figure,
    grouped,
    metric_of,
    number,
    objective_of,
    plain,
    present,
    size,
    span,
    warnings_of,
)
from quantlab.runs.reports.page import Alert, Block, Card, Cards, Note
from quantlab.runs.reports.reading import Run, package_row
from quantlab.runs.reports.sets import across_sets, common_metric, mean_and_worst
from quantlab.runs.reports.texts import harness_scores

_SEARCH_BASELINES = {"allocation": "the allocation", "uniform": "the uniform plan"}


def verdict(run: Run) -> list[Block]:
    if not run.results:
        return [Alert("No results", ["The run has not finished; run its recipe again to resume."])]
    ours, source = package_row(run.results), run.row("float")
    warnings = warnings_of(run.results)
    alerts = [Alert(counted(len(warnings), "warning"), warnings)] if warnings else []
    if not ours.get("set"):
        cards = Cards([*_sizes(ours, source), *_qualities(ours, source)])
        return [answers(run), cards, *alerts, *_findings(run)]
    variants = grouped(run.results, "variant")
    cards = Cards([*_sizes(ours, source), *_over_sets(variants[ours["variant"]])])
    others = {name: rows for name, rows in variants.items() if name != "float"}
    return [answers(run), cards, *alerts, *across_sets(others, "Variant")]


def on_set(run: Run) -> list[Block]:
    """The verdict on one of several sets. `run` has that set's rows alone."""
    return [Cards(_qualities(package_row(run.results), run.row("float"))), *_findings(run)]


def _findings(run: Run) -> list[Block]:
    ours = package_row(run.results)
    if not (metrics := present([ours])):
        unmeasured = "Quality was not measured. To measure it, add evaluate to the recipe."
        if harness_scores([ours]):
            unmeasured = "Quality was measured by lm-eval alone; its scores are under Benchmarks."
        return [unmeasured, *_search_gains(run)]
    sentences = filter(None, (_judgement(metrics[0], ours), *_search_gains(run)))
    return [*sentences, Note(_basis(ours))]


def _qualities(ours: Cells, source: Cells) -> list[Card]:
    return [_quality(name, ours, source) for name in present([ours])[:2]]


def _over_sets(rows: Sequence[Cells]) -> Iterator[Card]:
    if name := common_metric(rows):
        metric, (mean, worst) = metric_of(name), mean_and_worst(rows, name)
        over = f"Over {counted(len(rows), 'set')}"
        yield f"Mean {metric.label}", figure(mean, metric.style), [over]
        yield f"Worst {metric.label}", figure(worst[name], metric.style), [f"On {worst['set']}"]


def _sizes(ours: Cells, source: Cells) -> Iterator[Card]:
    stored, before = number(ours, "weight_bytes"), number(source, "weight_bytes")
    if stored is not None:
        share = f"{stored / before:.1%} of float's {size(before)}" if before else ""
        yield "Weights", size(stored), [share]
    if (bits := number(ours, "bits_per_weight")) is not None:
        yield "Bits per weight", figure(bits, ".2f"), [plain(ours.get("schemes"))]


def _quality(name: str, ours: Cells, source: Cells) -> Card:
    metric = metric_of(name)
    value, before = (figure(number(row, name), metric.style) for row in (ours, source))
    shift, interval = change_text(name, ours)
    if shift:
        unit = "%" if metric.unit == "%" else ""
        levels = f"From {before}{unit} to {value}{unit}" if before else f"Now {value}{unit}"
        return f"{metric.label} change", shift, [interval and f"95%: {interval}", levels]
    interval = span(bounds(ours, name), metric.style)
    basis = (before and f"Float has {before}") if metric.change else "Against the float model"
    return metric.title, value, [interval and f"95%: {interval}", basis]


def _judgement(name: str, ours: Cells) -> str:
    value, ends = change(name, ours) or (None, None)
    label, is_loss = metric_of(name).label, metric_of(name, ours).is_loss
    if value == 0 and ends is None:
        return f"{label} is the same as the float model's on these samples."
    if ends is None:
        return ""
    if ends[0] <= 0 <= ends[1]:
        return f"{label} is not measurably different from float: the interval includes zero."
    direction = "worse" if (ends[0] > 0) == is_loss else "better"
    if is_loss is None:
        direction = "higher" if ends[0] > 0 else "lower"
    return f"{label} is measurably {direction} than float: the interval excludes zero."


def _basis(row: Cells) -> str:
    backend = plain(row.get("backend"))
    text = (
        f"Scored on {counted(row.get('samples'), 'sample')} of {plain(row.get('data'))} "
        f"by {backend}, in {plain(row.get('precision'))} precision. "
    )
    if not backend.startswith("coreml"):
        text += "That is not a measurement on Apple hardware. "
    if row.get("samples") == 1:
        return text + "One sample gives no interval."
    return text + "Intervals are bootstrapped over samples, and are too narrow if there are few."


def _search_gains(run: Run) -> Iterator[str]:
    if not (run.trials or run.row("winner")):
        return
    if goal := run.row("quantized").get("goal"):
        yield f"The search's goal: {plain(goal)}."
    if choice := run.row("quantized").get("choice"):
        yield f"The plan that was written: {plain(choice)}."
    for variant, noun in _SEARCH_BASELINES.items():
        compared = run, variant, noun
        if gain := _paired_gain(*compared) or _in_trials(*compared) or _unpaired(*compared):
            yield gain
    if gain := _paired_gain(run, "plain", "the allocation by the same method"):
        yield gain
    winner, ours = run.row("winner"), run.row("quantized")
    if winner and winner.get("method") != ours.get("method"):
        yield (
            f"The search's plans are compared as fitted by {plain(winner.get('method'))}; the "
            f"package was then fitted by {plain(ours.get('method'))}."
        )


def _paired_gain(run: Run, variant: str, noun: str) -> str:
    row, winner = run.row(variant), run.row("winner")
    objective = next((o for o in OBJECTIVES if number(row, f"{o}_over_winner") is not None), None)
    if objective is None:
        return ""
    column, label = f"{objective}_over_winner", OBJECTIVES[objective]
    excess, ends, sizes = row[column], bounds(row, column), _size_gap(winner, row)
    if excess == 0 and ends is None:
        return f"The search added nothing over {noun}: the two score the same{sizes}."
    if excess < 0:
        ends = ends and (-ends[1], -ends[0])
    before = number(row, objective)
    share = f"{abs(excess) / before:.1%} " if before else ""
    direction = "lower" if excess > 0 else "higher"
    gap = f"the winner's {label} is {share}{direction}, by {figure(abs(excess))}"
    if ends is None:
        return f"Against {noun}, {gap}, with no interval{sizes}."
    if ends[0] <= 0:
        outcome = "The search added nothing measurable over"
    else:
        outcome = "The search improved on" if excess > 0 else "The search did worse than"
    return f"{outcome} {noun}: {gap} (95%: {span(ends)}){sizes}."


def _in_trials(run: Run, variant: str, noun: str) -> str:
    """Compare trials if the plans were not evaluated. A Pareto search has no best trial."""
    objective = objective_of(run.trials)
    if objective is None or run.pareto:
        return ""
    scored = [trial for trial in run.trials if number(trial, objective) is not None]
    own = [trial for trial in scored if plain(trial.get("origin")).startswith(variant)]
    if not own:
        return ""
    best, base = (min(trials, key=lambda trial: trial[objective]) for trials in (scored, own))
    if best[objective] == base[objective]:
        return f"The search added nothing over {noun}: no other trial scored better."
    return (
        f"The best trial has a {OBJECTIVES[objective]} of {figure(best[objective])} against "
        f"{figure(base[objective])} for {noun}{_size_gap(best, base)}. The same samples "
        "selected that trial, so this overstates the gain."
    )


def _unpaired(run: Run, variant: str, noun: str) -> str:
    ours, theirs = run.row("quantized"), run.row(variant)
    if not (shared := [name for name in present([ours]) if name in present([theirs])]):
        return ""
    name = next((name for name in shared if not metric_of(name).change), shared[0])
    a, b = (figure(row[name], metric_of(name).style) for row in (ours, theirs))
    return f"{metric_of(name).label} is {a} against {b} for {noun}{_size_gap(ours, theirs)}."


def _size_gap(ours: Cells, theirs: Cells) -> str:
    a, b = (figure(number(row, "bits_per_weight"), ".2f") for row in (ours, theirs))
    return f", at {a} bits per weight against {b}" if a and b and a != b else ""
