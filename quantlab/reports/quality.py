"""Size against quality, as charts and as a table, for one run's variants or for several runs."""

from collections.abc import Mapping, Sequence

from quantlab.reports.charts import Chart, Point, Series
from quantlab.reports.metrics import (
    METRICS,
    Cells,
    bounds,
    differences,
    figure,
    number,
    plain,
    present,
    size,
    span,
)
from quantlab.reports.page import Block, Cell, Charts, Note, numeric, table
from quantlab.reports.reading import Run
from quantlab.reports.verdict import change_text

BITS = "Bits per weight"
INTERVALS = "Bars on the charts and the ranges under figures are 95% intervals."

_CHARTS = 2


def size_and_quality(run: Run) -> list[Block]:
    if not run.results:
        return []
    ours = run.row("quantized") or run.results[-1]
    alike = [row for row in run.results if not differences(row, ours)]
    others = [row for row in alike if row is not ours and row["variant"] != "float"]
    series = {row["variant"]: [("", row)] for row in (ours, *others)}
    charts = quality_charts(series, [row for row in alike if row["variant"] == "float"])
    rows, looks = [], []
    for row in run.results:
        differing = ", ".join(differences(row, ours))
        made = "" if row["variant"] == "float" else plain(row.get("schemes"))
        cells = {"Variant": Cell(plain(row["variant"]), made)} | score_cells(row)
        rows.append(cells | {"Protocol differs in": Cell(differing)})
        looks.append("flagged" if differing else "chosen" if row is ours else "")
    variants = table("Every variant", rows, looks)
    return [Charts(charts), variants, Note(INTERVALS)] if charts else [variants]


def quality_charts(
    series: Mapping[str, Sequence[tuple[str, Cells]]], floats: Sequence[Cells]
) -> list[Chart]:
    """A chart for each leading metric. A series is of rows, each with a label for its mark."""
    rows = [row for labelled in series.values() for _, row in labelled]
    charts = []
    for name in present(rows)[:_CHARTS]:
        metric = METRICS[name]
        marks = [
            Series(title, points, style=style)
            for style, (title, labelled) in enumerate(series.items())
            if (points := [p for label, row in labelled if (p := point(row, name, title, label))])
        ]
        # A distance from the float model has no level worth drawing, and several models have many.
        levels = {number(row, name) for row in floats} if metric.change else set()
        if marks and len(levels) == 1 and (level := levels.pop()) is not None:
            tip = f"float: {figure(level, metric.style)}"
            marks.append(Series("float", [Point(0, level, tip)], "level", None))
        note = "Lower is better" if metric.is_loss else "Higher is better"
        if marks:
            charts.append(Chart(BITS, metric.title, marks, name in ("kl", "perplexity"), note=note))
    return charts


def point(row: Cells, column: str, name: str, label: str = "") -> Point | None:
    bits, value = number(row, "bits_per_weight"), number(row, column)
    if bits is None or value is None:
        return None
    tip = f"{name}: {figure(value, '.5g')} at {bits:.2f} bits"
    return Point(bits, value, tip, bounds(row, column), label)


def score_cells(row: Cells, most: int = len(METRICS)) -> dict[str, Cell]:
    """A row's size and its leading metrics, with their intervals."""
    cells = {
        "Weights": numeric(size(number(row, "weight_bytes"))),
        "Bits": numeric(figure(number(row, "bits_per_weight"), ".2f")),
    }
    for name in present([row])[:most]:
        metric = METRICS[name]
        value = figure(row[name], metric.style)
        cells[metric.title] = numeric(value, span(bounds(row, name), metric.style))
        is_source = row["variant"] == "float"
        cells[f"{metric.label} change"] = numeric(
            *("", "") if is_source else change_text(name, row)
        )
    return cells
