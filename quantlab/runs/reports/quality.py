"""Chart and tabulate size against quality, for one run's variants or for several runs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from quantlab.runs.reports.charts import Chart, Point, Series
from quantlab.runs.reports.metrics import (
    Cells,
    bounds,
    capital,
    change,
    change_text,
    differences,
    figure,
    metric_of,
    number,
    plain,
    present,
    size,
    span,
)
from quantlab.runs.reports.page import Block, Cell, Charts, Note, Table, numeric
from quantlab.runs.reports.reading import Run, package_row

BITS = "Bits per weight"
INTERVALS = "Bars on the charts and the ranges under figures are 95% intervals."

_DIRECTIONS = {True: "Lower is better", False: "Higher is better", None: "Zero is no change"}
_CHARTS = 2
_PITCH, _FAN = 11, 70
"""The gap between marks of equal size, and their largest total spread, in pixels."""


def size_and_quality(run: Run) -> list[Block]:
    if not run.results:
        return []
    ours = package_row(run.results)
    alike = [row for row in run.results if not differences(row, ours)]
    others = [row for row in alike if row is not ours and row["variant"] != "float"]
    charts = quality_charts({row["variant"]: [("", row)] for row in (ours, *others)})
    rows, looks = [], []
    for row in run.results:
        differing = ", ".join(differences(row, ours))
        unsuited = capital(plain(row.get("unsuited")))
        made = "" if row["variant"] == "float" else plain(row.get("schemes"))
        cells = {"Variant": Cell(plain(row["variant"]), made)} | score_cells(row)
        rows.append(cells | {"Protocol differs in": Cell(differing), "Target": Cell(unsuited)})
        looks.append("flagged" if differing or unsuited else "chosen" if row is ours else "")
    variants = Table("All variants", rows, looks)
    return [Charts(charts), variants, Note(INTERVALS)] if charts else [variants]


def quality_charts(series: Mapping[str, Sequence[tuple[str, Cells]]]) -> list[Chart]:
    """Make a chart for each leading metric. Each series is a list of labelled rows."""
    rows = [row for labelled in series.values() for _, row in labelled]
    charts = []
    for name in present(rows)[:_CHARTS]:
        metric = metric_of(name, *rows)
        # Samples differ far more than models do, so only a paired change has a useful interval.
        is_paired = all(change(name, row) for row in rows)
        marks, locate = [], _change_point if is_paired else point
        for style, (title, labelled) in enumerate(series.items()):
            found = (locate(row, name, title, label) for label, row in labelled)
            marks.append(Series(title, list(filter(None, found)), style=style))
        if not any(one.points for one in marks):
            continue
        marks, shared = _apart(marks)
        note = _DIRECTIONS[metric.is_loss]
        if shared:
            where = f"at {shared[0]:.2f} bits" if len(shared) == 1 else "of equal size"
            note += f"; marks {where} are spread out"
        title = metric.title
        if is_paired:
            marks.append(Series("float", [Point(0, 0)], "level", None))
            title = f"{metric.label} change" + (f", {metric.steps}" if metric.steps else "")
        charts.append(Chart(BITS, title, marks, log=name == "kl", note=note, least_x=1))
    return charts


def _apart(marks: Sequence[Series]) -> tuple[list[Series], list[float]]:
    """Spread out marks of equal size. Also return the sizes at which marks were moved."""
    totals = Counter(round(one.x, 2) for series in marks for one in series.points)
    seen = Counter[float]()

    def moved(one: Point) -> Point:
        bits = round(one.x, 2)
        seen[bits] += 1
        pitch = min(_PITCH, _FAN / totals[bits])
        return replace(one, nudge=pitch * (seen[bits] - (totals[bits] + 1) / 2))

    fanned = [replace(series, points=list(map(moved, series.points))) for series in marks]
    return fanned, [bits for bits, count in totals.items() if count > 1]


def _change_point(row: Cells, name: str, title: str, label: str) -> Point | None:
    bits, found = number(row, "bits_per_weight"), change(name, row)
    if bits is None or found is None:
        return None
    tip = f"{title}: {change_text(name, row)[0]} at {bits:.2f} bits"
    return Point(bits, found[0], tip, found[1], label)


def point(row: Cells, column: str, name: str, label: str = "") -> Point | None:
    bits, value = number(row, "bits_per_weight"), number(row, column)
    if bits is None or value is None:
        return None
    tip = f"{name}: {figure(value, '.5g')} at {bits:.2f} bits"
    return Point(bits, value, tip, bounds(row, column), label)


def score_cells(row: Cells, most: int = 3) -> dict[str, Cell]:
    """A row's size and its leading metrics, with their intervals."""
    cells = {
        "Weights": numeric(size(number(row, "weight_bytes"))),
        "Bits": numeric(figure(number(row, "bits_per_weight"), ".2f")),
    }
    for name in present([row])[:most]:
        metric = metric_of(name)
        value = figure(row[name], metric.style)
        cells[metric.title] = numeric(value, span(bounds(row, name), metric.style))
        shift = ("", "") if row["variant"] == "float" else change_text(name, row)
        cells[f"{metric.label} change"] = numeric(*shift)
    return cells
