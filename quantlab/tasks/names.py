"""The names that a recipe's `interface` gives to a model's inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from quantlab.support.errors import unknown

if TYPE_CHECKING:
    from quantlab.runtime.model import Model

MASK_KINDS: Mapping[str, tuple[float, float]] = {
    "additive": (0.0, -30000.0),
    "visible": (1.0, 0.0),
    "hidden": (0.0, 1.0),
    "write": (1.0, 0.0),
    "keep": (0.0, 1.0),
}
"""A mask's value on the slots that it selects, and on the others. `write` and `keep` select the
current position's slot. The other kinds select every slot that the position attends to."""


@dataclass(frozen=True)
class Names:
    """Any name that is left out is inferred from the graph."""

    tokens: str | None = None
    logits: str | None = None
    positions: Sequence[str] = ()
    lengths: Sequence[str] = ()
    masks: Mapping[str, str] = field(default_factory=dict)
    caches: Mapping[str, str] = field(default_factory=dict)

    def check(self, model: "Model") -> None:
        for name in (self.tokens, *self.positions, *self.lengths, *self.masks, *self.caches):
            if name is not None and name not in model.inputs:
                raise unknown("input in `interface`", name, model.inputs)
        for name in (self.logits, *self.caches.values()):
            if name is not None and name not in model.outputs:
                raise unknown("output in `interface`", name, model.outputs)
