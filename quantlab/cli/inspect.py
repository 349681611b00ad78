"""`quantlab inspect`."""

import json
from typing import Annotated

import typer

from quantlab.cli.options import JsonOption, not_empty
from quantlab.support.errors import InputError


def inspect_command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL_OR_DUMP",
            help="A .mlpackage, a .mlmodelc, a folder of them, MIL text, or a torch graph.",
            callback=not_empty,
        ),
    ],
    as_json: JsonOption = False,
    as_recipe: Annotated[
        bool, typer.Option("--recipe", help="Print a recipe that reproduces the schemes.")
    ] = False,
) -> None:
    """Describe a model's functions, ops and weights, and warn about likely problems."""
    from quantlab.models.inspect import inspect_model
    from quantlab.models.inspect.recipe import write_recipe
    from quantlab.models.inspect.summary import summarize

    if as_json and as_recipe:
        raise InputError("--json and --recipe each replace the summary; give one of them.")
    report = inspect_model(model)
    if as_json:
        print(json.dumps(report.to_json(), allow_nan=False))
    else:
        print(write_recipe(report).rstrip() if as_recipe else summarize(report))
