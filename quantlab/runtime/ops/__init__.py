"""The table of ops. Each is one function with MIL's name; `signatures` says how it is called."""

from collections.abc import Callable
from typing import Any

from quantlab.runtime.ops import linear

OPS: dict[str, Callable[..., Any]] = {**linear.OPS}
