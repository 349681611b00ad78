"""What a report says first: how much smaller, how much worse, where, and what to try next.

All of it comes from a run's tables, so the report of an old run can say it too.
"""

from collections.abc import Iterator, Sequence

from quantlab.runs.reports.activations import costliest_ops
from quantlab.runs.reports.blocks import has_blocks, loss_shares, noisiest
from quantlab.runs.reports.judging import faults, has_bounds, is_worse, may_be_poor
from quantlab.runs.reports.metrics import (
    Cells,
    bounds,
    change,
    change_text,
    counted,
    differences,
    figure,
    metric_of,
    number,
    plain,
    present,
    size,
)
from quantlab.runs.reports.page import Answers
from quantlab.runs.reports.reading import Run, package_row
from quantlab.runs.reports.sets import common_metric, mean_and_worst
from quantlab.runs.reports.texts import harness_scores

_NAMED = 3
_MOST_STEPS = 3
_FEW_SAMPLES = 8
_OWN_VARIANTS = ("float", "quantized", "winner")


def answers(run: Run) -> Answers:
    worst = _worst_set(run)
    parts = {
        "How much smaller": [how_much_smaller(run.results)],
        "How much worse": [" ".join(_how_much_worse(run, worst))],
        "Where": [" ".join(_where(run))],
        "What to try next": list(_next_steps(run, worst))[:_MOST_STEPS],
    }
    return Answers({question: lines for question, lines in parts.items() if any(lines)})


def how_much_smaller(rows: Sequence[Cells]) -> str:
    source = next((row for row in rows if row["variant"] == "float"), {})
    after, before = number(package_row(rows), "weight_bytes"), number(source, "weight_bytes")
    if not (after and before):
        return f"The weights take {size(after)}." if after else ""
    sizes = f"{size(after)}, against {size(before)}"
    if after >= before:
        return f"The weights are no smaller than the float model's: {sizes}."
    ratio = before / after
    amount = f"{ratio:.1f} times" if ratio >= 1.5 else f"{1 - 1 / ratio:.1%}"
    return f"The weights are {amount} smaller than the float model's: {sizes}."


def _on_each_set(run: Run) -> list[Cells]:
    return [package_row(own.results) for own in run.by_set.values()]


def _worst_set(run: Run) -> Run:
    """The run as scored on the set that is furthest from float, or on its only data."""
    sets = run.by_set
    rows = _on_each_set(run)
    name = common_metric(rows)
    if len(rows) < 2 or name is None or metric_of(name).change:
        return max(sets.values(), key=lambda own: _loss(package_row(own.results)))
    return sets[mean_and_worst(rows, name)[1].get("set") or ""]


def _loss(row: Cells) -> float:
    """The change in the leading metric, signed so that more is worse."""
    for name in present([row])[:1]:
        value, is_loss = (change(name, row) or (0, None))[0], metric_of(name, row).is_loss
        return abs(value) if is_loss is None else value if is_loss else -value
    return 0


def _how_much_worse(run: Run, worst: Run) -> Iterator[str]:
    ours, source = package_row(worst.results), worst.row("float")
    if ours.get("rebuilt"):
        yield "The weights are stand-ins, so the scores say nothing of the real model."
        return
    if not (metrics := present([ours])):
        yield "See Benchmarks." if harness_scores([ours]) else "Not known."
        return
    rows = _on_each_set(run)
    if len(rows) > 1:
        yield f"Of the {len(rows)} sets, {ours.get('set')} shows the loss most."
    yield _quality(metrics[0], ours, source)
    if poor := [row for row in rows if any(faults(row))]:
        on = f" on {', '.join(plain(row.get('set')) for row in poor)}" * (len(rows) > 1)
        yield f"By quantlab's rules of thumb, the result{on} is poor: {next(faults(poor[0]))}."
    elif any(map(may_be_poor, rows)):
        yield "The samples are too few to rule out a poor result."
    elif has_bounds(ours):
        yield "Nothing is past quantlab's rules of thumb for a poor result."


def _quality(name: str, ours: Cells, source: Cells) -> str:
    metric = metric_of(name, ours)
    unit = metric.unit if metric.unit in ("", "%") else f" {metric.unit}"
    now, before = (figure(number(row, name), metric.style) for row in (ours, source))
    if (found := change(name, ours)) is None:
        if metric.rank == 0:
            return f"{metric.label} is {now}{unit}{before and f', against {before}{unit}'}."
        same = "0" if metric.is_loss else "infinite" if metric.unit == "dB" else "1"
        same = "100%" if metric.style.endswith("%") else same
        return f"{metric.label} against the float model is {now}{unit}; a perfect copy's is {same}."
    (value, ends), levels = found, f"{now}{unit}{before and f', against {before}{unit}'}"
    doubt = " That may be chance." * (ends is None or ends[0] <= 0 <= ends[1])
    if value == 0:
        return f"{metric.label} is the same as the float model's: {now}{unit}.{doubt * bool(ends)}"
    words = ("higher", "lower") if metric.is_loss is None else ("worse", "better")
    direction = words[(value > 0) == (metric.is_loss is False)]
    amount = change_text(name, ours)[0].lstrip("+\N{MINUS SIGN}")
    return f"{metric.label} is {amount} {direction} than the float model's: {levels}.{doubt}"


def _where(run: Run) -> Iterator[str]:
    if blocks := loss_shares(run, "block"):
        yield f"The search expected the largest shares of the loss in {_largest(blocks)}."
        if has_blocks(run.layers):
            yield f"By kind of layer, they are in {_largest(loss_shares(run, 'layer'))}."
    elif sites := noisiest(run.layers)[:_NAMED]:
        listed = _listed([f"{name} ({figure(db, '.1f')} dB)" for name, db in sites])
        yield f"The weights that changed most, by their SQNR, are {listed}."
        yield "They need not be those that matter most to the output."
    if costliest := costliest_ops(run)[:_NAMED]:
        yield f"Quantized activations are estimated to cost most at {_listed(costliest)}."


def _largest(shares: Sequence[tuple[str, float]]) -> str:
    return _listed([f"{name} ({share:.0%})" for name, share in shares[:_NAMED]])


def _listed(texts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(texts[:-1]), texts[-1])))


def _next_steps(run: Run, worst: Run) -> Iterator[str]:
    """The likeliest gain comes first."""
    ours, rows = package_row(worst.results), _on_each_set(run)
    is_poor = any(any(faults(row)) for row in rows)
    is_in_doubt = not is_poor and any(map(may_be_poor, rows))
    if ours.get("rebuilt"):
        yield "Run the recipe on the real model."
        return
    if not present([ours]) and not harness_scores([ours]):
        yield "Measure the loss: add evaluate to the recipe, or run quantlab eval with --reference."
    elif (count := number(ours, "samples")) and (count < _FEW_SAMPLES or is_in_doubt):
        yield f"Score on more than {counted(count, 'sample')} before you trust these figures."
    yield from _better_variants(ours, worst.results)
    is_unharmed = is_worse(ours) is False and not any(map(is_worse, rows))
    if is_unharmed and has_bounds(ours) and not (is_poor or is_in_doubt):
        yield "No loss shows on these samples, so try fewer bits."
    else:
        yield from _remedies(run, ours, is_poor)
    if not any(value is not None for key, value in ours.items() if key.startswith("coreml_")):
        yield "Before you ship it, run quantlab verify on a Mac."


def _better_variants(ours: Cells, rows: Sequence[Cells]) -> Iterator[str]:
    """A variant that is no larger, and so much closer to float that the intervals do not meet.

    One with float activations is no rival to a package that quantizes them.
    """
    name = next((name for name in present([ours]) if metric_of(name).rank == 1), None)
    stored = number(ours, "weight_bytes")
    if name is None or stored is None or (own := bounds(ours, name)) is None:
        return
    metric = metric_of(name)
    for row in rows:
        is_rival = row["variant"] not in _OWN_VARIANTS and not differences(row, ours)
        is_rival &= bool(row.get("activations")) == bool(ours.get("activations"))
        if is_rival and (ends := bounds(row, name)) and not row.get("unsuited"):
            is_closer = ends[1] < own[0] if metric.is_loss else ends[0] > own[1]
            if is_closer and 0 < (number(row, "weight_bytes") or 0) <= stored:
                theirs, mine = (figure(number(r, name), metric.style) for r in (row, ours))
                yield (
                    f"Use the settings of the variant {row['variant']}: it is no larger, and its "
                    f"{metric.label} is {theirs} against {mine}."
                )
                return


def _remedies(run: Run, ours: Cells, is_poor: bool) -> Iterator[str]:
    method, bits = plain(ours.get("method")), figure(number(ours, "bits_per_weight"), ".2f")
    if costliest_ops(run) and is_poor:
        yield "Keep the costliest ops of activations.csv in float with a rule, or raise max_float."
    if method == "rtn":
        yield "Calibrate in place of plain rounding: add calibration and quantize.method: gptq."
    elif method == "gptq":
        yield "Set quantize.method: best, which takes longer and often loses less at this size."
    if not (run.trials or run.sensitivity or run.row("winner")):
        budget = f"{{budget: {{bits_per_weight: {bits}}}}}"
        if bits and len(run.layers) != 1:
            yield f"Give the bits to the layers that need them most: add search: {budget}."
        if is_poor:
            yield "Choose a scheme with more bits."
    elif is_poor:
        yield f"Give the search a larger budget{bits and f' than {bits} bits per weight'}."
    if method not in ("", "rtn"):
        yield "Calibrate on more samples, of data like that which the model will see."
    if run.layers:
        which = "the blocks named above" if loss_shares(run, "block") else "chosen layers"
        yield f"Give {which} more bits in a copy of layers.csv, and run it as quantize.plan."
