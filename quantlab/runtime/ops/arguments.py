"""Checks of an op's arguments.

Ops raise `ValueError`, which the executor turns into an `InputError` that names the op.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from torch import Tensor

from quantlab.mil.values import MAX_ELEMENTS

T = TypeVar("T")


def bad_choice(parameter: str, given: object, valid: Iterable[str]) -> ValueError:
    return ValueError(f"its {parameter} is '{given}', but must be one of {', '.join(valid)}")


def choose(parameter: str, given: str, table: Mapping[str, T]) -> T:
    if given not in table:
        raise bad_choice(parameter, given, table)
    return table[given]


def check_positive(parameter: str, values: Sequence[int]) -> None:
    if min(values, default=1) < 1:
        raise ValueError(f"its {parameter} must be positive, but it got {list(values)}")


def check_shape(parameter: str, given: Sequence[int], expected: Sequence[int]) -> None:
    """For operands that torch would broadcast, reshape or read only a part of."""
    if list(given) != list(expected):
        raise ValueError(f"its {parameter} must have the shape {list(expected)}, not {list(given)}")


def check_size(shape: list[int]) -> None:
    """Refuse a shape too large to allocate."""
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(
            f"it makes a tensor of shape {shape}, past the limit of {MAX_ELEMENTS:,} elements"
        )


def positive_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"the axis {axis} is out of range for rank {rank}")
    return axis % rank


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A scalar, or a vector with one value per index of `axis`, shaped to broadcast."""
    return vector.reshape(-1, *[1] * (rank - 1 - positive_axis(axis, rank)))
