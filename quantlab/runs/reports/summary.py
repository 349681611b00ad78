"""Print the table of results at the end of a run or a sweep."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from quantlab.runs.reports.metrics import METRICS, Cells, figure, number, present
from quantlab.tasks import TASKS, FromTasks

_WORST = 3
_QUOTED = 160


def print_summary(rows: Sequence[Cells], samples: Sequence[Cells] = ()) -> None:
    """A column per variant and a line per figure, with its interval below it."""
    table = Table("", *(row["variant"] for row in rows), box=box.SIMPLE_HEAD)
    table.add_row("megabytes", *(f"{row['weight_bytes'] / 1e6:.2f}" for row in rows))
    table.add_row("bits/weight", *(_figure(row, "bits_per_weight", ".3f") for row in rows))
    task = TASKS.get(rows[0].get("task", ""))
    for name, metric in (task.metrics if task else FromTasks(lambda e: e.metrics)).items():
        if any(name in row for row in rows):
            style = metric.terminal_style or metric.style
            table.add_row(name, *(_figure(row, name, style) for row in rows))
    for name in (key for key in rows[0] if key.startswith("agreement.")):
        table.add_row(name, *(_figure(row, name, ".3f") for row in rows))
    paired = (key for row in rows for key in row if key.endswith("_over_winner"))
    for name in dict.fromkeys(paired):
        table.add_row("loss - winner's", *(_figure(row, name, "+.2g") for row in rows))
    console = _console(200)
    console.print(table)
    if "samples" in rows[0]:
        first = rows[0]
        intervals = "; brackets hold 95% intervals" if first["samples"] > 1 else ""
        console.print(
            f"Scored on {first['samples']} sample(s) of {first['data']} in {first['precision']} by "
            f"{first['backend']}{intervals}."
        )
    shown = next((row for row in rows if row["variant"] == "quantized"), rows[-1])["variant"]
    if lines := _worst([s for s in samples if s["variant"] == shown and "transcript" in s]):
        console.print("\n".join(lines))


def print_sweep(rows: Sequence[Cells]) -> None:
    """A line for each cell's package. Intervals and the other variants are in `results.csv`."""
    written = [row for row in rows if row["variant"] == "quantized"]
    metrics = {name: METRICS[name].style for name in present(written)[:2]}
    table = Table("", "megabytes", "bits/weight", *metrics, box=box.SIMPLE_HEAD)
    table.columns[0].overflow = "fold"
    styles = {"bits_per_weight": ".3f"} | metrics
    for row in written:
        figures = (figure(number(row, name), style) for name, style in styles.items())
        table.add_row(row["run"], f"{row['weight_bytes'] / 1e6:.2f}", *figures)
    _console(300).print(table)


def _console(piped_width: int) -> Console:
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = piped_width
    return console


def _worst(samples: Sequence[Cells]) -> list[str]:
    """The utterances with the most word errors, beyond the float model's if there is one."""

    def errors(sample: Cells) -> int:
        own = sample["substitutions"] + sample["deletions"] + sample["insertions"]
        return sample.get("extra_errors", own)

    lines = []
    for sample in sorted(samples, key=errors, reverse=True)[:_WORST]:
        if errors(sample) > 0:
            beyond = " more than float" if "extra_errors" in sample else ""
            lines.append(f"  {sample['sample']}: {errors(sample)} word error(s){beyond}")
            for label, key in (("said: ", "reference"), ("heard:", "transcript")):
                text = "".join(c if c.isprintable() else " " for c in sample[key])
                lines.append(f"    {label} {text[:_QUOTED]}{'...' if text[_QUOTED:] else ''}")
    return ["The worst samples:", *lines] if lines else []


def _figure(row: Cells, name: str, style: str) -> str:
    value, low, high = (row.get(name + suffix) for suffix in ("", "_low", "_high"))
    if value is None:
        return ""
    return f"{value:{style}}" + (f"\n[{low:{style}}, {high:{style}}]" if low != high else "")
