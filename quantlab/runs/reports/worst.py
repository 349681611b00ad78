"""List the samples with the largest losses, which a mean can hide."""

import math
import re
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from statistics import median

from quantlab.runs.reports.metrics import (
    Cells,
    capital,
    counted,
    figure,
    metric_of,
    number,
    plain,
    present,
)
from quantlab.runs.reports.page import Block, Cell, Facts, Note, Table, Words, numeric
from quantlab.runs.reports.reading import Run
from quantlab.tasks.metrics import SCORE

_SHOWN = 5
_MOST_WORDS = 500


def worst_samples(run: Run) -> list[Block]:
    ours = [row for row in run.samples if row.get("variant") == "quantized"]
    if not ours:
        return []
    floats = [row for row in run.samples if row.get("variant") == "float"]
    # Names can repeat, but every variant is scored on the same samples in the same order.
    sources: Sequence[Cells] = floats if len(floats) == len(ours) else [{}] * len(ours)
    if "transcript" in ours[0]:
        return _utterances(ours, sources)
    if own := [name for name in present([run.row("quantized")]) if name.startswith(SCORE)]:
        return _by_own_score(own[0], run.row("quantized"), ours, sources)
    for label, loss in _LOSSES.items():
        losses = [(value, row) for row in ours if (value := loss(row)) is not None]
        if losses:
            losses.sort(key=lambda pair: -pair[0])
            rows = [_cells(row, label, value) for value, row in losses[:_SHOWN]]
            typical = median(value for value, _ in losses)
            far = sum(value > 2 * typical for value, _ in losses)
            spread = (
                f"The median {label} is {figure(typical)} and the worst {figure(losses[0][0])}; "
                f"{_share(far, losses, 'sample')} lost more than twice the median."
            )
            return [*_got_worse(ours), spread, Table(f"The worst by {label}", rows)]
    return []


def _relative_error(row: Cells) -> float | None:
    """The relative error of the worst output."""
    ratios = [
        noise / (number(row, key.replace("noise.", "signal.", 1)) or 1.0)
        for key in row
        if key.startswith("noise.") and (noise := number(row, key)) is not None
    ]
    return max(ratios, default=None)


_LOSSES: dict[str, Callable[[Cells], float | None]] = {
    "KL": lambda row: number(row, "kl"),
    "cosine distance": lambda row: None if (c := number(row, "cosine")) is None else 1 - c,
    "relative error": _relative_error,
    "squared error": lambda row: number(row, "squared_error"),
}


def _share(count: int, of: Sequence[object], noun: str) -> str:
    return f"{count} of {counted(len(of), noun)} ({count / len(of):.1%})"


def _gaps(rows: Sequence[Cells], column: str) -> list[float]:
    pairs = ((number(row, column), number(row, f"float_{column}")) for row in rows)
    return [ours - theirs for ours, theirs in pairs if ours is not None and theirs is not None]


def _tally(excesses: Sequence[float], noun: str, measure: str) -> str:
    worse, better = sum(gap > 0 for gap in excesses), sum(gap < 0 for gap in excesses)
    return (
        f"{_share(worse, excesses, noun)} got worse than float by {measure}, and "
        f"{better} ({better / len(excesses):.1%}) got better."
    )


def _got_worse(rows: Sequence[Cells]) -> list[str]:
    """Count the samples that got worse. Without labels, count those that changed."""
    has_text = "text" in rows[0]
    if gaps := _gaps(rows, "nll"):
        return [_tally(gaps, "text" if has_text else "window", "perplexity")]
    noun = "text" if has_text else "image"
    if gaps := _gaps(rows, "correct"):
        return [_tally([-gap for gap in gaps], noun, "accuracy")]
    if "predicted" in rows[0] and "top1" in rows[0]:
        changed = sum(row["top1"] == 0 for row in rows)
        return [f"{_share(changed, rows, noun)} got a different class from the float model's."]
    return []


def _cells(row: Cells, label: str, loss: float) -> dict[str, Cell]:
    def perplexity(column: str) -> Cell:
        nll = number(row, column)
        return numeric("" if nll is None else figure(math.exp(min(nll, 700)), "#.4g"))

    return {
        "Sample": Cell(plain(row["sample"])),
        "Text": Cell(plain(row.get("text"))[:400]),
        "Label": Cell(plain(row.get("label"))),
        "Predicted": Cell(plain(row.get("predicted"))),
        capital(label): numeric(figure(loss)),
        "Perplexity": perplexity("nll"),
        "Float's perplexity": perplexity("float_nll"),
        "Similarity": numeric(figure(number(row, "similarity"), ".3f")),
        "Float's similarity": numeric(figure(number(row, "float_similarity"), ".3f")),
    }


def _by_own_score(
    column: str, totals: Cells, ours: Sequence[Cells], sources: Sequence[Cells]
) -> list[Block]:
    """A sample of a ratio counts by its denominator, as it does in the score."""
    metric = metric_of(column, totals)
    changes = [
        (number(row, str(metric.change)) or 0) * (number(row, f"denominator.{metric.label}") or 1)
        for row in ours
    ]
    if metric.is_loss is None:
        excesses, moved = list(map(abs, changes)), sum(map(bool, changes))
        tally = f"{_share(moved, ours, 'sample')} differ from float in {metric.label}."
    else:
        excesses = [change if metric.is_loss else -change for change in changes]
        tally = _tally(excesses, "sample", metric.label)
    groups = []
    for index in sorted(range(len(ours)), key=lambda index: -excesses[index])[:_SHOWN]:
        pair = {"Float": sources[index], "Quantized": ours[index]}
        before, after = (figure(number(row, column), metric.style) for row in pair.values())
        texts: dict[str, str | Words] = {metric.label: f"From {before} to {after}"}
        for key in (key for key in ours[index] if key.startswith("text.")):
            for variant, row in pair.items():
                texts[f"{variant}: {key.removeprefix('text.')}"] = plain(row.get(key))[:400]
        groups += [(plain(ours[index]["sample"]), texts)] * (excesses[index] > 0)
    return [tally, Facts(groups)] if groups else [tally]


def _utterances(ours: Sequence[Cells], sources: Sequence[Cells]) -> list[Block]:
    extra = [number(row, "extra_errors") or 0 for row in ours]
    groups = []
    for index in sorted(range(len(ours)), key=lambda index: -extra[index])[:_SHOWN]:
        row, said = ours[index], plain(ours[index].get("reference"))
        if extra[index] > 0:
            texts: dict[str, str | Words] = {"Reference": said}
            for name, heard in (("Float", sources[index]), ("Quantized", row)):
                if heard:
                    texts[name] = _marked(plain(heard.get("transcript")), said)
            errors = counted(extra[index], "more word error")
            groups.append((f"{plain(row['sample'])}: {errors}", texts))
    tally = _tally(extra, "utterance", "word errors")
    note = "Highlights show words that differ from the reference; errors count after normalizing."
    return [tally, Facts(groups), Note(note)] if groups else [tally]


def _marked(heard: str, said: str) -> str | Words:
    words = heard.split()
    ours, theirs = (
        [re.sub(r"\W", "", word).casefold() for word in text.split()[:_MOST_WORDS]]
        for text in (heard, said)
    )
    blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    same = {start + offset for start, _, length in blocks for offset in range(length)}
    marked = [(word, index not in same) for index, word in enumerate(words[:_MOST_WORDS])]
    return [*marked, (" ".join(words[_MOST_WORDS:]), False)] if words else "(nothing)"
