"""Which variables get a pair and which ops read it, once some variables are left in float."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from quantlab.fitting.activations.eligible import Eligible
from quantlab.mil.insert import Readers, Variable
from quantlab.mil.package import Package
from quantlab.mil.program import Op

_SHAPE_READERS = ("shape", "fill_like")


def quantized(ops: Sequence[Eligible], left: Collection[Variable]) -> list[Eligible]:
    """The ops that get pairs on their inputs, if the variables `left` get none."""
    return [op for op in ops if not (op.reason or op.is_done or any(v in left for v in op.inputs))]


def place(package: Package, ops: Sequence[Eligible], left: Collection[Variable] = ()) -> Readers:
    """Each quantized op has a `dequantize` of its own, as in coremltools' graphs. The pair after
    it is read by all other ops too, but for those that stay in float."""
    functions, chosen = package.functions, quantized(ops, left)
    top = {op for function in functions for op in function.block.ops}
    others = top - {functions[op.key[0]].producers[op.key[1]] for op in ops}
    readers: dict[Variable, list[list[Op]]] = defaultdict(list)
    for op in chosen:
        for variable in op.inputs:
            readers[variable].append([functions[op.key[0]].producers[op.key[1]]])
        if op.result and op.result not in left:
            uses = (reader for reader, _ in functions[op.result[0]].consumers(op.result[1]))
            if rest := [
                r for r in dict.fromkeys(uses) if r in others and r.type not in _SHAPE_READERS
            ]:
                readers[op.result].append(rest)
    return dict(readers)


def sharing_ranges(package: Package, variables: Iterable[Variable]) -> list[list[Variable]]:
    """The variables in groups. Those around a `concat` have one range, so that it moves codes."""
    group_of: dict[Variable, set[Variable]] = {}
    for index, function in enumerate(package.functions):
        for op in function.block.ops:
            if op.type == "concat":
                own = [
                    (index, name)
                    for name in (*op.inputs["values"], op.output)
                    if isinstance(name, str)
                ]
                merged = set(own).union(*(group_of.get(variable, ()) for variable in own))
                group_of |= dict.fromkeys(merged, merged)
    groups = defaultdict(list)
    for variable in variables:
        groups[min(group_of.get(variable, [variable]))].append(variable)
    return list(groups.values())
