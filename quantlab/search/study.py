"""The Optuna study that refines the exact allocation, stored in SQLite so that it can resume."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from quantlab import progress
from quantlab.errors import InputError, first_line, warn
from quantlab.runtime.half import HalfPrecisionError
from quantlab.search.allocate import allocate
from quantlab.search.knobs import find_knobs, scaled
from quantlab.search.space import Space
from quantlab.tasks.task import NonFiniteOutputError

STUDY_NAME = "quantlab"
FORMAT_VERSION = 1

_RANDOM_TRIALS = 5
_MAX_FAILURES = 5
"""So many failures in a row mean that the fault is not in the plans."""

_FINISHED = (TrialState.COMPLETE, TrialState.PRUNED)

Measure = Callable[[Sequence[int]], float]


@dataclass(frozen=True)
class Outcome:
    """`uniform` is the best plan with one scheme, if any fits."""

    choices: Sequence[int]
    uniform: Sequence[int] | None


@contextmanager
def open_study(file: Path, identity: Mapping[str, str], seed: int) -> Iterator[optuna.Study]:
    """The study in `file`, which must be new or have been made for the same `identity`."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        storage = _open_storage(file)
        study = optuna.create_study(
            storage=storage, study_name=STUDY_NAME, direction="minimize", load_if_exists=True
        )
        _check_identity(study, {"format_version": FORMAT_VERSION, **identity}, file)
        _retry_interrupted(study)
        # Seeded alike, a resumed sampler would draw its first trials again.
        seed = int(np.random.SeedSequence([seed, len(study.trials)]).generate_state(1)[0])
        study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
        try:
            yield study
        finally:
            storage.engine.dispose()
    finally:
        optuna.logging.set_verbosity(verbosity)


def _open_storage(file: Path) -> optuna.storages.RDBStorage:
    from sqlalchemy import URL
    from sqlalchemy.exc import SQLAlchemyError

    try:
        return optuna.storages.RDBStorage(
            URL.create("sqlite", database=str(file)).render_as_string()
        )
    except (SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        raise InputError(
            f"{file} is not a study that can be opened ({first_line(error)}); move it away, or "
            "choose another folder."
        ) from error


def _check_identity(study: optuna.Study, identity: dict[str, Any], file: Path) -> None:
    stored = study.user_attrs.get("identity")
    if stored is None:
        study.set_user_attr("identity", identity)
    elif changed := [key for key in identity if stored.get(key) != identity[key]]:
        raise InputError(
            f"the study in {file} cannot be resumed, as this has changed: {', '.join(changed)}. "
            "Choose another folder, or start afresh with --force."
        )


def _retry_interrupted(study: optuna.Study) -> None:
    """A run holds its folder's lock, so any trial still running belongs to one that was killed."""
    for trial in study.get_trials(states=(TrialState.RUNNING,)):
        study.tell(trial.number, state=TrialState.FAIL)
        if "plan" in trial.user_attrs:
            study.enqueue_trial(trial.params)


def optimize(
    study: optuna.Study, space: Space, losses: np.ndarray, measure: Measure, trials: int
) -> Outcome:
    """Bring the study to `trials` finished trials. `losses` is [samples, sites, schemes]."""
    mean, room = losses.mean(axis=0), space.budget_bytes - space.other_bytes
    knobs = find_knobs(space.sites, losses, allocate(mean, space.sizes, room))
    uniform = _measure_uniform(study, space, measure)
    exact = {knob.name: 1.0 for knob in knobs}
    if not any(
        t.params == exact for t in study.get_trials(states=_FINISHED)
    ) and not study.get_trials(states=(TrialState.WAITING,)):
        study.enqueue_trial(exact)

    def objective(trial: optuna.Trial) -> float:
        factors = [trial.suggest_float(k.name, 1 / k.reach, k.reach, log=True) for k in knobs]
        choices = allocate(scaled(mean, knobs, factors), space.sizes, room).tolist()
        size = space.total_bytes(choices)
        # One attribute: SQLite takes seconds to store hundreds of them.
        trial.set_user_attr("plan", [space.schemes[index].name for index in choices])
        trial.set_user_attr("bits_per_weight", 8 * size / space.prepared.survey.weight_count)
        for earlier in study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,)):
            if earlier.user_attrs["plan"] == trial.user_attrs["plan"] and earlier.value is not None:
                trial.set_user_attr("same_plan_as", earlier.number)
                return earlier.value
        try:
            return measure(choices)
        except (HalfPrecisionError, NonFiniteOutputError) as error:
            trial.set_user_attr("error", str(error))
            raise

    _run_trials(study, objective, trials)
    names = [scheme.name for scheme in space.schemes]
    best = min(study.get_trials(states=(TrialState.COMPLETE,)), key=_value)
    choices = [names.index(name) for name in best.user_attrs["plan"]]
    if not uniform:
        return Outcome(choices, None)
    name = min(uniform, key=uniform.__getitem__)
    plain = space.uniform_plans()[name]
    if uniform[name] < _value(best):
        warn(f"no trial beat {name} on every weight, so that plan is the one written.")
        choices = plain
    return Outcome(choices, plain)


def _value(trial: FrozenTrial) -> float:
    assert trial.value is not None
    return trial.value


def _measure_uniform(study: optuna.Study, space: Space, measure: Measure) -> dict[str, float]:
    """The loss of each uniform plan that fits and runs, kept in the study for a resume."""
    losses: dict[str, float | None] = study.user_attrs.get("uniform_losses", {})
    if todo := [(name, plan) for name, plan in space.uniform_plans().items() if name not in losses]:
        for name, plan in progress.track(todo, "Measuring uniform plans"):
            try:
                losses[name] = measure(plan)
            except (HalfPrecisionError, NonFiniteOutputError) as error:
                warn(f"{name} on every weight fails: {error}")
                losses[name] = None
            study.set_user_attr("uniform_losses", losses)
    return {name: loss for name, loss in losses.items() if loss is not None}


def _run_trials(
    study: optuna.Study, objective: Callable[[optuna.Trial], float], trials: int
) -> None:
    remaining, failures = trials - len(study.get_trials(states=_FINISHED)), 0
    with progress.stage("Searching", max(remaining, 0)) as advance:
        while remaining > 0:
            try:
                study.optimize(objective, n_trials=1)
            except (HalfPrecisionError, NonFiniteOutputError) as error:
                failures += 1
                if failures == _MAX_FAILURES:
                    raise InputError(f"{failures} trials in a row failed: {error}") from error
                warn(f"a trial failed: {error}")
            else:
                remaining, failures = remaining - 1, 0
                advance()
