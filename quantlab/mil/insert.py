"""Put new ops between a variable and some of its readers."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from quantlab.mil.emit import Emitter
from quantlab.mil.package import Package
from quantlab.mil.parts import joined
from quantlab.mil.program import Op
from quantlab.mil.proto import Message
from quantlab.mil.upgrade import rewritten
from quantlab.mil.upgrade.ops import Edit
from quantlab.mil.values import ValueType

Variable = tuple[int, str]
"""A function's place among a package's, and a name in it. Writing the package changes neither."""

Readers = Mapping[Variable, Sequence[Sequence[Op]]]
"""The ops of the top block that read a variable through new ops. Each group shares its own."""


def with_inserted(
    package: Package,
    readers: Readers,
    emit: Callable[[Variable, ValueType, Sequence[Emitter]], Sequence[str]],
) -> Package:
    """`emit` gets an emitter for the ops before each group, and returns what each group reads."""
    functions = package.functions
    taken = [set(function.types) for function in functions]
    order = {op: i for function in functions for i, op in enumerate(function.block.ops)}
    before: dict[Op, list[Message]] = defaultdict(list)
    renamed: dict[Op, dict[str, str]] = defaultdict(dict)
    for (index, name), own in readers.items():
        groups = sorted((sorted(g, key=order.__getitem__) for g in own), key=lambda g: order[g[0]])
        emitters = [Emitter(name, taken[index]) for _ in groups]
        results = emit((index, name), functions[index].types[name], emitters)
        for group, emitter, result in zip(groups, emitters, results, strict=True):
            before[group[0]] += emitter.operations
            for op in group:
                renamed[op][name] = result

    def rewrite(edit: Edit) -> None:
        for bound in edit.message.inputs.values():
            for argument in bound.arguments:
                if argument.name in renamed[edit.op]:
                    argument.name = renamed[edit.op][argument.name]
        edit.emit.operations.extend([*before[edit.op], edit.message])

    parts = package.parts.items()
    return joined({n: rewritten(part, lambda _, op: op in renamed, rewrite) for n, part in parts})


def twin_ops(package: Package, edited: Package) -> dict[Op, Op]:
    """The constant ops of a package in an edited copy. They are matched by their order,
    as sibling blocks may use one name twice."""
    twins: dict[Op, Op] = {}
    for old, new in zip(package.functions, edited.functions, strict=True):
        kept = (op for op in new.ops if op.is_constant and op.output in old.producers)
        twins.update(zip((op for op in old.ops if op.is_constant), kept, strict=True))
    return twins
