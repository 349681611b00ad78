"""The graph around a constant: the ops that compute with it, and where their results go."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from quantlab.mil.program import Argument, Function, Op
from quantlab.mil.values import Constant
from quantlab.weights.sites import graph
from quantlab.weights.sites.uses import GATHERS, Operand

MOVES = (*graph.MOVES, "stack")


@dataclass(frozen=True)
class Reader(Operand):
    """An op that is given `argument` as `parameter`. With `looked_up`, that is only the rows
    which a gather took from the constant."""

    argument: Argument
    looked_up: bool = False

    def shape(self, parameter: str) -> tuple[int, ...]:
        """An operand's shape, with 1 for whatever is unknown."""
        argument = self.argument if parameter == self.parameter else self.op.argument(parameter)
        shape = None if argument is None else self.function.type_of(argument).shape
        return tuple(size or 1 for size in shape or (1,))

    def reaches(self, ends: Collection[str], through: Collection[str] = ()) -> bool:
        """Whether the op's result, only moved or passed `through` ops, arrives at one of `ends`,
        which are op types or parameter names."""
        found = graph.readers(self.function, self.op.outputs, (*MOVES, *through))
        return any(op.type in ends or parameter in ends for op, parameter in found)


def direct_readers(function: Function, name: str) -> list[Reader]:
    return [Reader(function, op, parameter, name) for op, parameter in function.consumers(name)]


def computing(readers: Iterable[Reader]) -> Iterator[Reader]:
    """The readers that do arithmetic, found by following those that only move the values."""
    pending, seen = list(readers)[::-1], set()
    while pending:
        reader = pending.pop()
        is_lookup = reader.op.type in GATHERS and reader.parameter == "x"
        is_move = reader.op.type in MOVES and reader.parameter in ("x", "values")
        if is_lookup or not is_move:
            yield reader
        if (is_lookup or is_move) and reader.op not in seen:
            seen.add(reader.op)
            pending += [
                replace(later, looked_up=reader.looked_up or is_lookup)
                for name in reader.op.outputs
                for later in direct_readers(reader.function, name)
            ]


def source(function: Function, argument: Argument | None) -> Op | None:
    """The op that computes a value, looking back through those that only move one operand."""
    return graph.producer(function, argument, MOVES)


def is_constant(function: Function, argument: Argument | None) -> bool:
    op = source(function, argument)
    return isinstance(argument, Constant) or (op is not None and op.is_constant)


def inline_value(function: Function, argument: Argument | None) -> float | None:
    """The first element of a constant that the dump spells out."""
    op = source(function, argument)
    literal = op.argument("val") if op is not None and op.type == "const" else argument
    if not isinstance(literal, Constant) or literal.blob or not literal.size:
        return None
    return float(literal.array().flat[0])
