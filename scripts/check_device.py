"""Write small packages, run each in Core ML on every compute unit, and print one table of how well
Core ML agrees with quantlab's executor and of where it ran. Off a Mac, only write them."""

import argparse
import os
import platform
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import numpy as np

from quantlab.cli.terminal import faults_explained, only_own_messages
from quantlab.mil.package import Package
from quantlab.runs.verify.cases import Call, Case, small_inputs, small_outputs
from quantlab.runs.verify.check import USABLE
from quantlab.runs.verify.child import Child, CrashError, HangError, child_process
from quantlab.runs.verify.recording import make_cases
from quantlab.runs.verify.units import machine, measure, why_skipped
from quantlab.runtime.compute_plan import UNITS, placement
from quantlab.runtime.coreml import why_no_coreml
from quantlab.runtime.model import Model
from quantlab.support import progress
from quantlab.support.errors import InputError
from quantlab.support.files import scratch_folder
from quantlab.support.quiet import silenced

OUT = Path("runs/check-device")

MOST_HANGS = 3
"""After so many in a row, the rest of a unit's packages are not run."""

LEGEND = """
Each cell gives the SQNR of the worst output against quantlab's executor, then where Core ML's
compute plan puts the cost. FAILED marks an error, or less than {:g} dB or {:.0%} of equal labels.
"""


@dataclass(frozen=True)
class Cell:
    """`note` is printed once, under the table."""

    text: str
    note: str = ""
    has_failed: bool = False
    has_run: bool = True


@dataclass
class Row:
    name: str
    package: Package
    case: Case
    cells: dict[str, Cell] = field(default_factory=dict)


def write_packages(only: Sequence[str]) -> list[Row]:
    """A row for each package. Conversions go in a cache of their own, which is then removed."""
    rows = []
    with scratch_folder() as cache, mock.patch.dict(os.environ, QUANTLAB_CACHE=str(cache)):
        with silenced():
            from device_packages import subjects  # Child processes have no use for its imports.

        chosen = [s for s in subjects() if not only or any(word in s.name for word in only)]
        if not chosen:
            raise InputError(f"no package has {' or '.join(map(repr, only))} in its name.")
        for subject in progress.track(chosen, "Writing packages"):
            with silenced():
                written = Context().run(subject.write, OUT)  # A new context shows no progress.
            for name, part in written.parts.items():
                title = ", ".join(filter(None, (subject.name, name)))
                rows.append(Row(title, part, case_of(part, subject.shapes)))
    return rows


def case_of(package: Package, shapes: Sequence[tuple[int, ...]]) -> Case:
    """The calls that `verify` would make or, with `shapes`, one for each of the only input."""
    (case,) = make_cases(package, {}, "cpu", 0)
    if not case.calls:
        raise InputError(f"{package.path} cannot be checked, as {case.reason}.")
    model, generator, calls = Model(package, device="cpu"), np.random.default_rng(0), []
    for shape in shapes:
        (name,) = model.inputs
        inputs = small_inputs({name: generator.standard_normal(shape).astype(np.float16)})
        outputs = model.predict({name: inputs[name].array()})
        calls.append(Call(inputs, small_outputs(outputs, generator)))
    return Case(case.package, case.function, case.origin, calls or case.calls)


def run_unit(rows: Sequence[Row], unit: str, timeout: float) -> None:
    with child_process(timeout) as child, progress.stage(f"Running on {unit}", len(rows)) as step:
        skipped, hangs = why_skipped(child, unit), 0
        for row in rows:
            if reason := skipped or why_no_coreml(row.package.os):
                row.cells[unit] = Cell("not run", reason, has_run=False)
            else:
                row.cells[unit] = cell = run_one(child, row, unit)
                hangs = hangs + 1 if cell.text == "hung" else 0
                if hangs == MOST_HANGS:
                    skipped = f"Core ML hung {hangs} times in a row"
            step()


def run_one(child: Child, row: Row, unit: str) -> Cell:
    try:
        result = measure(child, row.package, row.case, unit)
    except InputError as error:
        return Cell("refused", str(error).partition("; try another")[0], has_failed=True)
    except CrashError as error:
        fault = "hung" if isinstance(error, HangError) else "crashed"
        return Cell(fault, f"the process {error}", has_failed=True)
    agreement = result.agreement
    figures = [] if agreement.sqnr_db is None else [f"{agreement.sqnr_db:.0f} dB"]
    figures += [] if agreement.share is None else [f"{agreement.share:.0%} equal"]
    figures.append(placement(result.shares).replace("Neural Engine", "ANE") or "no plan")
    return Cell(", ".join(figures), result.why_no_plan, not agreement.reaches(*USABLE))


def table(rows: Sequence[Row], units: Sequence[str]) -> Iterator[str]:
    """Lines of Markdown."""
    notes: dict[str, int] = {}

    def shown(cells: Mapping[str, Cell], unit: str) -> str:
        cell = cells.get(unit, Cell("not run"))
        mark = f" [{notes.setdefault(cell.note, len(notes) + 1)}]" if cell.note else ""
        return "FAILED: " * cell.has_failed + cell.text + mark

    lines = [["package", *units], *([r.name, *(shown(r.cells, u) for u in units)] for r in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    libraries = (f"{name} {version(name)}" for name in ("quantlab", "coremltools", "torch"))
    yield f"{machine()}; Python {platform.python_version()}, {', '.join(libraries)}\n"
    for line in lines:
        yield f"| {' | '.join(map(str.ljust, line, widths))} |"
    yield LEGEND.format(*USABLE)
    # The table is meant to be pasted in public.
    yield from (f"{n}. {note.replace(str(Path.home()), '~')}" for note, n in notes.items())
    yield from [""] * bool(notes)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", default=[], metavar="TEXT", help="packages with this in their name")
    add("--units", nargs="+", choices=UNITS, default=list(UNITS), help="the compute units to try")
    add("--timeout", type=int, default=120, metavar="SECONDS", help="for one package on one unit")
    options = parser.parse_args(arguments)
    if not 1 <= options.timeout <= 86_400:
        parser.error("--timeout must be from 1 to 86400")
    units = list(dict.fromkeys(options.units))
    with only_own_messages():
        rows = write_packages(options.only)
    wrote = f"Wrote {len(rows)} package(s) to {OUT}"
    if reason := why_no_coreml():
        print(f"{wrote}, and ran none: {reason}.")
        return 0
    try:
        with only_own_messages():
            for unit in units:
                run_unit(rows, unit, options.timeout)
    finally:  # An interrupted check still shows what it has.
        print(*table(rows, units), sep="\n")
    runs = [cell for row in rows for cell in row.cells.values() if cell.has_run]
    failed = sum(cell.has_failed for cell in runs)
    print(f"{wrote}. Of {len(runs)} run(s) in Core ML, {failed} failed.")
    return int(failed > 0)


if __name__ == "__main__":
    with faults_explained():
        sys.exit(main())
