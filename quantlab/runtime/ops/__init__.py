"""The table of ops. Each is one function with MIL's name; `signatures` says how it is called."""

from collections.abc import Callable
from typing import Any

from quantlab.runtime.ops import (
    activations,
    convolution,
    creation,
    elementwise,
    indexing,
    linear,
    norms,
    padding,
    reductions,
    shapes,
    slices,
)

OPS: dict[str, Callable[..., Any]] = {
    **activations.OPS,
    **convolution.OPS,
    **creation.OPS,
    **elementwise.OPS,
    **indexing.OPS,
    **linear.OPS,
    **norms.OPS,
    **padding.OPS,
    **reductions.OPS,
    **shapes.OPS,
    **slices.OPS,
}
