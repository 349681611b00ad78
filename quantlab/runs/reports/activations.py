"""Report which ops take quantized activations, and why the others do not."""

from quantlab.runs.reports.metrics import Cells, counted, figure, number, plain
from quantlab.runs.reports.page import Block, Cell, Note, Table, numeric
from quantlab.runs.reports.reading import Run

_UNFOLDED = 12


def quantized_activations(run: Run) -> list[Block]:
    if not run.activations:
        return []
    counts = plain(run.row("quantized").get("activations")) or "none"
    blocks: list[Block] = [f"Ops with 8-bit inputs: {counts}."]
    if floats := [_cells(row) for row in run.activations if row.get("inputs") == "float"]:
        title = f"{counted(len(floats), 'op')} with float inputs"
        blocks.append(Table(title, floats, is_folded=len(floats) > _UNFOLDED))
    note = (
        "Losses are estimates, from calibration, of what rounding each value adds. Apple expects "
        "8-bit activations to be faster on the Neural Engine of the A17 Pro, the M4 and later "
        "chips, and slower on the CPU; this run did not measure speed."
    )
    return [*blocks, Table("All ops", [*map(_cells, run.activations)], is_folded=True), Note(note)]


def costliest_ops(run: Run) -> list[str]:
    """The ops with quantized inputs, by the estimated loss of those."""
    rows = [r for r in run.activations if r.get("inputs") != "float" and number(r, "input_loss")]
    rows.sort(key=lambda row: number(row, "input_loss") or 0, reverse=True)
    return [plain(row.get("op")) for row in rows]


def _cells(row: Cells) -> dict[str, Cell]:
    return {
        "Op": Cell(plain(row.get("op")), plain(row.get("weight"))),
        **{name.capitalize(): Cell(plain(row.get(name))) for name in ("type", "inputs", "result")},
        "Loss of the inputs": numeric(figure(number(row, "input_loss"), ".2g")),
        "Loss of the result": numeric(figure(number(row, "result_loss"), ".2g")),
        "Why in float": Cell(plain(row.get("note"))),
    }
