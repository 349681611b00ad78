"""How quantlab reports a fault in its input, and anything else that a user should know."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class InputError(ValueError):
    """A fault in a model, recipe, data set or argument. The message gives cause and remedy."""


class QuantlabWarning(UserWarning):
    """The work went on, but not quite as asked, or its result needs care."""


_recorded: ContextVar[list[str] | None] = ContextVar("recorded_warnings", default=None)


def warn(message: str) -> None:
    """Issue a warning. While warnings are being recorded, each is issued once."""
    recorded = _recorded.get()
    if recorded is not None:
        if message in recorded:
            return
        recorded.append(message)
    warnings.warn(message, QuantlabWarning, stacklevel=2)


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Collect the messages passed to `warn`, whatever Python's warning filters do with them."""
    messages: list[str] = []
    token = _recorded.set(messages)
    try:
        yield messages
    finally:
        _recorded.reset(token)


def nearest(name: str, valid: Iterable[str]) -> str:
    """The valid name that is most like `name`. There must be at least one."""
    folded = name.casefold()
    return max(valid, key=lambda v: difflib.SequenceMatcher(None, folded, v.casefold()).ratio())


def unknown(kind: str, name: object, valid: Iterable[str]) -> InputError:
    """The error for a name that is not one of `valid`."""
    names = list(valid)
    return InputError(
        f"unknown {kind} '{name}'; did you mean '{nearest(str(name), names)}'? "
        f"The choices are: {', '.join(names)}."
    )


def first_line(error: BaseException) -> str:
    """What another library's exception says, cut to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:300] if lines else type(error).__name__
