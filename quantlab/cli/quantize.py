"""`quantlab quantize`."""

from typing import Annotated, Any

import typer

from quantlab.cli.options import (
    Force,
    MemoryOption,
    ModelArgument,
    OsOption,
    PackageOut,
    PipelineOption,
    TrustOption,
    any_case,
    not_empty,
)
from quantlab.support.amounts import size_text
from quantlab.support.filenames import RECIPE, REPORT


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
    pipeline: PipelineOption = None,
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
    experimental: Annotated[
        bool,
        typer.Option("--experimental", help="Use better formats that no device has confirmed."),
    ] = False,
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
    from quantlab.runs.quantizing import quantize
    from quantlab.runs.reports.summary import print_summary

    made = quantize(
        model,
        out,
        bits=bits,
        size=size,
        scheme=scheme,
        compute=compute,
        data=data,
        pipeline=pipeline,
        tokenizer=tokenizer,
        layout=layout,
        effort=effort,
        experimental=experimental or None,
        memory=memory,
        os=os,
        repair=repair,
        protect=protect,
        unsigned_codes=unsigned_codes,
        force=force,
        trust_remote_code=trust_remote_code,
    )
    if (repairs := made.repairs) is not None:
        from quantlab.mil.repair import summary

        sentences = (each.sentence for each in repairs)
        print(summary(repairs) + (":" if repairs else "."), *sentences, sep="\n  ")
    print_summary(made.rows, made.samples)
    if made.folder is None:
        print(f"Wrote {made.out} for iOS {made.package.os}")
        return
    print(f"Wrote {made.out}, of {size_text(made.size)}, for iOS {made.package.os}")
    print(f"The report is {made.folder / REPORT}")
    print(f"The recipe is {made.folder / RECIPE}; edit a copy, and give that to `quantlab run`")
