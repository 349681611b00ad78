"""Finding the routers of a mixture of experts: the products whose scores choose what else runs."""

from quantlab.mil.program import Function, Op
from quantlab.weights.sites.graph import MOVES, producer
from quantlab.weights.sites.stored import known_value
from quantlab.weights.sites.uses import GATHERS, PRODUCTS, Operand

MAX_EXPERTS = 1024

_RANKS = ("argsort", "reduce_argmax", "topk")
_COMPARISONS = ("equal", "greater_equal", "less", "not_equal")
_APPLIES_A_CHOICE = ("cond", "mul", "select", *GATHERS, *PRODUCTS)
_READS_ONLY_A_SHAPE = ("fill_like", "shape")


def find_choices(function: Function) -> dict[str, Op]:
    """The values that a router's choice alone decides, each with the router.

    The best of a router's outputs are picked, and the pick then weighs or selects other
    activations. What a head picks is only returned or embedded.
    """
    pickers = {op: count for op in function.ops if (count := _options(function, op))}
    if not pickers:
        return {}
    # The product that alone decides each activation, or None. A temperature is no activation.
    sources: dict[str, Op | None] = {
        name: None
        for name, kind in function.inputs.items()
        if kind.dtype.is_float and (kind.shape is None or set(kind.shape[1:] or kind.shape) - {1})
    }
    chosen: dict[str, Op] = {}
    routers = set()
    for op in function.ops:
        reads = [name for own in op.walk() for name in own.reads()]
        found = {sources[name] for name in reads if name in sources}
        picks = {chosen[name] for name in op.reads() if name in chosen}
        if len(found) > 1 and op.type in _APPLIES_A_CHOICE:
            routers |= picks
        if op.type in PRODUCTS or (op.type in GATHERS and not found):
            sources |= dict.fromkeys(op.outputs, op)
        elif found and op.type not in _READS_ONLY_A_SHAPE:
            source = found.pop() if len(found) == 1 else None
            sources |= dict.fromkeys(op.outputs, source)
            if source and (picks or (op in pickers and pickers[op] == _outputs(function, source))):
                chosen |= dict.fromkeys(op.outputs, source)
    return {name: router for name, router in chosen.items() if router in routers}


def _options(function: Function, op: Op) -> int | None:
    """How many scores an op picks the best of, if it does so and they are few."""
    if op.type in _COMPARISONS:
        sources = (producer(function, name, MOVES) for name in op.reads())
        if (best := next((s for s in sources if s and s.type == "reduce_max"), None)) is None:
            return None
        op = best
    elif op.type not in _RANKS:
        return None
    scores, axis = (
        op.argument("x"),
        known_value(function, op.argument("axis") or op.argument("axes")),
    )
    shape = (function.type_of(scores).shape if scores else None) or (None,)
    count = shape[-1 if axis is None else int(axis.sum()) % len(shape)]
    return count if count and 1 < count <= MAX_EXPERTS else None


def _outputs(function: Function, product: Op) -> int | None:
    """The output channels of a product's constant weight."""
    for parameter, bound in product.inputs.items():
        for side, argument in zip(("left", "right"), bound, strict=False):
            operand = Operand(function, product, side if product.type == "einsum" else parameter)
            source, shape = producer(function, argument, MOVES), function.type_of(argument).shape
            if operand.is_weight and source and source.is_constant and shape and len(shape) > 1:
                return shape[operand.channel_axes(len(shape))[0]]
    return None
