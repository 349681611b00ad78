"""The NumPy form of a lazy weight, which coremltools takes for an array.

It stays lazy through casts, transposes and reshapes, which is all that happens to most weights on
their way to the weight file. Anything else, such as folding a scale into it, gets the real values.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from coremltools.converters.mil.mil.passes.defs.quantization import add_fp16_cast
from coremltools.converters.mil.mil.passes.pass_registry import register_pass
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch.utils._pytree import tree_map

SMALLEST_LAZY = 2**12
"""In elements."""

CAST_PASS = "quantlab::fp16_cast"

_PIECE = 2**20
_DTYPES = {np.dtype(np.float32): torch.float32, np.dtype(np.float16): torch.float16}
_RESHAPES = (np.reshape, np.expand_dims, np.squeeze, np.ravel)


class LazyArray(NDArrayOperatorsMixin):
    """It passes `isinstance` but is no subclass of `ndarray`. NumPy would read the memory of a
    subclass directly, whereas it must ask this class for the values."""

    __class__ = np.ndarray  # type: ignore[assignment]

    def __init__(self, tensor: Any, dtype: np.dtype) -> None:
        self._tensor, self.dtype = tensor, dtype
        self.shape, self.ndim, self.size = tuple(tensor.shape), tensor.ndim, tensor.numel()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._tensor.stored().to(_DTYPES[self.dtype]).numpy(), dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if all(type(p) is int or (isinstance(p, slice) and (p.step or 1) > 0) for p in parts):
            return self._of(self._tensor[index])
        return np.asarray(self)[index]

    def __ne__(self, other: Any) -> Any:
        # Some passes compare every constant with itself.
        if other is self and not self._tensor.stored().amax().isnan():
            return np.broadcast_to(False, self.shape)
        return np.not_equal(self, other)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(type(out) is LazyArray for out in options.get("out", ())):
            return NotImplemented
        return getattr(ufunc, method)(*map(_real, inputs), **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if args and args[0] is self:
            if function in _RESHAPES and kwargs.get("order", "C") == "C":
                blank = np.broadcast_to(False, self.shape)
                return self.reshape(function(blank, *args[1:], **kwargs).shape)
            if function in (np.transpose, np.shape, np.ndim, np.size):
                return function.__wrapped__(*args, **kwargs)
            if function is np.allclose and len(args) == 2 and np.shape(args[1]) == self.shape:
                pairs = zip(*map(_pieces, args), strict=True)
                return all(np.allclose(*pair, **kwargs) for pair in pairs)
        return function(*tree_map(_real, args), **tree_map(_real, kwargs))

    def astype(self, dtype: Any, **options: Any) -> Any:
        if np.dtype(dtype) in (self.dtype, np.float16) and not options:
            return LazyArray(self._tensor, np.dtype(dtype))
        return np.asarray(self).astype(dtype, **options)

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        if order != "C":
            return np.asarray(self).reshape(*shape, order=order)  # type: ignore[call-overload]
        blank = np.broadcast_to(False, self.shape).reshape(*shape)
        return self._of(self._tensor.reshape(blank.shape))

    def transpose(self, *axes: Any) -> Any:
        given = np.ravel(axes).tolist() if axes and axes[0] is not None else range(self.ndim)[::-1]
        return self._of(self._tensor.permute(*given))

    T = property(transpose)

    def flatten(self, order: str = "C") -> Any:
        return self.reshape(-1, order=order)

    def diagonal(self, *where: int) -> Any:
        return self._of(self._tensor.diagonal(*where))

    def _of(self, tensor: Any) -> Any:
        if not hasattr(tensor, "stored"):  # A copy of a weight that is held in memory.
            return tensor.numpy().astype(self.dtype)
        array = LazyArray(tensor, self.dtype)
        return array if array.size >= SMALLEST_LAZY else np.array(array)[()]


def _real(value: Any) -> Any:
    return np.asarray(value) if type(value) is LazyArray else value


def _pieces(array: Any) -> Iterator[np.ndarray]:
    """The elements in order, a few at a time."""
    is_lazy = type(array) is LazyArray
    flat: Any = (array._tensor.stored() if is_lazy else np.asarray(array)).reshape(-1)
    for start in range(0, len(flat), _PIECE):
        piece = flat[start : start + _PIECE]
        yield piece.to(_DTYPES[array.dtype]).numpy() if is_lazy else piece


@register_pass(namespace="quantlab", override=True)
class fp16_cast(add_fp16_cast):
    """coremltools' pass, whose own test for overflow takes over 30 bytes for each element."""

    @staticmethod
    def fp16_overflow(op: Any) -> bool:
        """Values from 1e38 up stand for infinity, and so may become it."""
        constants = (
            var.op.val.val
            for bound in op.inputs.values()
            for var in (bound if isinstance(bound, list | tuple) else [bound])
            if var.op is not None
            and var.op.op_type == "const"
            and var.is_tensor_or_scalar_of(dtype="fp32")
        )
        sizes = (np.abs(piece) for constant in constants for piece in _pieces(constant))
        return any(((size > 65504) & (size < 1e38)).any() for size in sizes)
