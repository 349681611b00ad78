"""Decide whether a trial may replace the allocation.

The best of many trials is partly the luckiest on the search samples. So the best few are raced on
new samples, and the survivor must beat the allocation on yet others, which chose neither plan.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from statistics import fmean

from scipy.stats import ttest_rel

from quantlab.search.study.trials import TrialRecord

Names = Sequence[str]

Scorer = AbstractContextManager[Callable[[Names], Sequence[float]]]
Scoring = Callable[[range], Scorer]
"""For some of the new samples, by index, a function from a plan to its loss on each."""

FEWEST_SAMPLES = 3
_SIGNIFICANCE = 0.05
_ROUNDS = 2
"""Each halves the field."""
_TEST_BLOCKS = 4


@dataclass(frozen=True)
class Verdict:
    """`winner` is the number of the trial that replaces the allocation, if one does."""

    winner: int | None
    reason: str


def entrants(trials: Sequence[TrialRecord], allocation: Names) -> list[TrialRecord]:
    """The best few plans that scored better than the allocation, best first."""
    by_plan: dict[tuple[str, ...], TrialRecord] = {}
    for trial in sorted((t for t in trials if t.is_complete), key=lambda t: t.loss):
        by_plan.setdefault(tuple(trial.plan or ()), trial)
    own = by_plan.get(tuple(allocation))
    return [t for t in by_plan.values() if own is None or t.loss < own.loss][: 2**_ROUNDS]


def samples_wanted(field: Sequence[TrialRecord]) -> int:
    """The most that a race of these trials uses. Most races end after a fraction of them."""
    return _block(field) * (_TEST_BLOCKS + math.ceil(math.log2(len(field))))


def race(
    allocation: Names,
    field: Sequence[TrialRecord],
    count: int,
    scoring: Scoring,
    noun: str = "trial",
) -> Verdict:
    """`count` new samples are at hand. If they are few, the test has them before the rounds."""
    block = _block(field)
    tested = min(count, _TEST_BLOCKS * block)
    survivor = _survivor(allocation, field, _blocks(tested, count, block), scoring)
    if survivor is None:
        return Verdict(None, f"the allocation, as the best {noun}s lost their lead on new samples")
    own, theirs, name = list[float](), list[float](), f"{noun} {survivor.number}"
    for samples in _blocks(0, tested, block):
        with scoring(samples) as losses:
            own += losses(survivor.plan or ())
            theirs += losses(allocation)
        if math.isinf(sum(theirs)) and not math.isinf(sum(own)):
            return Verdict(survivor.number, f"{name}, as the allocation fails on new samples")
        # Stopping only for a loss leaves the test's level as it is.
        if not sum(own) < sum(theirs):
            return Verdict(None, f"the allocation, as {name} lost its lead on new samples")
    chance = chance_of_lead(own, theirs)
    lead = f"{1 - sum(own) / sum(theirs):.1%} on {tested} new samples (p = {chance:.2g})"
    if chance < _SIGNIFICANCE:
        return Verdict(survivor.number, f"{name}, which beat the allocation by {lead}")
    return Verdict(None, f"the allocation, as {name} led by only {lead}")


def chance_of_lead(losses: Sequence[float], rival: Sequence[float]) -> float:
    """A one-sided paired t-test. Samples differ far more than good plans do, and pairing cancels
    that. Optuna's Wilcoxon pruner also compares unpaired means, which easy first samples defeat."""
    with warnings.catch_warnings(action="ignore"):  # SciPy warns if all differences are equal.
        return float(ttest_rel(losses, rival, alternative="less").pvalue)


def _survivor(
    allocation: Names, field: Sequence[TrialRecord], rounds: Sequence[range], scoring: Scoring
) -> TrialRecord | None:
    """A trial drops out if it is behind the allocation on the new samples so far, or is in the
    worse half on all that it was measured on."""
    new: dict[int | None, list[float]] = {None: []} | {trial.number: [] for trial in field}
    for samples in rounds:
        if len(field) < 2:
            break
        with scoring(samples) as losses:
            new[None] += losses(allocation)
            for trial in field:
                new[trial.number] += losses(trial.plan or ())
        ahead = [trial for trial in field if sum(new[trial.number]) < sum(new[None])]
        ahead.sort(key=lambda trial: fmean([*trial.losses, *new[trial.number]]))
        field = ahead[: math.ceil(len(field) / 2)]
    return field[0] if field else None


def _block(field: Sequence[TrialRecord]) -> int:
    return max(FEWEST_SAMPLES, len(field[0].losses) // 2)


def _blocks(start: int, stop: int, size: int) -> list[range]:
    return [range(first, min(first + size, stop)) for first in range(start, stop, size)]
