"""Report a run's inputs, its protocol, and any measurements in Core ML."""

import re

from quantlab.runs.reports.metrics import PROTOCOL, Cells, figure, is_score, number, plain
from quantlab.runs.reports.page import Block, Cell, Facts, Listing, Note, Table, numeric
from quantlab.runs.reports.reading import Run, package_row

_UNIT_COLUMN = re.compile(r"coreml_([a-z]+)_(?:sqnr_db|agreement|ms|error)")
_SHOWN_ELSEWHERE = ("variant", "weight_bytes", "bits_per_weight", "warnings", "recipe")
_SCORING = (
    *PROTOCOL,
    *("data", "audio_seconds", "truncated", "unended"),
    *("substitutions", "deletions", "insertions"),
)


def core_ml(run: Run) -> list[Block]:
    """What `quantlab verify` measured on a Mac."""
    row = run.row("quantized")
    matches = (_UNIT_COLUMN.fullmatch(column) for column in row if row[column] is not None)
    units = dict.fromkeys(match[1] for match in matches if match)
    if not units:
        return []
    looks = ["flagged" if row.get(f"coreml_{unit}_error") else "" for unit in units]
    note = f"Measured on {plain(row.get('coreml_machine'))}, against quantlab's executor."
    return [Table("By compute unit", [_unit(row, unit) for unit in units], looks), Note(note)]


def provenance(run: Run) -> list[Block]:
    groups: dict[str, dict[str, str]] = {"Made": {}, "Scored": {}, "Versions": {}}
    for column, value in package_row(run.results).items():
        is_shown = column in _SHOWN_ELSEWHERE or column.startswith("coreml_") or is_score(column)
        if value is not None and not is_shown:
            group = "Scored" if column in _SCORING else "Made"
            groups["Versions" if column.endswith("_version") else group][column] = plain(value)
    blocks: list[Block] = [Facts(list(groups.items()), is_narrow=True)] if run.results else []
    return [*blocks, Listing("recipe.yaml", run.recipe)] if run.recipe else blocks


def _unit(row: Cells, unit: str) -> dict[str, Cell]:
    prefix = f"coreml_{unit}"
    return {
        "Unit": Cell(unit, plain(row.get(f"{prefix}_error"))),
        "SQNR of the worst output, dB": numeric(figure(number(row, f"{prefix}_sqnr_db"), ".1f")),
        "Equal labels": numeric(figure(number(row, f"{prefix}_agreement"), ".1%")),
        "Median latency, ms": numeric(figure(number(row, f"{prefix}_ms"), ",.2f")),
    }
