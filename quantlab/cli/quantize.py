"""`quantlab quantize`."""

from typing import TYPE_CHECKING, Annotated

import typer

from quantlab.cli.options import Force, ModelArgument, OsOption, PackageOut, TrustOption
from quantlab.cli.output import open_for_writing, runtime_files
from quantlab.support.trust import trusting

if TYPE_CHECKING:
    from quantlab.mil.package import Package


def quantize_command(
    model: ModelArgument,
    scheme: Annotated[str, typer.Option(help="The storage format, such as int8 or int4-b32.")],
    out: PackageOut,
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
    """Quantize every weight by rounding, without calibration data."""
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
    with trusting(trust_remote_code):
        source, out = open_for_writing(model, out, force, os=target)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: source.digest)  # For the provenance. Hashing can use another core.
        prepared = prepare(_repaired(source) if repair else source, [parsed], [], target, protect)
    plan = prepared.uniform(parsed)
    warn_of_surprises(plan, None)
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
