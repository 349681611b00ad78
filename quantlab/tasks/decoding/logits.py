"""Finding the input that takes the tokens, and where the logits are.

The tokens are looked up in a table with about as many rows as there are logits.
"""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from quantlab.mil.program import Function
from quantlab.runtime.features import Shape
from quantlab.runtime.graph import PRODUCTS, downstream, upstream
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError
from quantlab.tasks.calls import last_op, signature, table_shapes
from quantlab.tasks.decoding.flow import meets_weight
from quantlab.tasks.decoding.interface import DoubtError, Logits, quoted
from quantlab.tasks.decoding.sizes import token_axis
from quantlab.tasks.names import Names

_PADDING = 0.1
"""The share by which a table and the logits may differ in size, as either may be padded."""

_PICKERS = ("reduce_argmax", "topk", "argsort")


@dataclass(frozen=True, order=True)
class _Match:
    """The best sorts first: by the gap between a table and the logits, and then by their sizes."""

    rank: tuple[float, int, bool, int]
    tokens: str
    pieces: tuple[str, ...]


def find_tokens_and_logits(
    first: Model, last: Model, names: Names, taken: Collection[str], count: int | None = None
) -> tuple[str, Logits]:
    """`first` and `last` are the model's parts, or the model twice. The inputs and outputs that
    are `taken` have other uses. `count` is the tokens per call of a last part that is not first."""
    tables, function = _tables(first, names, taken), last.executors[-1].function
    outputs = [n for n, kind in last.outputs.items() if kind.dtype.is_float and n not in taken]
    named = tuple(names.split_logits or filter(None, [names.logits]))
    options = [named] if named else [*_groups(outputs), *_groups(_picked_from(function))]

    def axes(tokens: str, pieces: Sequence[str]) -> dict[str, int | None]:
        own = count or _declared_count(first, tokens)
        return {name: _token_axis(function, name, own) for name in pieces}

    def width(tokens: str, pieces: Sequence[str]) -> int:
        return sum(_width(function, *pair) for pair in axes(tokens, pieces).items())

    def match(tokens: str, table: Sequence[int], pieces: tuple[str, ...]) -> _Match:
        own = width(tokens, pieces)
        gap = abs(table[0] - own) / table[0] if table[0] else float(own == 1)
        return _Match((gap, -own, pieces[0] not in outputs, -math.prod(table)), tokens, pieces)

    found = sorted({match(n, table, p) for p in options for n in tables for table in tables[n]})
    if not found or not (named or found[0].rank[0] <= _PADDING or options == [("logits",)]):
        raise _doubt(last, "which output holds the logits", "logits", names)
    tied = [other for other in found if other.rank == found[0].rank]
    if len({other.tokens for other in tied}) > 1:
        raise _doubt(first, "which input takes the tokens", "tokens", names)
    best, *others = [other for other in tied if other.pieces == ("logits",)] or tied
    if others:
        raise _doubt(last, "which output holds the logits", "logits", names)
    pieces = named or _in_order(last, best.pieces, names)
    are_shares = any(last_op(last, name) == "softmax" for name in pieces)
    if are_shares and len(pieces) > 1:
        raise InputError(f"{quoted(pieces)} each hold probabilities, so they cannot be joined.")
    return best.tokens, Logits(axes(best.tokens, pieces), width(best.tokens, pieces), are_shares)


def _tables(model: Model, names: Names, taken: Collection[str]) -> dict[str, list[Shape]]:
    """The inputs that may take the tokens, each with the tables in which it is looked up."""
    free = [name for name in model.inputs if name not in taken and not names.says_what_fills(name)]
    functions = [executor.function for executor in model.executors]
    tables = {
        name: [shape for function in functions for shape in table_shapes(function, name)]
        for name in ([names.tokens] if names.tokens else free)
    }
    if not any(tables.values()):
        if len(tables) != 1:
            raise _doubt(model, "which input takes the tokens", "tokens", names)
        return {name: [(0,)] for name in tables}  # A table of another form fits any logits.
    # Rotary tables reach no weight before attention, however many rows they have.
    embedded = {name: own for name, own in tables.items() if meets_weight(functions[0], name)}
    return embedded if any(embedded.values()) else tables


def _groups(names: Sequence[str]) -> list[tuple[str, ...]]:
    """Each alone, all together, and those whose names differ only in a number."""
    stems = {name: re.sub(r"\d+", "", name) for name in names}
    alike = [tuple(n for n in names if stems[n] == stem) for stem in stems.values()]
    return list(dict.fromkeys(filter(None, [*((name,) for name in names), tuple(names), *alike])))


def _picked_from(function: Function) -> list[str]:
    """What a head takes its argmax of. A router's is followed by products, and a head that picks
    within pieces goes on to pick among their winners."""
    ops = function.block.ops
    early = upstream(function, (op.output for op in ops if op.type in PRODUCTS))
    pickers = [op for op in ops if op.type in _PICKERS and early.isdisjoint(op.outputs)]
    read = {str(op.argument("x")): None for op in pickers}
    largest = [op for op in ops if op.type == "reduce_max" and op.argument("x") in read]
    later = downstream(function, (name for op in (*pickers, *largest) for name in op.outputs))
    return [name for name in read if name not in later]


def _in_order(model: Model, pieces: Sequence[str], names: Names) -> Sequence[str]:
    """By the numbers in outputs' names, as their callers join them; else as they are computed."""
    function = model.executors[-1].function
    if len(pieces) == 1 or pieces[0] not in model.outputs:
        return sorted(pieces, key=_by_product(function).__getitem__) if pieces[1:] else pieces
    numbers = {name: [int(n) for n in re.findall(r"\d+", name)] for name in pieces}
    if len({re.sub(r"\d+", "", name) for name in pieces}) == 1:
        return sorted(pieces, key=numbers.__getitem__)
    if list(pieces) == sorted(pieces, key=_by_product(function).__getitem__):
        return pieces
    raise _doubt(model, f"in what order {quoted(pieces)} are joined", "split_logits", names)


def _by_product(function: Function) -> dict[str, tuple[int, int]]:
    """For each variable, the places in the graph of the last product behind it, and of itself."""
    places: dict[str, tuple[int, int]] = {}
    for index, op in enumerate(function.block.ops):
        behind = max((places[name][0] for name in op.reads() if name in places), default=0)
        places |= dict.fromkeys(op.outputs, (index if op.type in PRODUCTS else behind, index))
    return places


def _declared_count(model: Model, tokens: str) -> int:
    axis = token_axis(model, tokens)
    return 1 if axis is None else (model.inputs[tokens].shape or ())[axis] or 1


def _token_axis(function: Function, name: str, count: int) -> int | None:
    shape = function.types[name].shape or ()
    flexible = [axis for axis, size in enumerate(shape) if size is None]
    fitting = [axis for axis, size in enumerate(shape) if size == count > 1]
    return flexible[-1] if flexible else fitting[0] if fitting else None


def _width(function: Function, name: str, axis: int | None) -> int:
    shape = function.types[name].shape or ()
    return math.prod(size or 1 for own, size in enumerate(shape) if own != axis)


def _doubt(model: Model, what: str, key: str, names: Names) -> DoubtError:
    problem = f"quantlab cannot tell {what}: {model.package.path.name} {signature(model)}."
    return DoubtError(problem, {key: ()}, names)
