"""Working out how a language model's package is fed, from its inputs and outputs."""

from dataclasses import dataclass

import numpy as np

from quantlab.errors import InputError
from quantlab.runtime.model import Model

FLEXIBLE_LENGTH = 512
"""The window for a package that takes many lengths, as far as it allows."""


@dataclass(frozen=True)
class Interface:
    """The names of a package's inputs and of its logits. `shape` is that of the tokens."""

    tokens: str
    logits: str
    shape: tuple[int, ...]
    vocabulary: int
    mask: str | None = None
    positions: str | None = None

    @property
    def length(self) -> int:
        return self.shape[-1]

    def inputs(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        inputs = {self.tokens: tokens.reshape(self.shape)}
        if self.mask:
            inputs[self.mask] = np.ones(self.shape, np.int32)
        if self.positions:
            inputs[self.positions] = np.arange(self.length, dtype=np.int32).reshape(self.shape)
        return inputs


def find_interface(model: Model) -> Interface:
    needed = [name for name, f in model.input_features.items() if f.default is None]
    mask = next((name for name in needed if "mask" in name.lower()), None)
    positions = next((name for name in needed if "position" in name.lower()), None)
    others = [name for name in needed if name not in (mask, positions)]
    outputs = ["logits"] if "logits" in model.outputs else list(model.outputs)
    if len(others) == 1 and len(outputs) == 1 and not model.states:
        shape = _token_shape(model, others[0])
        logits = model.outputs[outputs[0]].shape or ()
        is_window = len(shape) in (1, 2) and shape[-1] > 1 and shape[-1] == np.prod(shape)
        is_scored = len(logits) >= 2 and logits[-2] in (None, *shape[-1:])
        alike = all(model.inputs[name].shape == model.inputs[others[0]].shape for name in needed)
        if is_window and is_scored and alike and logits[-1] is not None:
            return Interface(others[0], outputs[0], shape, logits[-1], mask, positions)
    signature = ", ".join(f"{name}: {kind}" for name, kind in (model.inputs | model.states).items())
    results = ", ".join(f"{name}: {kind}" for name, kind in model.outputs.items())
    raise InputError(
        "the causal-lm task needs a model from tokens [1, length] to logits [1, length, "
        f"vocabulary], but {model.package.path.name} maps ({signature}) to ({results}). For any "
        "other model, give a folder of .npz files as the data."
    )


def _token_shape(model: Model, name: str) -> tuple[int, ...]:
    shapes = model.input_shapes(name)
    if shapes.enumerated:
        return min(shapes.enumerated, key=lambda shape: abs(shape[-1] - FLEXIBLE_LENGTH))
    if not shapes.ranges:
        return ()
    *batch, (shortest, longest) = shapes.ranges
    length = max(shortest, min(FLEXIBLE_LENGTH, longest or FLEXIBLE_LENGTH))
    return (*(max(smallest, 1) for smallest, _ in batch), length)
