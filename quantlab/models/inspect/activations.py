"""Which ops of a program take quantized activations."""

from collections.abc import Iterator, Mapping, Sequence

from quantlab.mil.pairs import OPERANDS, has_pairs, is_rounded, op_name, operands
from quantlab.mil.program import Function, Op

Counts = Mapping[str, tuple[int, int]]
"""By type: how many ops have quantized inputs, and how many could."""

UNRECORDED = "no reason is recorded"


def count_inputs(functions: Sequence[Function]) -> Counts:
    """Empty for a program that quantizes no activation."""
    found = [(op.type, is_quantized) for _, op, is_quantized in _eligible(functions)]
    by_type = {kind: [own for other, own in found if other == kind] for kind in OPERANDS}
    return {kind: (sum(own), len(own)) for kind, own in by_type.items() if own}


def float_ops(functions: Sequence[Function], reasons: Mapping[str, str]) -> dict[str, str]:
    """The ops that could have quantized inputs and do not, each with the reason."""
    names = (op_name(functions, f, op) for f, op, is_done in _eligible(functions) if not is_done)
    return {name: reasons.get(name, UNRECORDED) for name in names}


def describe_counts(counts: Counts) -> str:
    return ", ".join(f"{own} of {total} {kind}" for kind, (own, total) in counts.items())


def _eligible(functions: Sequence[Function]) -> Iterator[tuple[Function, Op, bool]]:
    for function in functions if has_pairs(functions) else ():
        for op in function.ops:
            if names := operands(function, op):
                yield function, op, all(is_rounded(function, name) for name in names)
