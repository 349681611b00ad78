"""Recognise an input as an earlier output, or a slice or transposition of one, by its values.

So it does not matter how the user's code got from one to the other, or whether it made a copy.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_FEWEST_DISTINCT = 8
"""Fewer values than this, as in a mask or a state of zeros, could be equal by chance."""

_NEARBY = 256
_MOST_PLACES = 64


@dataclass(frozen=True)
class View:
    """Where an array's elements lie in a flattened source."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Source:
    """An output. An input was rounded to its own type, so it is compared in that type."""

    def __init__(self, values: np.ndarray) -> None:
        self.shape, self._values = values.shape, values.flatten()
        self._bits: dict[np.dtype, np.ndarray] = {}

    def bits(self, dtype: np.dtype) -> np.ndarray:
        if dtype not in self._bits:
            with np.errstate(over="ignore"):
                self._bits[dtype] = _bits(self._values.astype(dtype, copy=False))
        return self._bits[dtype]


class Sought:
    """An input. The search starts from its largest element, which is the least likely to recur."""

    def __init__(self, values: np.ndarray) -> None:
        self._dtype, self._bits = values.dtype, _bits(np.ascontiguousarray(values))
        flat = self._bits.reshape(-1)
        self._peak = int(np.abs(values).argmax()) if values.size else 0
        nearby = flat[max(self._peak - _NEARBY, 0) : self._peak + _NEARBY]
        self.is_distinctive = len(np.unique(nearby)) >= _FEWEST_DISTINCT

    def as_whole(self, source: Source) -> View | None:
        if np.prod(source.shape) != self._bits.size:
            return None
        ours, theirs = self._bits.reshape(-1), source.bits(self._dtype)
        is_equal = ours[self._peak] == theirs[self._peak] and np.array_equal(ours, theirs)
        return View(self._bits.shape, _strides(self._bits.shape), 0) if is_equal else None

    def within(self, source: Source) -> View | None:
        ours, theirs = self._bits, source.bits(self._dtype)
        index = tuple(map(int, np.unravel_index(self._peak, ours.shape)))
        options = dict.fromkeys((*_strides(source.shape), *_strides(ours.shape), 0))

        def fitting(axis: int, place: int) -> Iterator[int]:
            line = np.moveaxis(ours, axis, -1)[index[:axis] + index[axis + 1 :]]
            for stride in options:
                first = place - index[axis] * stride
                is_inside = first >= 0 and first + (len(line) - 1) * stride < len(theirs)
                if is_inside and np.array_equal(line, _viewed(theirs, line.shape, [stride], first)):
                    yield stride

        for place in np.flatnonzero(theirs == ours[index])[:_MOST_PLACES].tolist():
            strides = tuple(next(fitting(axis, place), -1) for axis in range(ours.ndim))
            offset = place - int(np.dot(index, strides))
            last = offset + int(np.dot(np.subtract(ours.shape, 1), strides))
            is_inside = min(*strides, offset) >= 0 and last < len(theirs)
            if is_inside and np.array_equal(ours, _viewed(theirs, ours.shape, strides, offset)):
                return View(ours.shape, strides, offset)
        return None


def _bits(values: np.ndarray) -> np.ndarray:
    """NumPy compares integers many times faster than it does fp16."""
    return values.view(f"u{values.itemsize}")


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))


def _viewed(
    flat: np.ndarray, shape: tuple[int, ...], strides: Sequence[int], offset: int
) -> np.ndarray:
    steps = [stride * flat.itemsize for stride in strides]
    return np.ndarray(shape, flat.dtype, flat, offset * flat.itemsize, steps)
