"""Run code that comes with a model only if the user has allowed it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from quantlab.support.errors import InputError

_is_trusted = ContextVar("is_trusted", default=False)


@contextmanager
def trusting(is_allowed: bool) -> Iterator[None]:
    token = _is_trusted.set(is_allowed)
    try:
        yield
    finally:
        _is_trusted.reset(token)


def is_trusted() -> bool:
    """Pass this as `trust_remote_code`. Without that argument, transformers would prompt."""
    return _is_trusted.get()


def untrusted(name: object) -> InputError:
    return InputError(
        f"loading {name} would run code that comes with it. If you trust that code, set "
        "`trust_remote_code: true` in the recipe, or pass --trust-remote-code."
    )


def check_for_code(error: Exception, name: object) -> None:
    """Name the remedy if `error` is transformers' refusal to run code."""
    if not is_trusted() and "trust_remote_code" in str(error):
        raise untrusted(name) from error
