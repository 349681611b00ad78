"""A causal language model as swift-transformers calls it: a prompt, then single tokens, on a state.

The caller passes no position, and its mask is all zeros. Only the mask's length says anything: it
is one more than the tokens so far. So the graph reads that length, and makes its own causal mask.
"""

from typing import Any

import coremltools as ct
import numpy as np
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.frontend.torch.torch_op_registry import register_torch_op
from torch import Tensor
from torch.export import Dim, ExportedProgram

from quantlab.models.convert.export import conversion_errors, infer_lengths
from quantlab.models.convert.layouts import MASKED, CachedLayout, is_visible
from quantlab.runtime.model import Model

TOKENS, MASK, CACHES = "inputIds", "causalMask", ("keyCache", "valueCache")

_STEPS_CHECKED = 3

# These are custom ops, since `torch.export` cannot slice at an index that it does not know, and
# coremltools would carry a length through int16 and fp16. A `size` only gives the result's shape.


@torch.library.custom_op("quantlab::length_of", mutates_args=())
def _length_of(x: Tensor) -> Tensor:
    return torch.tensor(x.shape[-1:], dtype=torch.int32)


@torch.library.custom_op("quantlab::count_from", mutates_args=())
def _count_from(start: Tensor, end: Tensor, size: int) -> Tensor:
    return torch.arange(int(start), int(end), dtype=torch.int32)


@torch.library.custom_op("quantlab::read_slots", mutates_args=())
def _read_slots(cache: Tensor, layer: int, end: Tensor, size: int) -> Tensor:
    return cache[layer : layer + 1, :, : int(end)].clone()


@torch.library.custom_op("quantlab::write_slots", mutates_args=())
def _write_slots(cache: Tensor, update: Tensor, start: Tensor, end: Tensor) -> Tensor:
    return cache.slice_scatter(update, 2, int(start), int(end))


_length_of.register_fake(lambda x: x.new_empty(1, dtype=torch.int32))
_count_from.register_fake(lambda start, end, size: start.new_empty(size))
_read_slots.register_fake(lambda c, layer, end, size: c.new_empty(1, c.shape[1], size, c.shape[3]))
_write_slots.register_fake(lambda cache, update, start, end: torch.empty_like(cache))


@register_torch_op(torch_alias=["quantlab::length_of"], override=True)
def length_of(context: Any, node: Any) -> None:
    x = context[node.inputs[0]]
    context.add(mb.slice_by_size(x=mb.shape(x=x), begin=[x.rank - 1], size=[1], name=node.name))


@register_torch_op(torch_alias=["quantlab::count_from"], override=True)
def count_from(context: Any, node: Any) -> None:
    bounds = (mb.cast(x=context[name], dtype="int32") for name in node.inputs[:2])
    start, end = (mb.slice_by_index(x=x, begin=[0], end=[1], squeeze_mask=[True]) for x in bounds)
    context.add(mb.range_1d(start=start, end=end, step=1, name=node.name))


@register_torch_op(torch_alias=["quantlab::read_slots"], override=True)
def read_slots(context: Any, node: Any) -> None:
    cache, layer, end = context[node.inputs[0]], node.inputs[1], context[node.inputs[2]]
    _, heads, _, width = map(int, cache.shape)
    last = mb.concat(values=[[layer + 1, heads], end, [width]], axis=0)
    slots = mb.slice_by_index(x=cache, begin=[layer, 0, 0, 0], end=last)
    # The converter knows no size of a slice whose end is computed.
    context.add(mb.reshape(x=slots, shape=[1, heads, -1, width], name=node.name))


@register_torch_op(torch_alias=["quantlab::write_slots"], override=True)
def write_slots(context: Any, node: Any) -> None:
    cache, update, start, end = (context[name] for name in node.inputs)
    layers, heads, _, width = cache.shape
    first = mb.concat(values=[[0, 0], start, [0]], axis=0)
    last = mb.concat(values=[[int(layers), int(heads)], end, [int(width)]], axis=0)
    context.add(mb.slice_update(x=cache, update=update, begin=first, end=last, name=node.name))


class SwiftDecoder(CachedLayout):
    """The states are [layers, heads, length, width].

    Each is written once, in the last layer. A write in every layer would copy the whole cache every
    time, wherever it is not done in place.
    """

    def __init__(self, lm: Any, length: int) -> None:
        super().__init__(lm, length)
        self.length = length
        for name, shape in zip(CACHES, self.common_shapes("swift-transformers"), strict=True):
            self.register_buffer(name, torch.zeros(len(self.shapes), *shape[1:]))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        end, size = _length_of(mask) - 1, mask.shape[-1] - 1
        start = end - _length_of(tokens)
        positions = _count_from(start, end, tokens.shape[-1])
        slots = _count_from(self.position, end, size)
        caches = [getattr(self, name) for name in CACHES]
        made: list[tuple[Tensor, Tensor]] = []

        def update(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = (
                _write_slots(_read_slots(cache, len(made), end, size), new, start, end)
                for cache, new in zip(caches, (key, value), strict=True)
            )
            made.append((key, value))
            if len(made) == len(self.shapes):
                for cache, new in zip(caches, zip(*made, strict=True), strict=True):
                    cache.copy_(_write_slots(cache, torch.cat(new), start, end))
            return keys, values

        distance = (positions[:, None] - slots[None])[None, None]
        return self.logits(tokens, positions, distance, update)

    @staticmethod
    def mask(distance: Tensor, window: int | None) -> Tensor:
        """A `where` would first spell its operands out in a shape that is computed."""
        return (1 - is_visible(distance, window).float()) * MASKED

    def exported(self) -> ExportedProgram:
        # `torch.export` takes a size of 1 for a fixed one, and two equal sizes for the same.
        example = torch.zeros(1, 2, dtype=torch.int32), torch.zeros(1, 1, 1, 4)
        shapes = {1: Dim.DYNAMIC}, {3: Dim.DYNAMIC}
        with conversion_errors():
            program = torch.export.export(self, example, dynamic_shapes=shapes)
            infer_lengths(program.graph)
            _tile_for_expand(program.graph)
            program.graph_module.recompile()
        return program

    def input_types(self) -> list[Any]:
        tokens, mask = ct.RangeDim(1, self.length), ct.RangeDim(2, self.length + 1)
        return [
            ct.TensorType(TOKENS, (1, tokens), np.int32),
            ct.TensorType(MASK, (1, 1, 1, mask), np.float16),
        ]


def _tile_for_expand(graph: torch.fx.Graph) -> None:
    """Repeating the keys of grouped heads needs no flexible size, though `expand` names them."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.expand.default):
        before, after = node.args[0].meta["val"].shape, node.meta["val"].shape
        if len(before) == len(after):
            counts = [1 if str(a) == str(b) else b for a, b in zip(before, after, strict=True)]
            if all(isinstance(count, int) for count in counts):
                node.target, node.args = torch.ops.aten.repeat.default, (node.args[0], counts)


def called_logits(model: Model, tokens: np.ndarray) -> Tensor:
    """[1, tokens, vocabulary], from a prompt and then single tokens that fill the cache."""
    state, start, rows = model.make_state(), 0, []
    for end in range(max(1, tokens.size - _STEPS_CHECKED), tokens.size + 1):
        inputs = {TOKENS: tokens[:, start:end], MASK: np.zeros((1, 1, 1, end + 1))}
        rows.append(torch.from_numpy(model.predict(inputs, state)["logits"]))
        start = end
    return torch.cat(rows, 1)
