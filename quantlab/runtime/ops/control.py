"""Branches, loops and state."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from quantlab.runtime.state import StateCell

MAX_ITERATIONS = 100_000

Blocks = Sequence[Callable[..., tuple[Any, ...]]]


def cond(pred: bool, *, blocks: Blocks) -> tuple[Any, ...]:
    if_true, if_false = blocks
    return if_true() if pred else if_false()


def while_loop(loop_vars: Sequence[Any], *, blocks: Blocks) -> tuple[Any, ...]:
    condition, body = blocks
    values, iterations = tuple(loop_vars), 0
    while condition(*values)[0]:
        if iterations == MAX_ITERATIONS:
            raise ValueError(
                f"it is still running at the limit of {MAX_ITERATIONS:,} iterations; check the "
                "inputs that its condition reads"
            )
        values, iterations = body(*values), iterations + 1
    return values


def read_state(input: StateCell) -> Tensor:
    return input.value


def write_state(input: StateCell, data: Tensor) -> None:
    if data.shape != input.value.shape:
        raise ValueError(
            f"it writes the shape {list(data.shape)} to a state of {list(input.value.shape)}"
        )
    input.value = data
