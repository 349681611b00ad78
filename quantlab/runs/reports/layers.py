"""Chart bits and sensitivity per layer."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from quantlab.runs.reports.charts import Chart, Point, Series
from quantlab.runs.reports.metrics import Cells, counted, figure, number, plain, size
from quantlab.runs.reports.page import Block, Cell, Charts, Table, numeric
from quantlab.runs.reports.reading import Run
from quantlab.runs.reports.tables import scheme_counts

_ORDER = "Site, in program order"
_MOST_SENSITIVE = 5

_Losses = Mapping[str, Mapping[str, float]]
"""Losses by site name, then by scheme."""


def by_layer(run: Run) -> list[Block]:
    if not run.layers:
        return []
    losses: dict[str, dict[str, float]] = defaultdict(dict)
    for row in run.sensitivity:
        if (loss := number(row, "loss")) is not None:
            losses[row["name"]][plain(row.get("scheme"))] = loss
    charts = [_bars(run.layers, "bits_per_weight", "Bits per weight")]
    tables = [_by_role(run.layers)]
    if losses:
        charts.append(_sensitivity(run.layers, losses))
        tables.append(_most_sensitive(run.layers, losses))
    else:
        note = "Each stored weight against its float original; higher is better"
        charts.append(_bars(run.layers, "weight_sqnr_db", "Weight SQNR, dB", note))
    drawn = [Charts([chart]) for chart in charts if chart.series]
    return [*drawn, *_palette_share(run.layers), *tables, _all_sites(run.layers, losses)]


def _palette_share(layers: Sequence[Cells]) -> list[str]:
    sizes = [(number(row, "bytes") or 0, plain(row.get("scheme"))) for row in layers]
    palettes = sum(stored for stored, scheme in sizes if "lut" in scheme)
    if not palettes:
        return []
    return [
        f"Palettes hold {palettes / sum(stored for stored, _ in sizes):.0%} of the sites' bytes. "
        "For speed on the GPU, Apple advises per-block int4, and says of palettes only that they "
        "save memory. To search without them, list affine schemes in search.schemes, as the "
        "recipe budget-gpu-affine does."
    ]


def _bars(layers: Sequence[Cells], column: str, title: str, note: str = "") -> Chart:
    points = defaultdict(list)
    for place, row in enumerate(layers, 1):
        if (value := number(row, column)) is not None:
            tip = f"{row['name']}: {value:.2f}, {plain(row.get('scheme'))}"
            points[plain(row.get("scheme"))].append(Point(place, value, tip))
    ranked = Counter(plain(row.get("scheme")) for row in layers).most_common()
    series = [Series(name, points[name], "bars", style) for style, (name, _) in enumerate(ranked)]
    return _along(layers, title, series, note)


def _along(
    layers: Sequence[Cells], title: str, series: list[Series], note: str, log: bool = False
) -> Chart:
    """Every chart spans all the sites, so that they line up."""
    drawn, ends = [one for one in series if one.points], (1, len(layers))
    return Chart(_ORDER, title, drawn, log, whole_x=True, height=130, note=note, x_ends=ends)


def _stored_loss(row: Cells, losses: _Losses) -> float | None:
    return losses.get(row["name"], {}).get(plain(row.get("scheme")))


def _worst_loss(row: Cells, losses: _Losses) -> float:
    return max(losses.get(row["name"], {}).values(), default=0)


def _sensitivity(layers: Sequence[Cells], losses: _Losses) -> Chart:
    series: list[Series] = []
    for name, loss_of in (("as stored", _stored_loss), ("in its worst scheme", _worst_loss)):
        points = [
            Point(place, loss, f"{row['name']}: {figure(loss)}")
            for place, row in enumerate(layers, 1)
            if (loss := loss_of(row, losses))
        ]
        series.append(Series(name, points, "dots", len(series)))
    note = "The loss expected from quantizing one site alone"
    return _along(layers, "Sensitivity", series, note, log=True)


def _most_sensitive(layers: Sequence[Cells], losses: _Losses) -> Table:
    rows = [
        {
            "Site": Cell(row["name"]),
            "Worst scheme": Cell(max(own, key=own.__getitem__)),
            "Loss in that scheme": numeric(figure(_worst_loss(row, losses))),
            "Stored as": Cell(plain(row.get("scheme"))),
            "Loss as stored": numeric(figure(_stored_loss(row, losses))),
        }
        for row in sorted(layers, key=lambda row: -_worst_loss(row, losses))[:_MOST_SENSITIVE]
        if (own := losses.get(row["name"]))
    ]
    return Table("The most sensitive sites", rows)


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
    return Table("By role", rows)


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
            "Loss": numeric(figure(_stored_loss(row, losses))),
        }
        for place, row in enumerate(layers, 1)
    ]
    noted = sum(bool(row.get("note")) for row in layers)
    title = f"All {counted(len(layers), 'site')}" + (f", {noted} with a note" if noted else "")
    return Table(title, rows, is_folded=True)
