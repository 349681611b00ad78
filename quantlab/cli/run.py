"""`quantlab run`."""

from typing import Annotated

import typer

from quantlab.cli.options import Force, MemoryOption, TrustOption, not_empty


def run_command(
    recipe: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE", callback=not_empty, help="A YAML file, or a shipped recipe's name."
        ),
    ],
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the recipe."),
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", callback=not_empty, help="The run's folder; runs/RECIPE by default."
        ),
    ] = None,
    force: Force = False,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Only show the plan, and its size, memory, disk and time."),
    ] = False,
    memory: MemoryOption = None,
    trust_remote_code: TrustOption = False,
) -> None:
    """Run a recipe: calibrate, search, write a package and score it."""
    from quantlab.runs.dry_run import preview
    from quantlab.runs.recipe.document import parse_setting
    from quantlab.runs.recipe.sweeps import load_sweep
    from quantlab.runs.reports.summary import print_summary, print_sweep
    from quantlab.runs.sweep import run_sweep

    overrides = dict(map(parse_setting, settings or []))
    if trust_remote_code:
        overrides["trust_remote_code"] = True
    if memory:
        overrides["memory"] = memory
    if dry_run:
        for text in preview(recipe, out, overrides, force):
            print(text, flush=True)
        return
    result = run_sweep(load_sweep(recipe, overrides), out, force)
    rows = list(result.rows.values())
    if "run" in rows[0]:
        print_sweep(rows)
        print(f"Wrote a folder for each cell, results.csv and report.html in {result.folder}")
    else:
        print_summary(rows, result.samples)
        print(f"Wrote {result.package}, with results.csv and report.html in {result.folder}")
