"""Classify the columns of results, and format their figures for reports."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from quantlab.support.amounts import size_text
from quantlab.tasks import FromTasks
from quantlab.tasks.metrics import BETTER, SCORE, Metric, own_metric

Cells = Mapping[str, Any]
_Row = TypeVar("_Row", bound=Cells)

METRICS = FromTasks(lambda entry: {name: m for name, m in entry.metrics.items() if m.label})
OBJECTIVES = {
    "kl": "KL",
    "cosine_distance": "cosine distance",
    "relative_error": "relative error",
    "squared_error": "squared error",
}

PROTOCOL = (
    *("task", "data_hash", "samples", "unit", "context", "stride", "bos", "tokens", "words"),
    *("neighbours", "normalizer", "decoding", "prompt", "pipeline_hash", "precision", "backend"),
)
"""Scores are comparable when these agree. Data is compared by its hash, not its name."""

HARNESS_SCORE = re.compile(r"harness\.(.+)\.(?!samples$)([^.]+)(?<!_stderr)")

_NAMING = ("protocol", "protocol_differs", "set", "error")
_TELLING = ("schemes", "method", "data", "samples", "warnings")

_SUFFIXES = re.compile(r"(_over_winner)?(_low|_high)?(\..*)?\Z", re.DOTALL)
_COUNT = re.compile(
    r"(weight_|mega)?bytes|bits_per_weight|weight_sqnr_db|(float_)?(nll|correct)|extra_errors|loss"
    r"|number|point|format_version|(signal|noise)\..*"
)


def metric_of(name: str, *rows: Cells) -> Metric:
    """A task's metric, or a score of the user's pipeline, which only its rows describe."""
    if not name.startswith(SCORE):
        return METRICS[name]
    said = (row.get(BETTER + name.removeprefix(SCORE)) for row in rows)
    return own_metric(name, next(filter(None, said), None))


def is_score(column: str) -> bool:
    changes = (metric.change for metric in METRICS.values() if metric.change)
    scores = {*METRICS, *OBJECTIVES, *changes, "agreement", "worse_share", "better_share"}
    scores |= {"harness", "score", "score_change"}
    return _SUFFIXES.sub("", column, count=1) in scores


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
    column, scale = metric_of(name).change, metric_of(name).scale
    value = number(row, column) if column else None
    if column is None or value is None:
        return None
    ends, zero = bounds(row, column), int(name in METRICS and column.endswith("_ratio"))
    return scale * (value - zero), ends and (scale * (ends[0] - zero), scale * (ends[1] - zero))


def change_text(name: str, row: Cells) -> tuple[str, str]:
    """The change and its interval as text; both are empty if there is no change column."""
    if (found := change(name, row)) is None:
        return "", ""
    steps = metric_of(name).steps
    style = "+.2f" if steps else "+.4f" if name in METRICS else "+.3g"
    gap = "\N{NO-BREAK SPACE}" if steps.isalpha() else ""
    return figure(found[0], style) + gap + steps, span(found[1], style)


def present(rows: Sequence[Cells]) -> list[str]:
    """The metrics that these rows have, the most important first."""
    own = dict.fromkeys(column for row in rows for column in row if column.startswith(SCORE))
    names = [n for n in (*own, *METRICS) if any(number(row, n) is not None for row in rows)]
    return sorted(names, key=lambda name: metric_of(name).rank)


def reading_order(rows: Sequence[Cells]) -> list[str]:
    """The columns of results, with what people read first put first, and the long recipe last.

    The columns up to `variant` are a sweep's own, and stay where they are.
    """
    columns = list(dict.fromkeys(column for row in rows for column in row))
    names = columns[: columns.index("variant") + 1]
    names += [column for column in columns if column in _NAMING]
    scores = [column for name in present(rows) for column in (name, metric_of(name).change)]
    scores += [column for column in columns if HARNESS_SCORE.fullmatch(column)]
    ranks = dict.fromkeys([*names, "megabytes", "bits_per_weight", *scores, *_TELLING, *columns])
    return sorted((c for c in ranks if c and c in columns), key=lambda column: column == "recipe")


def grouped(rows: Sequence[_Row], column: str) -> dict[str, list[_Row]]:
    """Rows that lack the column go under the empty name."""
    groups: dict[str, list[_Row]] = {}
    for row in rows:
        groups.setdefault(row.get(column) or "", []).append(row)
    return groups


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
    # NaN is unequal to itself, so compare the text too.
    return [column for column, (a, b) in pairs.items() if a != b and str(a) != str(b)]


def warnings_of(rows: Sequence[Cells]) -> list[str]:
    parts = (part for row in rows for part in (row.get("warnings") or "").split(" | "))
    return list(dict.fromkeys(filter(None, parts)))
