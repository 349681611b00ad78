"""What the columns of the results mean to a reader, and how their figures are written."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantlab.support.amounts import size_text

Cells = Mapping[str, Any]


@dataclass(frozen=True)
class Metric:
    """`change` is the column that holds the paired difference from the float model, if any.

    That is shown times `scale`, in `steps`.
    """

    label: str
    style: str
    is_loss: bool = True
    change: str | None = None
    unit: str = ""
    steps: str = ""
    scale: int = 1

    @property
    def title(self) -> str:
        return f"{self.label}, {self.unit}" if self.unit else self.label


METRICS = {
    "perplexity": Metric("Perplexity", ".2f", change="perplexity_ratio", steps="%", scale=100),
    "wer": Metric("WER", ".2f", change="wer_change", unit="%", steps="points"),
    "spearman": Metric("Spearman", ".4f", False, "spearman_change"),
    "accuracy": Metric("Accuracy", ".1%", False, "accuracy_change", steps="points", scale=100),
    "kl": Metric("KL", "#.3g", unit="nats"),
    "sqnr_db": Metric("SQNR", ".1f", False, unit="dB"),
    "cosine": Metric("Cosine", ".5f", False),
    "top1": Metric("Top-1 agreement", ".1%", False),
    "recall": Metric("Neighbour recall", ".1%", False),
    "cer": Metric("CER", ".2f", unit="%"),
}
"""The most telling first: a task's own metric, then distances from the float model."""

OBJECTIVES = {"kl": "KL", "cosine_distance": "cosine distance", "relative_error": "relative error"}

PROTOCOL = (
    *("task", "data_hash", "samples", "unit", "context", "stride", "tokens", "words"),
    *("neighbours", "normalizer", "decoding", "precision", "backend"),
)
"""Scores are comparable when these agree. The data counts by its content, not its name."""

_SCORES = "|".join(
    [*METRICS, *OBJECTIVES, *(metric.change for metric in METRICS.values() if metric.change)]
)
_SCORE = re.compile(
    rf"({_SCORES}|agreement)(_over_winner)?(_low|_high)?(\..*)?|(worse|better)_share", re.DOTALL
)
_COUNT = re.compile(
    r"(weight_)?bytes|bits_per_weight|weight_sqnr_db|(float_)?(nll|correct)|extra_errors|loss"
    r"|number|point|format_version|(signal|noise)\..*"
)


def is_score(column: str) -> bool:
    return bool(_SCORE.fullmatch(column))


def is_figure(column: str) -> bool:
    """Whether a report computes with the column, which must therefore hold numbers."""
    return is_score(column) or bool(_COUNT.fullmatch(column))


def number(row: Cells, column: str) -> float | None:
    """None for a cell that is absent, blank, text or not finite."""
    value = row.get(column)
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def bounds(row: Cells, column: str) -> tuple[float, float] | None:
    """The 95% interval, unless there is none or it has no width."""
    stem, dot, output = column.partition(".")
    low, high = (number(row, f"{stem}_{end}{dot}{output}") for end in ("low", "high"))
    return None if low is None or high is None or low == high else (low, high)


def change(name: str, row: Cells) -> tuple[float, tuple[float, float] | None] | None:
    """A metric's paired change from the float model, and its interval. Zero is no change."""
    column, scale = METRICS[name].change, METRICS[name].scale
    value = number(row, column) if column else None
    if column is None or value is None:
        return None
    ends, zero = bounds(row, column), int(column.endswith("_ratio"))
    return scale * (value - zero), ends and (scale * (ends[0] - zero), scale * (ends[1] - zero))


def change_text(name: str, row: Cells) -> tuple[str, str]:
    """The change and its interval, as a reader would say them; empty if there is none."""
    if (found := change(name, row)) is None:
        return "", ""
    steps = METRICS[name].steps
    style, gap = "+.2f" if steps else "+.4f", "\N{NO-BREAK SPACE}" if steps.isalpha() else ""
    return figure(found[0], style) + gap + steps, span(found[1], style)


def present(rows: Sequence[Cells]) -> list[str]:
    return [name for name in METRICS if any(number(row, name) is not None for row in rows)]


def objective_of(rows: Sequence[Cells]) -> str | None:
    return next((name for name in OBJECTIVES if any(name in row for row in rows)), None)


def figure(value: float | None, style: str = "#.3g") -> str:
    if value is None:
        return ""
    if value == 0 and style.endswith("g"):
        return "0"
    return f"{value:{style}}".removesuffix(".").replace("-", "\N{MINUS SIGN}")


def span(ends: tuple[float, float] | None, style: str = "#.3g") -> str:
    return f"{figure(ends[0], style)} to {figure(ends[1], style)}" if ends else ""


def size(count: float | None) -> str:
    return "" if count is None else size_text(count).replace(" ", "\N{NO-BREAK SPACE}")


def plain(value: Any) -> str:
    """Any cell, as text."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def counted(count: Any, noun: str) -> str:
    return f"{plain(count)} {noun}{'' if count == 1 else 's'}"


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def differences(row: Cells, other: Cells) -> list[str]:
    """The parts of the protocol in which two rows differ. A row with no scores has no protocol."""
    if not (present([row]) and present([other])):
        return []
    pairs = {column: (row.get(column), other.get(column)) for column in PROTOCOL}
    # NaN, which is unequal to itself, counts by its text.
    return [column for column, (a, b) in pairs.items() if a != b and str(a) != str(b)]


def warnings_of(rows: Sequence[Cells]) -> list[str]:
    parts = (part for row in rows for part in (row.get("warnings") or "").split(" | "))
    return list(dict.fromkeys(filter(None, parts)))
