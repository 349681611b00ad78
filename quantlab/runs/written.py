"""What a run has written, and having one worker of a study write it for all."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantlab.runs import folder
from quantlab.runs.experiment import Experiment
from quantlab.runs.reports.tables import Row
from quantlab.runs.search import Search
from quantlab.runs.variants import Variant
from quantlab.search.study.trials import read_trials
from quantlab.support import filenames, progress
from quantlab.support.cache import fingerprint


@dataclass(frozen=True)
class RunOutputs:
    folder: Path
    rows: dict[str, Row]
    samples: Sequence[Row] = ()


def write_once(
    search: Search,
    experiment: Experiment,
    out: Path,
    write: Callable[[dict[str, Variant]], RunOutputs],
    force: bool,
) -> RunOutputs:
    """Workers come one at a time, so if the first dies while it writes, the next one does."""
    store = search.store
    if not store.is_shared:
        return write(search.variants())
    with store.lock("write"):
        key, found = _key(search, experiment), store.study.user_attrs.get("written")
        if found and found["key"] == key and not force:
            place = Path(found["folder"])
            is_elsewhere = found["host"] != socket.gethostname() and found != search.written_before
            if is_elsewhere or (place / filenames.RESULTS).exists():
                progress.say(f"A worker on {found['host']} has written the package to {place}.")
                return RunOutputs(place, {row["variant"]: row for row in found["rows"]})
        written = write(search.variants())
        record = {
            "key": key,
            "host": socket.gethostname(),
            "folder": str(out.resolve()),
            "rows": list(written.rows.values()),
        }
        store.study.set_user_attr("written", record)
        return written


def _key(search: Search, experiment: Experiment) -> str:
    """Stands for all that decides the package and its results, on any machine."""
    recipe, evaluation = experiment.recipe, experiment.evaluation
    return fingerprint(
        sum(trial.counts for trial in read_trials(search.store.study)),
        folder.what_is_made(recipe, experiment.digests),
        recipe.search and recipe.search.point,
        [baseline.model_dump() for baseline in recipe.baselines],
        evaluation and evaluation.digest,
        recipe.backend,
    )
