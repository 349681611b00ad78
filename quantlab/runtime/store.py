"""One bound on the tensors that outlive an op: decoded weights, and what a stage keeps.

A weight that does not fit is decoded again when it is next read. Any other tensor moves to a mapped
file. Neither changes a value or its layout, so results do not depend on the bound.
"""

import os
import tempfile
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from quantlab.support.cache import cache_root
from quantlab.support.errors import writing
from quantlab.support.memory import allowed_bytes

T = TypeVar("T")

_KEPT_SHARE = 0.7
"""Of the room. The rest is always left for weights."""

_COLD_SHARE = 0.2
"""The same for tensors that are seldom read, and so lose little on disk."""

SMALLEST_MAPPED = 2**16
"""A file for fewer bytes than this would cost more than it saves."""

clock = count().__next__


class _Ledger:
    """`bytes` is the size of all counted tensors that are still alive, whoever holds them."""

    def __init__(self) -> None:
        self.room, self.bytes = allowed_bytes() / 2, 0
        self.counted: weakref.WeakSet[Any] = weakref.WeakSet()
        self.mapped: weakref.WeakSet[Any] = weakref.WeakSet()
        self.stores: weakref.WeakSet[Store] = weakref.WeakSet()

    def add(self, size: int) -> None:
        self.bytes += size


_ledger = _Ledger()


class Store:
    """Values that can be made again, held for as long as there is room.

    A model's weights are read in a cycle, in which dropping the least recently used would drop each
    just before its turn. So a value displaces only those that have gone unread since it was last
    read itself.
    """

    def __init__(self) -> None:
        self.values: dict[Hashable, Any] = {}
        self.read_at: dict[Hashable, int] = {}
        self.bytes = 0
        _ledger.stores.add(self)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        before, self.read_at[key] = self.read_at.get(key, -1), clock()
        if (value := self.values.get(key)) is None:
            # A tensor made in inference mode could not be used for gradients later.
            with torch.inference_mode(False), torch.no_grad():
                value = counted(make())
            if _size(value) < SMALLEST_MAPPED or make_room(0, before):
                self.values[key] = value
                self.bytes += _size(value)
        return value

    def drop(self, key: Hashable) -> None:
        self.bytes -= _size(self.values.pop(key, None))

    def forget(self, key: Hashable) -> None:
        self.drop(key)
        self.read_at.pop(key, None)

    def clear(self) -> None:
        self.values, self.bytes = {}, 0


@contextmanager
def bounded(size: float) -> Iterator[None]:
    """Set the room, in bytes. By default it is half of what quantlab may use."""
    before, _ledger.room = _ledger.room, size
    try:
        make_room(0, clock())
        yield
    finally:
        _ledger.room = before


def room() -> float:
    return _ledger.room


def counted(value: T) -> T:
    """Count a tensor against the room until its memory is freed."""
    if isinstance(value, Tensor) and not _is_known(storage := value.untyped_storage()):
        _ledger.counted.add(storage)
        _ledger.add(storage.nbytes())
        weakref.finalize(storage, _ledger.add, -storage.nbytes()).atexit = False
    return value


def make_room(size: float, unread_since: int) -> bool:
    """Drop old values of the stores until `size` more bytes fit. Returns whether they do."""
    if _ledger.bytes + size > _ledger.room:
        old = [
            (read_at, store, key)
            for store in list(_ledger.stores)
            for key in list(store.values)
            if (read_at := store.read_at[key]) < unread_since
            and _size(store.values.get(key)) >= SMALLEST_MAPPED
        ]
        for _, store, key in sorted(old, key=lambda entry: entry[0]):
            store.drop(key)
            if _ledger.bytes + size <= _ledger.room:
                break
    return _ledger.bytes + size <= _ledger.room


def kept(value: T, is_cold: bool = False) -> T:
    """A tensor or array to hold for long: itself if there is room, or else a mapped copy."""
    if isinstance(value, np.ndarray) and value.nbytes >= SMALLEST_MAPPED:
        is_plain = value.flags.writeable and value.flags.c_contiguous
        return kept(torch.from_numpy(value if is_plain else value.copy()), is_cold).numpy()  # type: ignore[return-value]
    if not isinstance(value, Tensor) or _is_known(storage := value.untyped_storage()):
        return value
    size, limit = storage.nbytes(), (_COLD_SHARE if is_cold else _KEPT_SHARE) * _ledger.room
    others = _ledger.bytes - sum(store.bytes for store in list(_ledger.stores))
    if size < SMALLEST_MAPPED:
        return value
    if others + size <= limit and make_room(size, clock()):
        return counted(value)
    return _mapped(value) if value.is_cpu and not value.requires_grad else counted(value)  # type: ignore[return-value]


def _mapped(tensor: Tensor) -> Tensor:
    """The file is in the cache's folder unless that is read-only, as the temporary one may be in
    memory. It has no name once it is mapped, so not even a killed run leaves it behind."""
    source, folder = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()), cache_root()
    with writing(f"the cache at {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        place = folder if os.access(folder, os.W_OK) else None
        with tempfile.NamedTemporaryFile(dir=place, buffering=2**16) as file:
            file.write(source.numpy().data)
            file.flush()
            storage: Any = torch.UntypedStorage.from_file(file.name, True, len(source))
    _ledger.mapped.add(storage)
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_known(storage: torch.UntypedStorage) -> bool:
    return storage in _ledger.counted or storage in _ledger.mapped


def _size(value: object) -> int:
    return value.nbytes if isinstance(value, Tensor) else 0
