"""Which variables of a function depend on which, and the part of it that some of them need."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from quantlab.mil.program import Block, Function, Op
from quantlab.runtime.quantizers import activation_codes, is_flat

PRODUCTS = ("conv", "einsum", "linear", "matmul", "scaled_dot_product_attention")

MIXERS = (*PRODUCTS, "softmax", "shape")
"""The ops whose results no longer hold their operands' own elements."""


def reads(op: Op) -> Iterator[str]:
    """Every variable that an op or its blocks read."""
    for inner in op.walk():
        yield from inner.reads()
        for block in inner.blocks:
            yield from block.outputs


def downstream(function: Function, names: Iterable[str], stop: Collection[str] = ()) -> set[str]:
    """The variables and all that is computed from them, except by ops of the types `stop`."""
    found = set(names)
    for op in function.block.ops:
        if not op.is_constant and op.type not in stop and not found.isdisjoint(reads(op)):
            found.update(op.outputs)
    return found


def upstream(function: Function, names: Iterable[str], stop: Collection[str] = ()) -> set[str]:
    """The variables and all that they are computed from, back to ops of the types `stop`."""
    found = set(names)
    for op in reversed(function.block.ops):
        if op.type not in stop and not found.isdisjoint(op.outputs):
            found.update(reads(op))
    return found


def differentiable_ops(function: Function) -> set[Op]:
    """The ops whose results get a gradient from a float output or a state."""
    floats = {name for name, declared in function.types.items() if declared.dtype.is_float}
    carriers = floats | activation_codes(function)
    found, ops = floats.intersection(function.block.outputs), set[Op]()
    for op in reversed(function.block.ops):
        if op.type == "write_state" or not found.isdisjoint(op.outputs):
            if not is_flat(function, op):
                found.update(carriers.intersection(reads(op)))
            ops.update(op.walk())
    return ops


def needed_ops(ops: Sequence[Op], outputs: Iterable[str], keep_writes: bool = False) -> list[Op]:
    """Those of `ops` that the outputs need. `keep_writes` adds the writes of state."""
    needed, kept = set(outputs), []
    for op in reversed(ops):
        writes = keep_writes and any(inner.type == "write_state" for inner in op.walk())
        if writes or not needed.isdisjoint(op.outputs):
            needed.update(reads(op))
            kept.append(op)
    return kept[::-1]


def part_of(function: Function, ops: Sequence[Op], outputs: Sequence[str]) -> Function:
    """A function of these very ops, so that whatever is keyed by op serves it too.

    It has the constants that the ops read. All else that they read is an input.
    """
    computing = [op for op in ops if not op.is_constant]
    read = dict.fromkeys([*(name for op in computing for name in reads(op)), *outputs])
    constants = needed_ops([op for op in function.block.ops if op.is_constant], read)
    block = Block({}, (*constants, *computing), tuple(outputs))
    defined = Function(function.name, function.os, {}, block).types
    inputs = {name: function.types[name] for name in read if name not in defined}
    return Function(function.name, function.os, inputs, block)
