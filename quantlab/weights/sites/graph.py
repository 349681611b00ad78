"""Walk from a value to the op that makes it, or to the ops that read it."""

from collections.abc import Collection, Iterable, Iterator

from quantlab.mil.constexpr import constant_value
from quantlab.mil.program import Argument, Function, Op
from quantlab.mil.values import Constant

MOVES = (
    *("cast", "concat", "expand_dims", "identity", "reshape", "slice_by_index", "slice_by_size"),
    *("split", "squeeze", "tile", "transpose"),
)

PAIR = ("quantize", "dequantize")


def producer(
    function: Function, argument: Argument | None, through: Collection[str] = ()
) -> Op | None:
    """The op that makes a value. For an op of a type in `through`, the op that makes its input."""
    op = function.producers.get(argument) if isinstance(argument, str) else None
    while op is not None and op.type in through:
        if not isinstance(moved := op.argument("input" if op.type in PAIR else "x"), str):
            break
        op = function.producers.get(moved)
    return op


def readers(
    function: Function, names: Iterable[str], through: Collection[str]
) -> Iterator[tuple[Op, str]]:
    """Each op and parameter that these values reach, directly or by way of `through` ops."""
    pending, seen = list(names), set()
    while pending:
        for op, parameter in function.consumers(pending.pop()):
            yield op, parameter
            if op.type in through and op not in seen:
                seen.add(op)
                pending += op.outputs


def literal(function: Function, argument: Argument | None) -> Constant | None:
    """The literal that an argument is, or that the `const` which it names holds."""
    value = op.argument("val") if (op := producer(function, argument)) else argument
    return value if isinstance(value, Constant) else None


def option(function: Function, op: Op, parameter: str, default: int = 0) -> int:
    value = constant_value(function, op.argument(parameter))
    return default if value is None else int(value.item())


def is_part(function: Function, op: Op) -> bool:
    """Whether a constant op is only a step in the decoding of another constant."""
    found = [reader for reader, _ in readers(function, op.outputs, ())]
    return len(op.outputs) != 1 or (bool(found) and all(reader.is_constant for reader in found))
