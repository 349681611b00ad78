"""What each variable of a decoder's graph holds, and where the graph attends."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import IntEnum

from quantlab.mil.program import Function, Op
from quantlab.runtime.graph import MIXERS, PRODUCTS, downstream, reads

ATTENTION = "scaled_dot_product_attention"

SHAPE_READERS = ("shape", "fill_like")
"""Their results depend on an operand's shape, and not on its values."""


class Role(IntEnum):
    """An op's result takes the highest role among its operands, unless the op is a product. A
    variable with no role follows from positions, masks and constants alone."""

    GIVEN = 1
    FRESH = 2
    CACHED = 3
    SCORES = 4
    SHARES = 5


class Flow:
    """`carried` maps each cache to the variable that renews it. `fresh` are the inputs that hold
    this call's tokens, or values made from them.

    `sources` are the fresh variables that hold new values for each token, as a product's results
    do; each is given with the axis of those values, if that is known. `attentions` are the ops
    that turn scores between tokens into shares.
    """

    def __init__(
        self,
        function: Function,
        fresh: Collection[str],
        carried: Mapping[str, str],
        given: Collection[str] = (),
    ) -> None:
        self.function, self.carried = function, carried
        from_tokens = downstream(function, fresh, stop=SHAPE_READERS)
        # A state that only counts is no cache.
        caches = [name for name, new in carried.items() if new in from_tokens or new == name]
        self.roles = dict.fromkeys(given, Role.GIVEN) | dict.fromkeys(fresh, Role.FRESH)
        self.roles |= dict.fromkeys(caches, Role.CACHED)
        self.sources: dict[str, int | None] = dict.fromkeys(fresh)
        self.attentions: list[Op] = []
        self._from_inputs = downstream(function, function.inputs)
        for op in function.block.ops:
            if not op.is_constant and op.type not in SHAPE_READERS:
                roles = [self.roles[name] for name in reads(op) if name in self.roles]
                if roles:
                    self.roles.update(dict.fromkeys(op.outputs, self._role(op, roles)))

    def is_computed(self, name: object) -> bool:
        """Whether it varies with the position or a mask, and not with any token."""
        return name in self._from_inputs and name not in self.roles

    def reached(self, names: Iterable[str], stop: Collection[str] = ()) -> Iterator[Op]:
        """The ops that these variables reach before they meet a token's values."""
        found = set(names)
        for op in self.function.block.ops:
            is_met = any(name in self.roles for name in op.outputs)
            if not is_met and op.type not in stop and not found.isdisjoint(reads(op)):
                found.update(op.outputs)
                yield op

    def _role(self, op: Op, roles: list[Role]) -> Role:
        highest = max(roles)
        if highest == Role.GIVEN:
            return highest
        if op.type in ("softmax", "exp") and highest == Role.SCORES:
            self.attentions.append(op)
            return Role.SHARES
        if op.type == ATTENTION and self.roles.get(str(op.argument("key")), 0) > Role.GIVEN:
            self.attentions.append(op)
        elif op.type in ("matmul", "einsum"):
            if len(roles) == 2 and {*roles} <= {Role.FRESH, Role.CACHED}:
                return Role.SCORES
            if highest <= Role.CACHED and any(map(self.is_computed, op.reads())):
                return highest  # A mask spreads the new values over the slots.
        elif op.type not in PRODUCTS and not self._is_lookup(op):
            return highest
        self.sources.update(dict.fromkeys(op.outputs, self._feature_axis(op)))
        return Role.FRESH

    def _is_lookup(self, op: Op) -> bool:
        return op.type.startswith("gather") and op.argument("indices") in self.roles

    def _feature_axis(self, op: Op) -> int:
        if op.type == "conv":
            return 1
        return -2 if op.type == "matmul" and op.argument("x") not in self.roles else -1


def weighted_ops(function: Function) -> list[Op]:
    """The products of a computed value and a weight."""
    computed = downstream(function, function.inputs)
    products = (op for op in function.block.ops if op.type in PRODUCTS)
    return [op for op in products if sum(name in computed for name in op.reads()) == 1]


def meets_weight(function: Function, name: str, stop: Collection[str] = ()) -> bool:
    """Whether an input reaches a weight before any attention, as tokens and hidden states do."""
    reached = downstream(function, [name], stop=(*MIXERS, *stop))
    return any(not reached.isdisjoint(op.reads()) for op in weighted_ops(function))
