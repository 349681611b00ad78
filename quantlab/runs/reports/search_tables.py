"""Build the rows of the CSV files that a search adds to a run's folder."""

from collections.abc import Sequence

import numpy as np

from quantlab.runs.reports.tables import Row, scheme_counts
from quantlab.search.sensitivity import Sensitivity
from quantlab.search.space import Choices, Space
from quantlab.search.study.trials import TrialRecord, pareto_front
from quantlab.tasks.intervals import with_interval


def sensitivity_rows(space: Space, table: Sensitivity) -> list[Row]:
    count = len(table.estimates)
    estimated, losses = table.estimates.mean(axis=0), table.losses.mean(axis=0)
    spread = table.estimates.std(axis=0, ddof=min(1, count - 1)) / count**0.5
    return [
        {
            "name": site.name,
            "role": "+".join(site.roles),
            "scheme": space.schemes[column].name,
            "bytes": space.sizes[row, column],
            "bits_per_weight": 8 * space.sizes[row, column] / site.layout.size,
            "estimated": estimated[row, column],
            "standard_error": spread[row, column] if count > 1 else None,
            "measured": None if np.isnan(probed := table.measured[row, column]) else probed,
            "loss": losses[row, column],
        }
        for row, site in enumerate(space.sites)
        for column in space.allowed(row)
    ]


def trial_rows(
    space: Space, trials: Sequence[TrialRecord], objective: str, limit: str | None
) -> list[Row]:
    """A row for each trial that has ended. `limit` names the metric that is limited."""
    return [
        {"number": trial.number, "state": trial.state.name, "origin": trial.origin}
        | {objective: trial.loss if trial.is_complete else None}
        | ({f"judged_{limit}": trial.judged} if limit else {})
        | _size_columns(space, trial)
        | {
            "samples": len(trial.losses),
            "schemes": scheme_counts(trial.plan or [""]),
            "same_plan_as": trial.same_plan_as,
            "seconds": trial.frozen.duration and trial.frozen.duration.total_seconds(),
            "cpu_seconds": trial.cpu_seconds,
            "error": trial.error,
            "note": "interrupted" if trial.is_interrupted else trial.note,
        }
        | trial.frozen.params
        for trial in trials
        if trial.state.is_finished()
    ]


def final_rows(
    space: Space,
    finals: Sequence[TrialRecord],
    plans: Sequence[Sequence[str]],
    objective: str,
    written: int,
) -> list[Row]:
    return [
        {"number": final.number, "origin": final.origin, objective: final.loss}
        | _size_columns(space, final)
        | {"schemes": scheme_counts(plan), "written": final.number == written}
        | final.frozen.params
        for final, plan in zip(finals, plans, strict=True)
    ]


def pareto_rows(
    space: Space, trials: Sequence[TrialRecord], objective: str, written: Choices
) -> list[Row]:
    return [
        {"point": trial.number}
        | _size_columns(space, trial)
        | with_interval(objective, trial.losses)
        | {
            "schemes": scheme_counts(trial.plan or [""]),
            "origin": trial.origin,
            "written": trial.plan == space.names(written),
        }
        for trial in pareto_front(trials)
    ]


def _size_columns(space: Space, trial: TrialRecord) -> Row:
    if trial.plan is None:
        return {"bits_per_weight": None, "megabytes": None}
    return {"bits_per_weight": space.bits(trial.bytes), "megabytes": trial.bytes / 1e6}
