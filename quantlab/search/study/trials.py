"""What a study stores of each trial, read back as one record."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from quantlab.search.study.parameters import SAMPLED

REMEASURED = "remeasured"
"""The study's attribute with newer figures for some trials, as Optuna changes no finished trial."""


@dataclass(frozen=True)
class TrialRecord:
    """`plan` names a scheme for each site; it is one attribute, as hundreds are slow to store.

    `losses` has one for each sample that was measured. `target` is the size that was proposed,
    `judged` the figure that a limit applies to, and `error` why the plan gave no loss.
    """

    frozen: FrozenTrial
    origin: str = SAMPLED
    target: int | None = None
    plan: Sequence[str] | None = None
    bytes: int = 0
    losses: Sequence[float] = ()
    judged: float | None = None
    cpu_seconds: float | None = None
    same_plan_as: int | None = None
    retry_of: Sequence[int] = ()
    error: str | None = None
    note: str | None = None

    @property
    def number(self) -> int:
        return self.frozen.number

    @property
    def state(self) -> TrialState:
        return self.frozen.state

    @property
    def loss(self) -> float:
        return self.frozen.values[0]

    @property
    def is_complete(self) -> bool:
        return self.state == TrialState.COMPLETE

    @property
    def counts(self) -> bool:
        """Whether it is one of the trials that a recipe asks for."""
        return self.state in (TrialState.COMPLETE, TrialState.PRUNED)

    @property
    def is_interrupted(self) -> bool:
        return self.state == TrialState.FAIL and self.error is None


def read_trials(study: optuna.Study) -> list[TrialRecord]:
    again = study.user_attrs.get(REMEASURED, {})
    trials = (_updated(t, again.get(str(t.number))) for t in study.get_trials(deepcopy=False))
    return [TrialRecord(trial, **_known(trial.user_attrs)) for trial in trials]


def pareto_front(trials: Sequence[TrialRecord]) -> list[TrialRecord]:
    """The complete trials that no other beats in both size and loss, smallest first."""
    front: list[TrialRecord] = []
    for trial in sorted((t for t in trials if t.is_complete), key=lambda t: (t.bytes, t.loss)):
        if not front or trial.loss < front[-1].loss:
            front.append(trial)
    return front


def _updated(trial: FrozenTrial, measured: dict[str, Any] | None) -> FrozenTrial:
    if measured is None:
        return trial
    trial = copy(trial)
    trial.user_attrs = trial.user_attrs | measured
    if measured["error"] is None:
        trial.state, trial.values = TrialState.COMPLETE, [fmean(measured["losses"])]
    else:
        trial.state, trial.values = TrialState.FAIL, None
    return trial


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    """Users and dashboards may add attributes of their own."""
    fields = TrialRecord.__dataclass_fields__.keys() - {"frozen"}
    return {name: value for name, value in attributes.items() if name in fields}
