"""What the user's function returns: checking it, and pooling it over the samples."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from quantlab.support.errors import InputError, unknown, warn
from quantlab.tasks.data.sample_file import as_array
from quantlab.tasks.intervals import with_interval
from quantlab.tasks.metrics import BETTER, CHANGE, SCORE, Measures, Metrics, NonFiniteOutputError
from quantlab.tasks.pipeline.settings import Settings

_LONE = "value"
"""The name of a score that is returned alone."""

_LONGEST_NAME = 60
_TERMS, _ARRAYS = "terms", "arrays"
"""Measures that are for `summarize_scores`, and not for `samples.csv`."""


class Ratio(NamedTuple):
    """Over many samples, the sum of the numerators over the sum of the denominators."""

    numerator: float
    denominator: float


Value = float | Ratio | str | np.ndarray
Scores = Mapping[str, Value]

_KINDS = {float: "a number", Ratio: "a pair", str: "text", np.ndarray: "an array"}


class ScoreReader:
    """Every sample must have the same scores as the first, so that none is silently left out."""

    def __init__(self, settings: Settings) -> None:
        self._named = dict.fromkeys(settings.better, "`pipeline.better`")
        self._named |= {settings.limited: "`search.budget`"} if settings.limited else {}
        self._first: tuple[str, dict[str, str]] | None = None

    def read(self, returned: Any, function: str, where: str) -> Scores:
        scores, start = {}, f"on {where}, the pipeline {function} returned"
        for name, value in (
            returned if isinstance(returned, Mapping) else {_LONE: returned}
        ).items():
            is_text = isinstance(name, str) and name.isprintable() and name == name.strip()
            if not (is_text and 0 < len(name) <= _LONGEST_NAME):
                raise InputError(f"{start} a score named {name!r:.80}; give it a short name.")
            try:
                scores[name] = _checked(value)
            except ValueError as error:
                named = f" as '{name}'" if isinstance(returned, Mapping) else ""
                raise InputError(f"{start} {error.args[0]}{named}; {error.args[1]}.") from None
        kinds = {name: _KINDS[type(value)] for name, value in scores.items()}
        if self._first is None:
            self._check_named(kinds)
            self._first = where, kinds
        first, expected = self._first
        if odd := [name for name in kinds | expected if kinds.get(name) != expected.get(name)]:
            now, then = (own.get(odd[0], "nothing") for own in (kinds, expected))
            raise InputError(
                f"{start} {now} as '{odd[0]}', but {then} on {first}; return the same scores on "
                "every sample. As a pair, (0, 0) leaves a sample out of a score."
            )
        return {name: scores[name] for name in self._named | expected}

    def _check_named(self, kinds: Mapping[str, str]) -> None:
        scores = [name for name, kind in kinds.items() if kind != _KINDS[str]]
        for name, key in self._named.items():
            if not scores:
                raise InputError(f"{key} names '{name}', but the pipeline returns no score.")
            if name not in scores:
                raise unknown(f"score in {key}", name, scores)


def _checked(value: Any) -> Value:
    """Raises a ValueError of what was found, and the remedy."""
    if isinstance(value, str):
        return str(value)
    is_pair = isinstance(value, tuple)
    arrays = [_numbers(item) for item in (value if is_pair else [value])]
    if not is_pair:
        # A list of one token is still a list.
        is_number = arrays[0].ndim == 0 or (arrays[0].size == 1 and arrays[0].dtype.kind == "f")
        return float(arrays[0].item()) if is_number else arrays[0].copy()
    if [array.size for array in arrays] != [1, 1] or arrays[1].item() < 0:
        raise ValueError(
            f"the tuple {value!r:.60}",
            "a tuple must be a numerator and a denominator that is not negative",
        )
    return Ratio(*(float(array.item()) for array in arrays))


def _numbers(value: Any) -> np.ndarray:
    try:
        array = as_array(float(value) if isinstance(value, Real) else value)
    except (ValueError, TypeError, OverflowError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            "None" if value is None else f"a {type(value).__name__}",
            "return a number, a pair of numbers, text or an array, or a dictionary of those",
        )
    if not np.isfinite(array).all():
        raise ValueError("NaN" if np.isnan(array).any() else "inf", "a score must be finite")
    return array


def roughly(value: Value) -> list[str]:
    """A score without the last digits, in which processors differ. An array gives its energy."""
    figures = _distance(value, value) if isinstance(value, np.ndarray) else _pair(value)
    return [f"{figure:.3g}" for figure in figures]


def measure_scores(ours: Scores, theirs: Scores | None) -> Measures:
    """One sample's cells. `theirs` are the float model's, without which an array has no score."""
    measures: dict[str, Any] = {_TERMS: {}, _ARRAYS: []}
    for name, value in ours.items():
        before = None if theirs is None else theirs[name]
        if isinstance(value, str):
            measures[f"text.{name}"] = value
            continue
        if isinstance(value, np.ndarray):
            if not isinstance(before, np.ndarray):
                warn(
                    f"the pipeline's '{name}' is an array, so it has no score without the float "
                    "model; give that as --reference."
                )
                continue
            value, before = _distance(value, before), _distance(before, before)
            measures[_ARRAYS].append(name)
        pairs = [_pair(own) for own in (value, before) if own is not None]
        figures = [top / bottom if bottom else None for top, bottom in pairs]
        measures[_TERMS][name], measures[SCORE + name] = sum(pairs, ()), figures[0]
        if figures[1:] and figures[0] is not None and figures[1] is not None:
            measures[CHANGE + name] = figures[0] - figures[1]
        if isinstance(value, Ratio):
            measures |= {f"{key}.{name}": own for key, own in value._asdict().items()}
    return measures


def _pair(value: Any) -> tuple[float, float]:
    return value if isinstance(value, Ratio) else (value, 1.0)


def _distance(ours: np.ndarray, theirs: np.ndarray) -> Ratio:
    """Squared error over energy or, for integers, the elements that differ over all of them.
    Whatever only one of the two has, as when speech ends early, is wholly wrong."""
    ours, theirs = (np.array(own, ndmin=max(ours.ndim, theirs.ndim)) for own in (ours, theirs))
    shared = tuple(slice(min(sizes)) for sizes in zip(ours.shape, theirs.shape, strict=True))
    # An empty list counts as floats.
    if any(own.size and own.dtype.kind != "f" for own in (ours, theirs)):
        size = ours.size + theirs.size - ours[shared].size
        return Ratio(float(size - (ours[shared] == theirs[shared]).sum()), float(size))
    gaps = np.zeros(np.maximum(ours.shape, theirs.shape))
    gaps[tuple(map(slice, ours.shape))] += ours
    gaps[tuple(map(slice, theirs.shape))] -= theirs
    return Ratio(float(np.square(gaps).sum()), float(np.square(theirs, dtype=float).sum()))


def summarize_scores(measures: Sequence[Measures], better: Mapping[str, str]) -> Metrics:
    """Resampling a sample's figures together with the float model's makes the change paired."""
    metrics: Metrics = {}
    for name in measures[0][_TERMS]:
        rows = [own[_TERMS][name] for own in measures]
        if not all(np.sum(rows, axis=0)[1::2]):
            raise NonFiniteOutputError(
                f"the pipeline's score '{name}' has a denominator of 0 on every sample, so it has "
                "no value; score on other samples, or return other numbers."
            )
        found = with_interval(SCORE[:-1], rows, _quotient)
        if len(rows[0]) > 2:
            found |= with_interval(
                CHANGE[:-1], rows, lambda m: _quotient(m) - _quotient(m[..., 2:])
            )
        metrics |= {f"{key}.{name}": value for key, value in found.items()}
        metrics[BETTER + name] = "lower" if name in measures[0][_ARRAYS] else better.get(name)
    return metrics


def _quotient(means: np.ndarray) -> np.ndarray:
    return means[..., 0] / np.where(means[..., 1] == 0, math.nan, means[..., 1])
