"""Weights for the executor that are made when an op reads them, and held only within the store."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from quantlab.mil.program import Op
from quantlab.runtime.store import Store

Maker = Callable[[], Tensor]


class LazyWeights(Mapping[Op, Tensor]):
    """A maker must give the same values each time that it is called."""

    def __init__(self) -> None:
        self._makers: dict[Op, Maker] = {}
        self._store = Store()

    def put(self, ops: Iterable[Op], make: Maker | None) -> None:
        """Give the ops that define one constant a new value or, with None, their own again."""
        for op in ops:
            self._store.forget(self._makers.pop(op, None))
            if make is not None:
                self._makers[op] = make

    def of(self, constants: Iterable[Any], make: Callable[[Any], Tensor]) -> Self:
        """`put` for each site or vector."""
        for constant in constants:
            self.put(constant.ops, lambda constant=constant: make(constant))  # type: ignore[misc]
        return self

    def __getitem__(self, op: Op) -> Tensor:
        return self._store.get(self._makers[op], self._makers[op])

    def __contains__(self, op: object) -> bool:
        return op in self._makers

    def __iter__(self) -> Iterator[Op]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


class TrackedWeights(LazyWeights):
    """For one backward pass, with makers that are differentiable.

    Each weight has one place in autograd's graph, so it gets one gradient, the sum over its uses.
    That place holds no values, so the store can drop them.
    """

    def __init__(self) -> None:
        super().__init__()
        self._places: dict[Maker, Tensor | None] = {}

    def __getitem__(self, op: Op) -> Tensor:
        make = again = self._makers[op]
        if make not in self._places:
            # What the maker saves must stay, as recomputing a block does not call it again.
            with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
                whole = make()
                self._places[make] = _Hollow.apply(whole) if whole.requires_grad else None
            again = whole.detach
        value, place = self._store.get(make, again), self._places[make]
        return value if place is None else _Filled.apply(place, value)


class _Hollow(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, whole: Tensor) -> Tensor:
        return whole.new_zeros(()).expand(whole.shape)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Filled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, place: Tensor, value: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
