"""Small float constants, such as gains and biases, that can take new values at no cost in bytes."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from quantlab.mil.dtypes import DType
from quantlab.mil.program import Argument, Function, Op
from quantlab.weights.sites import Site
from quantlab.weights.sites.graph import producer

_NORMS = ("layer_norm", "instance_norm", "batch_norm", "l2_norm")
_NORM_DEPTH = 4
"""How many ops may lie between a norm's root and its gain."""


@dataclass(frozen=True, eq=False)
class Vector:
    """One stored constant. `is_gain` if all its uses multiply the output of a norm."""

    name: str
    ops: tuple[Op, ...] = field(repr=False)
    dtype: DType = field(repr=False)
    values: np.ndarray = field(repr=False)
    uses: int
    is_gain: bool


def find_vectors(functions: Sequence[Function], sites: Collection[Site]) -> list[Vector]:
    """Those that are not among `sites`. Constants that share a blob are one vector."""
    taken = {op for site in sites for op in site.ops}
    shared: dict[Hashable, list[tuple[Function, Op]]] = defaultdict(list)
    for function in functions:
        for op in function.ops:
            if op.type != "const" or op in taken or not op.outputs[op.output].dtype.is_float:
                continue
            constant = next(op.literals())
            if constant.size > 1 and constant.size in constant.type.fixed_shape:
                key = constant.key if constant.blob else op
                shared[key, constant.type, constant.raw().tobytes()].append((function, op))
    vectors = []
    for index, definitions in enumerate(shared.values()):
        first = definitions[0][1]
        uses = [(f, *use) for f, op in definitions for use in f.consumers(op.output)]
        is_returned = any(op.output in f.block.outputs for f, op in definitions)
        if uses and not is_returned and not any(reader.is_constant for _, reader, _ in uses):
            name, ops = f"{index} {first.output}", tuple(op for _, op in definitions)
            stored, is_gain = next(first.literals()), all(_is_gain(*use) for use in uses)
            vectors.append(Vector(name, ops, stored.type.dtype, stored.array(), len(uses), is_gain))
    return vectors


def _is_gain(function: Function, reader: Op, parameter: str) -> bool:
    if reader.type != "mul":
        return parameter == "gamma" and reader.type in _NORMS
    return _is_normalized(function, reader.argument("y" if parameter == "x" else "x"), _NORM_DEPTH)


def _is_normalized(function: Function, value: Argument | None, depth: int) -> bool:
    op = producer(function, value)
    if op is None or depth == 0:
        return False
    if op.type in ("mul", "real_div", "cast", "slice_by_index", "split"):
        return any(_is_normalized(function, name, depth - 1) for name in op.reads())
    return op.type in (*_NORMS, "rsqrt", "sqrt")
