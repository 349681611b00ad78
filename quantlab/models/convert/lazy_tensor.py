"""Weights that stay in their checkpoint, and are read each time that an op needs their values.

A `LazyTensor` is an fp32 tensor with no memory of its own. Ops that only move its elements give
another one. Any other op gets the real values, so no result differs from that of a plain tensor.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental import proxy_tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import modeling_utils

from quantlab.models.convert.checkpoint import StoredTensor, read_header
from quantlab.models.convert.lazy_array import SMALLEST_LAZY, LazyArray

aten = torch.ops.aten

_COPIES = (aten.cat.default, aten.stack.default, aten.clone.default, aten._unsafe_view.default)
"""With views, these are what transformers uses to fuse, split and reorder weights on loading."""


@dataclass
class _Memory:
    """What a tensor and its views share. `read` gives the values in their stored precision.
    Once an op has written to them, they are `held` in fp32."""

    read: Callable[[], Tensor]
    held: Tensor | None = None


class LazyTensor(Tensor):
    _memory: _Memory
    _view: Callable[[Tensor], Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, like: Tensor, memory: _Memory, view: Callable[[Tensor], Tensor] = lambda whole: whole
    ) -> "LazyTensor":
        with torch.inference_mode(False):  # torch cannot make an inference tensor a view.
            self = Tensor._make_wrapper_subclass(
                cls, like.shape, like.stride(), like.storage_offset(), dtype=torch.float32
            )
        self._memory, self._view = memory, view
        return self

    def stored(self) -> Tensor:
        """The values in any precision that holds them exactly. They may be read-only."""
        held = self._memory.held
        return self._view(self._memory.read() if held is None else held)

    def loaded(self, hold: bool = False) -> Tensor:
        if hold and self._memory.held is None:
            self._memory.held = self._memory.read().to(torch.float32, copy=True)
        return self.stored().float()

    def numpy(self, *, force: bool = False) -> Any:
        return LazyArray(self.detach(), np.dtype(np.float32))

    def tolist(self) -> Any:
        return self.loaded().tolist()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        if not isinstance(new, LazyTensor):
            if new.dtype != torch.float32:
                raise TypeError(f"a weight is replaced by one in {new.dtype}")
            new = LazyTensor(new, _Memory(new.detach, new.detach()))
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self._memory, self._view = new._memory, new._view

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}

        def call(change: Callable[[Any], Any], given: Any = args) -> Any:
            changed, options = tree_map_only(LazyTensor, change, (given, kwargs))
            return op(*changed, **options)

        if op.is_view and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # An op such as `reshape` may return either a view or a copy.
        if op.is_view and op is not aten.view.dtype:
            return _viewed(args[0], lambda tensor: op(tensor, *args[1:], **kwargs))
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if op in _COPIES and all(isinstance(t, cls) and t._memory.held is None for t in tensors):
            # A later write to an operand must not reach the copy.
            frozen = tree_map_only(cls, lambda t: cls(t, _Memory(t._memory.read), t._view), args)
            return cls(call(_meta), _Memory(partial(call, cls.stored, frozen)))
        if op is aten.embedding.default:
            return call(cls.stored).float()
        return call(partial(cls.loaded, hold=op.is_view or op._schema.is_mutable))


def _meta(tensor: Tensor) -> Tensor:
    whole = torch.empty(2**60, device="meta")
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _viewed(base: LazyTensor, view: Callable[[Tensor], Any]) -> Any:
    """`view` gives one view, or a list of them."""
    memory, first, result = base._memory, base._view, view(_meta(base))
    if isinstance(result, Tensor):
        return LazyTensor(result, memory, lambda whole: view(first(whole)))
    return [_viewed(base, lambda t, i=i: view(t)[i]) for i in range(len(result))]  # type: ignore[misc]


def _mapped(stored: StoredTensor) -> Tensor:
    """The mapping ends with the tensor, so that the pages of a model do not add up."""
    dtype, span = modeling_utils.str_to_torch_dtype[stored.dtype], stored.span
    if span.start == span.stop:
        return torch.empty(stored.shape, dtype=dtype)
    data = np.memmap(stored.file, np.uint8, "c", span.start, span.stop - span.start)
    if span.start % dtype.itemsize:
        data = data.copy()
    return torch.frombuffer(data, dtype=dtype).view(stored.shape)


class _Shard:
    """The part of `safetensors.safe_open` that transformers loads a model through."""

    def __init__(self, file: str, *_: Any, **__: Any) -> None:
        self._tensors = read_header(Path(file))
        self.keys = self._tensors.keys

    def get_slice(self, name: str) -> Tensor:
        stored = self._tensors[name]
        like = torch.empty(stored.shape, device="meta")
        is_large = like.ndim > 1 and like.numel() >= SMALLEST_LAZY
        if is_large and stored.dtype in ("BF16", "F16", "F32"):
            return LazyTensor(like, _Memory(partial(_mapped, stored)))
        return _mapped(stored).clone()

    def __exit__(self, *_: Any) -> None:
        pass


def loading_lazily() -> AbstractContextManager[None]:
    """Have `from_pretrained` give lazy weights. It has no argument for how files are read."""
    return _replaced(modeling_utils, "safe_open", _Shard)


def tracing_lazily() -> AbstractContextManager[None]:
    """Have `make_fx` take lazy weights for constants, as it does plain ones."""
    return _replaced(proxy_tensor, "HANDLED_TYPES", (*proxy_tensor.HANDLED_TYPES, LazyTensor))


@contextmanager
def _replaced(module: object, name: str, value: object) -> Iterator[None]:
    usual = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, usual)
