"""Call functions in another process, so that a crash or a hang in Core ML ends only that one."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from quantlab.support.errors import InputError
from quantlab.support.files import scratch_folder

Result = TypeVar("Result")

# Apple's frameworks cannot be used in a forked process.
_SPAWN = multiprocessing.get_context("spawn")
_SECONDS_TO_EXIT = 5


class CrashError(Exception):
    """The child ended without an answer. The message says how, as in `was ended by SIGABRT`."""


class HangError(CrashError):
    """The child was ended because it took too long."""


class Child:
    """One process serves every call, as starting one takes seconds. Another replaces it if it
    ends. What it prints goes to `log`: Core ML writes to standard output past Python."""

    def __init__(self, log: Path, timeout: float) -> None:
        self._log, self._timeout = log, timeout
        self._process: Any = None

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Return what the function does, or raise its `InputError`."""
        if is_fresh := self._process is None:
            self._pipe, theirs = _SPAWN.Pipe()
            process = _SPAWN.Process(target=_serve, args=(theirs, self._log), daemon=True)
            with theirs:
                process.start()
            self._process = process
        try:
            self._pipe.send((function, arguments))
            if not self._pipe.poll(self._timeout):
                self.stop()
                raise HangError(f"gave no answer in {self._timeout:g} s")
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(_SECONDS_TO_EXIT)
            status = self.stop()
            if not is_fresh:
                # An earlier call may have done the damage.
                return self.call(function, *arguments)
            raise CrashError(self._ending(status)) from None
        if isinstance(answer, InputError):
            raise answer
        return answer

    def stop(self) -> int:
        """End the process, if there is one, and return its exit code."""
        process, self._process = self._process, None
        if process is None:
            return 0
        self._pipe.close()
        process.kill()
        process.join(_SECONDS_TO_EXIT)  # A process that is stuck in a driver outlives a kill.
        return process.exitcode or 0

    def _ending(self, status: int) -> str:
        how = f"exited with status {status}"
        with suppress(ValueError):
            how = f"was ended by {signal.Signals(-status).name}"
        printed = self._log.read_text(errors="replace").strip() if self._log.exists() else ""
        return f'{how}, after printing "{printed.splitlines()[-1][:300]}"' if printed else how


@contextmanager
def child_process(timeout: float) -> Iterator[Child]:
    """`timeout` is the seconds that each call may take."""
    with scratch_folder() as folder:
        child = Child(folder / "log", timeout)
        try:
            yield child
        finally:
            child.stop()


def _serve(pipe: Connection, log: Path) -> None:
    with log.open("wb") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    while True:
        function, arguments = pipe.recv()
        try:
            answer = function(*arguments)
        except InputError as error:
            answer = error
        pipe.send(answer)
