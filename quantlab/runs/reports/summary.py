"""Prints the table of results at the end of a command."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from quantlab.tasks import TASKS, FromTasks

_WORST = 3
_QUOTED = 160


def print_summary(
    rows: Sequence[Mapping[str, Any]], samples: Sequence[Mapping[str, Any]] = ()
) -> None:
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
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = 200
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


def _worst(samples: Sequence[Mapping[str, Any]]) -> list[str]:
    """The utterances with the most word errors, beyond the float model's if there is one."""

    def errors(sample: Mapping[str, Any]) -> int:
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


def _figure(row: Mapping[str, Any], name: str, style: str) -> str:
    value, low, high = (row.get(name + suffix) for suffix in ("", "_low", "_high"))
    if value is None:
        return ""
    return f"{value:{style}}" + (f"\n[{low:{style}}, {high:{style}}]" if low != high else "")
