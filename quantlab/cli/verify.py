"""`quantlab verify`."""

import json
from typing import Annotated

import typer

from quantlab.cli.options import JsonOption, not_empty


def verify_command(
    path: Annotated[
        str, typer.Argument(metavar="DIR", help="A run's folder, or a package.", callback=not_empty)
    ],
    timeout: Annotated[
        int,
        typer.Option(
            metavar="SECONDS",
            min=1,
            max=86_400,
            help="How long Core ML may take over one function.",
        ),
    ] = 900,
    as_json: JsonOption = False,
) -> None:
    """Check a run's package and, on macOS, run it in Core ML on each compute unit."""
    from quantlab.runs.verify.check import verify
    from quantlab.support.files import user_path

    found = verify(user_path(path), timeout)
    sections = {"checked": found.checked, "not_checked": found.unchecked, "failed": found.failed}
    if as_json:
        print(json.dumps(sections | found.figures, allow_nan=False))
    else:
        for heading, lines in sections.items():
            if lines:
                print(heading.replace("_", " ").capitalize() + ":", *lines, sep="\n  ")
    if found.failed:
        raise typer.Exit(1)
