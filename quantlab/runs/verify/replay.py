"""Repeat a case's calls, and measure how far the outputs are from the stored ones."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from quantlab.runs.verify.cases import Case, flattened
from quantlab.runtime.coreml import CoreMLModel
from quantlab.runtime.model import Model
from quantlab.tasks.objectives import MAX_SQNR_DB, decibels

_TIMED_CALLS = (3, 20)
_TIMED_SECONDS = 2.0
"""Calls are timed until they have taken this long, within those bounds on their number."""


@dataclass(frozen=True)
class Agreement:
    """The SQNR of the worst float output, and the share of equal values in the worst label,
    integer or boolean output. Either is None if there is no such output."""

    sqnr_db: float | None
    share: float | None

    def reaches(self, sqnr_db: float, share: float) -> bool:
        limits = (self.sqnr_db, sqnr_db), (self.share, share)
        return all(value is None or value >= limit for value, limit in limits)

    def __str__(self) -> str:
        figures = [] if self.sqnr_db is None else [f"SQNR {self.sqnr_db:.1f} dB"]
        if self.share is not None:
            figures.append(f"{self.share:.1%} of labels and integers equal")
        return ", ".join(figures)


def worst(agreements: Iterable[Agreement]) -> Agreement:
    found = list(agreements)
    return Agreement(
        min((a.sqnr_db for a in found if a.sqnr_db is not None), default=None),
        min((a.share for a in found if a.share is not None), default=None),
    )


def replay(model: Model, case: Case) -> Agreement:
    state = model.make_state()
    expected, actual = defaultdict(list), defaultdict(list)
    for call in case.calls:
        outputs = model.predict({name: kept.array() for name, kept in call.inputs.items()}, state)
        for name, kept in call.outputs.items():
            values = flattened(outputs.get(name, []))
            expected[name].append(kept.values)
            if values.size == kept.size:
                actual[name].append(values[kept.positions])
    return worst(_compare(expected[name], actual[name]) for name in expected)


def latency_ms(model: CoreMLModel, case: Case) -> float:
    """The median time of the case's first call, in a model that `replay` has warmed up."""
    inputs = {name: kept.array() for name, kept in case.calls[0].inputs.items()}
    state, seconds = model.make_state(), list[float]()
    least, most = _TIMED_CALLS
    while len(seconds) < least or (len(seconds) < most and sum(seconds) < _TIMED_SECONDS):
        model.predict(inputs, state)
        seconds.append(model.seconds)
    return 1000 * statistics.median(seconds)


def _compare(stored: list[np.ndarray], found: list[np.ndarray]) -> Agreement:
    """One output over all calls. A changed size, or a new NaN or inf, gives the lowest score."""
    expected = np.concatenate(stored)
    is_float = expected.dtype.kind == "f"
    if len(found) < len(stored):
        return Agreement(-MAX_SQNR_DB, None) if is_float else Agreement(None, 0.0)
    actual = np.concatenate(found)
    if not is_float:
        return Agreement(None, float(np.mean(actual == expected)) if expected.size else 1.0)
    # An output may hold -inf on purpose, as a mask does.
    a, b = (values[np.isfinite(expected)].astype(np.float64) for values in (expected, actual))
    if not np.isfinite(b).all():
        return Agreement(-MAX_SQNR_DB, None)
    return Agreement(float(decibels(np.square(a).sum(), np.square(a - b).sum())), None)
