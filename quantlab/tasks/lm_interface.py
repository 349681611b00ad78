"""Working out how a language model's package is fed, from its inputs and outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from quantlab.errors import InputError
from quantlab.runtime.graph import downstream
from quantlab.runtime.model import Model
from quantlab.tasks.step_interface import Names, StepInterface, find_step_interface, table_rows
from quantlab.tasks.step_masks import Mask, mask_kind, zero_inputs

FLEXIBLE_LENGTH = 512
"""The window for a package that takes many lengths, as far as it allows."""


@dataclass(frozen=True)
class Interface:
    """The names of a package's inputs and of its logits, if it takes a whole window a call.

    `shape` is that of the tokens. `mask` marks padding; `square_masks` have a row per position.
    """

    tokens: str
    logits: str
    shape: tuple[int, ...]
    vocabulary: int
    mask: str | None = None
    positions: str | None = None
    square_masks: Mapping[str, Mask] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return self.shape[-1]

    def inputs(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        inputs = {self.tokens: tokens.reshape(self.shape)}
        if self.mask:
            inputs[self.mask] = np.ones(self.shape, np.int32)
        if self.positions:
            inputs[self.positions] = np.arange(self.length, dtype=np.int32).reshape(self.shape)
        for name, mask in self.square_masks.items():
            rows = mask.at(torch.arange(self.length)).numpy()
            inputs[name] = rows.reshape(*mask.shape[:-2], self.length, self.length)
        return inputs


def find_interface(model: Model, names: Names | None = None) -> Interface | StepInterface:
    """A package in which only inputs of one element are looked up takes one token a call."""
    names = names or Names()
    names.check(model)
    function = model.executors[0].function
    integers = [name for name, kind in model.inputs.items() if not kind.dtype.is_float]
    looked_up = [names.tokens] if names.tokens else [n for n in integers if table_rows(function, n)]
    if looked_up and all(np.prod(_token_shape(model, name)) == 1 for name in looked_up):
        return find_step_interface(model, names)

    squares = _square_masks(model, looked_up, names)
    needed = [n for n, f in model.input_features.items() if f.default is None and n not in squares]
    mask = next((n for n in needed if "mask" in n.lower() or n in names.masks), None)
    positions = next((n for n in needed if "position" in n.lower() or n in names.positions), None)
    others = [name for name in needed if name not in (mask, positions)]
    logits_name = names.logits or "logits"
    outputs = [logits_name] if logits_name in model.outputs else list(model.outputs)
    if len(others) == 1 and len(outputs) == 1:
        shape = _token_shape(model, others[0])
        logits = model.outputs[outputs[0]].shape or ()
        is_window = len(shape) in (1, 2) and shape[-1] > 1 and shape[-1] == np.prod(shape)
        is_scored = len(logits) >= 2 and logits[-2] in (None, *shape[-1:])
        alike = all(model.inputs[name].shape == model.inputs[others[0]].shape for name in needed)
        if is_window and is_scored and alike and logits[-1] is not None:
            masks = {
                name: Mask(kind, (*[1] * (len(model.inputs[name].shape or ()) - 1), shape[-1]))
                for name, kind in squares.items()
            }
            return Interface(others[0], outputs[0], shape, logits[-1], mask, positions, masks)
    signature = ", ".join(f"{name}: {kind}" for name, kind in (model.inputs | model.states).items())
    results = ", ".join(f"{name}: {kind}" for name, kind in model.outputs.items())
    raise InputError(
        "the causal-lm task needs a model from tokens [1, length] to logits [1, length, "
        "vocabulary], or one that takes a token a call and has a cache, but "
        f"{model.package.path.name} maps ({signature}) to ({results}). Name its inputs under "
        "`interface` in a recipe or, for any other model, give a folder of .npz files as the data."
    )


def _square_masks(model: Model, tokens: list[str], names: Names) -> dict[str, str]:
    """The kind of each input that says which positions each position attends to."""
    plain, kinds = model.executors[0], {}
    for name, declared in model.inputs.items():
        if tokens and len(declared.shape or ()) == 4:
            data = downstream(plain.function, [*tokens, *model.states], stop=("shape",))
            kind = names.masks.get(name) or mask_kind(plain, name, zero_inputs(model), data, ())
            if kind:
                kinds[name] = kind
    return kinds


def _token_shape(model: Model, name: str) -> tuple[int, ...]:
    shapes = model.input_shapes(name)
    if shapes.enumerated:
        return min(shapes.enumerated, key=lambda shape: abs(shape[-1] - FLEXIBLE_LENGTH))
    if not shapes.ranges:
        return ()
    *batch, (shortest, longest) = shapes.ranges
    length = max(shortest, min(FLEXIBLE_LENGTH, longest or FLEXIBLE_LENGTH))
    return (*(max(smallest, 1) for smallest, _ in batch), length)
