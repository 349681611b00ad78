"""Run a recipe's search: fit the candidates, estimate sensitivity, and run the study's trials."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantlab.fitting.chain.candidates import Candidates
from quantlab.fitting.chain.scorer import WeightScorer
from quantlab.mil.package import Package
from quantlab.runs import folder
from quantlab.runs.data import load_model
from quantlab.runs.experiment import Experiment, SearchProblem
from quantlab.runs.recipe.schema import Recipe
from quantlab.runs.reports import search_tables, tables
from quantlab.runs.variants import Fitter
from quantlab.search.measure import PackageScorer, PlanScorer
from quantlab.search.sensitivity import Estimator, Sensitivity
from quantlab.search.space import Choices
from quantlab.search.study.objective import Objective
from quantlab.search.study.parameters import SPACES
from quantlab.search.study.storage import Store, open_store
from quantlab.search.study.trials import TrialRecord, read_trials
from quantlab.search.study.worker import Worker
from quantlab.support import filenames
from quantlab.support.cache import cache_lock, fingerprint
from quantlab.support.files import is_same, scratch_folder
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.runner import Runner
from quantlab.weights.plan import KEEP


@dataclass(frozen=True)
class FinishedSearch:
    """A study that has all its trials. `losses` is the sensitivity table, as [sites, schemes].

    `written_before` is what the study said of its written package when this worker joined.
    """

    problem: SearchProblem
    fitter: Fitter
    store: Store
    losses: np.ndarray
    written_before: object

    @property
    def trials(self) -> list[TrialRecord]:
        return read_trials(self.store.study)


@contextmanager
def run_search(
    experiment: Experiment, fitter: Fitter | None, out: Path
) -> Iterator[FinishedSearch | None]:
    """None if the recipe has no search. The study stays open until the context ends."""
    recipe, problem = experiment.recipe, experiment.search
    if problem is None or fitter is None:
        yield None
        return
    config, goal, candidates = problem.config, problem.goal, fitter.candidates
    objectives = [problem.task.objective, *([] if goal.is_budget else ["bits_per_weight"])]
    identity, released = _identities(experiment, problem, candidates)
    place = config.storage or out / filenames.STUDY
    with open_store(place, config.study, identity, objectives, config.heartbeat, released) as store:
        store.study.set_user_attr("sites", [site.name for site in goal.space.sites])
        written_before = store.study.user_attrs.get("written")
        table = _sensitivity(problem, candidates, recipe.seed)
        rows = search_tables.sensitivity_rows(goal.space, table)
        tables.write_csv(out / filenames.SENSITIVITY, rows)
        try:
            _run_trials(recipe, problem, candidates, store, table.losses)
        finally:
            _write_trials(problem, store, out)
        yield FinishedSearch(problem, fitter, store, table.losses.mean(axis=0), written_before)


def write_study(search: FinishedSearch, written: Choices, out: Path) -> None:
    """Write the trials, the front, and a copy of a study that is kept elsewhere."""
    problem, goal = search.problem, search.problem.goal
    _write_trials(problem, search.store, out)
    if not goal.is_budget:
        rows = search_tables.pareto_rows(goal.space, search.trials, problem.task.objective, written)
        tables.write_csv(out / filenames.PARETO, rows)
    file, address = out / filenames.STUDY, problem.config.storage
    if address and not is_same(Path(address.url.database or ""), file):
        search.store.copy_to(file)


def _identities(
    experiment: Experiment, problem: SearchProblem, candidates: Candidates
) -> tuple[dict[str, str], dict[str, str]]:
    """The study's identity, and the same as the first release stored it: by the data alone."""
    assert experiment.data is not None
    bare = Fitter(experiment, experiment.data, replace(problem.calibration, identify=None))
    sets = problem.calibration, problem.samples
    return (
        _identity(experiment, problem, [data.digest for data in sets], candidates),
        _identity(experiment, problem, [data.released_digest for data in sets], bare.candidates),
    )


def _identity(
    experiment: Experiment, problem: SearchProblem, digests: list[str], candidates: Candidates
) -> dict[str, str]:
    """What must be equal for a study to resume. Studies store these phrases, so keep them."""
    recipe, goal, space = experiment.recipe, problem.goal, problem.goal.space
    fixed = {site.name: scheme.name for site, scheme in space.partition.fixed.items()}
    unchosen = {*space.partition.survey.sites} - {*space.partition.fixed, *space.sites}
    fixed |= dict.fromkeys(sorted(site.name for site in unchosen if site.is_weight), KEEP)
    narrowed = {s.name: [x.name for x in r.schemes] for s, r in space.partition.limits.items()}
    return {
        "the model": space.partition.package.digest,
        "the data": " ".join(digests),
        "the method, or the data or device that it is fitted on": candidates.key,
        "the schemes": ", ".join(scheme.name for scheme in space.schemes),
        "the rules": fingerprint(fixed, narrowed, [g for g in space.groups if len(g) > 1]),
        "the budget": f"{goal.describe()}: {goal.high} bytes",
        "the parameters": problem.config.space,
        "the probes": str(problem.config.probes),
        "the precision": recipe.precision,
        "the seed": str(recipe.seed),
    }


def _sensitivity(problem: SearchProblem, candidates: Candidates, seed: int) -> Sensitivity:
    space, task, reference = problem.goal.space, problem.task, problem.reference
    estimator = Estimator(space, candidates, task, reference, problem.samples, seed)
    # A second worker waits here, and then finds everything in the cache.
    with cache_lock(candidates.key):
        candidates.build(space.candidates())
        return estimator.table(problem.config.probes)


def _run_trials(
    recipe: Recipe, problem: SearchProblem, candidates: Candidates, store: Store, losses: np.ndarray
) -> None:
    config, goal, samples = problem.config, problem.goal, problem.samples.samples
    with scratch_folder() as scratch:
        parameters = SPACES[config.space](goal, losses)
        measure = plan_scorer(recipe, problem, candidates, samples, scratch).measures
        objective = Objective(goal, parameters, problem.task, measure, len(samples), config.pruning)
        Worker(store, objective, losses.mean(axis=0), config.sampler, recipe.seed).run(
            config.trials
        )


def plan_scorer(
    recipe: Recipe,
    problem: SearchProblem,
    candidates: Candidates,
    samples: Sequence[Sample],
    scratch: Path,
) -> PlanScorer | PackageScorer:
    task, reference = problem.task, problem.reference
    limit, partition = problem.goal.limit, problem.goal.space.partition

    def runner(package: Package) -> Runner:
        return task.runner(load_model(package, recipe))

    if limit and limit.needs_transcripts:
        place = folder.model_path(scratch / "trial", partition.package)
        unsigned = recipe.quantize.unsigned_codes
        return PackageScorer(task, reference, runner, samples, candidates, place, unsigned)
    scorer = weight_scorer(recipe, problem, samples, scratch)
    return PlanScorer(scorer, candidates, [*partition.free, *partition.fixed])


def weight_scorer(
    recipe: Recipe, problem: SearchProblem, samples: Sequence[Sample], scratch: Path
) -> WeightScorer:
    model = load_model(problem.goal.space.partition.package, recipe)
    return WeightScorer(
        problem.task.runner(model), problem.reference, problem.task, samples, scratch
    )


def _write_trials(problem: SearchProblem, store: Store, out: Path) -> None:
    goal, trials = problem.goal, read_trials(store.study)
    limit = goal.limit.metric if goal.limit else None
    if rows := search_tables.trial_rows(goal.space, trials, problem.task.objective, limit):
        tables.write_csv(out / filenames.TRIALS, rows)
