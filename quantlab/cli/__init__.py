"""The command line. Each command imports what it needs when it runs, as torch takes seconds."""

from collections.abc import Callable
from functools import wraps
from typing import Annotated

import typer

from quantlab.cli.cache import cache_command
from quantlab.cli.convert import convert_command, rebuild_command
from quantlab.cli.evaluate import eval_command
from quantlab.cli.generate import generate_command
from quantlab.cli.inspect import inspect_command
from quantlab.cli.quantize import quantize_command
from quantlab.cli.report import report_command
from quantlab.cli.run import run_command
from quantlab.cli.schema import schema_command
from quantlab.cli.terminal import faults_explained, only_own_messages
from quantlab.cli.verify import verify_command
from quantlab.support.errors import writing

COMMANDS: dict[str, Callable[..., None]] = {
    "run": run_command,
    "quantize": quantize_command,
    "eval": eval_command,
    "generate": generate_command,
    "inspect": inspect_command,
    "convert": convert_command,
    "rebuild": rebuild_command,
    "report": report_command,
    "verify": verify_command,
    "cache": cache_command,
    "schema": schema_command,
}


def _as_job(command: Callable[..., None]) -> Callable[..., None]:
    """What every command runs within, and `--help` need not wait for."""

    @wraps(command)
    def job(**arguments: object) -> None:
        from quantlab.support import cache

        with only_own_messages(), cache.session(), writing("quantlab's files"):
            command(**arguments)

    return job


app = typer.Typer(
    help="Calibrate, search, quantize and score Core ML packages on any machine.",
    epilog="Start with `quantlab run demo`. Each command has its own --help.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for name, command in COMMANDS.items():
    # Left to itself, the list of commands cuts each summary off at the end of the line.
    app.command(name, short_help=(command.__doc__ or "").partition("\n\n")[0])(_as_job(command))


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"quantlab {version('quantlab')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    with faults_explained():
        app(prog_name="quantlab")
