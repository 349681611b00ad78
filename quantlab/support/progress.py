"""Progress on standard error: bars on a terminal, and elsewhere a line a minute and one at the end.

Nothing is shown unless the caller has entered `shown()`, as the command line does, and a
function that is given `progress=True`. A notebook has bars if it has ipywidgets, which draws them.
"""

import math
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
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
        Progress,
        TextColumn,
        TimeElapsedColumn,
        TimeRemainingColumn,
    )

    # Bound to the stream itself, so that the bars go on while a library's output is silenced.
    console = Console(file=sys.stderr, highlight=False, markup=False, soft_wrap=True)
    has_bars = console.is_terminal or (console.is_jupyter and bool(find_spec("ipywidgets")))
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[steps]}"),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        speed_estimate_period=math.inf,
        redirect_stdout=False,
        disable=not has_bars,
    )
    token = _display.set(display)
    if has_bars:
        display.start()
    try:
        yield
    finally:
        if has_bars:
            display.stop()
        _display.reset(token)


def say(message: str) -> None:
    if (display := _display.get()) is not None:
        display.console.print(message)


@contextmanager
def stage(
    description: str, total: int | None = None, work: int | None = None, is_minor: bool = False
) -> Iterator[Callable[..., None]]:
    """Show a stage of the work, and yield a function that counts one of its `total` steps.

    If the steps differ in size, `work` is their sum, and the function takes each one's. A stage
    that `is_minor` leaves no line unless it takes a second.
    """
    display, work = _display.get(), work or total
    if display is None:
        yield lambda *_: None
        return
    task, start = display.add_task(description, total=work, steps=""), time.monotonic()
    steps, done, told = 0, 0, start

    def advance(size: int = 1) -> None:
        nonlocal steps, done, told
        steps, done, now = steps + 1, done + size, time.monotonic()
        display.update(task, completed=done, steps=f"{steps} of {total}")
        if display.disable and work and 0 < done < work and now - told >= _SECONDS_BETWEEN_LINES:
            told, left = now, (now - start) * (work - done) / done
            say(f"{description}: {steps} of {total}, {duration(left)} left")

    try:
        yield advance
    finally:
        display.remove_task(task)
    if (seconds := time.monotonic() - start) >= 1 or not is_minor:
        say(f"{description}: done in {seconds:.1f} s")


def track(items: Collection[Item], description: str) -> Iterator[Item]:
    with stage(description, len(items)) as advance:
        for item in items:
            yield item
            advance()
