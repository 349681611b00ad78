"""Print the table of results at the end of a run or a sweep."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from quantlab.runs.reports.metrics import Cells, figure, grouped, metric_of, number, present
from quantlab.runs.reports.sets import common_metric, mean_and_worst
from quantlab.runs.reports.texts import harness_scores, with_error
from quantlab.tasks import TASKS, FromTasks
from quantlab.tasks.metrics import CHANGE, SCORE

_WORST = 3
_QUOTED = 160

Grid = list[list[str]]
"""A table's heading, and then its lines."""


def summary_grid(rows: Sequence[Cells]) -> Grid:
    """A column per variant and a line per figure, with its interval below it."""
    sets, variants = grouped(rows, "set"), grouped(rows, "variant")
    sizes = [own[0] for own in variants.values()]
    grid = [
        ["", *variants],
        ["megabytes", *(f"{row['weight_bytes'] / 1e6:.2f}" for row in sizes)],
        ["bits/weight", *(_figure(row, "bits_per_weight", ".3f") for row in sizes)],
    ]
    for set_name, own in sets.items():
        for label, name, style in _figures(own):
            label = f"{set_name}: {label}" if set_name else label
            grid.append([label, *(_figure(row, name, style) for row in own)])
    if len(sets) > 1 and (common := common_metric(rows)):
        style = metric_of(common).terminal_style or metric_of(common).style
        means = (mean_and_worst(own, common)[0] for own in variants.values())
        grid.append([f"mean {common}", *(f"{mean:{style}}" for mean in means)])
    for column, (task, metric) in harness_scores(sizes).items():
        grid.append([f"{task}: {metric}", *(" ".join(with_error(row, column)) for row in sizes)])
    return grid


def summary_notes(rows: Sequence[Cells]) -> Iterator[str]:
    if "samples" in (first := rows[0]):
        firsts = (own[0] for own in grouped(rows, "set").values())
        scored = ", ".join(f"{row['samples']} sample(s) of {row['data']}" for row in firsts)
        intervals = "; brackets hold 95% intervals" * any(row.get("samples", 0) > 1 for row in rows)
        yield f"Scored on {scored} in {first['precision']} by {first['backend']}{intervals}."
    if harness_scores(rows):
        yield "The figures after ± are lm-eval's standard errors."


def as_table(grid: Grid) -> Table:
    heading, *lines = ([printable(cell) for cell in line] for line in grid)
    table = Table(*heading, box=box.SIMPLE_HEAD)
    table.columns[0].overflow = "fold"
    for line in lines:
        table.add_row(*line)
    return table


def printable(text: str) -> str:
    """Without the characters that would command a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


def print_summary(rows: Sequence[Cells], samples: Sequence[Cells] = ()) -> None:
    console = _console(200)
    console.print(as_table(summary_grid(rows)))
    for note in summary_notes(rows):
        console.print(printable(note))
    shown = next((row for row in rows if row["variant"] == "quantized"), rows[-1])["variant"]
    if lines := _worst([s for s in samples if s["variant"] == shown and "transcript" in s]):
        console.print("\n".join(lines))


def _figures(rows: Sequence[Cells]) -> Iterator[tuple[str, str, str]]:
    """The label, column and style of each figure that the rows of one set have."""
    for column in (column for column in present(rows) if column.startswith(SCORE)):
        name = metric_of(column).label
        yield name, column, metric_of(column).style
        if CHANGE + name in rows[0]:
            yield f"{name} - float's", CHANGE + name, "+.3g"
    task = TASKS.get(rows[0].get("task", ""))
    for name, metric in (task.metrics if task else FromTasks(lambda e: e.metrics)).items():
        if any(name in row for row in rows):
            yield name, name, metric.terminal_style or metric.style
    for name in (key for key in rows[0] if key.startswith("agreement.")):
        yield name, name, ".3f"
    for name in dict.fromkeys(key for row in rows for key in row if key.endswith("_over_winner")):
        yield "loss - winner's", name, "+.2g"


def sweep_grid(rows: Sequence[Cells]) -> Grid:
    """A line for each cell's package. Intervals and the other variants are in `results.csv`."""
    written = [row for row in rows if row["variant"] == "quantized"]
    metrics = {name: metric_of(name).style for name in present(written)[:2]}
    grid, styles = (
        [["", "megabytes", "bits/weight", *metrics]],
        {"bits_per_weight": ".3f"} | metrics,
    )
    for row in written:
        figures = (figure(number(row, name), style) for name, style in styles.items())
        label = f"{row['run']} on {row['set']}" if row.get("set") else row["run"]
        grid.append([label, f"{row['weight_bytes'] / 1e6:.2f}", *figures])
    return grid


def print_sweep(rows: Sequence[Cells]) -> None:
    _console(300).print(as_table(sweep_grid(rows)))


def _console(piped_width: int) -> Console:
    console = Console(highlight=False, markup=False, emoji=False)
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
    stem, dot, output = name.partition(".")
    value, low, high = (row.get(stem + end + dot + output) for end in ("", "_low", "_high"))
    if value is None:
        return ""
    return f"{value:{style}}" + (f"\n[{low:{style}}, {high:{style}}]" if low != high else "")
