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


_LATER_KEYS = ("split_logits", "rings", "windows", "constants", "parts")


@dataclass(frozen=True)
class Names:
    """Any name that is left out is inferred from the graph."""

    tokens: str | None = None
    logits: str | None = None
    positions: Sequence[str] = ()
    lengths: Sequence[str] = ()
    masks: Mapping[str, str] = field(default_factory=dict)
    caches: Mapping[str, str] = field(default_factory=dict)
    split_logits: Sequence[str] = ()
    rings: Mapping[str, int] = field(default_factory=dict)
    windows: Mapping[str, int] = field(default_factory=dict)
    constants: Mapping[str, float] = field(default_factory=dict)
    parts: Sequence[str] = ()

    def __repr__(self) -> str:
        """Samples' digests cover this, so a later key that is not used must leave it alone."""
        shown = (pair for pair in vars(self).items() if pair[1] or pair[0] not in _LATER_KEYS)
        return f"Names({', '.join(f'{key}={value!r}' for key, value in shown)})"

    def says_what_fills(self, name: str) -> bool:
        return name in (*self.positions, *self.lengths, *self.masks, *self.rings, *self.constants)

    def check(self, *models: "Model") -> None:
        """`models` are the parts of one model."""
        inputs = {name: None for model in models for name in model.inputs}
        outputs = {name: None for model in models for name in model.outputs}
        described = (*self.positions, *self.lengths, *self.masks, *self.rings, *self.constants)
        for name in (self.tokens, *described, *self.windows, *self.caches):
            if name is not None and name not in inputs:
                raise unknown("input in `interface`", name, inputs)
        for name in (self.logits, *self.split_logits, *self.caches.values()):
            if name is not None and name not in outputs:
                raise unknown("output in `interface`", name, outputs)
