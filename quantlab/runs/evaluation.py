"""What `eval` and `quantlab.evaluate` do: check the flags, and score on data or lm-eval's tasks."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from quantlab.runs.evaluate import evaluate
from quantlab.runs.language import Opening, evaluate_harness
from quantlab.runs.reports.tables import Row, sample_row, version_columns
from quantlab.support.errors import InputError, recorded_warnings
from quantlab.support.memory import limited_to
from quantlab.support.trust import trusting
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.language.harness import load_harness


@dataclass(frozen=True)
class Evaluation:
    """`reference` has the reference's own scores from lm-eval."""

    row: Row
    reference: Row | None
    samples: Sequence[Row]
    warnings: Sequence[str]

    def to_json(self) -> str:
        row = self.row | ({"reference": self.reference} if self.reference else {})
        return json.dumps(row | version_columns() | {"warnings": self.warnings}, allow_nan=False)


def evaluation(
    opening: Opening,
    data: str | None,
    reading: Mapping[str, Any],
    options: Mapping[str, Any],
    *,
    harness: str | Sequence[str] | None,
    fewshot: int | None,
    samples: int | None,
    task: str | None,
    no_bos: bool,
    memory: str | None,
    trust_remote_code: bool,
) -> Evaluation:
    """`reading` has the fields of a `DataSource`, and `options` the task's own keywords."""
    names = [name.strip() for name in harness.split(",")] if isinstance(harness, str) else harness
    of_data = {**reading, **options, "no-bos": no_bos, "task": task != "causal-lm" and task}
    _check_flags(data, names, fewshot, of_data)
    row: Row = {}
    scored: list[Row] = []
    theirs, name = None, Path(opening.model).name
    with recorded_warnings() as issued, trusting(trust_remote_code), limited_to(memory):
        tasks = names and load_harness(names, None if data else samples, fewshot)
        if data is not None:
            row = evaluate(
                source=DataSource(data, **reading, bos=not no_bos),
                samples=samples,
                task=task,
                report=lambda _, *rest: scored.append(sample_row(name, *rest)),
                **asdict(opening),
                **options,
            )
        if tasks:
            ours, theirs = evaluate_harness(opening, tasks)
            row = row | ours | row
    return Evaluation(row, theirs, scored, issued)


def _check_flags(
    data: str | None,
    harness: Sequence[str] | None,
    fewshot: int | None,
    of_data: Mapping[str, object],
) -> None:
    if data is None and harness is None:
        raise InputError("give --data to score on, or tasks of lm-eval as --harness.")
    if harness is None and fewshot is not None:
        raise InputError("--fewshot is for --harness; remove it, or give that too.")
    if harness is not None and not (harness and all(harness)):
        raise InputError("--harness has an empty name; write TASK[,TASK].")
    if data is None and (given := [flag for flag, value in of_data.items() if value]):
        raise InputError(f"--{given[0]} is for --data; remove it, or give that too.")
