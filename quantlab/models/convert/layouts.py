"""Wrap a causal language model in the inputs and outputs of each layout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.frontend.torch.torch_op_registry import register_torch_op
from torch import Tensor

from quantlab.support.errors import InputError, first_line

Update = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes a layer's number and its new key and value, and returns all its keys and values."""

MASKED = -30000.0
"""Finite, and far enough from fp16's limit that adding a score to it cannot overflow."""


def is_visible(distance: Tensor, window: int | None) -> Tensor:
    """`distance` is how far each key lies behind each query."""
    visible = distance >= 0
    return visible if window is None else torch.logical_and(visible, distance < window)


def _mask(distance: Tensor, window: int | None) -> Tensor:
    return torch.where(is_visible(distance, window), 0.0, MASKED)


class _Layout(torch.nn.Module):
    """Supplies the masks and positions, since those of transformers do not convert."""

    outputs: tuple[str, ...] = ("logits",)

    def __init__(self, lm: Any) -> None:
        super().__init__()
        self.lm, config = lm, lm.config.get_text_config()
        kinds = getattr(config, "layer_types", None) or ()
        self.mixes_windows = "sliding_attention" in kinds
        has_window = self.mixes_windows or not kinds
        self.window = getattr(config, "sliding_window", None) if has_window else None


class Prefill(_Layout):
    def __init__(self, lm: Any, length: int) -> None:
        super().__init__(lm)
        distance = (torch.arange(length)[:, None] - torch.arange(length))[None, None]
        self.register_buffer("positions", torch.arange(length)[None])
        self.register_buffer("causal_mask", _mask(distance, None))
        self.register_buffer("window_mask", _mask(distance, self.window))

    def forward(self, input_ids: Tensor) -> Tensor:
        mask: Any = self.window_mask if self.window else self.causal_mask
        if self.mixes_windows:
            mask = {"full_attention": self.causal_mask, "sliding_attention": self.window_mask}
        return self.lm(
            input_ids=input_ids, attention_mask=mask, position_ids=self.positions, use_cache=False
        ).logits


@torch.library.custom_op("quantlab::write_slot", mutates_args=())
def _write_slot(cache: Tensor, update: Tensor, position: Tensor) -> Tensor:
    """A custom op, since `torch.export` cannot slice at an index that is an input."""
    return cache.index_copy(2, position.long(), update)


@_write_slot.register_fake
def _write_slot_shape(cache: Tensor, update: Tensor, position: Tensor) -> Tensor:
    return torch.empty_like(cache)


@register_torch_op(torch_alias=["quantlab::write_slot"], override=True)
def write_slot(context: Any, node: Any) -> None:
    cache, update, position = (context[name] for name in node.inputs)
    batch, heads, _, width = map(int, cache.shape)
    begin = mb.concat(values=[[0, 0], position, [0]], axis=0)
    end = mb.concat(values=[[batch, heads], mb.add(x=position, y=1), [width]], axis=0)
    if cache.dtype != update.dtype:
        cache = mb.cast(x=cache, dtype="fp32")
    context.add(mb.slice_update(x=cache, update=update, begin=begin, end=end, name=node.name))


class _Cache:
    """The part of transformers' `Cache` that a model uses when given its mask and positions."""

    def __init__(self, update: Update) -> None:
        self._update = update

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        return self._update(layer, key, value)

    def get_seq_length(self, *_: Any) -> int:
        return 0


class _RotaryTables(torch.nn.Module):
    """Tabulates rotations. In fp16, the angle at position 500 would be off by 0.1 or more."""

    def __init__(self, rotary: torch.nn.Module, length: int) -> None:
        super().__init__()
        self.rotary = rotary
        self.register_buffer("positions", torch.arange(length)[None])

    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **options: Any) -> Any:
        tables = self.rotary(x, self.positions, *args, **options)
        return tuple(torch.nn.functional.embedding(position_ids, table[0]) for table in tables)


@contextmanager
def rotary_tables(lm: Any, length: int) -> Iterator[None]:
    """Temporarily replace the model's rotary embeddings with lookup tables."""
    found = [
        (parent, name, child)
        for parent in lm.modules()
        for name, child in parent.named_children()
        if type(child).__name__.endswith("RotaryEmbedding")
    ]
    for parent, name, child in found:
        setattr(parent, name, _RotaryTables(child, length))
    try:
        yield
    finally:
        for parent, name, child in found:
            setattr(parent, name, child)


class CachedLayout(_Layout):
    """`shapes` are those of each layer's key and value caches."""

    slots: Tensor
    mask = staticmethod(_mask)

    def __init__(self, lm: Any, length: int) -> None:
        super().__init__(lm)
        self.register_buffer("slots", torch.arange(length, dtype=torch.int32))
        self.token = torch.zeros(1, 1, dtype=torch.int32)
        self.position = torch.zeros(1, dtype=torch.int32)
        self.shapes: dict[int, list[tuple[int, ...]]] = {}

        def note(layer: int, *new: Tensor) -> Any:
            self.shapes[layer] = [(*t.shape[:2], length, t.shape[3]) for t in new]
            return tuple(t.expand(shape) for t, shape in zip(new, self.shapes[layer], strict=True))

        try:
            with torch.no_grad():
                self._logits(self.token, self.position, note)
        except Exception as error:  # A model with another kind of cache can fail in any way.
            raise InputError(
                f"the model does not run with a plain key and value cache ({first_line(error)}); "
                "use the prefill layout."
            ) from error
        if not self.shapes:
            raise InputError("the model has no key and value cache; use the prefill layout.")

    def common_shapes(self, layout: str) -> list[tuple[int, ...]]:
        first, *others = self.shapes.values()
        if any(shapes != first for shapes in others):
            raise InputError(
                f"the model's layers have caches of different shapes, which the {layout} layout "
                "cannot stack; use the stateful layout."
            )
        return first

    def _logits(self, input_ids: Tensor, position: Tensor, update: Update) -> Tensor:
        distance = (position - self.slots).view(1, 1, 1, -1)
        return self.logits(input_ids, position, distance, update)

    def logits(
        self, input_ids: Tensor, positions: Tensor, distance: Tensor, update: Update
    ) -> Tensor:
        mask: Any = self.mask(distance, None if self.mixes_windows else self.window)
        if self.mixes_windows:
            mask = {"full_attention": mask, "sliding_attention": self.mask(distance, self.window)}
        return self.lm(
            input_ids=input_ids,
            attention_mask=mask,
            position_ids=positions.view(1, positions.shape[0]),
            past_key_values=_Cache(update),
            use_cache=True,
        ).logits


class StepDecoder(CachedLayout):
    """The caches, [layers, 1, heads, length, width], are inputs and outputs."""

    outputs = ("logits", "new_key_cache", "new_value_cache")

    def example(self) -> tuple[Tensor, ...]:
        caches = (torch.zeros(len(self.shapes), *shape) for shape in self.common_shapes("step"))
        return self.token, self.position, *caches

    def forward(
        self, input_ids: Tensor, position: Tensor, key_cache: Tensor, value_cache: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        one_hot = (self.slots == position).float().view(1, 1, -1, 1)
        others = 1 - one_hot
        keys: list[Tensor] = []
        values: list[Tensor] = []

        def update(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            keys.append(key_cache[len(keys)] * others + key * one_hot)
            values.append(value_cache[len(values)] * others + value * one_hot)
            return keys[-1], values[-1]

        return self._logits(input_ids, position, update), torch.stack(keys), torch.stack(values)


class Stateful(CachedLayout):
    """Each layer's caches, [1, heads, length, width], are states."""

    def __init__(self, lm: Any, length: int) -> None:
        super().__init__(lm, length)
        for layer, (keys, values) in self.shapes.items():
            self.register_buffer(f"key_cache_{layer}", torch.zeros(keys))
            self.register_buffer(f"value_cache_{layer}", torch.zeros(values))

    def example(self) -> tuple[Tensor, ...]:
        return self.token, self.position

    def forward(self, input_ids: Tensor, position: Tensor) -> Tensor:
        def write(name: str, new: Tensor) -> Tensor:
            cache = getattr(self, name)
            written = _write_slot(cache, new, position)
            cache.copy_(written)
            return written

        def update(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            return write(f"key_cache_{layer}", key), write(f"value_cache_{layer}", value)

        return self._logits(input_ids, position, update)
