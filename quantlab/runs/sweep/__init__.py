"""Run any recipe: a plain one, or a sweep, whose cells are runs in folders of their own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantlab.mil.parts import file_names
from quantlab.runs.experiment import checked_experiment
from quantlab.runs.pipeline import Result, run_recipe
from quantlab.runs.recipe import RecipeFile
from quantlab.runs.recipe.first_defaults import FIRST_HEADERS, with_first_defaults
from quantlab.runs.recipe.sweeps import Sweep
from quantlab.runs.record import read_record
from quantlab.runs.reports import tables
from quantlab.runs.reports.report import write_report
from quantlab.runs.sweep import records
from quantlab.runs.sweep.cells import failed_cells, identity_of, runs_own_code, with_own_study
from quantlab.runs.sweep.names import columns
from quantlab.runtime.coreml import require_coreml
from quantlab.support import cache, filenames, progress
from quantlab.support.errors import InputError, recorded_warnings, warn
from quantlab.support.files import is_same, user_path


@dataclass
class _Job:
    """A cell's run. `identity` is a digest of all that decides its results. `returned` keeps the
    results of running it, because another worker may have written them to another folder."""

    out: Path
    file: RecipeFile
    values: Mapping[str, Any]
    identity: str = ""
    packages: Sequence[str] = ()
    is_due: bool = False
    error: str | None = None
    returned: Sequence[Mapping[str, Any]] = ()

    def rows(self) -> list[tables.Row]:
        """Its part of the sweep's table, which is empty while it is still to be run."""
        first = {"run": self.out.name} | columns(self.values) | {"variant": "failed"}
        if self.error:
            return [first | {"error": self.error}]
        own = [] if self.is_due else records.finished_rows(self.out, self.identity)
        return [{**first, **row, **columns(self.values)} for row in own or self.returned]


def run_sweep(sweep: Sweep, out: str | Path | None, force: bool) -> Result:
    """Run into the folder `out`, by default `runs/<the recipe's name>`."""
    sweep, out = placed(sweep, out, force)
    if not sweep.values:
        return run_recipe(sweep.cells[0].file, out, force)
    return _sweep(sweep, out, force)


def placed(sweep: Sweep, out: str | Path | None, force: bool) -> tuple[Sweep, Path]:
    """The checked folder, and the sweep with the defaults that a stored run was made with."""
    out = Path("runs", sweep.source.stem) if out is None else user_path(out)
    if sweep.values:
        records.check_folder(out, sweep, force)
    elif records.is_sweep(out):
        raise InputError(
            f"{out} holds a sweep, and this is a single run; choose another folder or, to run one "
            "of its cells, give a value as a list, as in --set 'seed=[0]'."
        )
    # `force` starts a single run again, but keeps a sweep's finished cells.
    folders = out.glob("*=*/") if sweep.values else [] if force else [out]
    is_stored = any(read_record(folder, force=True).has_first_defaults for folder in folders)
    if is_stored or sweep.cells[0].file.document.text.startswith(FIRST_HEADERS):
        cells = [replace(cell, file=with_first_defaults(cell.file)) for cell in sweep.cells]
        sweep = replace(sweep, cells=cells)
    return sweep, out


def _sweep(sweep: Sweep, out: Path, force: bool) -> Result:
    # With `force` a worker replaces cells, so it cannot share the folder.
    studies = None if force else _shared_studies(sweep)
    # One session, so that a small cache does not evict what the next cell needs.
    with (
        cache.session(),
        records.claimed(out, sweep, studies) as names,
        recorded_warnings() as issued,
    ):
        jobs = [
            _Job(out / name, with_own_study(cell.file, name), cell.values)
            for name, cell in zip(names, sweep.cells, strict=True)
        ]
        for job in progress.track(jobs, "Checking the sweep's cells"):
            _check(job, force)
        errors = {job.out.name: job.error for job in jobs if job.error}
        if len(errors) == len(jobs):
            raise failed_cells(errors, len(jobs))
        for name, error in errors.items():
            warn(f"the cell {name} is left out: {error}")
        _publish(out, jobs)
        for number, job in enumerate(jobs, 1):
            heading = f"Cell {number} of {len(jobs)}, {job.out.name}"
            if not job.rows():
                progress.say(heading)
                issued += _carry_out(job, force)
                _publish(out, jobs)
            elif not job.error:
                progress.say(f"{heading}: already finished")
        rows = _publish(out, jobs, with_report=True)
    if errors := {job.out.name: job.error for job in jobs if job.error}:
        rest = f" The others' results are in {out / filenames.RESULTS}."
        raise failed_cells(errors, len(jobs), rest)
    by_name = {f"{row['run']}/{tables.row_name(row)}": row for row in rows}
    return Result(out, out, by_name, tuple(dict.fromkeys(issued)))


def _shared_studies(sweep: Sweep) -> object:
    """What workers must agree on to share the folder; nothing, unless every cell has a storage."""
    searches = [cell.file.recipe.search for cell in sweep.cells]
    studies = [search.study for search in searches if search and search.storage]
    if len(studies) < len(searches):
        return None
    # The URL is left out, as each machine may reach the database by another name.
    return [columns(cell.values) for cell in sweep.cells], studies


def _check(job: _Job, force: bool) -> None:
    """The experiment is dropped again, as a sweep's models may not fit in memory together."""
    try:
        if job.file.recipe.backend == "coreml":
            require_coreml()
        with checked_experiment(job.file, job.out, force) as experiment:
            job.packages = file_names(experiment.model.source)
            job.identity, job.is_due = identity_of(experiment), runs_own_code(experiment)
    except InputError as error:
        job.error = str(error)


def _carry_out(job: _Job, force: bool) -> Sequence[str]:
    """Returns the run's warnings."""
    try:
        result = run_recipe(job.file, job.out, force)
    except InputError as error:
        job.error = str(error)
        warn(f"the cell {job.out.name} failed: {job.error}")
        return ()
    job.returned = list(result.rows.values())
    if is_same(result.folder, job.out):
        records.mark_finished(job.out, job.identity, job.packages)
    return result.warnings


def _publish(out: Path, jobs: Sequence[_Job], with_report: bool = False) -> list[tables.Row]:
    """Write the table from the cells' own, as other workers may have finished some of them."""
    with records.taking_turns(out):
        rows = [row for job in jobs for row in job.rows()]
        # The old report describes the old table.
        (out / filenames.REPORT).unlink(missing_ok=True)
        if rows:
            tables.write_results_csv(out / filenames.RESULTS, rows)
        else:
            (out / filenames.RESULTS).unlink(missing_ok=True)
        if with_report and not all(job.error for job in jobs):
            write_report(out)
    return rows
