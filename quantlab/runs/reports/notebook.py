"""Show a run's result at a Python prompt and in a notebook, as the command's table."""

import io
from collections.abc import Sequence
from pathlib import Path

from markupsafe import Markup
from rich.console import Console

from quantlab.runs.reports.metrics import Cells
from quantlab.runs.reports.summary import (
    Grid,
    as_table,
    printable,
    summary_grid,
    summary_notes,
    sweep_grid,
)
from quantlab.support.filenames import REPORT

# Without these classes, a notebook reads text between dollar signs as mathematics.
_FRAME = Markup('<div class="tex2jax_ignore mathjax_ignore"><table>{}</table>{}</div>')


def as_text(rows: Sequence[Cells], warnings: Sequence[str], folder: Path) -> str:
    grid, notes = _parts(rows, warnings, folder)
    text = io.StringIO()
    console = Console(
        file=text, width=300, force_jupyter=False, force_terminal=False, markup=False, emoji=False
    )
    console.print(as_table(grid))
    lines = [line.rstrip() for line in text.getvalue().splitlines() if line.strip()]
    return "\n".join([*lines, "", *notes])


def as_html(rows: Sequence[Cells], warnings: Sequence[str], folder: Path) -> str:
    """`Markup.format` escapes all that is not `Markup` already."""
    (heading, *lines), notes = _parts(rows, warnings, folder)
    top = Markup("<thead><tr>{}</tr></thead>").format(_each("<th>{}</th>", heading))
    body = (
        Markup("<th>{}</th>").format(label) + _each("<td>{}</td>", list(map(_stacked, cells)))
        for label, *cells in lines
    )
    table = top + Markup("<tbody>{}</tbody>").format(_each("<tr>{}</tr>", list(body)))
    return str(_FRAME.format(table, _each("<p>{}</p>", notes)))


def _parts(rows: Sequence[Cells], warnings: Sequence[str], folder: Path) -> tuple[Grid, list[str]]:
    notes = [*(f"Warning: {text}" for text in warnings), f"The report is {folder / REPORT}"]
    if "run" in rows[0]:
        return sweep_grid(rows), list(map(printable, notes))
    return summary_grid(rows), list(map(printable, [*summary_notes(rows), *notes]))


def _each(element: str, texts: Sequence[str]) -> Markup:
    return Markup().join(Markup(element).format(text) for text in texts)


def _stacked(cell: str) -> Markup:
    value, *below = cell.split("\n")
    return value + _each("<br><small>{}</small>", below)
