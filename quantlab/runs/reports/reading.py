"""A run's files read back, as quantlab wrote them or as a spreadsheet saved them again."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from quantlab.runs.reports.metrics import is_figure
from quantlab.runs.reports.tables import FORMAT_VERSION, Row
from quantlab.support.errors import InputError
from quantlab.support.filenames import (
    LAYERS,
    PARETO,
    RECIPE,
    RESULTS,
    SAMPLES,
    SENSITIVITY,
    STEPS,
    TRIALS,
)
from quantlab.support.files import read_text_file

TABLES = {
    RESULTS: "variant",
    LAYERS: "name",
    SAMPLES: "sample",
    STEPS: "step",
    TRIALS: "number",
    PARETO: "point",
    SENSITIVITY: "name",
}
"""Each table of a run, and a column by which its header is found."""

_OPENING_ROWS = 20
_TEXT = re.compile(
    r"run|variant|sample|name|part|shape|reference|transcript|text|label|predicted|data|model"
    r"|recipe|calibration|revision|note|error|warnings|.*_hash|(?!format).*_version"
)
"""Columns that stay text even where they look like numbers."""

_GUARDED = re.compile(r"'[=+\-@\t\r\n]")
_WHOLE = re.compile(r"[+-]?\d{1,18}|\d{1,3}(,\d{3}){2,5}|\d{1,3}(\.\d{3}){2,5}")
_REAL = re.compile(r"[+-]?((\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|inf|nan)", re.IGNORECASE)


@dataclass(frozen=True)
class Run:
    """The rows of each table in a folder; none where the file is absent."""

    folder: Path
    results: Sequence[Row]
    layers: Sequence[Row]
    samples: Sequence[Row]
    steps: Sequence[Row]
    trials: Sequence[Row]
    pareto: Sequence[Row]
    sensitivity: Sequence[Row]
    recipe: str

    def row(self, variant: str) -> Row:
        """A variant's results, which are empty if the run has no such variant."""
        return next((row for row in self.results if row["variant"] == variant), {})

    @property
    def is_sweep(self) -> bool:
        return any("run" in row for row in self.results)


def read_run(folder: Path) -> Run:
    results = read_results(folder / RESULTS) if (folder / RESULTS).exists() else []
    others = {
        Path(name).stem: read_rows(folder / name, key) if (folder / name).exists() else []
        for name, key in TABLES.items()
        if name != RESULTS
    }
    recipe = folder / RECIPE
    return Run(folder, results, recipe=read_text_file(recipe) if recipe.exists() else "", **others)


def read_results(path: Path) -> list[Row]:
    rows = read_rows(path, "variant")
    if not rows:
        raise InputError(f"{path} has no rows; run its recipe again.")
    return rows


def read_rows(path: Path, key: str) -> list[Row]:
    """The rows under the header that has the column `key`, typed. A blank cell is None."""
    text = read_text_file(path)
    if not text.strip():
        return []
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    try:
        header, lines = _below_header(path, text, key)
        kinds = [(bool(_TEXT.fullmatch(name)), is_figure(name)) for name in header]
        return [
            _row(f"{path}, line {line}", header, kinds, cells, key)
            for line, cells in lines
            if any(map(str.strip, cells))
        ]
    except csv.Error as error:
        raise InputError(f"{path} has bad quoting ({error}); mend it, or run again.") from error


def _below_header(
    path: Path, text: str, key: str
) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter)
        for cells in islice(reader, _OPENING_ROWS):
            header = [_unguarded(cell.strip()) for cell in cells]
            if key in header:
                return header, ((reader.line_num, row) for row in reader)
    raise InputError(
        f"{path} has no column '{key}', so quantlab did not write it; give a run's folder."
    )


def _row(
    where: str, header: list[str], kinds: list[tuple[bool, bool]], cells: list[str], key: str
) -> Row:
    row: Row = dict.fromkeys(filter(None, header))
    faults = []
    for name, (is_text, is_number), cell in zip(header, kinds, cells, strict=False):
        if name and cell.strip():
            row[name] = _unguarded(cell) if is_text else _typed(cell)
            if is_number and isinstance(row[name], str):
                faults.append(f"`{name}` is '{cell[:40]}', not a number")
    # A newer format may mean something else by any column, so that is the fault to name.
    version = row.get("format_version")
    if isinstance(version, int | float) and version > FORMAT_VERSION:
        raise InputError(
            f"{where}: format_version is {version}, and this quantlab reads up to "
            f"{FORMAT_VERSION}; upgrade quantlab."
        )
    if any(map(str.strip, cells[len(header) :])):
        faults.append(f"the row has {len(cells)} cells under a header of {len(header)}")
    if row[key] is None:
        faults.append(f"`{key}` is blank")
    if faults:
        raise InputError(f"{where}: {faults[0]}; mend it, or run the recipe again.")
    return row


def _unguarded(cell: str) -> str:
    return cell[1:] if _GUARDED.match(cell) else cell


def _typed(cell: str) -> Any:
    bare = cell.strip()
    if _WHOLE.fullmatch(bare):
        return int(bare.replace(",", "").replace(".", ""))
    if _REAL.fullmatch(bare):
        return float(bare.replace(",", "."))
    return {"true": True, "false": False}.get(bare.lower(), _unguarded(cell))
