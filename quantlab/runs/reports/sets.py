"""Summarize a run that was scored on several sets."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from quantlab.runs.reports.metrics import Cells, bounds, figure, metric_of, number, present, span
from quantlab.runs.reports.page import Block, Cell, Note, Table, numeric


def common_metric(rows: Sequence[Cells]) -> str | None:
    """A metric that every row has. One that is taken against the float model is preferred, as the
    others say more about the sets than about the package."""
    names = [name for name in present(rows) if all(number(row, name) is not None for row in rows)]
    ranked = (name for name in names if metric_of(name, *rows).is_loss is not None)
    return min(ranked, key=lambda name: bool(metric_of(name).change), default=None)


def mean_and_worst(rows: Sequence[Cells], name: str) -> tuple[float, Cells]:
    """Every set counts equally, however many samples it has."""
    worst = (max if metric_of(name, *rows).is_loss else min)(rows, key=lambda row: row[name])
    return fmean(row[name] for row in rows), worst


def across_sets(groups: Mapping[str, Sequence[Cells]], heading: str) -> list[Block]:
    """A line for each group of rows, such as a variant's, and a column for each set."""
    name = common_metric([row for rows in groups.values() for row in rows])
    if name is None:
        return []
    metric, lines = metric_of(name), []
    for label, rows in groups.items():
        mean, worst = mean_and_worst(rows, name)
        line = {
            heading: Cell(label),
            "Bits": numeric(figure(number(worst, "bits_per_weight"), ".2f")),
            "Mean": numeric(figure(mean, metric.style)),
            "Worst": numeric(figure(worst[name], metric.style), worst["set"]),
        }
        for row in rows:
            ends = span(bounds(row, name), metric.style)
            line[f"On {row['set']}"] = numeric(figure(row[name], metric.style), ends)
        lines.append(line)
    looks = ["chosen" if label == "quantized" else "" for label in groups]
    note = "Every set counts equally in the mean, however many samples it has."
    return [Table(f"{metric.title} on each set", lines, looks), Note(note)]
