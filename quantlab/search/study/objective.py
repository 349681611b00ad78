"""One trial: its plan, then that plan's loss, sample by sample until it is clearly poor."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState

from quantlab.runtime.half import HalfPrecisionError
from quantlab.search.goal import Goal
from quantlab.search.study.parameters import Parameters
from quantlab.search.study.race import FEWEST_SAMPLES, chance_of_lead
from quantlab.search.study.trials import TrialRecord, read_trials
from quantlab.tasks.task import Measures, NonFiniteOutputError, Task
from quantlab.weights.plan import Plan

PLAN_FAULTS = (HalfPrecisionError, NonFiniteOutputError)
"""These fail one trial, and not the search."""

_SIGNIFICANCE = 0.1


@dataclass(frozen=True)
class Objective:
    goal: Goal
    parameters: Parameters
    task: Task
    measure: Callable[[Plan], Iterator[Measures]]
    samples: int
    prunes: bool

    def choose(self, trial: optuna.Trial) -> None:
        """Settle the trial's plan, where other workers can see it."""
        space, choices = self.goal.space, self.parameters.choose(trial)
        size = space.total_bytes(choices)
        trial.set_user_attr("bytes", size)
        trial.set_user_attr("bits_per_weight", space.bits(size))
        trial.set_user_attr("plan", space.names(choices))

    def score(self, trial: optuna.Trial) -> float | tuple[float, float]:
        plan, size = trial.user_attrs["plan"], trial.user_attrs["bytes"]
        trial.set_constraint("size", size / self.goal.high - 1)
        if size > self.goal.high:
            raise _pruned(trial, "over the budget, so not measured")
        others = [t for t in read_trials(trial.study) if t.number != trial.number]
        twin = next((t for t in others if t.plan == plan and _stands_in(t, trial.number)), None)
        losses, judged = _repeat(trial, twin) if twin else self._measured(trial, others)
        if judged is not None and self.goal.limit:
            trial.set_user_attr("judged", judged)
            trial.set_constraint(self.goal.limit.metric, self.goal.limit.excess(judged))
        loss = float(np.mean(losses))
        return loss if self.goal.is_budget else (loss, self.goal.space.bits(size))

    def figures(self, plan: Sequence[str]) -> dict[str, Any]:
        """The attributes of a trial that measures this plan on every sample."""
        try:
            measures = list(self._measures(plan))
        except PLAN_FAULTS as error:
            return {"losses": [], "judged": None, "error": str(error)}
        losses = [float(self.task.loss(measured)) for measured in measures]
        return {"losses": losses, "judged": self._judged(measures), "error": None}

    def _measured(
        self, trial: optuna.Trial, others: Sequence[TrialRecord]
    ) -> tuple[Sequence[float], float | None]:
        best = min((t for t in others if t.is_complete), key=lambda t: t.loss, default=None)
        rival = best.losses if best and self.prunes and self.goal.is_budget else ()
        measures: list[Measures] = []
        losses: list[float] = []
        start = time.process_time()
        try:
            for measured in self._measures(trial.user_attrs["plan"]):
                measures.append(measured)
                losses.append(float(self.task.loss(measured)))
                if best and rival and len(losses) < self.samples and is_behind(losses, rival):
                    # Samplers rank a pruned trial by its last report: what its mean would be.
                    gap = np.mean(losses) - np.mean(rival[: len(losses)])
                    trial.report(float(best.loss + gap), 0)
                    raise _pruned(trial, f"behind trial {best.number} by {gap:.3g}")
        except PLAN_FAULTS as error:
            losses.clear()
            trial.set_user_attr("error", str(error))
            raise
        finally:
            trial.set_user_attr("cpu_seconds", time.process_time() - start)
            trial.set_user_attr("losses", losses)
        return losses, self._judged(measures)

    def _measures(self, plan: Sequence[str]) -> Iterator[Measures]:
        for measured in self.measure(self.goal.space.plan(self.goal.space.named(plan))):
            if not math.isfinite(loss := self.task.loss(measured)):
                raise NonFiniteOutputError(f"the {self.task.objective} is {loss}.")
            yield measured

    def _judged(self, measures: Sequence[Measures]) -> float | None:
        return self.goal.limit.judged(self.task.summarize(measures)) if self.goal.limit else None


def is_behind(losses: Sequence[float], rival: Sequence[float]) -> bool:
    if len(losses) < FEWEST_SAMPLES:
        return False
    return chance_of_lead(rival[: len(losses)], losses) < _SIGNIFICANCE


def _stands_in(twin: TrialRecord, number: int) -> bool:
    is_running = twin.state == TrialState.RUNNING and twin.number < number
    return twin.same_plan_as is None and (twin.counts or is_running)


def _repeat(trial: optuna.Trial, twin: TrialRecord) -> tuple[Sequence[float], float | None]:
    trial.set_user_attr("same_plan_as", twin.number)
    if not twin.is_complete:
        raise _pruned(trial, f"repeats trial {twin.number}")
    trial.set_user_attr("losses", twin.losses)
    return twin.losses, twin.judged


def _pruned(trial: optuna.Trial, why: str) -> optuna.TrialPruned:
    trial.set_user_attr("note", why)
    return optuna.TrialPruned(why)
