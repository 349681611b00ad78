"""Export speech, text and image encoders in a form that coremltools converts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from transformers import masking_utils

from quantlab.models.convert.export import conversion_errors, infer_lengths
from quantlab.tasks.names import MASK_KINDS

Inputs = Mapping[str, Tensor]

aten = torch.ops.aten


def export_encoder(
    module: torch.nn.Module, example: Inputs, lengths: tuple[int, int] | None = None
) -> torch.export.ExportedProgram:
    """`lengths` is the range of the inputs' second axis, if that is flexible."""
    shapes = None
    if lengths is not None:
        length = torch.export.Dim.DYNAMIC(min=lengths[0], max=lengths[1])
        shapes = {name: {1: length} for name in example}
    with conversion_errors(), finite_masks():
        program = torch.export.export(module.eval(), (), dict(example), dynamic_shapes=shapes)
        infer_lengths(program.graph)
        _plain_logic(program.graph)
        program.graph.eliminate_dead_code()
        program.graph_module.recompile()
    return program


def _plain_logic(graph: fx.Graph) -> None:
    """transformers combines masks by `&` and `|` from a constant; coremltools lacks those ops."""
    logical = {
        aten.__and__.Tensor: (aten.logical_and.default, aten.new_ones.default),
        aten.__or__.Tensor: (aten.logical_or.default, aten.new_zeros.default),
    }
    for node in graph.nodes:
        if node.target in logical and node.meta["val"].dtype == torch.bool:
            node.target, neutral = logical[node.target]
            first, second = node.args
            if first.target is neutral and first.meta["val"].ndim == 0:
                node.replace_all_uses_with(second)


@contextmanager
def finite_masks() -> Iterator[None]:
    """Replace transformers' masks, which overflow fp16 and are built even when not needed."""
    makers = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    kinds = ("sdpa", "eager")
    makers.update(dict.fromkeys(kinds, _finite_mask))
    try:
        yield
    finally:
        for kind in kinds:
            del makers[kind]


def _finite_mask(
    *,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Tensor | None:
    visible = None if attention_mask is None else attention_mask[:, None, None].float()
    if mask_function is not masking_utils.bidirectional_mask_function:
        queries, keys = torch.arange(q_length)[:, None], torch.arange(kv_length)[None]
        pattern = mask_function(0, 0, queries, keys)[None, None].float()
        visible = pattern if visible is None else pattern * visible
    return None if visible is None else (1 - visible) * MASK_KINDS["additive"][1]
