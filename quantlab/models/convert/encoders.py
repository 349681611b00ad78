"""Export speech, text and image encoders in a form that coremltools converts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.export import Dim
from torch.nn.utils import parametrize
from transformers import masking_utils

from quantlab.models.convert.export import conversion_errors, infer_lengths
from quantlab.tasks.names import MASK_KINDS

Inputs = Mapping[str, Tensor]

Ranges = Mapping[str, Mapping[int, tuple[int, int]]]
"""The least and greatest size of each flexible axis, by input."""

aten = torch.ops.aten


def export_encoder(
    module: torch.nn.Module, example: Inputs, ranges: Ranges | None = None
) -> torch.export.ExportedProgram:
    shapes: dict[str, Any] = dict.fromkeys(example)
    for name, axes in (ranges or {}).items():
        shapes[name] = {axis: Dim.DYNAMIC(min=low, max=high) for axis, (low, high) in axes.items()}
    with conversion_errors(), finite_masks():
        program = torch.export.export(
            module.eval(), (), dict(example), dynamic_shapes=shapes if ranges else None
        )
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


def position_limit(model: Any, config: Any) -> int | None:
    """Models such as RoBERTa number their positions from one past the padding token's id."""
    limit = getattr(config, "max_position_embeddings", None)
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    skipped = getattr(table, "padding_idx", None)
    if not limit or limit < 0:
        return None
    return limit if skipped is None else limit - skipped - 1


class _ChannelNorm(torch.nn.Module):
    """A group norm with a group for each channel. As an instance norm it converts to one op,
    where it would otherwise square a whole utterance in fp16."""

    def __init__(self, norm: torch.nn.GroupNorm) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps

    def forward(self, x: Tensor) -> Tensor:
        return F.instance_norm(x, weight=self.weight, bias=self.bias, eps=self.eps)


def simplify_norms(model: torch.nn.Module) -> None:
    for module in list(model.modules()):
        if parametrize.is_parametrized(module, "weight"):
            parametrize.remove_parametrizations(module, "weight")  # Folds the weight norm.
        for name, child in module.named_children():
            if isinstance(child, torch.nn.GroupNorm) and child.num_groups == child.num_channels:
                setattr(module, name, _ChannelNorm(child))
