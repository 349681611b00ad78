"""A language model's scores from lm-eval, and the texts that it wrote beside the float model."""

from collections.abc import Sequence
from itertools import takewhile

from quantlab.runs.reports.metrics import HARNESS_SCORE, Cells, figure, grouped, number, plain
from quantlab.runs.reports.page import Block, Cell, Facts, Note, Table, Words, numeric
from quantlab.runs.reports.reading import Run


def harness_scores(rows: Sequence[Cells]) -> dict[str, tuple[str, str]]:
    """The task and the metric of each column that holds a score."""
    found = (
        HARNESS_SCORE.fullmatch(column) for row in rows for column in row if row[column] is not None
    )
    return {match[0]: (match[1], match[2]) for match in found if match}


def with_error(row: Cells, column: str) -> tuple[str, str]:
    error = number(row, f"{column}_stderr")
    return figure(number(row, column), "#.4g"), "" if error is None else f"± {error:.2g}"


def harness_table(rows: Sequence[Cells], heading: str = "variant") -> list[Block]:
    """A line for each score, and a column for each value of `heading`."""
    named = {name: own[0] for name, own in grouped(rows, heading).items()}
    lines = []
    for column, (task, metric) in harness_scores(rows).items():
        line = {"Task": Cell(task), "Metric": Cell(metric)}
        for name, fact in {
            "Samples": f"harness.{task}.samples",
            "Window": "harness_context",
        }.items():
            line[name] = numeric(", ".join(sorted({plain(row.get(fact)) for row in rows} - {""})))
        lines.append(line | {n: numeric(*with_error(row, column)) for n, row in named.items()})
    note = "The figures after ± are lm-eval's standard errors, and are not paired with float's."
    return [Table("Scores from lm-eval", lines), Note(note)] if lines else []


def generations(run: Run) -> list[Block]:
    groups = []
    for row in run.generations:
        theirs, ours = (plain(row.get(variant)) for variant in ("float", "quantized"))
        at = number(row, "first_difference")
        outcome = "the same tokens" if at is None else f"they first differ at token {at + 1:.0f}"
        texts: dict[str, str | Words] = {"Prompt": plain(row.get("prompt"))}
        texts |= {"Float": _marked(theirs, ours), "Quantized": _marked(ours, theirs)}
        groups.append((f"{plain(row['sample'])}: {outcome}", texts))
    note = (
        "Each model takes its likeliest token after the start of a scored sample, and the "
        "highlight begins where they part. One other token changes all that follows, so judge "
        "whether the text is as good, not whether it is the same."
    )
    return [Facts(groups), Note(note)] if groups else []


def _marked(text: str, other: str) -> str | Words:
    words = text.split()
    same = sum(takewhile(bool, map(str.__eq__, words, other.split())))
    parts = [(" ".join(words[:same]), False), (" ".join(words[same:]), True)]
    return [part for part in parts if part[0]] or "(nothing)"
