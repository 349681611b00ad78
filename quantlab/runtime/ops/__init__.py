"""The table of ops. Each is one function with MIL's name; `signatures` says how it is called."""

from collections.abc import Callable
from typing import Any

from quantlab.runtime.ops import (
    activations,
    attention,
    control,
    convolution,
    creation,
    decisions,
    elementwise,
    indexing,
    linear,
    lists,
    norms,
    padding,
    pooling,
    quantization,
    random,
    recurrent,
    reductions,
    resampling,
    resizing,
    shapes,
    slices,
)

OPS: dict[str, Callable[..., Any]] = {
    **activations.OPS,
    **attention.OPS,
    **control.OPS,
    **convolution.OPS,
    **creation.OPS,
    **decisions.OPS,
    **elementwise.OPS,
    **indexing.OPS,
    **linear.OPS,
    **lists.OPS,
    **norms.OPS,
    **padding.OPS,
    **pooling.OPS,
    **quantization.OPS,
    **random.OPS,
    **recurrent.OPS,
    **reductions.OPS,
    **resampling.OPS,
    **resizing.OPS,
    **shapes.OPS,
    **slices.OPS,
}
