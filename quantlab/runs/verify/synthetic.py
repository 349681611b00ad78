"""Inputs for a function that no data reaches, and what running it would cost."""

import math
from collections.abc import Iterator

import numpy as np

from quantlab.mil.program import Function, Op
from quantlab.mil.values import check_size
from quantlab.runtime.model import Model
from quantlab.tasks.calls import input_shape, table_rows

_DRAWN = 16381
"""A larger input repeats this many random values. Being prime, it lines up with no axis."""

_STEPS = 3
"""How many times a model with a state is called, so that it reads what it has stored."""

_DECODING = 300
"""Decoding a weight takes about as long as this many multiplications."""


def attempts(model: Model, seed: int) -> Iterator[list[dict[str, np.ndarray]]]:
    """Sequences of calls to try in turn, as a program does not say which values it can take.

    The first has signed numbers, and ones where masks may be; the second has neither.
    """
    for is_first in (True, False):
        generator = np.random.default_rng(seed)
        yield [
            {name: _input(model, name, step, is_first, generator) for name in model.inputs}
            for step in range(_STEPS if model.states else 1)
        ]


def cost(model: Model) -> int:
    """Roughly, the multiplications of one attempt. An axis of no fixed size counts as one."""
    ops = [(e.function, op) for e in model.executors for op in e.function.ops if op.outputs]
    # A constant that only feeds another constant, as codes do, is not decoded by itself.
    decoded = sum(
        _size(op.outputs[op.output].shape)
        for function, op in ops
        if op.is_constant and any(not user.is_constant for user, _ in function.consumers(op.output))
    )
    products = sum(_products(function, op) for function, op in ops if not op.is_constant)
    return _DECODING * decoded + products * (_STEPS if model.states else 1)


def _input(
    model: Model, name: str, step: int, is_first: bool, generator: np.random.Generator
) -> np.ndarray:
    shape, feature = input_shape(model, name), model.input_features[name]
    check_size(list(shape), f"the input '{name}' is")
    size = math.prod(shape)
    count = min(size, _DRAWN)
    rows = [n for executor in model.executors for n in table_rows(executor.function, name)]
    values: np.ndarray
    if feature.color_space:
        values = generator.integers(256, size=count)
    elif size == 1 and (rows or not feature.type.dtype.is_float):
        values = np.array([step + (not is_first)])  # It may be a token, a position or a length.
    elif feature.type.dtype.is_float:
        values = generator.standard_normal(count) if is_first else generator.uniform(0.5, 1, count)
    elif rows:
        values = generator.integers(min(rows) if is_first else min(2, *rows), size=count)
    else:
        values = np.full(count, int(is_first))
    return np.resize(values.astype(feature.type.dtype.numpy), shape)


def _products(function: Function, op: Op) -> int:
    made = _size(op.outputs[op.output].shape)
    if op.type in ("linear", "conv", "conv_transpose"):
        return made * _size((function.type_of(op.inputs["weight"][0]).shape or ())[1:])
    if op.type == "matmul":
        return made * _size((function.type_of(op.inputs["x"][0]).shape or ())[-1:])
    if op.type == "scaled_dot_product_attention":
        return 2 * made * _size((function.type_of(op.inputs["key"][0]).shape or ())[-2:-1])
    return made


def _size(shape: tuple[int | None, ...] | None) -> int:
    return math.prod(size or 1 for size in shape or ())
