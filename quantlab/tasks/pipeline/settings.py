"""What a recipe or a command says about a pipeline. Reading it needs no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

from quantlab.support.errors import InputError

CALLS = 32

IN_PYTHON = "given in Python as "
"""Begins what a stored recipe says in place of a function that has no file to load it from."""


@dataclass(frozen=True)
class Settings:
    """`better` says `lower` or `higher` for some scores, and `limited` is one that a search limits.
    `calls` is how many of a part's calls are kept for each sample. `alias` is the recipe's name for
    a model of one package."""

    function: str | Callable[..., Any]
    better: Mapping[str, str] = field(default_factory=dict)
    limited: str | None = None
    calls: int = CALLS
    alias: str | None = None
    seed: int = 0


def split_place(given: str) -> tuple[str, str]:
    """The file or the module, and the function's name in it."""
    if given.startswith(IN_PYTHON):
        raise InputError(
            f"the pipeline was {given}, so it cannot be loaded; give it again in `overrides`, or "
            "save it in a file and write FILE.py:FUNCTION."
        )
    place, _, name = given.rpartition(":")
    is_module = all(word.isidentifier() for word in place.split("."))
    if not (name.isidentifier() and (place.endswith(".py") or is_module)):
        raise InputError(
            f"write the pipeline as FILE.py:FUNCTION or MODULE:FUNCTION, not '{given}'."
        )
    return place, name


def name_of(function: Callable[..., Any]) -> str:
    """With the numbers that a `partial` names, so that a sweep can tell several apart."""
    inner = getattr(function, "func", function)
    given = function.keywords.items() if isinstance(function, partial) else ()
    numbers = ", ".join(f"{key}={value}" for key, value in given if isinstance(value, Real))
    return getattr(inner, "__name__", type(inner).__name__) + (numbers and f"({numbers})")
