"""`quantlab run`."""

from pathlib import Path
from typing import Annotated

import typer

from quantlab.cli.options import Force


def run_command(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE", help="A YAML file, or a shipped recipe's name.")
    ],
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the recipe."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder; runs/RECIPE by default.")
    ] = None,
    force: Force = False,
) -> None:
    """Calibrate, search, write a package and score it, as a recipe says."""
    from quantlab.pipeline import run
    from quantlab.recipe.document import parse_setting
    from quantlab.reports.summary import print_summary

    result = run(recipe, out, overrides=dict(map(parse_setting, settings or [])), force=force)
    print_summary(list(result.rows.values()), result.samples)
    print(f"Wrote {result.package} and {result.folder / 'results.csv'}")
