"""What the validator's checks share: the variables in sight of an op, and how a fault is raised."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantlab.mil.program import Argument, Op
from quantlab.mil.values import Constant, ValueType
from quantlab.support.errors import InputError

Shape = tuple[int | None, ...]


class Fault(InputError):
    """A broken rule. The message is a clause, which `reported` makes into a full message."""


@contextmanager
def reported(place: str = "") -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise InputError(
            f"the model is not valid Core ML: {f'in {place}, ' if place else ''}{fault}. "
            "Export it again from its source."
        ) from None


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Give a subject to the clause of any fault raised inside."""
    try:
        yield
    except Fault as fault:
        raise Fault(f"{subject} {fault}") from None


@dataclass
class Scope:
    """`known` holds the variables whose values are settled before the model runs."""

    types: dict[str, ValueType] = field(default_factory=dict)
    known: set[str] = field(default_factory=set)
    constant_ops: dict[str, Op] = field(default_factory=dict)

    def nested(self) -> "Scope":
        return Scope(dict(self.types), set(self.known), dict(self.constant_ops))

    def type_of(self, argument: Argument) -> ValueType:
        return self.types[argument] if isinstance(argument, str) else argument.type

    def given(self, op: Op, parameter: str) -> ValueType | None:
        """The type of what a parameter is given; of the first value, if it takes several."""
        argument = op.argument(parameter)
        return None if argument is None else self.type_of(argument)

    def inline(self, op: Op, parameter: str) -> np.ndarray | None:
        """A parameter's values, if they can be had without reading a weight file."""
        argument = op.argument(parameter)
        if isinstance(argument, str) and argument in self.constant_ops:
            argument = self.constant_ops[argument].attributes.get("val")
        return argument.array() if isinstance(argument, Constant) and not argument.blob else None

    def scalar(self, op: Op, parameter: str) -> Any:
        """An inline parameter's one value, or None."""
        values = self.inline(op, parameter)
        if values is not None and values.size != 1:
            raise Fault(f"needs one value for '{parameter}', not {values.size}")
        return None if values is None else values.item()


def agree(one: Shape | None, other: Shape | None) -> bool:
    """Whether two shapes could be the same, once what is unknown in them is known."""
    if one is None or other is None or one == other:
        return True
    return len(one) == len(other) and all(
        a is None or b is None or a == b for a, b in zip(one, other, strict=True)
    )
