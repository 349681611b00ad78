"""Let one worker write a shared study's outputs, and tell the others where they are."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantlab.runs import folder
from quantlab.runs.experiment import Experiment
from quantlab.runs.outputs import RunOutputs
from quantlab.runs.reports.tables import row_name
from quantlab.runs.search import FinishedSearch
from quantlab.support import filenames, progress
from quantlab.support.cache import fingerprint


@contextmanager
def writer_turn(
    experiment: Experiment, search: FinishedSearch | None, force: bool
) -> Iterator[RunOutputs | None]:
    """Yields what another worker has written, or None if this one must write.

    Workers take turns, so if the first dies while it writes, the next one writes.
    """
    if search is None or not search.store.is_shared:
        yield None
        return
    with search.store.lock("write"):
        yield None if force else _written_elsewhere(experiment, search)


def announce(experiment: Experiment, search: FinishedSearch | None, outputs: RunOutputs) -> None:
    if search and search.store.is_shared:
        record = {
            "key": _key(experiment, search),
            "host": socket.gethostname(),
            "folder": str(outputs.folder.resolve()),
            "rows": list(outputs.rows.values()),
        }
        search.store.study.set_user_attr("written", record)


def _written_elsewhere(experiment: Experiment, search: FinishedSearch) -> RunOutputs | None:
    found = search.store.study.user_attrs.get("written")
    if not found or found["key"] != _key(experiment, search):
        return None
    place = Path(found["folder"])
    is_remote = found["host"] != socket.gethostname() and found != search.written_before
    if not is_remote and not (place / filenames.RESULTS).exists():
        return None
    progress.say(f"A worker on {found['host']} has written the package to {place}.")
    return RunOutputs(place, {row_name(row): row for row in found["rows"]})


def _key(experiment: Experiment, search: FinishedSearch) -> str:
    """Covers all that decides the package and its results, on any machine."""
    recipe, evaluation = experiment.recipe, experiment.sets.get("evaluation")
    named = experiment.data.evaluations if experiment.data else {}
    return fingerprint(
        sum(trial.counts for trial in search.trials),
        folder.what_is_made(recipe, experiment.digests),
        search.problem.config.point,
        [baseline.model_dump(exclude={"activations"}) for baseline in recipe.baselines],
        evaluation and evaluation.digest,
        recipe.backend,
        *((name, data.digest) for name, data in named.items() if name),
        *experiment.harness_digests,
        *(baseline.name for baseline in recipe.baselines if baseline.activations),
    )
