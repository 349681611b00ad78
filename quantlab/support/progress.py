"""Progress on standard error: bars on a terminal, and elsewhere a line a minute and one at the end.

Nothing is shown unless the caller has entered `shown()`, as the command line does.
"""

import math
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

from quantlab.support.amounts import duration

if TYPE_CHECKING:
    from rich.progress import Progress

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 60

_display: ContextVar["Progress | None"] = ContextVar("progress_display", default=None)


@contextmanager
def shown() -> Iterator[None]:
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        MofNCompleteColumn,
        Progress,
        TextColumn,
        TimeElapsedColumn,
        TimeRemainingColumn,
    )

    # Bound to the stream itself, so that the bars go on while a library's output is silenced.
    console = Console(file=sys.stderr, highlight=False, markup=False, soft_wrap=True)
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        speed_estimate_period=math.inf,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    token = _display.set(display)
    if console.is_terminal:
        display.start()
    try:
        yield
    finally:
        if console.is_terminal:
            display.stop()
        _display.reset(token)


def say(message: str) -> None:
    if (display := _display.get()) is not None:
        display.console.print(message)


@contextmanager
def stage(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show a stage of the work, and yield a function that counts one of its `total` steps."""
    display = _display.get()
    if display is None:
        yield lambda: None
        return
    task, start = display.add_task(description, total=total), time.monotonic()
    done, told = 0, start

    def advance() -> None:
        nonlocal done, told
        done, now = done + 1, time.monotonic()
        display.advance(task)
        if display.disable and total and done < total and now - told >= _SECONDS_BETWEEN_LINES:
            told, left = now, (now - start) * (total - done) / done
            say(f"{description}: {done} of {total}, {duration(left)} left")

    try:
        yield advance
    finally:
        display.remove_task(task)
    say(f"{description}: done in {time.monotonic() - start:.1f} s")


def track(items: Collection[Item], description: str) -> Iterator[Item]:
    with stage(description, len(items)) as advance:
        for item in items:
            yield item
            advance()
