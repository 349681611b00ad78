"""What `quantize` and `quantlab.quantize` do. Rounding to one scheme imports no torch."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantlab.mil.package import Package
from quantlab.mil.parts import read_model
from quantlab.mil.provenance import quantize_metadata
from quantlab.mil.versions import parse_os
from quantlab.mil.write import write_package
from quantlab.models.convert import is_hugging_face
from quantlab.runs.destination import open_for_writing, runtime_files
from quantlab.runs.reports.tables import size_columns
from quantlab.runtime.names import COMPUTE_UNITS
from quantlab.support.errors import InputError, unknown, warn
from quantlab.support.files import user_path
from quantlab.support.memory import limited_to
from quantlab.support.trust import trusting
from quantlab.weights.plan import warn_of_surprises
from quantlab.weights.prepare import prepare
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.write import write_plan

if TYPE_CHECKING:
    from quantlab.mil.repair import Repair
    from quantlab.runs.oneshot import Request


@dataclass(frozen=True)
class Quantized:
    """`rows` describe the float model and `package`, which lies at `out`. `folder` is that of the
    run, if there was one. Without a run, `repairs` are those that were asked for."""

    out: Path
    package: Package
    rows: Sequence[Mapping[str, Any]]
    samples: Sequence[Mapping[str, Any]] = ()
    folder: Path | None = None
    repairs: "Sequence[Repair] | None" = None

    @property
    def size(self) -> int:
        files = (file for part in self.package.parts.values() for file in part.path.rglob("*"))
        return sum(file.stat().st_size for file in files if file.is_file())


def quantize(
    model: str,
    out: Path,
    *,
    bits: float | None,
    size: str | None,
    scheme: str | None,
    compute: str | None,
    layout: str | None,
    os: str | None,
    repair: bool,
    protect: bool,
    unsigned_codes: bool,
    memory: str | None,
    force: bool,
    trust_remote_code: bool,
    **for_a_run: Any,
) -> Quantized:
    """`for_a_run` are the other fields of a `Request`, each None unless it was given."""
    if [bits, size, scheme].count(None) != 2:
        raise InputError("give one of --bits, --size and --scheme, as in --bits 4.5.")
    if compute not in (None, *COMPUTE_UNITS):
        raise unknown("compute unit", compute, COMPUTE_UNITS)
    if layout is not None and not is_hugging_face(model):
        raise InputError(f"{model} is not a Hugging Face model, so --layout cannot apply.")
    shared: dict[str, Any] = {"compute": compute, "layout": layout, "os": os, "repair": repair}
    shared |= {"protect": protect, "unsigned_codes": unsigned_codes}
    given = {name: value for name, value in for_a_run.items() if value is not None}
    with trusting(trust_remote_code), limited_to(memory):
        if scheme is None:
            from quantlab.runs.oneshot import Request

            given |= {"memory": memory, "trust_remote_code": trust_remote_code}
            return _to_a_size(Request(model, bits, size, **shared, **given), out, force)
        if given:
            raise InputError(f"--{min(given)} applies only with --bits or --size; remove it.")
        return _round(model, scheme, out, force, **shared)


def _to_a_size(request: "Request", out: Path, force: bool) -> Quantized:
    from quantlab.runs import oneshot
    from quantlab.runs.model import conversion_options

    options = conversion_options(oneshot.outline(request).recipe)
    folder = oneshot.run_folder(user_path(out))
    source, out = open_for_writing(request.model, out, force, **options)
    with runtime_files(source, out) as metadata:
        result = oneshot.run_request(request, folder, force)
        written = write_package(read_model(result.package), out, metadata=metadata)
    rows = [row for row in result.rows.values() if row["variant"] in ("float", "quantized")]
    made = Quantized(out, written, rows, result.samples, folder)
    if request.size and made.size > oneshot.parse_size(request.size):
        warn(f"the weights fit in {request.size}, but with its program the package does not.")
    return made


def _round(
    model: str,
    scheme: str,
    out: Path,
    force: bool,
    *,
    compute: str | None,
    layout: str | None,
    os: str | None,
    repair: bool,
    protect: bool,
    unsigned_codes: bool,
) -> Quantized:
    parsed, target = parse_scheme(scheme), None if os is None else parse_os(os)
    source, out = open_for_writing(model, out, force, os=target, layout=layout)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: source.digest)  # For the provenance. Hashing can use another core.
        repaired, repairs = _repaired(source) if repair else (source, None)
        prepared = prepare(repaired, [parsed], [], target, protect)
    plan = prepared.uniform(parsed)
    warn_of_surprises(plan, compute)
    options: dict[str, object] = {"scheme": parsed.name}
    options |= ({} if protect else {"protect": False}) | (
        {"unsigned_codes": True} if unsigned_codes else {}
    )
    metadata = quantize_metadata(source, model, prepared.package.os, repair, options)
    with runtime_files(source, out) as more:
        written = write_plan(
            prepared.package, plan, out, metadata=metadata | more, unsigned_codes=unsigned_codes
        )
    packages, count = {"float": source, "quantized": written}, prepared.survey.weight_count
    rows = [{"variant": name} | size_columns(p, count) for name, p in packages.items()]
    return Quantized(out, written, rows, repairs=repairs)


def _repaired(source: Package) -> "tuple[Package, Sequence[Repair]]":
    from quantlab.mil.repair import repair
    from quantlab.runs.repair_check import check_repair

    repaired, repairs = repair(source)
    check_repair(source, repaired)
    return repaired, repairs
