"""What every command shows on standard error, and the status with which it ends."""

import atexit
import errno
import io
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from quantlab.support import progress
from quantlab.support.errors import InputError, QuantlabWarning, warn
from quantlab.support.quiet import without_logs

_BAD_PATH = (errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOENT, errno.ENOTDIR)


@contextmanager
def only_own_messages() -> Iterator[None]:
    """Show quantlab's progress and warnings. Of other libraries' warnings and logs, show only
    torch's warning of an op that it cannot repeat exactly."""
    # A name that the terminal cannot encode must not fail a command whose work is done.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    with without_logs(), warnings.catch_warnings(), progress.shown():
        warnings.simplefilter("default", QuantlabWarning)
        warnings.showwarning = _show_warning
        yield


@contextmanager
def faults_explained() -> Iterator[None]:
    """End with one line, unless the fault is quantlab's own: then its traceback is of use."""
    with _noting_interrupts() as interrupts:
        try:
            yield
        except BaseException as error:
            # A library that is interrupted, above all while it loads, may raise something else.
            if interrupts or isinstance(error, KeyboardInterrupt):
                _stop("interrupted", 128 + signal.SIGINT)
            if isinstance(error, InputError):
                _stop(f"error: {error}", 2)
            if isinstance(error, OSError):
                place = f"{error.filename}: " if error.filename else ""
                reason = error if error.strerror is None else f"{place}{error.strerror}."
                _stop(f"error: {reason}", 2 if error.errno in _BAD_PATH else 1)
            if isinstance(error, MemoryError):
                _stop("error: out of memory; use fewer samples, or a shorter length.", 1)
            # By name, as torch may not be loaded.
            if type(error).__name__ == "OutOfMemoryError":
                _stop("error: the GPU is out of memory; use fewer samples, or the device cpu.", 1)
            raise


@contextmanager
def _noting_interrupts() -> Iterator[list[int]]:
    interrupts: list[int] = []

    def note(number: int, _: object) -> None:
        interrupts.append(number)
        raise KeyboardInterrupt

    # A job that a shell starts in the background ignores Ctrl-C, and must go on doing so.
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupts
        return
    signal.signal(signal.SIGINT, note)
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # torch's exit handlers take a moment, and would print a traceback if interrupted.
        atexit.register(signal.signal, signal.SIGINT, signal.SIG_DFL)


def _stop(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if issubclass(category, QuantlabWarning):
        progress.say(f"warning: {message}")
    elif "use_deterministic_algorithms" in str(message):
        cause = re.split(r", but you set|\. ", str(message))[0]
        warn(f"the same recipe may not give the same file twice on this GPU. torch says: {cause}.")
