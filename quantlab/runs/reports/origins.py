"""Report a run's inputs, its protocol, its repairs, and any measurements in Core ML."""

import re

from quantlab.runs.reports.metrics import PROTOCOL, Cells, counted, figure, is_score, number, plain
from quantlab.runs.reports.page import Block, Cell, Facts, Listing, Note, Table, numeric
from quantlab.runs.reports.reading import Run, package_row

_UNIT_COLUMN = re.compile(r"coreml_([a-z]+)_(?:sqnr_db|agreement|ms|error|warning|share_cpu)")
_SHOWN_ELSEWHERE = ("variant", "megabytes", "weight_bytes", "bits_per_weight", "warnings", "recipe")
_UNFOLDED = 8
_SCORING = (
    *PROTOCOL,
    *("set", "data", "audio_seconds", "truncated", "unended"),
    *("substitutions", "deletions", "insertions"),
)


def core_ml(run: Run) -> list[Block]:
    """What `quantlab verify` measured on a Mac."""
    row = run.row("quantized")
    matches = (_UNIT_COLUMN.fullmatch(column) for column in row if row[column] is not None)
    units = dict.fromkeys(match[1] for match in matches if match)
    if not units:
        return []
    remarks = (row.get(f"coreml_{u}_error") or row.get(f"coreml_{u}_warning") for u in units)
    looks = ["flagged" if remark else "" for remark in remarks]
    note = f"Measured on {plain(row.get('coreml_machine'))}, against quantlab's executor."
    return [Table("By compute unit", [_unit(row, unit) for unit in units], looks), Note(note)]


def repairs(run: Run) -> list[Block]:
    if not run.repairs:
        return []
    rows = [
        {
            name.capitalize(): Cell(plain(row.get(name)))
            for name in ("kind", "part", "stage", "function")
        }
        | {"Repair": Cell(plain(row.get("sentence")))}
        for row in run.repairs
    ]
    text = (
        "The source could overflow fp16 in these places, so the package computes them in another "
        "way that gives the same fp32 results. The float row is the repaired model too."
    )
    return [text, Table(counted(len(rows), "repair"), rows, is_folded=len(rows) > _UNFOLDED)]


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
        "Unit": Cell(unit, plain(row.get(f"{prefix}_error") or row.get(f"{prefix}_warning"))),
        "SQNR of the worst output, dB": numeric(figure(number(row, f"{prefix}_sqnr_db"), ".1f")),
        "Equal labels": numeric(figure(number(row, f"{prefix}_agreement"), ".1%")),
        "Median latency, ms": numeric(figure(number(row, f"{prefix}_ms"), ",.2f")),
    } | {
        f"Planned for the {name}": numeric(figure(number(row, f"{prefix}_share_{key}"), ".0%"))
        for key, name in {"ane": "Neural Engine", "gpu": "GPU", "cpu": "CPU"}.items()
    }
