"""Calibrate, search, quantize and score Core ML packages on any machine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantlab.support.errors import InputError, QuantlabWarning
from quantlab.support.pages import prefer_huge_pages

if TYPE_CHECKING:
    from quantlab.fitting.methods.interface import Layer
    from quantlab.models.convert.torch_model import convert_module
    from quantlab.runs.api import evaluate, inspect, quantize, run
    from quantlab.runs.language import harness_model
    from quantlab.runtime.model import load

__all__ = [
    "InputError",
    "Layer",
    "QuantlabWarning",
    "convert_module",
    "evaluate",
    "harness_model",
    "inspect",
    "load",
    "quantize",
    "run",
]

# Importing torch takes seconds, and data-free commands never need it.
_LAZY = {
    "Layer": "quantlab.fitting.methods.interface",
    "convert_module": "quantlab.models.convert.torch_model",
    "evaluate": "quantlab.runs.api",
    "harness_model": "quantlab.runs.language",
    "inspect": "quantlab.runs.api",
    "load": "quantlab.runtime.model",
    "quantize": "quantlab.runs.api",
    "run": "quantlab.runs.api",
}

prefer_huge_pages()


def __dir__() -> list[str]:
    """So that a notebook completes the names that are not imported yet."""
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'quantlab' has no attribute {name!r}")
