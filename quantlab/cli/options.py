"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A .mlpackage, a .mlmodelc, a folder of them, a model folder or a hub id.",
    ),
]
PackageOut = Annotated[
    Path, typer.Option("--out", help="The .mlpackage to write; a folder, for a model of several.")
]
OsOption = Annotated[
    str | None, typer.Option("--os", help="The oldest OS to run on, such as ios18.")
]
TaskOption = Annotated[
    str | None,
    typer.Option("--task", help="causal-lm, speech, embedding, image or tensors; else inferred."),
]
Force = Annotated[bool, typer.Option("--force", help="Replace what is at --out.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
