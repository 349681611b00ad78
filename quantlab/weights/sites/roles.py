"""What a constant is, read from the graph around its uses and never from its name."""

from collections.abc import Collection, Sequence
from functools import cached_property

from quantlab.mil.program import Function, Op
from quantlab.weights.sites.graph import MOVES, PAIR, producer, readers
from quantlab.weights.sites.hadamard import is_rotation
from quantlab.weights.sites.routers import find_choices
from quantlab.weights.sites.uses import ATTENTION, CONVOLUTIONS, GATHERS, PRODUCTS, RECURRENT, Use

WEIGHT_ROLES = ("embedding", "head", "attention", "mlp", "conv", "recurrent")
ROLES = (*WEIGHT_ROLES, "router", "table", "mask", "other")


class Flow:
    """Where one function's values come from and go to, as far as roles depend on it.

    `mixtures` are products of two varying values that are not to be taken for attention.
    """

    def __init__(self, function: Function, mixtures: Collection[Op] = ()) -> None:
        self._function, self._mixtures = function, mixtures
        self._plain = [
            o for o in function.ops if o.type not in PRODUCTS or is_rotation(function, o)
        ]

    def purpose(self, use: Use) -> str:
        """`role`, after a closer look for routers, experts, and convolutions that are matrices."""
        op, flow = use.op, self._unmixed or self
        if not use.is_weight or op.type in (*GATHERS, *RECURRENT):
            return self.role(use)
        if op in self._routers:
            return "router"
        return flow._matrix_role(op) if flow._is_projection(op) else flow.role(use)

    def role(self, use: Use) -> str:
        op = use.op
        if not use.is_weight:
            return self._elementwise_role(op, use.parameter)
        if op.type in GATHERS:
            return self._gathered_role(op)
        if op.type in CONVOLUTIONS:
            return "conv"
        if op.type in RECURRENT:
            return "recurrent"
        return self._matrix_role(op)

    def _is_projection(self, op: Op) -> bool:
        """Whether it is a 1x1 convolution of a transformer, and not of a convolutional block."""
        if not self._is_pointwise(op) or not self._attention:
            return False
        shape = self._function.type_of(op.inputs["x"][0]).shape or ()
        is_on_a_sequence = sum(size != 1 for size in shape[2:]) < 2
        follows = not self._after_attention.isdisjoint(op.reads())
        return is_on_a_sequence or follows or op.output in self._feeds_attention

    def _is_pointwise(self, op: Op) -> bool:
        weight = op.argument("weight") if op.type == "conv" and op.argument("x") else None
        shape = (self._function.type_of(weight).shape if weight else None) or ()
        return len(shape) > 2 and shape[1] != 1 and set(shape[2:]) == {1}

    def _matrix_role(self, op: Op) -> str:
        if op.output in self._feeds_attention or not self._from_attention.isdisjoint(op.reads()):
            return "attention"
        return "head" if op.output in self._becomes_output else "mlp"

    def _elementwise_role(self, op: Op, parameter: str) -> str:
        if op.type == "concat":
            roles = {self._elementwise_role(*reader) for reader in self._readers(op)}
            return roles.pop() if len(roles) == 1 else "other"
        if self._is_masking(op, parameter):
            return "mask"
        return "table" if op.type == "mul" else "other"

    def _gathered_role(self, op: Op) -> str:
        """A step model looks its position up in masks and rotary tables, as if they embedded it."""
        found = self._readers(op)
        if found and all(self._is_masking(*reader) for reader in found):
            return "mask"
        if found and all(self._is_rotation(reader) for reader, _ in found):
            return "table"
        return "embedding"

    def _readers(self, op: Op) -> list[tuple[Op, str]]:
        """The ops that compute with an op's result, looking through those that only move it."""
        return [r for r in readers(self._function, op.outputs, MOVES) if r[0].type not in MOVES]

    def _is_masking(self, op: Op, parameter: str) -> bool:
        is_mixed_in = op.type in ("add", "select") and op.output in self._becomes_scores
        return parameter == "attn_mask" or is_mixed_in

    def _is_rotation(self, op: Op) -> bool:
        """Whether `op` is one of the two products in `x * cos + rotated(x) * sin`."""
        if op.type != "mul" or len(self._varying(op)) < 2:
            return False
        sums = [r for r, _ in readers(self._function, op.outputs, PAIR) if r.type not in PAIR]
        terms = [producer(self._function, name, PAIR) for total in sums for name in total.reads()]
        return (
            bool(sums)
            and all(total.type in ("add", "sub") for total in sums)
            and all(t is not None and t.type == "mul" and len(self._varying(t)) == 2 for t in terms)
        )

    def _varying(self, op: Op) -> list[str]:
        return [name for name in op.reads() if name not in self._constants]

    @cached_property
    def _constants(self) -> set[str]:
        names: set[str] = set()
        for op in self._function.ops:
            if op.is_constant or (op.type in MOVES and names.issuperset(op.reads())):
                names.update(op.outputs)
        return names

    @cached_property
    def _attention(self) -> list[Op]:
        products = (op for op in self._function.ops if op.type in ("matmul", "einsum", ATTENTION))
        found = (op for op in products if op.type == ATTENTION or len(self._varying(op)) == 2)
        return [op for op in found if op not in self._mixtures]

    @cached_property
    def _choices(self) -> dict[str, Op]:
        return find_choices(self._function)

    @cached_property
    def _routers(self) -> set[Op]:
        return set(self._choices.values())

    @cached_property
    def _unmixed(self) -> "Flow | None":
        """The flow in which applying or mixing experts is not attention, if any op does so."""
        mixtures = {op for op in self._attention if any(map(self._is_routed, op.reads()))}
        return Flow(self._function, mixtures) if mixtures else None

    def _is_routed(self, name: str) -> bool:
        source = producer(self._function, name, (*MOVES, *GATHERS))
        shape = source.outputs[source.output].shape if source and source.is_constant else None
        is_stack = sum(size != 1 for size in shape or ()) > 2
        return name in self._choices or (is_stack and name not in self._constants)

    @cached_property
    def _from_attention(self) -> set[str]:
        return self._downstream(self._plain)

    @cached_property
    def _after_attention(self) -> set[str]:
        """What follows attention with no true convolution between."""
        ops = self._function.ops
        return self._downstream(
            [o for o in ops if o.type not in CONVOLUTIONS or self._is_pointwise(o)]
        )

    def _downstream(self, carriers: Sequence[Op]) -> set[str]:
        names = {name for op in self._attention for name in op.outputs}
        for op in carriers:
            if not names.isdisjoint(op.reads()):
                names.update(op.outputs)
        return names

    @cached_property
    def _feeds_attention(self) -> set[str]:
        return self._upstream([name for op in self._attention for name in op.reads()], self._plain)

    @cached_property
    def _becomes_output(self) -> set[str]:
        """Values that reach an output with no other activation mixed in, as logits do."""
        carriers = [op for op in self._plain if op.type == "concat" or len(self._varying(op)) == 1]
        return self._upstream(self._function.block.outputs, carriers)

    @cached_property
    def _becomes_scores(self) -> set[str]:
        ops = self._function.ops
        ends = [name for op in ops if op.type == "softmax" for name in op.reads()]
        ends += [a for op in ops for a in op.inputs.get("attn_mask", ()) if isinstance(a, str)]
        return self._upstream(ends, [op for op in ops if op.type in ("add", "select", *MOVES)])

    @staticmethod
    def _upstream(ends: Sequence[str], carriers: Sequence[Op]) -> set[str]:
        """The values that reach one of `ends` through `carriers` alone."""
        names = set(ends)
        for op in reversed(carriers):
            # What is written to a state goes wherever that state is read to.
            results = op.inputs["input"] if op.type == "write_state" else op.outputs
            if not names.isdisjoint(results):
                names.update(op.reads())
        return names
