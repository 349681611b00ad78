"""A sweep's folder: who may write to it, and which of its cells are finished."""

import fcntl
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from quantlab.mil.provenance import check_version
from quantlab.runs import folder
from quantlab.runs.recipe.first_defaults import FIRST_HEADERS
from quantlab.runs.recipe.sweeps import Sweep
from quantlab.runs.record import is_output
from quantlab.runs.reports.reading import read_results
from quantlab.runs.reports.tables import Row
from quantlab.runs.sweep.names import folder_names
from quantlab.support import filenames
from quantlab.support.cache import file_digest, fingerprint
from quantlab.support.errors import InputError
from quantlab.support.files import staged
from quantlab.support.scratch import try_lock

_PRODUCTS = (filenames.RESULTS, filenames.RECIPE, filenames.REPORT)
_HEADER = "# Written by quantlab, in format 2. Running this file repeats the sweep.\n"
_VERSION = 1

_RECORD = ".sweep.json"
"""Marks a folder as a sweep's, and holds the values of each cell that it ever had."""

_FINISHED = ".finished.json"
"""Lies in a cell's folder once its run has ended well, and says what was run."""


def is_sweep(out: Path) -> bool:
    return (out / _RECORD).is_file()


def cell_names(out: Path, sweep: Sweep) -> list[str]:
    return folder_names([cell.values for cell in sweep.cells], _read(out).get("cells", {}))


def check_folder(out: Path, sweep: Sweep, force: bool) -> None:
    """Refuse a folder in which the sweep would replace an input, or a file that no sweep made."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; choose a folder for the sweep.")
    if (out / filenames.RECORD).exists():
        raise InputError(f"{out} holds a single run; choose another folder for the sweep.")
    recipes = [cell.file.recipe for cell in sweep.cells]
    written = [out / name for name in (*_PRODUCTS, *cell_names(out, sweep))]
    folder.check_inputs_outside(recipes, written)
    # A cell's check also refuses a sweep's folder that lies in a package.
    folder.check_folder(written[-1], recipes[-1], sweep.source, force=True, outputs=())
    others = [name for name in _PRODUCTS if not (is_sweep(out) and is_output(out / name))]
    folder.check_unused(out, others, sweep.source, force, "sweep")


@contextmanager
def claimed(out: Path, sweep: Sweep, studies: object) -> Iterator[list[str]]:
    """Hold the folder, and yield the cells' names. Workers with equal `studies` share it."""
    crew = studies and fingerprint(studies)
    with folder.lock_file(out) as presence:
        with taking_turns(out):
            record = _read(out)
            if not try_lock(presence) and (not crew or record.get("crew") != crew):
                raise InputError(
                    f"another sweep is writing to {out}; wait, or choose another folder."
                )
            fcntl.flock(presence, fcntl.LOCK_SH)
            names = cell_names(out, sweep)
            cells = {name: cell.values for name, cell in zip(names, sweep.cells, strict=True)}
            _write(out / _RECORD, {"crew": crew, "cells": record.get("cells", {}) | cells})
            folder.keep_samples(out, [cell.file.recipe for cell in sweep.cells])
            with staged(out / filenames.RECIPE) as draft:
                header = (
                    f"{FIRST_HEADERS[1]}\n" if sweep.cells[0].file.has_first_defaults else _HEADER
                )
                draft.write_text(header + sweep.dump(), encoding="utf-8")
        yield names


def taking_turns(out: Path) -> FileLock:
    """Held briefly, while a worker reads and rewrites the files at the top of the folder."""
    return FileLock(out / ".turn")


def mark_finished(cell: Path, identity: str, packages: Sequence[str]) -> None:
    _write(cell / _FINISHED, _state(cell, identity) | {"packages": list(packages)})


def finished_rows(cell: Path, identity: str) -> list[Row]:
    """A cell's results, or none if it must be run.

    The files' digests tell if another run has written to the cell's folder since it was marked.
    """
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        mark = json.loads((cell / _FINISHED).read_text())
        is_whole = all((cell / name).exists() for name in mark["packages"])
        now = _state(cell, identity)
        mark.setdefault("results", now["results"])  # The first release did not record it.
        if is_whole and now.items() <= mark.items():
            return read_results(cell / filenames.RESULTS)
    return []


def _state(cell: Path, identity: str) -> dict[str, str]:
    recipe, results = (file_digest(cell / name) for name in (filenames.RECIPE, filenames.RESULTS))
    return {"identity": identity, "recipe": recipe, "results": results}


def _read(out: Path) -> dict[str, Any]:
    if not is_sweep(out):
        return {}
    try:
        record = json.loads((out / _RECORD).read_text())
        version, names = record["version"], record["cells"].keys()
        if version == _VERSION and any(Path(n).name != n or "=" not in n for n in names):
            raise ValueError("a cell's name leads out of the folder")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{out / _RECORD} is damaged; delete it, and run again with --force, which keeps the "
            "finished cells."
        ) from error
    check_version(version, _VERSION, f"the sweep in {out}")
    return record


def _write(path: Path, content: Mapping[str, Any]) -> None:
    with staged(path) as draft:
        draft.write_text(json.dumps({"version": _VERSION, **content}, indent=1))
