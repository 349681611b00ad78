"""`quantlab quantize`."""

from typing import Annotated

import typer

from quantlab.cli.options import Force, ModelArgument, OsOption, PackageOut, TrustOption
from quantlab.cli.output import open_for_writing
from quantlab.support.trust import trusting


def quantize_command(
    model: ModelArgument,
    scheme: Annotated[str, typer.Option(help="The storage format, such as int8 or int4-b32.")],
    out: PackageOut,
    os: OsOption = None,
    force: Force = False,
    trust_remote_code: TrustOption = False,
) -> None:
    """Quantize every weight by rounding, without calibration data."""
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
    prepared = prepare(source, [parsed], [], target)
    plan = prepared.uniform(parsed)
    warn_of_surprises(plan, None)
    metadata = quantize_metadata(source, model, parsed.name, prepared.package.os)
    written = write_plan(prepared.package, plan, out, metadata=metadata)
    packages = {"float": source, "quantized": written}
    count = prepared.survey.weight_count
    print_summary([{"variant": name} | size_columns(p, count) for name, p in packages.items()])
    print(f"Wrote {out} for iOS {prepared.package.os}")
