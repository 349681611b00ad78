"""Checks of an op's arguments.

Ops raise `ValueError`, which the executor turns into an `InputError` that names the op.
"""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from torch import Tensor

T = TypeVar("T")


def bad_choice(parameter: str, given: object, valid: Iterable[str]) -> ValueError:
    return ValueError(f"its {parameter} is '{given}', but must be one of {', '.join(valid)}")


def choose(parameter: str, given: str, table: Mapping[str, T]) -> T:
    if given not in table:
        raise bad_choice(parameter, given, table)
    return table[given]


def positive_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"the axis {axis} is out of range for rank {rank}")
    return axis % rank


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A scalar, or a vector with one value per index of `axis`, shaped to broadcast."""
    return vector.reshape(-1, *[1] * (rank - 1 - positive_axis(axis, rank)))
