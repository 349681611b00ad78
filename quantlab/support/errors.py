"""The errors and warnings that quantlab shows to users."""

import difflib
import errno
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class InputError(ValueError):
    """A fault in a model, recipe, data set or argument. The message gives cause and remedy."""


class DiskFullError(OSError):
    """The disk is full. This is no InputError, so code that skips bad input does not catch it."""

    def __init__(self, place: object) -> None:
        super().__init__(
            f"there is no space left to write {place}. Free some (`quantlab cache clear` may "
            "help) and run the command again; finished work is kept."
        )


class QuantlabWarning(UserWarning):
    """The work continued, but it differs from what was asked or its result may mislead."""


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
    """Return the name in `valid`, which must not be empty, that is most like `name`."""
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
    """Shorten another library's error so that it fits inside a message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:300] if lines else type(error).__name__


# SQLite reports a quota or a limit on file size as a plain failure to write.
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, "SQLITE_IOERR_WRITE")
# NumPy, torch.save, coremltools and SQLite drop the error number, so match their messages.
_FAILED_WRITE = re.compile(
    r"\d+ requested and \d+ written|No space left on device|PytorchStreamWriter failed writing"
    r"|inline_container.*unexpected pos|iostream error|\[MIL FileWriter\]|database or disk is full"
)


@contextmanager
def writing(place: object) -> Iterator[None]:
    """Raise DiskFullError when any library reports a full disk."""
    try:
        yield
    except DiskFullError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, DiskFullError):
                raise cause from None
            code = getattr(cause, "errno", None) or getattr(cause, "sqlite_errorname", None)
            if code in _NO_SPACE or _FAILED_WRITE.search(str(cause)):
                raise DiskFullError(place) from error
            cause = cause.__cause__ or cause.__context__
        raise
