"""Calibrate, search, quantize and score Core ML packages on any machine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantlab.errors import InputError, QuantlabWarning

if TYPE_CHECKING:
    from quantlab.convert.torch_model import convert_module
    from quantlab.methods.interface import Layer
    from quantlab.runtime.model import load
    from quantlab.sweep import run

__all__ = ["InputError", "Layer", "QuantlabWarning", "convert_module", "load", "run"]

# Importing torch takes seconds, and data-free commands never need it.
_LAZY = {
    "Layer": "quantlab.methods.interface",
    "convert_module": "quantlab.convert.torch_model",
    "load": "quantlab.runtime.model",
    "run": "quantlab.sweep",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'quantlab' has no attribute {name!r}")
