"""Bringing a study to its number of trials, alone or beside other workers."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import TrialState

from quantlab.search.study.objective import PLAN_FAULTS, Objective
from quantlab.search.study.proposals import propose
from quantlab.search.study.samplers import make_sampler
from quantlab.search.study.storage import Store
from quantlab.search.study.trials import REMEASURED, TrialRecord, read_trials
from quantlab.support import progress
from quantlab.support.errors import InputError, warn

_MAX_FAILURES = 5
"""So many failures in a row mean that the fault is not in the plans."""

_WAIT_SECONDS = 0.5

_ALREADY_FAILED = "Cannot tell a FAIL trial"
"""Optuna has no class for this error, which ends a trial that another worker has given up on."""


@dataclass
class Worker:
    """`losses` is the sensitivity table, as [sites, schemes]."""

    store: Store
    objective: Objective
    losses: np.ndarray
    sampler: str
    seed: int
    _planless_since: dict[int, float] = field(default_factory=dict)

    def run(self, trials: int) -> None:
        """Return when the study has that many complete and pruned trials."""
        with self.store.lock("turn"):
            if self.store.is_outdated:
                self._measure_again()
        done, failures = self._finished(), 0
        with progress.stage("Searching", max(trials - done, 0)) as advance:
            while done < trials:
                try:
                    if self._take_turn(trials):
                        failures = 0
                    else:
                        time.sleep(_WAIT_SECONDS)
                except PLAN_FAULTS as error:
                    failures += 1
                    if failures == _MAX_FAILURES:
                        raise InputError(f"{failures} trials in a row failed: {error}") from error
                    warn(f"a trial failed: {error}")
                except (UpdateFinishedTrialError, ValueError) as error:
                    if isinstance(error, ValueError) and _ALREADY_FAILED not in str(error):
                        raise
                    warn(
                        "this worker was taken for dead, so one of its trials is run again; raise "
                        "`search.heartbeat`."
                    )
                before, done = done, self._finished()
                for _ in range(done - before):
                    advance()

    def _measure_again(self) -> None:
        """Keep the plans that were tried, but none of their scores, nor that they were pruned."""
        study, figures = self.store.study, cache(self.objective.figures)
        ended = (t for t in read_trials(study) if t.counts or t.error)
        plans = {t.number: t.plan for t in ended if t.plan and t.bytes <= self.objective.goal.high}
        measured = {
            str(number): figures(tuple(plan)) | {"note": "measured again"}
            for number, plan in progress.track(plans.items(), "Measuring the stored trials again")
        }
        study.set_user_attr(REMEASURED, measured)
        self.store.record_identity()

    def _finished(self) -> int:
        return sum(trial.counts for trial in read_trials(self.store.study))

    def _take_turn(self, wanted: int) -> bool:
        """Run one trial, unless other workers are running all that are still wanted."""
        study = self.store.study
        with ExitStack() as turn:
            turn.enter_context(self.store.lock("turn"))
            self._fail_dead_trials()
            trials = read_trials(study)
            if sum(t.counts or t.state == TrialState.RUNNING for t in trials) >= wanted:
                return False
            live = [t for t in trials if not t.is_interrupted and t.state != TrialState.WAITING]
            if not any(trial.state == TrialState.WAITING for trial in trials):
                self._enqueue(trials, live)
            # Seeded by its place, a trial is the same whether or not the study was resumed.
            seed = np.random.SeedSequence([self.seed, len(live)]).generate_state(1)[0]
            study.sampler = make_sampler(self.sampler, int(seed))

            def run(trial: optuna.Trial) -> float | tuple[float, float]:
                self.objective.choose(trial)
                turn.close()
                return self.objective.score(trial)

            study.optimize(run, n_trials=1)
        return True

    def _enqueue(self, trials: Sequence[TrialRecord], live: Sequence[TrialRecord]) -> None:
        retried = {number for trial in trials for number in trial.retry_of}
        lost = (t for t in trials if t.is_interrupted and t.plan and t.number not in retried)
        if (trial := next(lost, None)) is not None:
            params, origin, target = trial.frozen.params, trial.origin, trial.target
            chain = [*trial.retry_of, trial.number]
        else:
            proposal = propose(self.objective.goal, self.losses, live)
            params = dict(self.objective.parameters.fixed_by(proposal))
            origin, target, chain = proposal.origin, proposal.size, []
        attributes = {"origin": origin, "target": target} | ({"retry_of": chain} if chain else {})
        self.store.study.enqueue_trial(params, attributes)

    def _fail_dead_trials(self) -> None:
        study, grace = self.store.study, self.store.grace_seconds
        optuna.storages.fail_stale_trials(study)
        for trial in read_trials(study):
            if trial.state != TrialState.RUNNING:
                continue
            # A worker that dies before its first heartbeat leaves a trial that never goes stale.
            since = self._planless_since.setdefault(trial.number, time.monotonic())
            if grace is None or (trial.plan is None and time.monotonic() - since > grace):
                with suppress(UpdateFinishedTrialError):
                    study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)
