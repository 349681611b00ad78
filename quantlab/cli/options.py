"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer


def not_empty(text: str | None) -> str | None:
    """An unset shell variable gives an empty argument, which would mean the working folder."""
    if text is not None and not text.strip():
        raise typer.BadParameter("it is empty.")
    return text


def any_case(name: str | None) -> str | None:
    return name and name.strip().lower()


ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A .mlpackage, a .mlmodelc, a folder of them, a model folder or a hub id.",
        callback=not_empty,
    ),
]
PackageOut = Annotated[
    Path,
    typer.Option(
        "--out", help="The .mlpackage to write, or a folder for a model of several packages."
    ),
]
OsOption = Annotated[
    str | None, typer.Option("--os", help="The oldest OS to support, such as ios18.")
]
PipelineOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE.py:FUNCTION",
        callback=not_empty,
        help="Your own function, which calls the model and scores a sample.",
    ),
]
TaskOption = Annotated[
    str | None,
    typer.Option(
        "--task",
        help="causal-lm, speech, embedding, image, text-classification, text-to-text, general or "
        "tensors; inferred by default.",
        callback=any_case,
    ),
]
MemoryOption = Annotated[
    str | None, typer.Option("--memory", help="The most memory to use, such as 8GB.")
]
Force = Annotated[bool, typer.Option("--force", help="Overwrite existing output.")]
TrustOption = Annotated[
    bool, typer.Option("--trust-remote-code", help="Allow the model's own code to run.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
TokenizerOption = Annotated[
    str | None, typer.Option("--tokenizer", help="A hub id, id@revision or a folder.")
]
ReferenceOption = Annotated[
    str | None,
    typer.Option("--reference", help="The float model to compare with.", callback=not_empty),
]
FunctionOption = Annotated[
    str | None, typer.Option("--function", help="A function or a pipeline's stage.")
]
PrecisionOption = Annotated[
    str,
    typer.Option(
        "--precision", help="fp32, or fp16 to round as a device would.", callback=any_case
    ),
]
DeviceOption = Annotated[
    str, typer.Option("--device", help="auto, cpu, cuda or mps.", callback=any_case)
]
