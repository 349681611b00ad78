"""Chart bits and sensitivity per layer."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from quantlab.runs.reports.blocks import has_blocks, loss_shares, noisiest, places, stored_losses
from quantlab.runs.reports.charts import Chart, Point, Series
from quantlab.runs.reports.metrics import Cells, counted, figure, number, plain, size
from quantlab.runs.reports.page import Block, Cell, Charts, Ranking, Rankings, Table, numeric
from quantlab.runs.reports.reading import Run
from quantlab.runs.reports.tables import scheme_counts

_ORDER = "Sites, in the order that they run"
_MOST_NAMES = 16
"""So many slanted names fit along a chart on a phone."""
_MOST_BARS = 8
_MOST_SENSITIVE = 5

_Losses = Mapping[str, Mapping[str, float]]
"""Losses by site name, then by scheme."""
_Stored = Mapping[str, float | None]
"""The loss of each site as it is stored."""


def by_layer(run: Run) -> list[Block]:
    if not run.layers:
        return []
    losses: dict[str, dict[str, float]] = defaultdict(dict)
    for row in run.sensitivity:
        if (loss := number(row, "loss")) is not None:
            losses[row["name"]][plain(row.get("scheme"))] = loss
    charts = [_bars(run.layers, "bits_per_weight", "Bits per weight")]
    tables = [_by_role(run.layers)]
    stored = dict(zip((row["name"] for row in run.layers), stored_losses(run), strict=True))
    if losses:
        charts.append(_sensitivity(run.layers, losses, stored))
        tables.append(_most_sensitive(run.layers, losses, stored))
    else:
        note = "Each stored weight against its float original; higher is better"
        charts.append(_bars(run.layers, "weight_sqnr_db", "Weight SQNR, dB", note))
    drawn = [Charts([chart]) for chart in charts if chart.series]
    ranked: list[Block] = [Rankings(rankings)] if (rankings := _rankings(run)) else []
    return [*ranked, *drawn, *_palette_share(run.layers), *tables, _all_sites(run.layers, stored)]


def _rankings(run: Run) -> list[Ranking]:
    def ranking(title: str, note: str, bars: Sequence[tuple[str, float]], style: str) -> Ranking:
        shown = bars[:_MOST_BARS]
        longest = max(value for _, value in shown)
        lengths = (max(value, 0) / longest if longest > 0 else 0 for _, value in shown)
        texts = [(name, next(lengths), figure(value, style)) for name, value in shown]
        count = f"; {len(shown)} of {len(bars)}" * (len(shown) < len(bars))
        return Ranking(title, note + count, texts)

    if blocks := loss_shares(run, "block"):
        groups = {"site": blocks}
        if has_blocks(run.layers):
            groups = {"block": blocks, "kind of layer": loss_shares(run, "layer")}
        note = "Shares of the loss that the search expected of the stored schemes"
        return [ranking(f"Loss by {name}", note, bars, ".0%") for name, bars in groups.items()]
    note = "The weights that changed most; lower is worse"
    sites = noisiest(run.layers)
    return [ranking("Lowest weight SQNR, dB", note, sites, ".1f")] if sites[1:] else []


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
    names = _block_starts(layers)
    return Chart(_ORDER, title, drawn, log, True, 130, note, x_ends=ends, x_names=names)


def _block_starts(layers: Sequence[Cells]) -> list[tuple[float, str]]:
    """Where blocks begin, leaving out those whose names would touch. A few sites are all named."""
    found = places(layers)
    if len(found) <= _MOST_NAMES:
        return [(index, place.name) for index, place in enumerate(found, 1)]
    starts: dict[str, int] = {}
    for index, place in enumerate(found, 1):
        starts.setdefault(place.block, index)
    names: list[tuple[float, str]] = []
    for block, index in starts.items():
        if not names or index - names[-1][0] >= len(found) / _MOST_NAMES:
            names.append((index, block))
    return names


def _worst_loss(row: Cells, losses: _Losses) -> float:
    return max(losses.get(row["name"], {}).values(), default=0)


def _sensitivity(layers: Sequence[Cells], losses: _Losses, stored: _Stored) -> Chart:
    series: list[Series] = []
    worst = {row["name"]: _worst_loss(row, losses) for row in layers}
    for name, own in (("as stored", stored), ("in its worst scheme", worst)):
        points = [
            Point(place, loss, f"{row['name']}: {figure(loss)}")
            for place, row in enumerate(layers, 1)
            if (loss := own[row["name"]])
        ]
        series.append(Series(name, points, "dots", len(series)))
    note = "The loss expected from quantizing one site alone"
    return _along(layers, "Sensitivity", series, note, log=True)


def _most_sensitive(layers: Sequence[Cells], losses: _Losses, stored: _Stored) -> Table:
    rows = [
        {
            "Site": Cell(row["name"]),
            "Worst scheme": Cell(max(own, key=own.__getitem__)),
            "Loss in that scheme": numeric(figure(_worst_loss(row, losses))),
            "Stored as": Cell(plain(row.get("scheme"))),
            "Loss as stored": numeric(figure(stored[row["name"]])),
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


def _all_sites(layers: Sequence[Cells], stored: _Stored) -> Table:
    rows = [
        {
            "Site": Cell(row["name"], plain(row.get("note"))),
            "Role": Cell(plain(row.get("role"))),
            "Shape": Cell(plain(row.get("shape"))),
            "Scheme": Cell(plain(row.get("scheme"))),
            "Bits": numeric(figure(number(row, "bits_per_weight"), ".2f")),
            "SQNR, dB": numeric(figure(number(row, "weight_sqnr_db"), ".1f")),
            "Loss": numeric(figure(stored[row["name"]])),
        }
        for row in layers
    ]
    noted = sum(bool(row.get("note")) for row in layers)
    title = f"All {counted(len(layers), 'site')}" + (f", {noted} with a note" if noted else "")
    return Table(title, rows, is_folded=True)
