"""Checking a run's packages: their files, their structure, the executor, and Core ML."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from quantlab.mil.package import Package
from quantlab.mil.parts import packages_in, read_model
from quantlab.mil.provenance import read_provenance
from quantlab.mil.read import read_package
from quantlab.mil.validate import validate
from quantlab.models.convert import is_package
from quantlab.runs import folder
from quantlab.runs.reports.reading import read_results
from quantlab.runs.reports.report import write_report
from quantlab.runs.reports.tables import Row, write_results_csv
from quantlab.runs.verify.cases import Case, Cases, file_digests, read_cases
from quantlab.runs.verify.child import CrashError, HangError, child_process
from quantlab.runs.verify.recording import make_cases, title
from quantlab.runs.verify.replay import replay, worst
from quantlab.runs.verify.units import Measurement, machine, measure, why_skipped
from quantlab.runtime.compute_plan import DEVICES, UNITS, placement
from quantlab.runtime.coreml import misplaced, why_no_coreml
from quantlab.runtime.model import Model
from quantlab.support import filenames, progress
from quantlab.support.errors import InputError, warn
from quantlab.weights.prepare import raised_to

_PREFIX = "coreml_"

_SAME_EXECUTOR = 40.0, 0.99
"""SQNR and share of equal integers. Another machine's sums differ far less, even where a program
rounds its activations."""

USABLE = 20.0, 0.9
"""Half precision alone does not bring the SQNR or the share of equal integers below these."""


@dataclass
class Findings:
    """Sentences for the user, and Core ML's `figures` as columns of the results."""

    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    figures: Row = field(default_factory=dict)


def verify(path: Path, timeout: float) -> Findings:
    """Check a run's folder, or packages alone. A damaged or changed one is an `InputError`.

    Core ML gets `timeout` seconds to load and run each function on each unit.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist; give a run's folder or a package.")
    found, results = Findings(), path / filenames.RESULTS
    with ExitStack() as stack:
        # Where nothing is to be written, the folder may be read-only.
        if results.is_file() and why_no_coreml() is None:
            stack.enter_context(folder.locked(path))
        rows = read_results(results) if results.is_file() else []
        stored = read_cases(path / filenames.CASES) if (path / filenames.CASES).is_file() else None
        packages = _open(path, stored, found)
        cases = _check_executor(packages, stored, found)
        if reason := why_no_coreml(max(package.os for package in packages.values())):
            found.unchecked.append(
                f"Whether Core ML loads the model, what it computes, and how fast: {reason}."
            )
            return found
        found.figures[f"{_PREFIX}machine"] = machine()
        for unit in UNITS:
            with progress.stage(f"Running in Core ML on {unit}"):
                _check_unit(packages, cases, unit, timeout, found)
            # The user may not wait for the next unit.
            if rows:
                write_results_csv(results, [_with_figures(row, found.figures) for row in rows])
        if rows:
            write_report(path)
    return found


def _with_figures(row: Row, figures: Row) -> Row:
    """Replace every column of an earlier check, which may have been made on another machine."""
    own = {column: value for column, value in row.items() if not column.startswith(_PREFIX)}
    return own | figures if row["variant"] == "quantized" else own


def _open(path: Path, stored: Cases | None, found: Findings) -> dict[str, Package]:
    if stored is not None:
        for name, digests in stored.digests.items():
            _check_unchanged(path / name, digests)
        packages = {name: read_package(path / name) for name in stored.digests}
        found.checked.append("Every file is as the run wrote it.")
    elif is_package(str(path)) or packages_in(path):
        packages = {part.path.name: part for part in read_model(path).parts.values()}
        found.unchecked.append(
            f"Whether the model was changed since it was written: there is no {filenames.CASES}."
        )
    else:
        raise InputError(f"{path} holds no package; give the folder of one finished run.")
    for name, package in packages.items():
        if read_provenance(package) is None:
            # Other tools leave out defaults that Core ML fills in.
            raised_to(package, package.os)
        else:
            validate(package)
        found.checked.append(f"{name} is a valid ML Program for iOS {package.os}.")
    return packages


def _check_unchanged(package: Path, digests: Mapping[str, str]) -> None:
    remedy = "copy it again, or repeat the run"
    if not package.is_dir():
        raise InputError(f"{package} is missing; {remedy}.")
    now = file_digests(package)
    for file, digest in digests.items():
        if now.get(file) != digest:
            fault = "differs" if file in now else "is missing"
            raise InputError(f"{package} is not what the run wrote: {file} {fault}; {remedy}.")


def _check_executor(
    packages: Mapping[str, Package], stored: Cases | None, found: Findings
) -> list[Case]:
    """All cases. Those that the run did not store are made now."""
    cases = [case for case in (stored.cases if stored else ()) if case.origin != "deferred"]
    ready = {(case.package, case.function) for case in cases}
    with progress.stage("Running the executor"):
        cases += [c for p in packages.values() for c in make_cases(p, {}, "cpu", 0, skipped=ready)]
        for case in cases:
            name, count = title(case, cases), len(case.calls)
            if not count:
                found.unchecked.append(f"What {name} computes, as {case.reason}.")
            elif (case.package, case.function) not in ready:
                found.checked.append(f"The executor runs {name} on synthetic inputs.")
            else:
                agreement = replay(Model(packages[case.package], case.function, device="cpu"), case)
                if not agreement.reaches(*_SAME_EXECUTOR):
                    raise InputError(
                        f"the executor no longer gives the stored outputs of {name} ({agreement}); "
                        "install the quantlab and torch that results.csv names, or repeat the run."
                    )
                found.checked.append(
                    f"The executor gives the stored outputs of {name} on {count} {case.origin} "
                    f"call(s): {agreement}."
                )
    return cases


def _check_unit(
    packages: Mapping[str, Package],
    cases: Sequence[Case],
    unit: str,
    timeout: float,
    found: Findings,
) -> None:
    measured: dict[str, Measurement] = {}
    cautions = []
    with child_process(timeout) as child:
        if reason := why_skipped(child, unit):
            found.unchecked.append(f"Core ML on {unit}: {reason}.")
            return
        for case in cases:
            package, name = packages[case.package], title(case, cases)
            try:
                result = measure(child, package, case, unit)
            except (InputError, CrashError) as error:
                found.failed.append(_failure(error, name, unit))
                found.figures[f"{_PREFIX}{unit}_error"] = found.failed[-1]
                return
            stem = Path(case.package).stem
            measured[stem if case.function == "main" else f"{stem}.{case.function}"] = result
            if not result.shares:
                cautions.append(f"Where {name} runs on '{unit}' is unknown: {result.why_no_plan}.")
                found.unchecked.append(cautions[-1])
            elif (device := _device(package, unit)) and (
                caution := misplaced(package, case.function, name, unit, device, result.shares)
            ):
                cautions.append(caution)
                warn(caution)
    figures = _figures(measured) | {"warning": " ".join(cautions) or None}
    found.figures |= {f"{_PREFIX}{unit}_{k}": v for k, v in figures.items() if v is not None}
    agreement = worst(m.agreement for m in measured.values() if m.agreement)
    ms = figures.get("ms")
    outcome = "it loads" if ms is None else f"{agreement} against the executor, {ms:.3g} ms"
    plans = [
        f"{f'{name} on ' * (len(measured) > 1)}{placement(m.shares)}"
        for name, m in measured.items()
        if m.shares
    ]
    line = f"Core ML on {unit}: {outcome}." + f" Planned: {'; '.join(plans)}." * bool(plans)
    (found.checked if agreement.reaches(*USABLE) else found.failed).append(line)


def _failure(error: Exception, name: str, unit: str) -> str:
    if isinstance(error, InputError):
        return str(error)
    remedy = "raise --timeout" if isinstance(error, HangError) else "a scheme that suits this one"
    return (
        f"Core ML cannot run {name} on the compute unit '{unit}' (its process {error}); try "
        f"another unit, or {remedy}."
    )


def _device(package: Package, unit: str) -> str | None:
    """The accelerator that should do the work. Under `all`, that is the recipe's target."""
    device: Any = unit
    if unit == "all":
        device = read_provenance(package)
        for key in ("recipe", "target", "compute"):
            device = device.get(key) if isinstance(device, dict) else None
    return device if device in ("gpu", "ane") else None


def _figures(measured: Mapping[str, Measurement]) -> Row:
    """The unit's columns over all functions, and each function's own if there are several."""
    agreement = worst(m.agreement for m in measured.values() if m.agreement)
    figures: Row = {"sqnr_db": agreement.sqnr_db, "agreement": agreement.share}
    times = {name: m.ms for name, m in measured.items() if m.ms is not None}
    if times:
        figures["ms"] = sum(times.values())
        figures |= {f"ms.{name}": time for name, time in times.items() if len(times) > 1}
    for device in DEVICES:
        shares = {name: m.shares[device] for name, m in measured.items() if m.shares}
        if len(shares) == len(measured):
            figures[f"share_{device}"] = fmean(shares.values())
        if len(measured) > 1:
            figures |= {f"share_{device}.{name}": share for name, share in shares.items()}
    return figures
