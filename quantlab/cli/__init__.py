"""The command line. Each command imports what it needs when it runs, as torch takes seconds."""

import errno
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import typer

from quantlab import progress
from quantlab.cli.convert import convert_command, rebuild_command
from quantlab.cli.evaluate import eval_command
from quantlab.cli.inspect import inspect_command
from quantlab.cli.quantize import quantize_command
from quantlab.cli.run import run_command
from quantlab.errors import InputError, QuantlabWarning

COMMANDS: dict[str, Callable[..., None]] = {
    "run": run_command,
    "quantize": quantize_command,
    "eval": eval_command,
    "inspect": inspect_command,
    "convert": convert_command,
    "rebuild": rebuild_command,
}

_BAD_PATH = (errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOENT, errno.ENOTDIR)

app = typer.Typer(
    help="Calibrate, search, quantize and score Core ML packages on any machine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name, command in COMMANDS.items():
    app.command(name)(command)


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if issubclass(category, QuantlabWarning):
        progress.say(f"warning: {message}")


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        with warnings.catch_warnings(), progress.shown():
            warnings.simplefilter("default", QuantlabWarning)
            warnings.showwarning = _show_warning
            app(prog_name="quantlab")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if error.errno in _BAD_PATH else 1)
