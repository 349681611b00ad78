"""`quantlab convert` and `quantlab rebuild`, which make a package from something else."""

import shlex
from typing import Annotated, Any

import typer

from quantlab.cli.options import (
    Force,
    MemoryOption,
    OsOption,
    PackageOut,
    TaskOption,
    TrustOption,
    any_case,
    not_empty,
)
from quantlab.runs.destination import checked_output, open_for_writing, runtime_files
from quantlab.support.errors import InputError, unknown
from quantlab.support.files import user_path
from quantlab.support.memory import limited_to
from quantlab.support.trust import trusting


def _source(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, callback=not_empty)


def convert_command(
    model: Annotated[str, _source("MODEL", "A hub id, a model folder, a .pt2 or a .mlmodelc.")],
    out: PackageOut,
    layout: Annotated[
        str | None,
        typer.Option(
            help="A language model's layout: prefill (a whole window per call; the default), step "
            "(one token per call, with the cache as inputs and outputs), stateful (one token per "
            "call, with the cache as iOS 18 state) or swift-transformers. For Whisper: whisperkit. "
            "The last two write the tokenizer's files too, and --out may be a folder.",
            callback=any_case,
        ),
    ] = None,
    length: Annotated[
        int | None,
        typer.Option(help="The input length; 512 tokens by default for a language model."),
    ] = None,
    task: TaskOption = None,
    os: OsOption = None,
    fused_attention: Annotated[
        bool,
        typer.Option("--fused-attention", help="Write attention as one op, which needs iOS 18."),
    ] = False,
    memory: MemoryOption = None,
    force: Force = False,
    trust_remote_code: TrustOption = False,
) -> None:
    """Convert a Hugging Face model or a .pt2 file to a float package, or unpack a .mlmodelc."""
    from quantlab.mil.provenance import without_folder
    from quantlab.mil.versions import parse_os
    from quantlab.mil.write import write_package
    from quantlab.models.convert import DEFAULT_OS, RUNTIMES, check_fusing, is_hugging_face
    from quantlab.tasks import TASKS
    from quantlab.weights.prepare import raised_to

    if task is not None and task not in TASKS:
        raise unknown("task", task, TASKS)
    if not is_hugging_face(model) and (layout is not None or length is not None):
        raise InputError(
            f"{model} is not a Hugging Face model, so --layout and --length cannot apply."
        )
    if fused_attention and not (is_hugging_face(model) or model.endswith(".pt2")):
        raise InputError(f"{model} is already converted, so --fused-attention cannot apply.")
    target = None if os is None else parse_os(os)
    check_fusing(fused_attention, target or DEFAULT_OS)
    options = {"layout": layout, "length": length, "fused_attention": fused_attention}
    with trusting(trust_remote_code), limited_to(memory):
        package, out = open_for_writing(model, out, force, os=target, task=task, **options)
        raised = raised_to(package, target or package.os)
        with runtime_files(package, out) as metadata:
            written = write_package(raised, out, metadata=without_folder(package) | metadata)
    print(f"Wrote {out} for iOS {written.os}")
    if layout in RUNTIMES:
        print(f"{layout} loads compiled models. On a Mac, run:")
        for part in written.parts.values():
            command = "xcrun", "coremlcompiler", "compile", str(part.path), str(part.path.parent)
            print(f"  {shlex.join(command)}")


def rebuild_command(
    dump: Annotated[str, _source("DUMP", "MIL text with its <...> types, or a .mlmodelc.")],
    out: PackageOut,
    as_float: Annotated[
        bool, typer.Option("--float", help="Store quantized weights as float.")
    ] = False,
    force: Force = False,
) -> None:
    """Build a package with stand-in weights from a dump, to test its structure and speed."""
    from quantlab.models.rebuild import rebuild

    out = checked_output(out, dump, force)
    package = rebuild(user_path(dump), out, as_float)
    print(f"Wrote {out} for iOS {package.os}, with stand-in weights that say nothing of quality")
