"""What a constant is, read from the graph around its uses and never from its name."""

from collections.abc import Sequence
from functools import cached_property

from quantlab.mil.program import Function, Op
from quantlab.weights.sites.graph import MOVES, readers
from quantlab.weights.sites.uses import CONVOLUTIONS, GATHERS, RECURRENT, Use

WEIGHT_ROLES = ("embedding", "head", "attention", "mlp", "conv", "recurrent")
ROLES = (*WEIGHT_ROLES, "table", "mask", "other")

ATTENTION = "scaled_dot_product_attention"
_PRODUCTS = ("linear", "matmul", "einsum", ATTENTION, *CONVOLUTIONS, *RECURRENT)


class Flow:
    """Where one function's values come from and go to, as far as roles depend on it."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._plain = [op for op in function.ops if op.type not in _PRODUCTS]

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
        sums = [reader for reader, _ in self._function.consumers(op.output)]
        terms = [self._function.producers.get(name) for total in sums for name in total.reads()]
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
        return [op for op in products if op.type == ATTENTION or len(self._varying(op)) == 2]

    @cached_property
    def _from_attention(self) -> set[str]:
        names = {name for op in self._attention for name in op.outputs}
        for op in self._plain:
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
