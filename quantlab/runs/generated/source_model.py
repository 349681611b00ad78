"""Run the model that a package was converted from, on many rows at once and with a cache.

A package takes one sequence a call, and most have no cache, so each token that it wrote would cost
a pass over a whole window, or over all its weights. Its source has the same weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.cache_utils import DynamicLayer

from quantlab.mil.package import Package
from quantlab.models.convert.forecast import LIBRARIES
from quantlab.models.convert.lazy_tensor import LazyTensor
from quantlab.models.convert.pretrained import load_pretrained
from quantlab.models.convert.source import find_source
from quantlab.runs.generated.passages import CannotWriteError, Step
from quantlab.runtime import store
from quantlab.support import memory
from quantlab.support.errors import InputError
from quantlab.support.heap import releasing_freed
from quantlab.support.quiet import silenced
from quantlab.tasks.tokenizer import pinned_source

_ROWS = 64
"""Enough that the products, and not reading the weights, take most of a step."""
_LENGTH = 128
_SHORTEST = 96
_CACHE_BYTES = 4e8
"""The cache may take this, or a byte for each weight. It never depends on `memory`, since the
shape of a batch decides the text."""


class SourceModel:
    """Its weights stay in their files, and are held in fp32 only while the store has room.

    A batch has `rows` of `length` tokens. A row ends a passage at one of the `stops`.
    """

    def __init__(self, package: Package) -> None:
        self._model = _load(package)
        self._store = store.Store()
        for module in self._model.modules():
            self._hold_weights(module)
        ends = self._model.generation_config.eos_token_id
        self.stops = set(ends if isinstance(ends, list) else [ends]) - {None}
        with silenced(), torch.inference_mode(), store.bounded(0):
            outputs = self._model(torch.tensor([[0]]), use_cache=True)
            layers = getattr(getattr(outputs, "past_key_values", None), "layers", None)
        if not layers:
            raise CannotWriteError("its source model keeps no cache of keys and values")
        held = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        self._token_bytes = max(1, sum(t.nbytes for t in held if t is not None))
        self._sizes = [weight.numel() for weight in self._model.parameters()]
        tokens = int(max(_CACHE_BYTES, sum(self._sizes)) / self._token_bytes)
        positions = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        self.length = min(_LENGTH, max(_SHORTEST, tokens // _ROWS), positions or _LENGTH)
        self.rows = min(_ROWS, max(1, tokens // self.length))

    @contextmanager
    def batch(self, vocabulary: int) -> Iterator[Step]:
        """Starts with an empty cache. Rows of the head beyond `vocabulary` are padding."""
        fixed = LIBRARIES + self.rows * self.length * self._token_bytes + 6 * max(self._sizes)
        memory.require(fixed, "writing calibration text", "give other `calibration.data`")
        cache = None

        def step(tokens: Tensor) -> Tensor:
            nonlocal cache
            outputs = self._model(tokens[:, None], past_key_values=cache, use_cache=True)
            if cache is None:
                cache = outputs.past_key_values
                cache.layers[:] = [
                    _Reserved(layer, self.length) if type(layer) is DynamicLayer else layer
                    for layer in cache.layers
                ]
            if not (logits := outputs.logits[:, -1, :vocabulary]).amax(-1).isfinite().all():
                raise CannotWriteError("its source model gives NaN or inf")
            return logits

        room = min(store.room(), memory.allowed_bytes(fixed) - fixed)
        with silenced(), torch.inference_mode(), store.bounded(room), releasing_freed(fixed + room):
            yield step

    def _hold_weights(self, module: Any) -> None:
        """While a module runs, it has real tensors in place of its lazy ones."""
        lazy = {n: p for n, p in module._parameters.items() if isinstance(p, LazyTensor)}
        if lazy and not isinstance(module, torch.nn.Embedding):
            module.register_forward_pre_hook(partial(_put_real, self._store, lazy))
            module.register_forward_hook(lambda own, *_: own._parameters.update(lazy))


def _put_real(held: store.Store, lazy: dict[str, LazyTensor], module: Any, _: Any) -> None:
    for name, weight in lazy.items():
        module._parameters[name] = held.get(id(weight), weight.loaded)


class _Reserved(DynamicLayer):
    """A layer of the cache that grows in place. transformers' own copies itself at every step."""

    def __init__(self, first: Any, length: int) -> None:
        self.__dict__ = dict(vars(first))
        pair = first.keys, first.values
        self._whole = [t.new_empty(*t.shape[:-2], length, t.shape[-1]) for t in pair]
        self._count = 0
        self.update(*pair)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, self._count = self._count, self._count + keys.shape[-2]
        for whole, new in zip(self._whole, (keys, values), strict=True):
            whole[..., start : self._count, :] = new
        self.keys, self.values = (whole[..., : self._count, :] for whole in self._whole)
        return self.keys, self.values


def _load(package: Package) -> Any:
    if (name := pinned_source(package)) is None:
        raise CannotWriteError("the model that it was converted from is not here")
    try:
        source = find_source(name, "causal-lm")
        if source.digest == package.metadata.get("quantlab.revision"):
            return load_pretrained(AutoModelForCausalLM, source, "causal language model")[0].eval()
    except InputError as error:
        raise CannotWriteError(f"its source did not open ({str(error).rstrip('.')})") from error
    raise CannotWriteError("the model that it was converted from has changed since")
