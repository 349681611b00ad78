"""What can fill an input of a decoder. Each kind is data, from which any call's value follows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from quantlab.runtime.features import Shape
from quantlab.tasks.names import MASK_KINDS

Call = tuple[int, int]
"""The position of a call's first token, and the count of its tokens."""

Order = Literal["slots", "shifted", "appended", "prepended", "reversed", "earlier"]

ORDERS: dict[Order, str] = {
    "slots": "each token in its own slot",
    "shifted": "the newest token last",
    "appended": "the cache's slots, and then the new tokens",
    "prepended": "the new tokens, and then the cache's slots",
    "reversed": "the newest token first",
    "earlier": "the tokens of earlier calls in their slots",
}
"""Where attention finds the tokens. Slots that run out are used again, as a ring."""

WRITING = ("write", "keep")


@dataclass(frozen=True)
class Extent:
    """An input's shape, in which `axis`, if there is one, has a place for each token."""

    shape: Shape
    axis: int | None = None

    def of(self, count: int) -> Shape:
        return tuple(count if axis == self.axis else size for axis, size in enumerate(self.shape))

    def spread(self, values: Tensor) -> Tensor:
        """[calls, count] as [calls, *shape]."""
        lined_up = replace(self, shape=(1,) * len(self.shape)).of(values.shape[1])
        return values.reshape(-1, *lined_up).expand(-1, *self.of(values.shape[1]))


@dataclass(frozen=True)
class Tokens:
    extent: Extent

    def __str__(self) -> str:
        return "the tokens"


@dataclass(frozen=True)
class Link:
    """An output of the part before."""

    extent: Extent
    output: str

    def __str__(self) -> str:
        return f"the output '{self.output}' of the part before"


@dataclass(frozen=True)
class Given:
    """The caller has its value, such as an encoder's output."""

    shape: Shape

    def __str__(self) -> str:
        return "an output of the encoder"


@dataclass(frozen=True)
class Cache:
    """`output` is its next value or, along `axis`, ends with new slots for the caller to write."""

    shape: Shape
    output: str
    axis: int | None = None

    def renewed(
        self, old: Tensor, new: Tensor, call: Call, write: Callable[..., Tensor] | None = None
    ) -> Tensor:
        """`write` stands in for `index_copy`."""
        if self.axis is None:
            return new
        start, count = call
        slots = torch.arange(start, start + count, device=old.device) % self.shape[self.axis]
        return (write or Tensor.index_copy)(
            old, self.axis, slots, new.narrow(self.axis, -count, count)
        )

    def __str__(self) -> str:
        how = "replaced by" if self.axis is None else "given its new slots from"
        return f"a cache, which starts at zero and is {how} the output '{self.output}'"


@dataclass(frozen=True)
class Constant:
    extent: Extent
    value: float
    reason: str = "as `interface` says"

    def at(self, starts: Tensor, count: int) -> Tensor:
        value = torch.tensor(self.value, device=starts.device)
        return value.expand(len(starts), *self.extent.of(count))

    def __str__(self) -> str:
        return f"{self.value:g}, {self.reason}"


@dataclass(frozen=True)
class Counter:
    """Each token's position, counted from `first` and modulo `period`. With no axis for the
    tokens, it is that of the call's first token, or of its last."""

    extent: Extent
    first: int = 0
    of_last: bool = False
    period: int | None = None

    def at(self, starts: Tensor, count: int) -> Tensor:
        positions = _positions(starts, count)
        if self.extent.axis is None:
            positions = positions[:, -1:] if self.of_last else positions[:, :1]
        return self.extent.spread(
            self.first + (positions % self.period if self.period else positions)
        )

    def __str__(self) -> str:
        one = f"the call's {'last' if self.of_last else 'first'} token"
        ring = f", modulo {self.period}" if self.period else ""
        whose = one if self.extent.axis is None else "each token"
        return f"the position of {whose}, from {self.first}{ring}"


@dataclass(frozen=True)
class Mask:
    """A value for each slot along the axis `slots`, and perhaps a row of them for each token.

    `kind` is None if the graph reads only the mask's length. With `spare`, that length grows: it is
    the count of the tokens so far, and that many more. A token attends to the last `window`.
    """

    extent: Extent
    slots: int
    kind: str | None
    order: Order = "slots"
    spare: int | None = None
    window: int | None = None

    def shape(self, start: int, count: int) -> Shape:
        shape = list(self.extent.of(count))
        shape[self.slots] = shape[self.slots] if self.spare is None else start + count + self.spare
        return tuple(shape)

    def at(self, starts: Tensor, count: int) -> Tensor:
        """One that grows has the length that it has in the last of these calls."""
        shape = self.shape(0 if self.spare is None else int(starts[-1]), count)
        if self.kind is None:
            return torch.zeros((), device=starts.device).expand(len(starts), *shape)
        positions = _positions(starts, count)[:, :, None]
        slots = torch.arange(shape[self.slots], device=starts.device)
        if self.kind in WRITING:
            picked = slots == positions % len(slots)
        else:
            held = self._held(starts[:, None, None], count, slots)
            picked = (held >= 0) & (held <= positions)
            picked &= positions - held < self.window if self.window else True
        if self.extent.axis is None:
            picked = picked.any(1)
        elif self.extent.axis > self.slots:
            picked = picked.mT
        return torch.where(picked, *MASK_KINDS[self.kind]).reshape(-1, *shape)

    def _held(self, start: Tensor, count: int, slots: Tensor) -> Tensor:
        """The position of the token in each slot during a call; negative if there is none."""
        size, last = len(slots), start + count - 1
        if self.order in ("slots", "earlier"):
            last = last if self.order == "slots" else start - 1
            return last - (last - slots) % size
        if self.order in ("shifted", "reversed"):
            return last - (slots.flip(0) if self.order == "shifted" else slots)
        stored = max(size - count, 1)
        own = slots if self.order == "appended" else (slots - count) % size
        return torch.where(
            own < stored, start - 1 - (start - 1 - own) % stored, start + own - stored
        )

    def __str__(self) -> str:
        more = f", and {self.spare} more" if self.spare else ""
        length = "" if self.spare is None else f", as long as the tokens so far{more}"
        if self.kind is None:
            return f"zeros{length}; only its length is read"
        if self.kind in WRITING:
            return f"a `{self.kind}` mask of the slots that the call fills{length}"
        window = f", of the last {self.window} tokens" if self.window else ""
        return f"a causal `{self.kind}` mask{length}{window}, with {ORDERS[self.order]}"


Computed = Constant | Counter | Mask
"""The feeds whose values follow from the position alone. `at` gives [calls, *shape]."""

Feed = Tokens | Link | Given | Cache | Computed


def _positions(starts: Tensor, count: int) -> Tensor:
    return starts[:, None] + torch.arange(count, device=starts.device)
