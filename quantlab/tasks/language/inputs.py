"""Working out how a language model's package is fed, from its inputs and outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from quantlab.runtime.graph import downstream
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError
from quantlab.tasks.calls import last_op, needed_inputs, signature
from quantlab.tasks.names import MASK_KINDS, Names
from quantlab.tasks.step_interface import StepInterface, find_step_interface, table_rows
from quantlab.tasks.step_masks import Mask, mask_kind, zero_inputs

FLEXIBLE_LENGTH = 512
"""The window for a package that takes many lengths, as far as it allows."""


@dataclass(frozen=True)
class LanguageInputs:
    """The names of a package's inputs and of its logits, if it takes a whole window a call.

    `shape` is that of the tokens, and `fixed` holds the masks and positions of every window.
    `is_softmax` is true if the output holds probabilities.
    """

    tokens: str
    logits: str
    shape: tuple[int, ...]
    vocabulary: int
    fixed: Mapping[str, np.ndarray] = field(default_factory=dict)
    is_softmax: bool = False

    @property
    def length(self) -> int:
        return self.shape[-1]

    def inputs(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        return {self.tokens: tokens.reshape(self.shape), **self.fixed}


def find_interface(model: Model, names: Names | None = None) -> LanguageInputs | StepInterface:
    """A package in which only inputs of one element are looked up takes one token a call."""
    names = names or Names()
    names.check(model)
    function = model.executors[0].function
    integers = [name for name, kind in model.inputs.items() if not kind.dtype.is_float]
    looked_up = [names.tokens] if names.tokens else [n for n in integers if table_rows(function, n)]
    if looked_up and all(np.prod(_token_shape(model, name)) == 1 for name in looked_up):
        step = find_step_interface(model, names)
        if last_op(model, step.logits) == "softmax":
            raise InputError(
                f"the output '{step.logits}' holds probabilities; a model that takes a token a "
                "call must return logits."
            )
        return step

    masks = [
        name
        for name, declared in model.inputs.items()
        if name in names.masks or "mask" in name.lower() or len(declared.shape or ()) == 4
    ]
    counters = {name: 0 for name in model.inputs if "position" in name.lower()}
    counters |= dict.fromkeys(names.positions, 0) | dict.fromkeys(names.lengths, 1)
    others = [name for name in needed_inputs(model) if name not in (*masks, *counters)]
    logits_name = names.logits or "logits"
    outputs = [logits_name] if logits_name in model.outputs else list(model.outputs)
    if len(others) != 1 or len(outputs) != 1:
        raise _unfit(model)
    tokens, shape = others[0], _token_shape(model, others[0])
    logits = model.outputs[outputs[0]].shape or ()
    is_window = len(shape) in (1, 2) and shape[-1] > 1 and shape[-1] == np.prod(shape)
    if not is_window or len(logits) < 2 or logits[-2] not in (None, shape[-1]) or not logits[-1]:
        raise _unfit(model)

    fixed = {name: _mask(model, name, tokens, shape[-1], names) for name in masks}
    for name, first in counters.items():
        own = _window_shape(model, name, shape[-1], 1)
        if np.prod(own) != shape[-1]:
            raise _unfit(model)
        fixed[name] = np.arange(first, first + shape[-1], dtype=np.int32).reshape(own)
    is_softmax = last_op(model, outputs[0]) == "softmax"
    return LanguageInputs(tokens, outputs[0], shape, logits[-1], fixed, is_softmax)


def _unfit(model: Model) -> InputError:
    return InputError(
        "the causal-lm task needs a model from tokens [1, length] to logits [1, length, "
        "vocabulary], or one that takes a token a call and has a cache, but "
        f"{model.package.path.name} {signature(model)}. Name its inputs under "
        "`interface` in a recipe or, for any other model, give a folder of .npz files as the data."
    )


def _mask(model: Model, name: str, tokens: str, length: int, names: Names) -> np.ndarray:
    """A causal mask if the input has a row per position, else one that marks no padding."""
    plain, rank = model.executors[0], len(model.inputs[name].shape or ())
    shape = _window_shape(model, name, length, 2 if rank > 2 else 1)
    if {op.type for op, _ in plain.function.consumers(name)} == {"shape"}:
        # swift-transformers' caller: only the length counts, and it is one more than the tokens.
        return np.zeros((*shape[:-1], length + 1), np.float32)
    kind = names.masks.get(name)
    if kind is None and (name, rank) == ("attention_mask", 2):
        kind = "visible"  # transformers' own, from which a graph may also derive its positions.
    elif kind is None and name in plain.function.inputs:
        data = downstream(plain.function, [tokens, *model.states], stop=("shape",))
        kind = mask_kind(plain, name, zero_inputs(model), data, ())
    if kind is None:
        raise InputError(
            f"cannot tell from the graph what the input '{name}' holds; if it is a mask, give its "
            "kind under `interface.masks`."
        )
    if shape[-2:] == (length, length):
        return np.broadcast_to(Mask(kind, (length,)).at(torch.arange(length)).numpy(), shape)
    return np.full(shape, MASK_KINDS[kind][0], np.float32)


def _window_shape(model: Model, name: str, length: int, last: int) -> tuple[int, ...]:
    """An input's shape, in which any of the `last` axes that are flexible span the window."""
    declared = model.inputs[name].shape or ()
    return tuple(
        size or (length if axis >= len(declared) - last else 1)
        for axis, size in enumerate(declared)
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
