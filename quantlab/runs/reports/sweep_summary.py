"""Print the table at the end of a sweep."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from quantlab.runs.reports.metrics import METRICS, figure, number, present

_MOST_METRICS = 2


def print_sweep(rows: Sequence[Mapping[str, Any]]) -> None:
    """A line for each cell's package. Intervals and the other variants are in `results.csv`."""
    written = [row for row in rows if row["variant"] == "quantized"]
    metrics = {name: METRICS[name].style for name in present(written)[:_MOST_METRICS]}
    table = Table("", "megabytes", "bits/weight", *metrics, box=box.SIMPLE_HEAD)
    table.columns[0].overflow = "fold"
    styles = {"bits_per_weight": ".3f"} | metrics
    for row in written:
        figures = (figure(number(row, name), style) for name, style in styles.items())
        table.add_row(row["run"], f"{row['weight_bytes'] / 1e6:.2f}", *figures)
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = 300
    console.print(table)
