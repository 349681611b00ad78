"""A run's record, `.run.json`: what the run makes, and which files in its folder are its own."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from quantlab.mil.provenance import KEY, check_version
from quantlab.runs.reports.page import is_page
from quantlab.runs.reports.reading import TABLES
from quantlab.support import filenames
from quantlab.support.cache import file_digest
from quantlab.support.csv_file import CsvFile
from quantlab.support.errors import InputError
from quantlab.support.files import staged
from quantlab.support.text_file import read_text_file

REMEDY = "choose another folder, or replace it with --force."

_VERSION = 2
_OF_FAILED_CELLS = {"run", "variant", "error"}


@dataclass(frozen=True)
class RunRecord:
    """`made` holds the settings and digests that decide the package, and `files` the names of the
    outputs. `has_first_defaults` is true if the run took the defaults of format 1.

    `copies` has the digests of the files that came with the model, such as its tokenizer's, which
    nothing else tells from a user's own.
    """

    made: Mapping[str, Any] = field(default_factory=dict)
    files: Sequence[str] = ()
    has_first_defaults: bool = False
    copies: Mapping[str, str] = field(default_factory=dict)

    def write(self, out: Path) -> None:
        with staged(out / filenames.RECORD) as draft:
            draft.write_text(json.dumps({"version": _VERSION, **asdict(self)}, indent=1))

    def as_found(self, out: Path) -> "RunRecord":
        """Without the files that are gone, or that a user's own file has replaced."""
        return replace(self, files=[name for name in self.files if self._is_own(out / name)])

    def _is_own(self, path: Path) -> bool:
        if path.name in (*filenames.TOKENIZER, *self.copies):
            return path.is_file() and file_digest(path) == self.copies.get(path.name)
        return is_output(path)


def read_record(out: Path, force: bool = False) -> RunRecord:
    """An empty record if there is none or, with `force`, if it cannot be read."""
    path = out / filenames.RECORD
    try:
        return _parsed(json.loads(path.read_text()), out) if path.exists() else RunRecord()
    except (OSError, ValueError, KeyError, TypeError) as error:
        if force:
            return RunRecord()
        if isinstance(error, InputError):
            raise
        raise InputError(f"the record of the run in {out} is damaged; {REMEDY}") from error


def is_output(path: Path) -> bool:
    """Whether a file is there, and looks as quantlab writes one of its name. A table may have
    been saved again by a spreadsheet, so it is known by its header."""
    with suppress(OSError, InputError):
        if path.name in TABLES:
            file, needed = CsvFile(path), set(TABLES[path.name])

            def is_header(cells: list[str]) -> bool:
                return any(own <= {*map(str.strip, cells)} for own in (needed, _OF_FAILED_CELLS))

            return not file.openings or bool(file.header(is_header))
        if path.name == filenames.RECIPE:
            return read_text_file(path).startswith(
                ("# Resolved by quantlab", "# Written by quantlab")
            )
        if path.suffix == ".mlpackage":
            # One that has lost its program is still the run's, and is made again.
            programs = (file.read_bytes() for file in path.glob("Data/*/*.mlmodel"))
            return path.is_dir() and all(KEY.encode() in program for program in programs)
        return is_page(path) if path.name == filenames.REPORT else path.exists()
    return False


def _parsed(stored: Mapping[str, Any], out: Path) -> RunRecord:
    check_version(stored["version"], _VERSION, f"the run in {out}")
    made = dict(stored["made"])
    if stored["version"] == _VERSION:
        copies = {n: d for n, d in dict(stored.get("copies", {})).items() if n == Path(n).name}
        files = _plain_names(stored["files"], copies)
        return RunRecord(made, files, bool(stored["has_first_defaults"]), copies)
    # Format 1 listed only the packages. Its recipe tells which other files it wrote.
    recipe = read_text_file(out / filenames.RECIPE) if is_output(out / filenames.RECIPE) else ""
    is_written = dict.fromkeys(
        filenames.ABOUT_THE_SEARCH, any(k.startswith("search.") for k in made)
    )
    is_written |= {
        filenames.SAMPLES: not recipe or "\nevaluate:" in recipe,
        filenames.STEPS: bool(made.get("calibration data")),
        filenames.REPAIRS: False,
        filenames.GENERATIONS: False,
    }
    names = [filenames.RECIPE, *filenames.ABOUT_THE_PACKAGE, *filenames.ABOUT_THE_SEARCH]
    names = [name for name in names if is_written.get(name, True)] + stored["packages"]
    return RunRecord(made, _plain_names(names), True).as_found(out)


def _plain_names(names: Iterable[str], copies: Iterable[str] = ()) -> list[str]:
    """A record may come from anywhere, so it can name only what a run writes, in its folder."""
    known = (*filenames.OF_A_RUN, *filenames.TOKENIZER, *copies)
    return [n for n in names if n in known or n == f"{Path(n).stem}.mlpackage"]
