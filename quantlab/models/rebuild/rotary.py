"""Recognizing the tables of a rotary position embedding by the sums that they take part in."""

from collections.abc import Sequence
from typing import NamedTuple

from quantlab.mil.program import Function, Op
from quantlab.models.rebuild.readers import Reader, inline_value, source
from quantlab.models.rebuild.values import Shape, last_long_axis
from quantlab.weights.sites.graph import option


class Rotary(NamedTuple):
    """`axis` and `pairing` are as `values.rotary_angles` takes them."""

    is_sine: bool
    axis: int
    pairing: str


def find_rotary(readers: Sequence[Reader], shape: Shape) -> Rotary | None:
    """The table's part in `x * cos + rotated(x) * sin`, or in `x1 * cos - x2 * sin`."""
    if sum(size > 1 for size in shape) < 2:
        return None
    for reader in readers:
        function, product = reader.function, reader.op
        for total, _ in function.consumers(product.output) if product.type == "mul" else ():
            terms = [source(function, total.argument(side)) for side in ("x", "y")]
            products = [term for term in terms if term is not None and term.type == "mul"]
            if len(products) != 2:
                continue
            if total.type == "sub":
                return Rotary(product is products[1], last_long_axis(shape), "none")
            for term in products if total.type == "add" else ():
                if join := _rotation(function, term):
                    return Rotary(term is product, *_channels(function, join, reader, shape))
    return None


def _rotation(function: Function, product: Op) -> Op | None:
    """The op that joins `-x2` and `x1` into one of a product's factors, if there is one."""
    for side in ("x", "y"):
        join = source(function, product.argument(side))
        if join is not None and join.type in ("concat", "stack"):
            parts = [source(function, part) for part in join.inputs["values"]]
            if any(part is not None and _negates(function, part) for part in parts):
                return join
    return None


def _negates(function: Function, op: Op) -> bool:
    return op.type == "mul" and any(inline_value(function, op.argument(s)) == -1 for s in "xy")


def _channels(function: Function, join: Op, reader: Reader, shape: Shape) -> tuple[int, str]:
    if join.type == "stack" or option(function, join, "interleave"):
        return last_long_axis(shape), "neighbours"
    # Graphs for the Neural Engine keep channels on an earlier axis than positions.
    rank = len(join.outputs[join.output].shape or shape)
    from_end = option(function, join, "axis") % rank - rank
    is_aligned = reader.shape(reader.parameter) == shape and -from_end <= len(shape)
    return len(shape) + from_end if is_aligned else last_long_axis(shape), "halves"
