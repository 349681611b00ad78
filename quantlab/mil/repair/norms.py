"""Finding the norms that a graph spells out in ops, however it spells them.

A norm is a chain from the square of `x`, through a sum or mean and a root, to a division. Each
value on the chain has a degree: multiplying `x` by `s` multiplies it by `s ** degree`, as long
as each epsilon is scaled in the same way.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from quantlab.mil.program import Argument, Op
from quantlab.mil.repair.graph import FP16_MAX, Graph, other

MOVES = ("expand_dims", "reshape", "squeeze", "tile")

_SQUARING_SUMS = {"reduce_sum_square": 2, "reduce_l2_norm": 1}
_POWERS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5, "inverse": -1.0}
_ADJUSTMENTS = ("add", "cast", "clip", "identity", "maximum", "mul", "threshold", *MOVES)
_MAX_ADJUSTMENTS = 6
_MAX_COUNT = FP16_MAX / 2
_MAX_CONSTANT = 256.0
"""A larger epsilon, or a larger factor of the root, could overflow once the values are scaled."""


@dataclass(frozen=True)
class Step:
    """One op of a chain, which reads `source` and gives a value of `degree`.

    Kinds `add` and `floor` add `epsilon` or take the maximum with it. `offset` is an op that
    first adds `epsilon` itself, as rsqrt does. `centre` subtracts the square of the mean.
    """

    op: Op
    source: str
    degree: int
    kind: Literal["plain", "reduce", "add", "floor", "offset", "centre"] = "plain"
    epsilon: float = 0.0
    factor: float = 1.0


@dataclass(frozen=True)
class Norm:
    """`steps` start with the op that squares `x`, and end with the root or its reciprocal."""

    x: str
    axes: tuple[int, ...]
    steps: tuple[Step, ...]


def unsafe_norms(graph: Graph) -> Iterator[Norm]:
    """The norms that hold a square in fp16, and whose squares nothing else reads."""
    for op in graph.function.ops:
        x = op.argument("x")
        if isinstance(x, str) and (op.type in _SQUARING_SUMS or _is_square(graph, op)):
            norm = _follow(graph, op, x)
            if norm and _squares_in_half(graph, norm) and not _is_bounded(graph, x):
                yield norm


def _follow(graph: Graph, square: Op, x: str) -> Norm | None:
    shape, maker = graph.function.types[x].shape, graph.maker(graph.uncast(x))
    # New readers of a weight would change its role.
    if not shape or (maker and maker.is_constant) or not _is_float(square):
        return None
    reduction = square if square.type in _SQUARING_SUMS else None
    steps = [
        Step(square, x, _SQUARING_SUMS.get(square.type, 2), "reduce" if reduction else "plain")
    ]
    while not graph.escapes(name := steps[-1].op.output) and len(uses := graph.readers(name)) == 1:
        (op, parameter), degree = uses[0], steps[-1].degree
        if reduction is None and op.type in ("reduce_mean", "reduce_sum"):
            reduction = op
            steps.append(Step(op, name, degree, "reduce"))
        elif reduction is steps[-1].op and _subtracts_squared_mean(graph, op, reduction, x):
            steps.append(Step(op, name, degree, "centre"))
        elif (step := _step(graph, op, parameter, name, degree)) and (
            reduction or (step.kind == "plain" and step.degree == 2 and op.type not in MOVES)
        ):
            _append(steps, step)
        else:
            break
    axes = _axes(graph, reduction) if reduction else None
    last = steps[-1]
    if not axes or graph.maker(last.op.output) is not last.op or last.degree == 2:
        return None
    divides = last.degree < 0 or _is_divisor(graph, last.op.output, _MAX_ADJUSTMENTS)
    return Norm(x, axes, tuple(steps)) if divides else None


def _step(graph: Graph, op: Op, parameter: str, name: str, degree: int) -> Step | None:
    """What `op` does to the variable `name`, if a scale can pass through it."""
    is_symmetric = op.type in ("add", "maximum", "mul")
    if not _is_float(op) or not (parameter == "x" or is_symmetric):
        return None
    step = Step(op, name, degree)
    if op.type in ("cast", "identity", *MOVES):
        return step
    ranks = {len(graph.function.types[n].shape or ()) for n in (name, op.output)}
    if degree < 0 or len(ranks) > 1:
        return None
    if op.type == "relu":
        return step
    if power := _power(graph, op):
        if degree * power not in (1, -1):
            return None
        step = replace(step, degree=int(degree * power))
        if op.type not in ("rsqrt", "inverse"):
            return step
        step, epsilon = replace(step, kind="offset"), graph.number(op, "epsilon")
    elif op.type in ("mul", "real_div"):
        factor = graph.number(op, other(parameter))
        if factor is None and degree == 2 and _is_count(graph, op.inputs[other(parameter)][0]):
            return replace(step, factor=_MAX_COUNT if op.type == "mul" else 1.0)
        if factor is None:
            return None
        factor = 1 / factor if factor and op.type == "real_div" else factor
        return replace(step, factor=factor) if 0 < factor <= _MAX_CONSTANT**degree else None
    elif op.type in ("add", "maximum"):
        step = replace(step, kind="add" if op.type == "add" else "floor")
        epsilon = graph.number(op, other(parameter))
    elif op.type == "threshold" or (
        op.type == "clip" and (graph.number(op, "beta") or 0) > FP16_MAX
    ):
        step, epsilon = replace(step, kind="floor"), graph.number(op, "alpha")
    else:
        return None
    is_small = epsilon is not None and 0 <= epsilon <= _MAX_CONSTANT
    return replace(step, epsilon=epsilon) if epsilon is not None and is_small else None


def _append(steps: list[Step], step: Step) -> None:
    """An op's own epsilon joins one that was added just before it, which saves ops."""
    index = max(i for i, earlier in enumerate(steps) if earlier.op.type != "cast")
    if step.kind == "offset" and steps[index].kind == "add":
        steps[index] = replace(steps[index], epsilon=steps[index].epsilon + step.epsilon)
        step = replace(step, epsilon=0.0)
    steps.append(step)


def _axes(graph: Graph, reduction: Op) -> tuple[int, ...] | None:
    rank = len(graph.function.type_of(reduction.inputs["x"][0]).shape or ())
    if "axes" not in reduction.inputs:
        return tuple(range(rank))
    axes = graph.values(reduction.argument("axes"))
    return None if axes is None or not rank else tuple(sorted({int(a) % rank for a in axes.flat}))


def _subtracts_squared_mean(graph: Graph, op: Op, reduction: Op, x: str) -> bool:
    """Whether `op` completes `mean(x**2) - mean(x)**2`, and alone reads the second square."""
    if (op.type, reduction.type, op.argument("x")) != ("sub", "reduce_mean", reduction.output):
        return False
    square = graph.maker(op.argument("y"))
    mean = graph.maker(square.argument("x")) if square and _is_square(graph, square) else None
    return (
        square is not None
        and mean is not None
        and (mean.type, mean.argument("x")) == ("reduce_mean", x)
        and _axes(graph, mean) == _axes(graph, reduction)
        and square.outputs[square.output] == reduction.outputs[reduction.output]
        and len(graph.function.consumers(square.output)) == 1
        and not graph.escapes(square.output)
    )


def _is_float(op: Op) -> bool:
    """Whether an op gives one float tensor of known rank."""
    types = list(op.outputs.values())
    return len(types) == 1 and types[0].dtype.is_float and types[0].shape is not None


def _power(graph: Graph, op: Op) -> float | None:
    return graph.number(op, "y") if op.type == "pow" else _POWERS.get(op.type)


def _is_square(graph: Graph, op: Op) -> bool:
    if op.type == "mul":
        return graph.uncast(op.argument("x")) == graph.uncast(op.argument("y"))
    is_broadcast = op.type == "pow" and op.outputs[op.output].shape != (
        graph.function.type_of(op.inputs["x"][0]).shape
    )
    return _power(graph, op) == 2 and not is_broadcast


def _is_count(graph: Graph, argument: Argument) -> bool:
    """Whether a value is one number that follows from shapes and constants alone."""
    pending, seen = [argument], set()
    while pending:
        if isinstance(name := pending.pop(), str) and name not in seen:
            seen.add(name)
            if (op := graph.maker(name)) is None or op.blocks:
                return False
            pending += () if op.type == "shape" else op.reads()
    return graph.is_scalar(argument)


def _is_divisor(graph: Graph, name: str, depth: int) -> bool:
    return depth > 0 and any(
        (op.type, parameter) == ("real_div", "y")
        or (_power(graph, op) or 0) < 0
        or (op.type in _ADJUSTMENTS and _is_divisor(graph, op.output, depth - 1))
        for op, parameter in graph.readers(name)
    )


def _squares_in_half(graph: Graph, norm: Norm) -> bool:
    squares = [norm.steps[0], *(step for step in norm.steps if step.degree == 2)]
    return any(graph.is_half(step.op.output) for step in squares)


def _is_bounded(graph: Graph, x: Argument | None) -> bool:
    """Whether `x` is some value divided by its own largest magnitude, and perhaps centred."""
    op = graph.maker(graph.uncast(x))
    if op is None:
        return False
    if op.type in ("sub", "reduce_mean"):
        return all(_is_bounded(graph, op.argument(key)) for key in "xy" if key in op.inputs)
    if op.type == "real_div":
        return _is_peak_of(graph, op.argument("y"), op.argument("x"), _MAX_ADJUSTMENTS)
    for key in "xy" if op.type == "mul" else "":
        factor = graph.maker(graph.uncast(op.argument(key)))
        if factor and factor.type in ("inverse", "real_div"):
            divisor = factor.argument("y") or factor.argument("x")
            if _is_peak_of(graph, divisor, op.argument(other(key)), _MAX_ADJUSTMENTS):
                return True
    return False


def _is_peak_of(graph: Graph, value: Argument | None, x: Argument | None, depth: int) -> bool:
    op = graph.maker(value)
    if op is None or depth == 0:
        return False
    if op.type == "reduce_max":
        size = graph.maker(graph.uncast(op.argument("x")))
        is_size = size is not None and size.type == "abs"
        return is_size and size is not None and graph.uncast(size.argument("x")) == graph.uncast(x)
    sources = (
        op.reads() if op.type in _ADJUSTMENTS else op.inputs["x"] if op.type == "real_div" else ()
    )
    return any(_is_peak_of(graph, source, x, depth - 1) for source in sources)
