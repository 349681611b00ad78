"""Working out from its graph how a decoder that takes one token a call is driven."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from quantlab.mil.constexpr import constant_value
from quantlab.mil.program import Function
from quantlab.runtime.graph import MIXERS, PRODUCTS, downstream, upstream
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, warn
from quantlab.tasks.calls import signature
from quantlab.tasks.names import Names
from quantlab.tasks.step_masks import Mask, Order, input_shape, mask_kind, zero_inputs


@dataclass(frozen=True)
class StepInterface:
    """`counters` maps each input that counts tokens to its value at the first. `caches` maps an
    input to the output that is its next value, or that is one slot for the caller to write.
    `given` are the inputs that the caller has values for, such as an encoder's outputs."""

    tokens: str
    logits: str
    vocabulary: int
    length: int
    counters: Mapping[str, int]
    masks: Mapping[str, Mask]
    caches: Mapping[str, str]
    given: tuple[str, ...] = ()

    def inputs(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        return {self.tokens: tokens}


def find_step_interface(model: Model, names: Names, given: Collection[str] = ()) -> StepInterface:
    function = model.executors[0].function
    shapes = {name: input_shape(model, name) for name in model.inputs}
    named = {names.tokens, *names.positions, *names.lengths, *names.masks, *names.caches}
    free = [name for name in model.inputs if name not in named and name not in given]
    caches = _pair_caches(model, function, free, names.caches)
    if not caches and not model.states:
        raise _failure(model, "which of its inputs are caches")
    for name, output in caches.items():
        if model.outputs[output].shape != shapes[name] and slot_axis(model, name, output) is None:
            raise _failure(model, f"how the output '{output}' fits the cache '{name}'")

    scalars = [n for n in free if math.prod(shapes[n]) == 1 and n not in caches]
    tokens, logits, vocabulary = _tokens_and_logits(model, names, scalars, caches.values())
    counters = _counters(model, names, scalars, tokens)
    stores = [*caches, *model.states]
    cached = downstream(function, stores, stop=MIXERS)
    dimensions = {
        size for name in stores for size in (model.inputs | model.states)[name].shape or ()
    }
    length = _window(function, stores, {size for size in dimensions if size})

    kinds = dict(names.masks)
    rest = [name for name in free if name not in (tokens, *counters, *caches)]
    trial = zero_inputs(model)
    trial |= {name: torch.full(shapes[name], length - 1, device=model.device) for name in counters}
    data = downstream(function, [tokens, *stores], stop=("shape",))
    for name in rest:
        is_row = math.prod(shapes[name]) == max(shapes[name], default=0) > 1
        if is_row and (kind := mask_kind(model.executors[0], name, trial, data, cached)):
            kinds[name] = kind
        elif model.input_features[name].default is None:
            raise _failure(model, f"what its input '{name}' takes")
    order = _order(model, function, caches, cached, data)
    masks = {name: Mask(kind, shapes[name], order) for name, kind in kinds.items()}
    if short := [name for name in masks if math.prod(shapes[name]) == 1]:
        raise _failure(model, f"what '{short[0]}' takes, as it has no value per slot")
    return StepInterface(tokens, logits, vocabulary, length, counters, masks, caches, tuple(given))


def _tokens_and_logits(
    model: Model, names: Names, scalars: Sequence[str], cache_outputs: Collection[str]
) -> tuple[str, str, int]:
    """Their names and the vocabulary: the token is looked up in a table as long as the logits."""
    function = model.executors[0].function
    results = {
        name: math.prod(size or 1 for size in kind.shape or ())
        for name, kind in model.outputs.items()
        if name == names.logits or (kind.dtype.is_float and name not in cache_outputs)
    }
    tables = {name: table_rows(function, name) for name in [*scalars, names.tokens] if name}
    looked_up = {rows for found in tables.values() for rows in found}
    logits = names.logits or max(
        results, key=lambda name: (results[name] in looked_up, results[name]), default=None
    )
    if logits is None:
        raise _failure(model, "which output holds the logits")
    gaps = {
        name: min(abs(rows - results[logits]) for rows in found)
        for name, found in tables.items()
        if found
    }
    nearest = [name for name in gaps if gaps[name] == min(gaps.values())]
    tokens = names.tokens or (nearest[0] if len(nearest) == 1 else None)
    if tokens is None or math.prod(input_shape(model, tokens)) != 1:
        raise _failure(model, "which input takes the token")
    return tokens, logits, results[logits]


def _counters(model: Model, names: Names, scalars: Sequence[str], tokens: str) -> dict[str, int]:
    function = model.executors[0].function
    counters = dict.fromkeys(names.positions, 0) | dict.fromkeys(names.lengths, 1)
    for name in scalars:
        if name != tokens and model.inputs[name].dtype.name == "int32":
            counters[name] = 0
            # A lone counter that is used as it is picks the slot, whatever it is called.
            is_lone = len(scalars) == 2 and not (names.positions or names.lengths)
            is_shifted = any(op.type == "sub" for op, _ in function.consumers(name))
            if ("len" in name.lower() or "count" in name.lower()) and (is_shifted or not is_lone):
                warn(
                    f"the input '{name}' is fed the position, counting from 0; say which it is by "
                    "naming it under `interface.positions`, or `interface.lengths` to count from 1."
                )
    if wide := [name for name in counters if math.prod(input_shape(model, name)) != 1]:
        raise _failure(model, f"what '{wide[0]}' takes, as it is not one number")
    return counters


def slot_axis(model: Model, cache: str, output: str) -> int | None:
    """The axis along which an output is one slot of a cache, if it is that."""
    full, part = input_shape(model, cache), model.outputs[output].shape or ()
    if len(full) != len(part):
        return None
    axes = [axis for axis in range(len(full)) if full[axis] != part[axis]]
    return axes[0] if len(axes) == 1 and part[axes[0]] == 1 else None


def _pair_caches(
    model: Model, function: Function, inputs: Sequence[str], named: Mapping[str, str]
) -> dict[str, str]:
    """A cache's elements reach its output unmixed. An output that is only the new slot comes
    from the same products as what the graph itself joins to the cache."""

    def products(names: Collection[str]) -> set[str]:
        makers = (function.producers.get(name) for name in upstream(function, names, MIXERS))
        return {op.output for op in makers if op and op.type in PRODUCTS}

    pairs = dict(named)
    for name in inputs:
        shape = input_shape(model, name)
        if not model.inputs[name].dtype.is_float or sum(size > 1 for size in shape) < 2:
            continue
        holders = downstream(function, [name], stop=MIXERS)
        outputs = [output for output in model.outputs if output not in pairs.values()]
        found = [o for o in outputs if o in holders and model.outputs[o].shape == shape]
        if not found and (joined := products(holders)):
            slots = [o for o in outputs if slot_axis(model, name, o) is not None]
            found = [output for output in slots if products([output]) == joined]
        if len(found) == 1:
            pairs[name] = found[0]
    return pairs


def table_rows(function: Function, name: str) -> list[int]:
    """The row counts of the float tables in which an input is looked up."""
    reached = downstream(function, [name], stop=(*MIXERS, "gather"))
    lookups = (op for op in function.ops if op.type == "gather")
    tables = [
        function.type_of(op.inputs["x"][0]) for op in lookups if op.argument("indices") in reached
    ]
    return [t.shape[0] for t in tables if t.dtype.is_float and t.shape and t.shape[0]]


def _window(function: Function, stores: Sequence[str], dimensions: set[int]) -> int:
    """The number of slots: the size of a cache's axis that attention spans."""
    reached, spans = downstream(function, stores), []
    for op in function.ops:
        if op.type == "softmax" and op.output in reached:
            axis = constant_value(function, op.argument("axis"))
            shape = op.outputs[op.output].shape or (None,)
            spans.append(shape[-1 if axis is None else int(axis)])
        elif op.type == "scaled_dot_product_attention" and op.output in reached:
            spans.append((function.type_of(op.inputs["key"][0]).shape or (None, None))[-2])
    # Attention spans one more if the current token is joined to the end of the cache.
    slots = [span if span in dimensions else span - 1 for span in spans if span]
    return max(dimensions.intersection(slots) or dimensions)


def _order(
    model: Model,
    function: Function,
    caches: Mapping[str, str],
    cached: Collection[str],
    data: Collection[str],
) -> Order:
    joins = (op for op in function.ops if op.type == "concat" and op.output in cached)
    if not any(name in data and name not in cached for op in joins for name in op.reads()):
        return "slots"
    by_caller = any(slot_axis(model, *pair) is not None for pair in caches.items())
    has_slot_writes = any(
        op.type.startswith(("scatter", "slice_update")) and op.output in cached
        for op in function.ops
    )
    return "appended" if by_caller or has_slot_writes else "shifted"


def _failure(model: Model, what: str) -> InputError:
    return InputError(
        f"quantlab cannot tell {what}: {model.package.path.name} {signature(model)}. Name the "
        "inputs and outputs under `interface` in a recipe or, for a model of another kind, give a "
        "folder of .npz files as the data."
    )
