"""Read a run's tables, as quantlab wrote them or as a spreadsheet saved them again."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from quantlab.runs.reports.metrics import Cells, grouped, is_figure, number
from quantlab.runs.reports.tables import FORMAT_VERSION, Row
from quantlab.support import filenames
from quantlab.support.csv_file import CsvFile, filled
from quantlab.support.errors import InputError
from quantlab.support.filenames import RECIPE, RESULTS
from quantlab.support.notation import Notation, doubtful_mark, readings
from quantlab.support.text_file import read_text_file

TABLES = {
    RESULTS: ("variant", "weight_bytes"),
    filenames.LAYERS: ("name", "scheme"),
    filenames.SAMPLES: ("sample", "variant"),
    filenames.GENERATIONS: ("sample", "prompt"),
    filenames.STEPS: ("step", "variant"),
    filenames.ACTIVATIONS: ("op", "inputs"),
    filenames.REPAIRS: ("op", "kind"),
    filenames.TRIALS: ("number", "origin"),
    filenames.PARETO: ("point", "bits_per_weight"),
    filenames.SENSITIVITY: ("name", "scheme"),
}
"""Each table of a run, and the columns by which it is known. The first names its rows."""

_TEXT = re.compile(
    r"run|variant|set|sample|name|part|shape|reference|transcript|text|label|predicted|data|model"
    r"|recipe|prompt|calibration|revision|note|error|warnings|op|function|stage|float|quantized"
    r"|pipeline|text\..*|.*_hash|(?!format).*_version"
)
"""Columns that stay text even where they look like numbers."""
_COUNT = re.compile(
    r"(weight_)?bytes|(calibration_)?samples|context|stride|tokens|words|characters|neighbours"
    r"|substitutions|deletions|insertions|.*_errors|unended|number|point|seed"
)
"""Columns of whole numbers, in which `1,250` and `1.250` are over a thousand."""

_NUMBER: TypeAdapter[int | float] = TypeAdapter(int | float)
_GUARDED = re.compile(r"'[=+\-@\t\r\n]")


@dataclass(frozen=True)
class Run:
    """The rows of each table in a folder. A missing file has no rows."""

    results: Sequence[Row]
    layers: Sequence[Row]
    samples: Sequence[Row]
    steps: Sequence[Row]
    repairs: Sequence[Row]
    trials: Sequence[Row]
    pareto: Sequence[Row]
    sensitivity: Sequence[Row]
    recipe: str
    generations: Sequence[Row] = ()
    activations: Sequence[Row] = ()

    def row(self, variant: str) -> Row:
        """Return a variant's results, or an empty row if the run has no such variant."""
        return next((row for row in self.results if row["variant"] == variant), {})

    @property
    def by_set(self) -> dict[str, "Run"]:
        """The run as if it had been scored on each set alone. An unnamed set has the empty name."""
        samples = grouped(self.samples, "set")
        return {
            name: replace(self, results=rows, samples=samples.get(name, []))
            for name, rows in (grouped(self.results, "set") or {"": []}).items()
        }

    @property
    def is_sweep(self) -> bool:
        return any("run" in row for row in self.results)


def package_row(results: Sequence[Cells]) -> Cells:
    """The results of a run's package, or the last row if it wrote none."""
    return next((row for row in results if row["variant"] == "quantized"), [{}, *results][-1])


def read_run(folder: Path, own: Collection[str] = ()) -> Run:
    """`own` names the run's files, if they are known. Any other table is someone else's."""
    results = read_results(folder / RESULTS) if (folder / RESULTS).exists() else []
    is_sweep = any("run" in row for row in results)
    present = [name for name in own or TABLES if (folder / name).exists() and not is_sweep]
    others = {
        Path(name).stem: read_rows(folder / name, key) if name in present else []
        for name, (key, *_) in TABLES.items()
        if name != RESULTS
    }
    recipe = folder / RECIPE
    return Run(results, recipe=read_text_file(recipe) if recipe.exists() else "", **others)


def read_results(path: Path) -> list[Row]:
    rows = read_rows(path, "variant")
    if not rows:
        raise InputError(f"{path} has no rows; run its recipe again.")
    for row in rows:
        # Older results lack the column, and a spreadsheet may have rounded it.
        if (stored := number(row, "weight_bytes")) is not None:
            row["megabytes"] = stored / 1e6
    return rows


def read_rows(path: Path, key: str) -> list[Row]:
    """Return the typed rows under the header that has the column `key`. A blank cell is None."""
    file = CsvFile(path)
    if not file.openings:
        return []
    header = file.header(lambda cells: key in map(str.strip, cells))
    if header is None:
        raise InputError(f"{path} has no column '{key}'; give a folder that quantlab wrote.")
    names = [unguarded(cell.strip()) for cell in header.cells]
    lines = list(file.below(header.delimiter, header.number))
    figures = [index for index, name in enumerate(names) if is_figure(name)]
    notation = Notation(
        (line.cells[index] for line in lines for index in figures if index < len(line.cells)),
        # Spreadsheets save with semicolons where the comma is the decimal mark.
        assumed=".," if header.delimiter == ";" else ".",
    )
    return [_row(f"{path}, line {line.number}", names, line.cells, key, notation) for line in lines]


def _row(where: str, header: list[str], cells: list[str], key: str, notation: Notation) -> Row:
    row: Row = dict.fromkeys(filter(None, header))
    faults = []
    for name, cell in zip(header, cells, strict=False):
        if name and cell.strip():
            is_text = _TEXT.fullmatch(name)
            row[name] = unguarded(cell) if is_text else _typed(where, name, cell, notation)
            if isinstance(row[name], str) and is_figure(name):
                faults.append(f"`{name}` is '{cell[:40]}', not a number")
    # Report a newer format first, because it may have changed the meaning of any column.
    version = row.get("format_version")
    if isinstance(version, int | float) and version > FORMAT_VERSION:
        raise InputError(
            f"{where}: format_version is {version}, and this quantlab reads up to "
            f"{FORMAT_VERSION}; upgrade quantlab."
        )
    if filled(cells[len(header) :]):
        faults.append(f"the row has {len(cells)} cells under a header of {len(header)}")
    if row[key] is None:
        faults.append(f"`{key}` is blank")
    if faults:
        raise InputError(f"{where}: {faults[0]}; correct it, or run the recipe again.")
    return row


def unguarded(cell: str) -> str:
    return cell[1:] if _GUARDED.match(cell) else cell


def _typed(where: str, column: str, cell: str, notation: Notation) -> Any:
    """Return a number or a bool if the cell holds one. A sweep's settings can be of any type."""
    bare, found = cell.strip(), readings(cell)
    if mark := doubtful_mark(bare):
        # A spreadsheet that shows three decimals writes 32 as 32.000.
        is_padded = found[mark].is_integer() and mark in notation.decimal
        if _COUNT.fullmatch(column) and not is_padded:
            return int(bare.replace(mark, ""))
        return _whole(notation.settle(bare, f"{where}: `{column}`"), column)
    if "_" not in bare:  # pydantic would read the name `2024_01` as a number.
        with suppress(ValidationError):
            return _NUMBER.validate_python(bare)
    if found:
        return _whole(next(iter(found.values())), column)
    return {"true": True, "false": False}.get(bare.lower(), unguarded(cell))


def _whole(number: float, column: str) -> int | float:
    return int(number) if number.is_integer() and _COUNT.fullmatch(column) else number
