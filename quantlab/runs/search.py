"""A run's search, from the cached candidates to the variants that it writes and compares."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from quantlab.fitting.chain.scorer import WeightScorer
from quantlab.runs import folder
from quantlab.runs.experiment import Experiment
from quantlab.runs.reports import search_tables, tables
from quantlab.runs.variants import Builder, Variant
from quantlab.search.goal import Limit
from quantlab.search.measure import PackageScorer, PlanScorer
from quantlab.search.sensitivity import Estimator, Sensitivity
from quantlab.search.space import Choices
from quantlab.search.study.objective import Objective
from quantlab.search.study.outcome import Confirmation, nearest_uniform, smallest_confirmed, winner
from quantlab.search.study.parameters import SPACES
from quantlab.search.study.storage import Store, open_store
from quantlab.search.study.trials import TrialRecord, read_trials
from quantlab.search.study.worker import Worker
from quantlab.support import filenames, progress
from quantlab.support.cache import cache_lock, fingerprint
from quantlab.support.errors import warn
from quantlab.support.files import scratch_folder
from quantlab.tasks.runner import release_constants
from quantlab.tasks.score import score
from quantlab.weights.plan import warn_of_surprises


@contextmanager
def searched(experiment: Experiment, builder: Builder, out: Path) -> Iterator["Search"]:
    """The search, once its study has all its trials."""
    settings, goal, task = experiment.recipe.search, experiment.goal, experiment.task
    assert settings and goal and task
    objectives = [task.objective] if goal.is_budget else [task.objective, "bits_per_weight"]
    place, identity = settings.storage or out / filenames.STUDY, _identity(experiment, builder)
    with open_store(place, settings.study, identity, objectives, settings.heartbeat) as store:
        store.study.set_user_attr("sites", [site.name for site in goal.space.sites])
        search = Search(experiment, builder, store, out)
        search.run_trials()
        yield search


def _identity(experiment: Experiment, builder: Builder) -> dict[str, str]:
    recipe, goal = experiment.recipe, experiment.goal
    assert goal and recipe.search
    space = goal.space
    fixed = {site.name: scheme.name for site, scheme in space.prepared.fixed.items()}
    narrowed = {s.name: [x.name for x in r.schemes] for s, r in space.prepared.limits.items()}
    return {
        "the model": experiment.prepared.package.digest,
        "the data": experiment.digests["calibration data"],
        "the method, or the data or device that it is fitted on": builder.candidates.key,
        "the schemes": ", ".join(scheme.name for scheme in space.schemes),
        "the rules": fingerprint(fixed, narrowed, [g for g in space.groups if len(g) > 1]),
        "the budget": f"{goal.describe()}: {goal.high} bytes",
        "the parameters": recipe.search.space,
        "the probes": str(recipe.search.probes),
        "the precision": recipe.precision,
        "the seed": str(recipe.seed),
    }


class Search:
    def __init__(self, experiment: Experiment, builder: Builder, store: Store, out: Path) -> None:
        assert experiment.recipe.search and experiment.goal and experiment.task
        assert experiment.reference and experiment.calibration and experiment.search_samples
        self.store = store
        self.written_before = store.study.user_attrs.get("written")
        self._experiment, self._builder, self._out = experiment, builder, out
        self._settings, self._goal = experiment.recipe.search, experiment.goal
        self._task, self._reference = experiment.task, experiment.reference
        self._space, self._search_samples = experiment.goal.space, experiment.search_samples
        self._sensitivity = self._prepare()

    def run_trials(self) -> None:
        settings, losses, seed = (
            self._settings,
            self._sensitivity.losses,
            self._experiment.recipe.seed,
        )
        with scratch_folder() as scratch:
            objective = Objective(
                self._goal,
                SPACES[settings.space](self._goal, losses),
                self._task,
                self._scorer(scratch).measures,
                len(self._search_samples.samples),
                settings.pruning,
            )
            worker = Worker(self.store, objective, losses.mean(axis=0), settings.sampler, seed)
            try:
                worker.run(settings.trials)
            finally:
                self._write_trials()

    def variants(self) -> dict[str, Variant]:
        """The winner by the recipe's full method, then three plans built alike from candidates."""
        goal, space, trials = self._goal, self._space, read_trials(self.store.study)
        losses = self._sensitivity.losses.mean(axis=0)

        @cache
        def plain(choices: Choices) -> Variant:
            built = self._builder.from_candidates(space.plan(choices))
            return replace(built, columns={"built": "from cached candidates"})

        @cache
        def full(choices: Choices) -> Variant:
            if self._builder.is_single_pass:
                return plain(choices)
            built = self._builder.by_own_method(space.plan(choices))
            return replace(built, columns={"built": "by the full method"})

        confirmed: dict[str, object] = {}
        if goal.limit:
            confirm = self._confirmer(goal.limit, full)
            choices, found = smallest_confirmed(goal, goal.limit, losses, trials, confirm)
            confirmed = {"confirmed": found.judged}
        else:
            best = winner(goal, trials, self._settings.point)
            choices = space.named(best.plan or ())
            self._announce(best)
        warn_of_surprises(space.plan(choices), self._experiment.recipe.target.compute)
        self._write_study(trials, choices)
        chosen, size = full(choices), goal.high if goal.is_budget else space.total_bytes(choices)
        columns = {**chosen.columns, "goal": goal.describe(), **confirmed}
        variants = {
            "quantized": replace(chosen, columns=columns),
            "winner": plain(choices),
            "allocation": plain(space.allocation(losses, size)),
        }
        uniform = nearest_uniform(goal, trials, size)
        return variants if uniform is None else variants | {"uniform": plain(uniform)}

    def _prepare(self) -> Sensitivity:
        experiment, candidates = self._experiment, self._builder.candidates
        assert experiment.calibration
        data, seed = experiment.calibration, experiment.recipe.seed
        estimator = Estimator(self._space, candidates, self._task, self._reference, data, seed)
        # Whoever comes second waits, and then finds all of it in the cache.
        with cache_lock(candidates.key):
            candidates.build(self._space.candidates())
            table = estimator.table(self._settings.probes)
        rows = search_tables.sensitivity_rows(self._space, table)
        tables.write_csv(self._out / filenames.SENSITIVITY, rows)
        return table

    def _scorer(self, scratch: Path) -> PlanScorer | PackageScorer:
        experiment, candidates = self._experiment, self._builder.candidates
        task, samples, package = (
            self._task,
            self._search_samples.samples,
            experiment.prepared.package,
        )
        if self._goal.limit and self._goal.limit.needs_transcripts:
            place = folder.model_path(scratch / "trial", package)
            return PackageScorer(
                task, self._reference, experiment.runner, samples, candidates, place
            )
        scorer = WeightScorer(experiment.runner(package), self._reference, task, samples, scratch)
        return PlanScorer(scorer, candidates, [*self._space.sites, *experiment.prepared.fixed])

    def _confirmer(
        self, limit: Limit, build: Callable[[Choices], Variant]
    ) -> Callable[[Choices], Confirmation]:
        """Writes a plan, and scores that package on the search's samples."""
        experiment, task = self._experiment, self._task

        def confirm(choices: Choices) -> Confirmation:
            with scratch_folder() as scratch:
                place = folder.model_path(scratch / "confirm", experiment.prepared.package)
                runners = {"": experiment.runner(build(choices).write(place))}
                metrics = score(task, runners, self._reference, self._search_samples)[""]
                release_constants(self._reference)
            judged, bits = limit.judged(metrics), self._space.bits(self._space.total_bytes(choices))
            progress.say(f"Written at {bits:.3f} bits per weight: {limit.metric} {judged:.4g}")
            return Confirmation(judged, float(metrics["kl"] or 0))

        return confirm

    def _announce(self, best: TrialRecord) -> None:
        if self._goal.is_front:
            progress.say(f"Writing point {best.number} of the front; `search.point` picks another.")
        elif best.origin.startswith("uniform") and len(self._space.schemes) > 1:
            warn(f"no trial beat the plan {best.origin}, so that is the one written.")

    def _write_trials(self) -> None:
        limit = self._goal.limit.metric if self._goal.limit else None
        trials = read_trials(self.store.study)
        if rows := search_tables.trial_rows(self._space, trials, self._task.objective, limit):
            tables.write_csv(self._out / filenames.TRIALS, rows)

    def _write_study(self, trials: Sequence[TrialRecord], written: Choices) -> None:
        self._write_trials()
        if not self._goal.is_budget:
            rows = search_tables.pareto_rows(self._space, trials, self._task.objective, written)
            tables.write_csv(self._out / filenames.PARETO, rows)
        file, address = self._out / filenames.STUDY, self._settings.storage
        if address and Path(address.url.database or "").resolve() != file.resolve():
            self.store.copy_to(file)
