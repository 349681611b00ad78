"""Run a case in Core ML on one compute unit, in a child process, and find where it ran."""

import platform
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from quantlab.mil.package import Package
from quantlab.mil.read import read_package
from quantlab.runs.verify.cases import Case
from quantlab.runs.verify.child import Child, CrashError
from quantlab.runs.verify.replay import Agreement, latency_ms, replay
from quantlab.runtime.compute_plan import cost_shares, why_no_unit
from quantlab.runtime.coreml import CoreMLModel, loaded, macos_version
from quantlab.support.errors import InputError


@dataclass(frozen=True)
class Measurement:
    """A case with no calls is only loaded, and has no `agreement` or `ms`.

    `shares` is each device's share of the estimated cost. If it is empty, `why_no_plan` says why.
    """

    agreement: Agreement | None
    ms: float | None
    shares: Mapping[str, float]
    why_no_plan: str = ""


def measure(child: Child, package: Package, case: Case, unit: str) -> Measurement:
    """Raises `InputError` if Core ML refuses the package, and `CrashError` if it crashes or hangs.
    A plan that fails in any of these ways costs only the shares."""
    agreement, ms = child.call(_run, package.path, case, unit)
    try:
        shares = child.call(cost_shares, package.path, case.function, unit)
    except InputError as error:
        return Measurement(agreement, ms, {}, str(error))
    except CrashError as error:
        return Measurement(agreement, ms, {}, f"the process that read the compute plan {error}")
    return Measurement(agreement, ms, shares)


def why_skipped(child: Child, unit: str) -> str | None:
    """Why a unit is not to be tried. If Core ML cannot even say, trying will show the fault."""
    with suppress(CrashError):
        return child.call(why_no_unit, unit)
    return None


def machine() -> str:
    """Such as `macOS 15.1 arm64, Apple M2 Pro`."""
    chip = ""
    with suppress(OSError):
        command = "/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"
        chip = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return f"macOS {macos_version()} {platform.machine()}" + (f", {chip}" if chip else "")


def _run(path: Path, case: Case, unit: str) -> tuple[Agreement | None, float | None]:
    package = read_package(path)
    if not case.calls:
        loaded(package, case.function, unit)
        return None, None
    model = CoreMLModel(package, case.function, unit, reads_plan=False)
    return replay(model, case), latency_ms(model, case)
