"""`quantlab quantize`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quantlab.cli.options import (
    Force,
    MemoryOption,
    ModelArgument,
    OsOption,
    PackageOut,
    TrustOption,
    any_case,
    not_empty,
)
from quantlab.cli.output import open_for_writing, runtime_files
from quantlab.support.amounts import size_text
from quantlab.support.errors import InputError, unknown, warn
from quantlab.support.filenames import RECIPE, REPORT
from quantlab.support.files import user_path
from quantlab.support.memory import limited_to
from quantlab.support.trust import trusting

if TYPE_CHECKING:
    from quantlab.mil.package import Package
    from quantlab.runs.oneshot import Request


def _text(help: str, metavar: str | None = None, callback: Any = not_empty) -> Any:
    return typer.Option(help=help, metavar=metavar, callback=callback)


def quantize_command(
    model: ModelArgument,
    out: PackageOut,
    bits: Annotated[
        float | None, typer.Option(help="The most bits per weight, such as 4.5.")
    ] = None,
    size: Annotated[str | None, _text("The package's largest size, such as 900MB.")] = None,
    scheme: Annotated[
        str | None, typer.Option(help="Round every weight to a format, such as int8 or int4-b32.")
    ] = None,
    compute: Annotated[
        str | None,
        _text("Use formats that suit ane, gpu or cpu; gpu by default.", callback=any_case),
    ] = None,
    data: Annotated[
        str | None, _text("Samples to calibrate on. A language model writes its own by default.")
    ] = None,
    tokenizer: Annotated[
        str | None, _text("A hub id or a folder, for a package that was converted elsewhere.", "ID")
    ] = None,
    layout: Annotated[
        str | None,
        _text("How a Hugging Face model is converted; see `convert`.", callback=any_case),
    ] = None,
    effort: Annotated[
        str | None, _text("quick, standard (the default) or thorough.", callback=any_case)
    ] = None,
    memory: MemoryOption = None,
    os: OsOption = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Rewrite the norms and masks that overflow fp16.")
    ] = False,
    protect: Annotated[
        bool,
        typer.Option(help="Leave fixed tables, routers and weights that would grow as they are."),
    ] = True,
    unsigned_codes: Annotated[
        bool, typer.Option("--unsigned-codes", help="Before iOS 18, store int8 as unsigned codes.")
    ] = False,
    force: Force = False,
    trust_remote_code: TrustOption = False,
) -> None:
    """Write the best package of a size, or round every weight to one scheme.

    With --bits or --size, quantlab builds a recipe and runs it in a folder beside the output, which
    keeps that recipe and the report. With --scheme it rounds, and reads no data.
    """
    from quantlab.models.convert import is_hugging_face
    from quantlab.runtime.names import COMPUTE_UNITS

    if [bits, size, scheme].count(None) != 2:
        raise InputError("give one of --bits, --size and --scheme, as in --bits 4.5.")
    if compute not in (None, *COMPUTE_UNITS):
        raise unknown("compute unit", compute, COMPUTE_UNITS)
    if layout is not None and not is_hugging_face(model):
        raise InputError(f"{model} is not a Hugging Face model, so --layout cannot apply.")
    shared: dict[str, Any] = {"compute": compute, "layout": layout, "os": os, "repair": repair}
    shared |= {"protect": protect, "unsigned_codes": unsigned_codes}
    for_a_run: dict[str, Any] = {"data": data, "tokenizer": tokenizer, "effort": effort}
    given = {name: value for name, value in for_a_run.items() if value is not None}
    with trusting(trust_remote_code), limited_to(memory):
        if scheme is None:
            from quantlab.runs.oneshot import Request

            given |= {"memory": memory, "trust_remote_code": trust_remote_code}
            _to_a_size(Request(model, bits, size, **shared, **given), out, force)
        elif given:
            raise InputError(f"--{min(given)} applies only with --bits or --size; remove it.")
        else:
            _round(model, scheme, out, force, **shared)


def _to_a_size(request: "Request", out: Path, force: bool) -> None:
    from quantlab.mil.parts import read_model
    from quantlab.mil.write import write_package
    from quantlab.runs import oneshot
    from quantlab.runs.model import conversion_options
    from quantlab.runs.reports.summary import print_summary

    options, folder = (
        conversion_options(oneshot.outline(request).recipe),
        oneshot.run_folder(user_path(out)),
    )
    source, out = open_for_writing(request.model, out, force, **options)
    with runtime_files(source, out) as metadata:
        result = oneshot.run_request(request, folder, force)
        written = write_package(read_model(result.package), out, metadata=metadata)
    files = (file for part in written.parts.values() for file in part.path.rglob("*"))
    size = sum(file.stat().st_size for file in files if file.is_file())
    if request.size and size > oneshot.parse_size(request.size):
        warn(f"the weights fit in {request.size}, but with its program the package does not.")
    rows = [row for row in result.rows.values() if row["variant"] in ("float", "quantized")]
    print_summary(rows, result.samples)
    print(f"Wrote {out}, of {size_text(size)}, for iOS {written.os}")
    print(f"The report is {folder / REPORT}")
    print(f"The recipe is {folder / RECIPE}; edit a copy, and give that to `quantlab run`")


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
) -> None:
    from concurrent.futures import ThreadPoolExecutor

    from quantlab.mil.provenance import quantize_metadata
    from quantlab.mil.versions import parse_os
    from quantlab.runs.reports.summary import print_summary
    from quantlab.runs.reports.tables import size_columns
    from quantlab.weights.plan import warn_of_surprises
    from quantlab.weights.prepare import prepare
    from quantlab.weights.schemes import parse_scheme
    from quantlab.weights.write import write_plan

    parsed, target = parse_scheme(scheme), None if os is None else parse_os(os)
    source, out = open_for_writing(model, out, force, os=target, layout=layout)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: source.digest)  # For the provenance. Hashing can use another core.
        prepared = prepare(_repaired(source) if repair else source, [parsed], [], target, protect)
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
    packages = {"float": source, "quantized": written}
    count = prepared.survey.weight_count
    print_summary([{"variant": name} | size_columns(p, count) for name, p in packages.items()])
    print(f"Wrote {out} for iOS {prepared.package.os}")


def _repaired(source: "Package") -> "Package":
    from quantlab.mil.repair import repair, summary
    from quantlab.runs.repair_check import check_repair

    repaired, repairs = repair(source)
    check_repair(source, repaired)
    print(summary(repairs) + (":" if repairs else "."), *(r.sentence for r in repairs), sep="\n  ")
    return repaired
