"""Compare several runs. Rows with different protocols are flagged and charted separately."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from quantlab.runs.reports.metrics import (
    PROTOCOL,
    Cells,
    bounds,
    change_text,
    counted,
    differences,
    figure,
    grouped,
    metric_of,
    number,
    plain,
    present,
    size,
    span,
    warnings_of,
)
from quantlab.runs.reports.page import Alert, Block, Cell, Charts, Note, Table, numeric, render
from quantlab.runs.reports.quality import INTERVALS, quality_charts, score_cells
from quantlab.runs.reports.reading import package_row
from quantlab.runs.reports.sets import across_sets, common_metric
from quantlab.runs.reports.tables import Row
from quantlab.runs.reports.texts import harness_table

DIFFERS = "protocol_differs"

_MOST_SERIES = 12


def labels(folders: Sequence[Path]) -> list[str]:
    """The shortest path suffixes that are all different."""
    parts = [folder.resolve().parts for folder in folders]
    ends = ([Path(*own[-n:]).as_posix() for own in parts] for n in range(1, max(map(len, parts))))
    return next((names for names in ends if len(set(names)) == len(names)), list(map(str, folders)))


def merged(results: Mapping[str, Sequence[Cells]]) -> list[Row]:
    """Join the runs' rows, adding the columns `run`, `protocol` and `protocol_differs`.

    Protocols are numbered from 1 as they appear. A sweep's rows already have a `run`.
    """
    rows: list[Row] = []
    protocols: list[Cells] = []
    for label, own in results.items():
        for row in own:
            inner = row.get("run")
            name = label if inner is None else inner if len(results) == 1 else f"{label}/{inner}"
            found, differing = None, ""
            if present([row]):
                if all(differences(row, other) for other in protocols):
                    protocols.append({**row, "run": name})
                found = next(n for n, p in enumerate(protocols, 1) if not differences(row, p))
                differing = ", ".join(differences(row, _standard(row, protocols)))
            added = {"run": name, "protocol": found, DIFFERS: differing}
            rows.append({"run": name, "variant": None} | added | dict(row) | added)
    return rows


def is_comparison(path: Path) -> bool:
    """Whether a file starts with the header of a table of `merged` rows."""
    with path.open("rb") as file:
        return file.read(64).startswith(f"run,variant,protocol,{DIFFERS},".encode())


def swept_keys(results: Sequence[Cells]) -> list[str]:
    """A sweep's own columns, which lie between `run` and `variant`."""
    columns = list(results[0])
    if "run" not in columns:
        return []
    between = columns[columns.index("run") + 1 : columns.index("variant")]
    return [column for column in between if column != "error"]


def mismatches(rows: Sequence[Cells]) -> list[str]:
    """A sentence for each protocol but the first run's, naming its runs and what differs."""
    groups = _by_protocol(rows)
    sentences = []
    for own in (own for protocol, own in groups.items() if protocol > 1):
        first = _standard(own[0], [group[0] for group in groups.values()])
        if not differences(own[0], first):
            continue
        runs = ", ".join(dict.fromkeys(row["run"] for row in own))
        values = "; ".join(
            f"{key} ({plain(own[0].get(key)) or 'none'}, not {plain(first.get(key)) or 'none'})"
            for key in (["task"] if own[0].get("task") != first.get("task") else [])
            or differences(own[0], first)
        )
        sentences.append(f"The protocol of {runs} differs from that of {first['run']} in {values}.")
    return sentences


def comparison_page(title: str, rows: Sequence[Cells], keys: Sequence[str] = ()) -> str:
    """`rows` are from `merged`, and `keys` are more columns to show."""
    runs: dict[str, list[Cells]] = defaultdict(list)
    for row in rows:
        runs[row["run"]].append(row)
    groups = _by_protocol(rows)
    sections = {"Summary": _summary(runs, keys)}
    for protocol, own in groups.items():
        name = f"Protocol {protocol}" if len(groups) > 1 else "Size and quality"
        name += f", on {own[0]['set']}" if own[0].get("set") else ""
        sections[name] = _of_one_protocol(own, list(runs))
    packages = [package_row(own) for own in runs.values()]
    sections["Benchmarks"] = harness_table(packages, "run")
    if unscored := [row for row in rows if row["protocol"] is None and not row.get("error")]:
        sections["Not scored"] = [_variants(unscored, is_folded=False)]
    models = [plain(name) for name in {row.get("model") for row in rows} if name]
    of = f" of {models[0] if len(models) == 1 else counted(len(models), 'model')}" if models else ""
    return render(title, counted(len(runs), "run") + of, sections)


def _standard(row: Cells, protocols: Sequence[Cells]) -> Cells:
    """What a row is compared with: its own protocol if the first run has that for one of its sets.
    Else the first protocol of its task and set, or protocol 1 if the row itself has that one."""
    own = next(other for other in protocols if not differences(row, other))
    if own["run"] == protocols[0]["run"] and own.get("set"):
        return own
    alike = [other for other in protocols if "task" not in differences(row, other)]
    first = next((other for other in alike if other.get("set") == row.get("set")), alike[0])
    return first if differences(row, first) else protocols[0]


def _by_protocol(rows: Sequence[Cells]) -> dict[int, list[Cells]]:
    groups = defaultdict(list)
    for row in rows:
        if row["protocol"] is not None:
            groups[row["protocol"]].append(row)
    return groups


def _summary(runs: Mapping[str, Sequence[Cells]], keys: Sequence[str]) -> list[Block]:
    packages = [package_row(on) for own in runs.values() for on in grouped(own, "set").values()]
    with_sets = grouped([row for row in packages if row.get("set")], "run")
    rows = [row for own in runs.values() for row in own]
    blocks: list[Block] = []
    if differing := mismatches(rows):
        blocks.append(Alert("Scores under different protocols are not comparable", differing))
    elif sum(row["protocol"] is not None for row in packages) > 1:
        scores = "The scores on each set" if with_sets else "All scores"
        blocks.append(f"{scores} share one protocol, so they can be compared.")
        blocks += [] if with_sets else _standing(packages)
        blocks += across_sets(_on_all_sets(with_sets), "Run")
    if failed := [f"{row['run']}: {row['error']}" for row in rows if row.get("error")]:
        blocks.append(Alert(f"{counted(len(failed), 'run')} failed", failed))
    has_models = len({row.get("model") for row in packages if row.get("model")}) > 1
    # A single sweep names its runs by their keys, which have columns of their own.
    is_grid = bool(keys) and not has_models and not any("/" in name for name in runs)
    has_tasks = len({tuple(present([row])[:2]) for row in packages} - {()}) > 1
    places = {name: place for place, name in enumerate(runs, 1)}
    lines = [
        {
            "No.": numeric(str(places[row["run"]])),
            "Run": Cell(
                "" if is_grid else row["run"], plain(row.get("model")) if has_models else ""
            ),
            **{key: Cell(plain(row.get(key))) for key in keys},
            "Set": Cell(plain(row.get("set"))),
            "Schemes": Cell("" if keys else plain(row.get("schemes")), plain(row.get("method"))),
            "Protocol": Cell(plain(row["protocol"]) if differing else ""),
            **(_mixed_scores(row) if has_tasks else score_cells(row, most=2)),
        }
        for row in packages
    ]
    looks = ["flagged" if row[DIFFERS] or row.get("error") else "" for row in packages]
    blocks.append(Table("Each run's package", lines, looks))
    warned = defaultdict(list)
    for name, own in runs.items():
        for warning in warnings_of(own):
            warned[warning].append(name)
    if warned:
        warnings = [f"{', '.join(names)}: {warning}" for warning, names in warned.items()]
        blocks.append(Alert(counted(len(warnings), "warning"), warnings))
    return blocks


def _standing(packages: Sequence[Cells]) -> list[Block]:
    """Which run is the smallest, and which is closest to its float model."""
    rows = [r for r in packages if r["protocol"] is not None and number(r, "weight_bytes")]
    if len(rows) < 2 or (name := common_metric(rows)) is None:
        return []
    metric = metric_of(name, *rows)
    sign = 1 if metric.is_loss else -1

    def facts(row: Cells) -> str:
        score = f"{metric.label} {figure(row[name], metric.style)}"
        return f"{row['run']} ({size(row['weight_bytes'])}, {score})"

    smallest = min(rows, key=lambda row: (row["weight_bytes"], sign * row[name]))
    best = min(rows, key=lambda row: (sign * row[name], row["weight_bytes"]))
    if best is smallest:
        return [f"No run is smaller than {facts(best)}, and none has a better {metric.label}."]
    return [f"The smallest is {facts(smallest)}. The best by {metric.label} is {facts(best)}."]


def _on_all_sets(runs: Mapping[str, Sequence[Cells]]) -> dict[str, Sequence[Cells]]:
    """Means can be compared only if they are over the same sets."""
    protocols = {row["protocol"] for rows in runs.values() for row in rows}
    return {n: rows for n, rows in runs.items() if {row["protocol"] for row in rows} == protocols}


def _mixed_scores(row: Cells) -> dict[str, Cell]:
    """Runs with different metrics share one column, and each cell names its metric."""
    cells = score_cells(row, most=0)
    for name in present([row])[:1]:
        metric, (shift, interval) = metric_of(name), change_text(name, row)
        if not shift:
            shift, interval = figure(row[name], metric.style), span(bounds(row, name), metric.style)
        cells["Quality"] = numeric(f"{metric.label} {shift}", interval)
    return cells


def _of_one_protocol(rows: Sequence[Cells], order: Sequence[str]) -> list[Block]:
    first = rows[0]
    shown = ("data", *PROTOCOL)
    stated = "; ".join(f"{key}: {plain(first[key])}" for key in shown if first.get(key) is not None)
    chosen = [row for row in rows if row["variant"] == "quantized"]
    numbered = [(str(order.index(row["run"]) + 1), row) for row in chosen]
    series: dict[str, list[tuple[str, Cells]]] = {"each run's package, by number": numbered}
    if len(chosen) <= _MOST_SERIES:
        series = {f"{place}. {row['run']}": [("", row)] for place, row in numbered}
    if len(chosen) < 2:
        return [Note(stated), _variants(rows, is_folded=False)]
    return [Note(stated), Charts(quality_charts(series)), Note(INTERVALS), _variants(rows)]


def _variants(rows: Sequence[Cells], is_folded: bool = True) -> Table:
    lines = [{"Run": Cell(row["run"], plain(row["variant"]))} | score_cells(row) for row in rows]
    looks = ["chosen" if row["variant"] == "quantized" else "" for row in rows]
    return Table(f"All {counted(len(rows), 'row')}, with baselines", lines, looks, is_folded)
