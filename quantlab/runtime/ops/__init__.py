"""The table of ops. Each is one function with MIL's name; `signatures` says how it is called."""

import inspect
from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

from quantlab.mil.opsets import first_os


def ops_of(*families: ModuleType) -> dict[str, Callable[..., Any]]:
    """The functions of these modules that are named after a MIL op, and their `KERNEL_OPS`."""
    ops: dict[str, Callable[..., Any]] = {}
    for family in families:
        ops.update(getattr(family, "KERNEL_OPS", {}))
        for name, function in inspect.getmembers(family, inspect.isfunction):
            if function.__module__ == family.__name__ and first_os(name):
                ops[name] = function
    return ops


OPS = ops_of(*(import_module(f"{__name__}.{found.name}") for found in iter_modules(__path__)))
