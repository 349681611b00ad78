"""Report a search's trials and Pareto front, and the loss after each fitting step."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from quantlab.runs.reports.charts import Chart, Point, Series
from quantlab.runs.reports.metrics import (
    OBJECTIVES,
    Cells,
    bounds,
    capital,
    counted,
    figure,
    number,
    objective_of,
    plain,
    span,
)
from quantlab.runs.reports.page import Block, Cell, Charts, Note, Table, numeric
from quantlab.runs.reports.quality import BITS, point
from quantlab.runs.reports.reading import Run

_OWN_SAMPLES = "Measured on the search samples, not the evaluation samples"
_STATES = {"COMPLETE": "complete", "PRUNED": "pruned", "FAIL": "failed"}
_ORIGINS = ("sampled", "allocation", "uniform")


def front_of_study(run: Run) -> list[Block]:
    objective = objective_of(run.pareto)
    if objective is None:
        return []
    label = capital(OBJECTIVES[objective])

    def points(rows: Sequence[Cells], key: str) -> list[Point]:
        found = (point(row, objective, f"trial {plain(row[key])}") for row in rows)
        return sorted(filter(None, found), key=lambda one: one.x)

    on_front = {row["point"] for row in run.pareto}
    uniform = [trial for trial in run.trials if _origin(trial) == "uniform"]
    rest = [t for t in run.trials if t["number"] not in on_front and _origin(t) != "uniform"]
    written = [row for row in run.pareto if row.get("written")]
    series = [
        Series("written", points(written, "point"), style=1),
        Series("uniform plans", points(uniform, "number"), style=2),
        Series("front", points(run.pareto, "point"), "curve"),
        Series("other trials", points(rest, "number"), "dots", None),
    ]
    rows = [
        {
            "Point": Cell(plain(row["point"]) + (" (written)" if row.get("written") else "")),
            "Bits": numeric(figure(number(row, "bits_per_weight"), ".2f")),
            "MB": numeric(figure(number(row, "megabytes"), ".2f")),
            label: numeric(figure(number(row, objective)), span(bounds(row, objective))),
            "Schemes": Cell(plain(row.get("schemes"))),
        }
        for row in run.pareto
    ]
    looks = ["chosen" if row.get("written") else "" for row in run.pareto]
    title = f"{counted(len(rows), 'point')} on the front"
    heading = f"Pareto front: {OBJECTIVES[objective]}"
    chart = Chart(BITS, heading, series, log=True, height=260, note=_OWN_SAMPLES, least_x=1)
    return [Charts([chart]), Table(title, rows, looks, is_folded=True)]


def study_progress(run: Run) -> list[Block]:
    if not run.trials:
        return []
    states = Counter(_state(trial) for trial in run.trials)
    tally = ", ".join(f"{count} {state}" for state, count in states.most_common())
    seconds = sum(number(trial, "seconds") or 0 for trial in run.trials)
    blocks: list[Block] = [f"{counted(len(run.trials), 'trial')} in {seconds:,.0f} s: {tally}."]
    objective = objective_of(run.trials) or ""
    if any(number(trial, objective) is not None for trial in run.trials):
        blocks.append(Charts([_progress(run.trials, objective, has_best=not run.pareto)]))
    return [*blocks, _trials(run.trials, objective)]


def fitting_steps(run: Run) -> list[Block]:
    steps = [row for row in run.steps if row.get("variant") == "quantized"]
    if not steps:
        return []
    objective = objective_of(steps) or ""
    rows = [
        {
            "Step": Cell(plain(row["step"])),
            f"Validation {OBJECTIVES.get(objective)}": numeric(figure(number(row, objective))),
            "CPU seconds": numeric(figure(number(row, "cpu_seconds"), ",.1f")),
            "Outcome": Cell("kept" if row.get("kept") else "undone"),
        }
        for row in steps
    ]
    note = "Each step is checked on validation samples, which are held out of the calibration."
    return [Table("Fitting steps, in order", rows), Note(note)]


def _progress(trials: Sequence[Cells], objective: str, has_best: bool) -> Chart:
    points: dict[str, list[Point]] = defaultdict(list)
    best: list[Point] = []
    for trial in sorted(trials, key=lambda trial: number(trial, "number") or 0):
        place, loss = number(trial, "number") or 0, number(trial, objective)
        group = _origin(trial) if loss is not None else "pruned or failed"
        points[group].append(Point(place, loss, f"trial {place}: {figure(loss) or _state(trial)}"))
        lowest = best[-1].y if best else loss
        if lowest is not None:
            after = lowest if loss is None else min(lowest, loss)
            best += [Point(place, lowest), Point(place, after)]
    series = [Series(name, points[name], style=style) for style, name in enumerate(_ORIGINS)]
    series.append(Series("pruned or failed", points["pruned or failed"], "dots", None))
    if has_best:
        series.append(Series("best so far", best, "line", None))
    title = f"{capital(OBJECTIVES[objective])} by trial"
    return Chart("Trial", title, series, log=True, whole_x=True, height=180, note=_OWN_SAMPLES)


def _trials(trials: Sequence[Cells], objective: str) -> Table:
    rows = [
        {
            "Trial": numeric(plain(trial["number"])),
            "State": Cell(_state(trial)),
            "Origin": Cell(plain(trial.get("origin"))),
            capital(OBJECTIVES.get(objective, "loss")): numeric(figure(number(trial, objective))),
            "Bits": numeric(figure(number(trial, "bits_per_weight"), ".2f")),
            "Schemes": Cell(plain(trial.get("schemes"))),
            "Note": Cell(plain(trial.get("error") or trial.get("note"))),
        }
        for trial in trials
    ]
    return Table(f"All {counted(len(rows), 'trial')}", rows, is_folded=True)


def _state(trial: Cells) -> str:
    state = plain(trial.get("state"))
    return _STATES.get(state, state)


def _origin(trial: Cells) -> str:
    return next((o for o in _ORIGINS if plain(trial.get("origin")).startswith(o)), _ORIGINS[0])
