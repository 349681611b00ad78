"""What all commands share: a quick start, a quiet standard error, and a clean end."""

import errno
import os
import re
import signal
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
from language_models import LENGTH
from run_files import write_recipe

from quantlab.cli import COMMANDS

pytestmark = pytest.mark.slow

OWN_LINE = re.compile(r".*: done in [\d.]+ s|(warning:|Computing on|First sample of) .*")
FOR_HELP = {
    *("quantlab", "typer", "click", "shellingham", "annotated_doc"),
    *("pydantic", "pydantic_core", "annotated_types", "typing_inspection", "typing_extensions"),
}
"""typer itself imports pydantic."""

NEW_MODULES = """
import contextlib, io, sys
before = set(sys.modules)
from quantlab.cli import COMMANDS, main
for command in ([], *([name] for name in COMMANDS)):
    sys.argv = ["quantlab", *command, "--help"]
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
        main()
print(*(name for name in set(sys.modules) - before if hasattr(sys.modules[name], "__file__")))
"""

COMMANDS_AND_API = """
import shlex, sys, warnings
from quantlab import *
from quantlab.cli import main
for command in sys.argv[1:]:
    sys.argv = ["quantlab", *shlex.split(command)]
    try:
        main()
    except SystemExit as stop:
        assert not stop.code, command
warnings.simplefilter("ignore", QuantlabWarning)
run("my.yaml", "from-python")
"""


def test_help_imports_only_what_draws_it():
    done = subprocess.run(
        [sys.executable, "-c", NEW_MODULES], capture_output=True, text=True, check=True
    )
    names = {name.partition(".")[0] for name in done.stdout.split()} - sys.stdlib_module_names
    assert {"quantlab", "typer"} <= names
    assert {name for name in names - FOR_HELP if not name.startswith("_sysconfig")} == set()
    assert done.stderr == ""


def test_help_lists_every_command_with_its_whole_summary(cli):
    status, output, _ = cli("-h")
    assert status == 0
    for name, command in COMMANDS.items():
        summary = " ".join(command.__doc__.partition("\n\n")[0].split())
        assert f"{name} {summary}" in " ".join(output.split())


def test_the_version_is_the_installed_one(cli):
    assert cli("--version") == (0, f"quantlab {version('quantlab')}\n", "")


def test_no_library_is_heard_on_the_real_standard_error(llama, texts, tmp_path):
    """One process serves for all, as most of the noise, and of the time, comes with importing."""
    write_recipe(
        tmp_path / "my.yaml",
        model="float.mlpackage",
        calibration={"data": texts / "calibration.txt", "samples": 2},
        search={"budget": {"bits_per_weight": 6}, "trials": 2, "samples": 2},
    )
    commands = [
        f"convert '{llama}' --length {LENGTH} --out float.mlpackage",
        "run my.yaml",
        f"eval runs/my --data '{texts}/test.txt' --precision FP16 --device CPU",
    ]
    done = subprocess.run(
        [sys.executable, "-c", COMMANDS_AND_API, *commands],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"QUANTLAB_CACHE": str(tmp_path / "cache")},
    )
    assert done.returncode == 0, done.stderr
    assert "Converting" in done.stderr
    assert [line for line in done.stderr.splitlines() if not OWN_LINE.fullmatch(line)] == []
    assert done.stdout.startswith("Wrote float.mlpackage")


def test_ctrl_c_ends_with_one_word():
    stalled = (
        "import signal, time, quantlab.models.inspect as i, quantlab.cli as c;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "i.inspect_model = lambda _: print(flush=True) or time.sleep(600);"
        "c.main()"
    )
    command = [sys.executable, "-c", stalled, "inspect", "model.mlpackage"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"interrupted\n", 130)


def test_ctrl_c_is_known_though_a_library_raises_something_else(cli, monkeypatch):
    def loading(_):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("initialization failed") from None

    monkeypatch.setattr("quantlab.models.inspect.inspect_model", loading)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert cli("inspect", "model.mlpackage") == (130, "", "interrupted\n")
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (OSError(errno.ENOSPC, "No space left"), 1, "error: there is no space left to write"),
        (OSError(errno.EIO, "I/O error", "a.bin"), 1, "error: a.bin: I/O error.\n"),
        (OSError(errno.EACCES, "Permission denied"), 2, "error: Permission denied.\n"),
        (torch.OutOfMemoryError(), 1, "error: the GPU is out of memory"),
        (MemoryError(), 1, "error: out of memory; use fewer samples, or a shorter length.\n"),
    ],
)
def test_a_fault_of_the_machine_gets_one_line(cli, monkeypatch, error, status, message):
    def failing(_):
        raise error

    monkeypatch.setattr("quantlab.models.inspect.inspect_model", failing)
    ended, output, errors = cli("inspect", "model.mlpackage")
    assert (ended, output, errors.count("\n")) == (status, "", 1)
    assert errors.startswith(message)


def test_a_name_that_the_terminal_cannot_encode_is_escaped(llama_package, tmp_path):
    command = ["quantize", llama_package, "--scheme", "int8", "--out", "é.mlpackage"]
    done = subprocess.run(
        [sys.executable, "-m", "quantlab", *command],
        capture_output=True,
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert done.returncode == 0, done.stderr
    assert b"Wrote \\xe9.mlpackage" in done.stdout


def test_a_bug_keeps_its_traceback(cli, monkeypatch):
    monkeypatch.setattr("quantlab.models.inspect.inspect_model", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cli("inspect", "model.mlpackage")


@pytest.mark.parametrize("command", [("inspect", ""), ("eval", "model.mlpackage", "--data", "")])
def test_an_empty_argument_is_not_the_working_folder(cli, command):
    status, _, errors = cli(*command)
    assert status == 2
    assert "it is empty" in errors
