"""Save a long step's state now and then, so that a killed run loses minutes and not the step."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from quantlab.support import progress
from quantlab.support.cache import cached, entry_path, fingerprint, forget, is_cached

SECONDS = 120
"""Between two savings, or more if saving would take over a twentieth of the time."""

_VERSION = 2


class SavedWork:
    """`state` is what a killed run last saved, or None. It may hold tensors and plain values."""

    def __init__(self, key: str | None) -> None:
        self._group = key and f"progress/{fingerprint(_VERSION, key)}"
        self._due, self._number = time.monotonic() + SECONDS, 0
        self.state: Any = None
        self._earlier = 0.0, 0.0
        self.begin()
        found = entry_path(self._group).glob("[0-9]*.pt") if self._group else ()
        for number in sorted((int(path.stem) for path in found), reverse=True):
            if self.state is None and is_cached(self._name(number)):
                path, self._number = entry_path(self._name(number)), number
                self._earlier, self.state = torch.load(path, "cpu", weights_only=True, mmap=True)
                progress.say("Resuming a step that was stopped.")
            else:
                forget(self._name(number))

    def begin(self) -> None:
        """Time this run's part of the work from now."""
        self._began = time.perf_counter(), time.process_time()

    @property
    def seconds(self) -> tuple[float, float]:
        """The work's wall and CPU time so far, with that of the killed runs which it resumes."""
        wall, cpu = time.perf_counter() - self._began[0], time.process_time() - self._began[1]
        return self._earlier[0] + wall, self._earlier[1] + cpu

    def offer(self, state: Callable[[], Any]) -> None:
        """Save the state if that is due."""
        if self._group and (start := time.monotonic()) >= self._due:
            cached(self._name(self._number + 1), partial(torch.save, (self.seconds, state())))
            self.discard()
            self._number, now = self._number + 1, time.monotonic()
            self._due = now + (SECONDS and max(SECONDS, 20 * (now - start)))

    def discard(self) -> None:
        if self._number:
            forget(self._name(self._number))

    def _name(self, number: int) -> str:
        return f"{self._group}/{number}.pt"


@contextmanager
def saved_work(key: str | None) -> Iterator[SavedWork]:
    """`key` must cover all that decides the work. With None, nothing is saved."""
    work = SavedWork(key)
    yield work
    work.discard()
