"""`quantlab report`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from quantlab.cli.options import Force, not_empty
from quantlab.support.errors import InputError, warn
from quantlab.support.filenames import RECORD, REPORT, RESULTS
from quantlab.support.files import is_same, user_path

_STEM = "comparison"


def report_command(
    given: Annotated[
        list[str],
        typer.Argument(metavar="DIR", help="Run or sweep folders, or a folder that contains them."),
    ],
    out: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help=f"NAME.html, which also writes NAME.csv, or a folder for {_STEM}.html and .csv.",
            callback=not_empty,
        ),
    ] = None,
    force: Force = False,
) -> None:
    """Rebuild a run's report, or compare runs as HTML and CSV.

    Given one run, it rewrites that run's report.html. Given several, it writes comparison.html and
    comparison.csv in the working folder, and flags rows that differ in data or scoring settings.
    """
    from quantlab.runs.reports import comparison
    from quantlab.runs.reports.page import write_page
    from quantlab.runs.reports.reading import read_results
    from quantlab.runs.reports.report import report_page
    from quantlab.runs.reports.tables import write_results_csv

    found = {folder.resolve(): folder for name in given for folder in _runs_at(name)}
    folders = list(found.values())
    if len(folders) == 1 and out is None:
        _check_free(folders[0] / REPORT, force)
        write_page(folders[0] / REPORT, report_page(folders[0]))
        print(f"Wrote {folders[0] / REPORT}")
        return
    page, table = _outputs(out, folders, force)
    results = {}
    for label, folder in zip(comparison.labels(folders), folders, strict=True):
        if (folder / RESULTS).exists():
            results[label] = read_results(folder / RESULTS)
        else:
            warn(f"the run in {folder} has not finished, so it is left out.")
    if not results:
        raise InputError(f"no run has a {RESULTS} yet; finish one by running its recipe again.")
    rows = comparison.merged(results)
    keys = [key for own in results.values() for key in comparison.swept_keys(own)]
    html = (
        report_page(folders[0])
        if len(folders) == 1
        else comparison.comparison_page("Comparison of runs", rows, list(dict.fromkeys(keys)))
    )
    write_results_csv(table, rows)
    write_page(page, html)
    for sentence in comparison.mismatches(rows):
        warn(sentence[0].lower() + sentence[1:])
    print(f"Wrote {page} and {table}")


def _runs_at(name: str) -> Iterator[Path]:
    """The run that a path names, or else the runs in it."""
    from quantlab.runs.reports.reading import TABLES

    def is_run(folder: Path) -> bool:
        return any((folder / file).is_file() for file in (*TABLES, RECORD))

    path = user_path(not_empty(name) or name)
    if path.name == RESULTS and path.is_file():
        path = path.parent
    if not path.is_dir():
        fault = "is a file" if path.exists() else "does not exist"
        raise InputError(f"{path} {fault}; give the folder that `quantlab run` wrote.")
    runs = [path] if is_run(path) else sorted(filter(is_run, path.iterdir()))
    if not runs:
        raise InputError(f"{path} holds no {RESULTS}; give the folder that `quantlab run` wrote.")
    yield from runs


def _outputs(out: str | None, folders: Sequence[Path], force: bool) -> tuple[Path, Path]:
    from quantlab.runs.reports.reading import TABLES

    path = user_path(out or ".")
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix in (".html", ".htm"):
        page, table = path, path.with_suffix(".csv")
    elif suffix == ".csv":
        page, table = path.with_suffix(".html"), path
    elif path.is_file():
        raise InputError(f"{path} is a file; give --out a folder, or a name that ends in .html.")
    else:
        page, table = path / f"{_STEM}.html", path / f"{_STEM}.csv"
    inputs = [folder / name for folder in folders for name in TABLES]
    if len(folders) > 1:
        inputs += [folder / REPORT for folder in folders]
    for target in (page, table):
        if any(is_same(target, path) for path in inputs):
            raise InputError(f"{target} belongs to a run that is read; choose another --out.")
        _check_free(target, force)
    return page, table


def _check_free(path: Path, force: bool) -> None:
    """Only what this command wrote before is replaced unasked."""
    from quantlab.runs.reports.comparison import is_comparison
    from quantlab.runs.reports.page import is_page

    if path.is_dir():
        raise InputError(f"{path} is a folder; choose another place with --out.")
    if path.exists() and not (force or is_page(path) or is_comparison(path)):
        raise InputError(
            f"{path} exists and is not from quantlab; choose another place with --out, or "
            "replace it with --force."
        )
