"""Where a run's bits went, and how much each layer minded."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from quantlab.reports.charts import Chart, Point, Series
from quantlab.reports.metrics import Cells, counted, figure, number, plain, size
from quantlab.reports.page import Block, Cell, Charts, Note, Table, numeric, table
from quantlab.reports.reading import Run
from quantlab.reports.tables import scheme_counts

_ORDER = "Site, in the order of the program"
_HEIGHT = 130
_MOST_SENSITIVE = 5

_Losses = Mapping[tuple[str, str], float]
"""By a site's name and a scheme."""


def by_layer(run: Run) -> list[Block]:
    if not run.layers:
        return []
    losses = {
        (row["name"], row.get("scheme", "")): loss
        for row in run.sensitivity
        if (loss := number(row, "loss")) is not None
    }
    charts = [_bars(run.layers, "bits_per_weight", "Bits per weight", "scheme")]
    sensitive: list[Block] = []
    if losses:
        probe = _probe(losses)
        charts.append(_sensitivity(run.layers, losses, probe))
        sensitive.append(_most_sensitive(run.layers, losses, probe))
    else:
        note = "Of each stored weight against the float one; higher is closer"
        charts.append(_bars(run.layers, "weight_sqnr_db", "Weight SQNR, dB", "role", note))
    blocks: list[Block] = [Charts([chart]) for chart in charts if chart.series]
    blocks += [_by_role(run.layers), *sensitive]
    if noted := sum(bool(row.get("note")) for row in run.layers):
        blocks.append(Note(f"The table of all sites has {counted(noted, 'note')}."))
    return [*blocks, _all_sites(run.layers, losses)]


def _bars(layers: Sequence[Cells], column: str, title: str, group: str, note: str = "") -> Chart:
    points = defaultdict(list)
    for place, row in enumerate(layers, 1):
        if (value := number(row, column)) is not None:
            tip = f"{row['name']}: {value:.2f}, {plain(row.get('scheme'))}"
            points[plain(row.get(group))].append(Point(place, value, tip))
    ranked = sorted(points, key=lambda name: -len(points[name]))
    series = [Series(name, points[name], "bars", style) for style, name in enumerate(ranked)]
    return _along(layers, title, series, note)


def _along(
    layers: Sequence[Cells], title: str, series: list[Series], note: str, log: bool = False
) -> Chart:
    """Every chart spans all the sites, so that they line up."""
    series = [one for one in series if one.points]
    if series:
        series.append(Series("", [Point(1, None), Point(len(layers), None)], "line", None))
    return Chart(_ORDER, title, series, log, whole_x=True, height=_HEIGHT, note=note)


def _probe(losses: _Losses) -> str:
    """The scheme by which to compare sites: of those that most sites have, the most harmful."""
    counts, totals = Counter[str](), defaultdict[str, float](float)
    for (_, scheme), loss in losses.items():
        counts[scheme] += loss > 0
        totals[scheme] += loss
    common = [scheme for scheme in counts if counts[scheme] >= 0.9 * max(counts.values())]
    return max(common, key=totals.__getitem__)


def _sensitivity(layers: Sequence[Cells], losses: _Losses, probe: str) -> Chart:
    def points(scheme: str | None) -> list[Point]:
        return [
            Point(place, loss, f"{row['name']}: {figure(loss)} as {own}")
            for place, row in enumerate(layers, 1)
            if (loss := losses.get((row["name"], own := scheme or row.get("scheme", "")), 0)) > 0
        ]

    series = [
        Series("as stored", points(None), "dots"),
        Series(f"as {probe}", points(probe), "dots", 1),
    ]
    note = "The loss expected from quantizing one site alone"
    return _along(layers, "Sensitivity", series, note, log=True)


def _most_sensitive(layers: Sequence[Cells], losses: _Losses, probe: str) -> Table:
    ranked = sorted(layers, key=lambda row: -losses.get((row["name"], probe), 0))
    rows = [
        {
            "Site": Cell(row["name"]),
            f"Loss as {probe}": numeric(figure(losses.get((row["name"], probe)))),
            "Stored as": Cell(plain(row.get("scheme"))),
            "Loss as stored": numeric(figure(losses.get((row["name"], row.get("scheme", ""))))),
        }
        for row in ranked[:_MOST_SENSITIVE]
    ]
    return table("The most sensitive sites", rows)


def _by_role(layers: Sequence[Cells]) -> Table:
    def stored(rows: Sequence[Cells]) -> float:
        return sum(number(row, "bytes") or 0 for row in rows)

    groups = defaultdict(list)
    for row in layers:
        groups[plain(row.get("role"))].append(row)
    rows, total = [], stored(layers)
    for role, own in sorted(groups.items(), key=lambda group: -stored(group[1])):
        weights = sum(
            8 * stored([row]) / bits for row in own if (bits := number(row, "bits_per_weight"))
        )
        rows.append(
            {
                "Role": Cell(role),
                "Sites": numeric(str(len(own))),
                "Weights": numeric(size(stored(own))),
                "Share": numeric(f"{stored(own) / total:.1%}" if total else ""),
                "Bits": numeric(f"{8 * stored(own) / weights:.2f}" if weights else ""),
                "Schemes": Cell(scheme_counts([plain(row.get("scheme")) for row in own])),
            }
        )
    return table("By role", rows)


def _all_sites(layers: Sequence[Cells], losses: _Losses) -> Table:
    rows = [
        {
            "No.": numeric(str(place)),
            "Site": Cell(row["name"], plain(row.get("note"))),
            "Role": Cell(plain(row.get("role"))),
            "Shape": Cell(plain(row.get("shape"))),
            "Scheme": Cell(plain(row.get("scheme"))),
            "Bits": numeric(figure(number(row, "bits_per_weight"), ".2f")),
            "SQNR, dB": numeric(figure(number(row, "weight_sqnr_db"), ".1f")),
            "Loss": numeric(figure(losses.get((row["name"], row.get("scheme", ""))))),
        }
        for place, row in enumerate(layers, 1)
    ]
    return table(f"All {counted(len(layers), 'site')}", rows, is_folded=True)
