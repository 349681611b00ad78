"""The ops that could take 8-bit inputs, and those of them that a graph or a rule keeps in float."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from quantlab.mil import pairs
from quantlab.mil.insert import Variable
from quantlab.mil.package import Package
from quantlab.mil.program import Function, Op
from quantlab.runtime.graph import PRODUCTS, downstream
from quantlab.support.errors import InputError, nearest
from quantlab.weights.plan import Plan
from quantlab.weights.sites import Site
from quantlab.weights.sites.graph import MOVES
from quantlab.weights.sites.parts import in_part

_FUSED = ("leaky_relu", "relu", "relu6", "scaled_tanh", "sigmoid", "tanh")
"""An op's last pair goes after one of these, if that alone reads its result."""

_LEARNED = (*PRODUCTS, "conv_transpose", "gru", "lstm", "rnn")
_ENDS = (*_LEARNED, "shape")


@dataclass(frozen=True)
class Eligible:
    """An op whose `inputs` could be rounded, and then its `result` too, if it has one here.

    `key` is its own variable, and `site` its weight. It stays in float if it has a `reason`, and
    never for its loss if it `is_forced`. One that `is_done` came with its pairs.
    """

    name: str
    key: Variable
    type: str
    inputs: tuple[Variable, ...]
    result: Variable | None
    site: Site | None = None
    reason: str | None = None
    is_forced: bool = False
    is_done: bool = False

    @property
    def is_product(self) -> bool:
        return self.type in PRODUCTS


@dataclass(frozen=True)
class Rule:
    """Selects ops by their weight's `role`, and by a glob for their own or their weight's name."""

    is_float: bool
    role: str | None = None
    name: str | None = None
    origin: str = "a rule"

    def matches(self, op: Eligible) -> bool:
        has_role = self.role is None or (op.site is not None and self.role in op.site.roles)
        return has_role and any(fnmatchcase(name, self.name or "*") for name in _names(op))


def find_eligible(
    package: Package,
    sites: Sequence[Site] = (),
    fixed: Plan | None = None,
    rules: Sequence[Rule] = (),
) -> list[Eligible]:
    """In the order of the graphs. `fixed` holds the schemes that rules gave to weights."""
    site_of = {use.op: site for site in sites for use in site.uses if use.is_weight}
    functions, found = package.functions, []
    for part_name, part in package.parts.items():
        for function in part.functions:
            for op, own in _in_function(function, functions.index(function)):
                name = pairs.op_name(part.functions, function, op)
                name = in_part(part_name, name) if part_name else name
                found.append(replace(own, name=name, site=site_of.get(op)))
    if not found:
        raise InputError(
            f"{package.path.name} has no op that takes quantized activations, which are "
            f"{', '.join(pairs.OPERANDS)}; remove `quantize.activations`."
        )
    for rule in rules:
        if not any(map(rule.matches, found)):
            raise _matches_nothing(rule, found)
    return [_ruled(op, fixed or {}, rules) for op in found]


def _ruled(op: Eligible, fixed: Plan, rules: Sequence[Rule]) -> Eligible:
    rule, site = next((rule for rule in reversed(rules) if rule.matches(op)), None), op.site
    if rule and rule.is_float and op.is_done:
        raise InputError(
            f"{rule.origin}: the op '{op.name}' came with quantized inputs, so it cannot be kept "
            "in float; start from the float model."
        )
    if op.reason or op.is_done:
        return op
    if rule:
        return (
            replace(op, reason="a rule keeps it") if rule.is_float else replace(op, is_forced=True)
        )
    if site and site in fixed and not fixed[site].has_codes:
        return replace(op, reason="a rule keeps its weight in float")
    if site and site.reason and site not in fixed:
        return replace(op, reason=f"its weight is left alone, as {site.reason}")
    return op


def _names(op: Eligible) -> list[str]:
    return [op.name, op.site.name] if op.site else [op.name]


def _matches_nothing(rule: Rule, ops: Sequence[Eligible]) -> InputError:
    named = [name for op in ops if replace(rule, name=None).matches(op) for name in _names(op)]
    what = f"the pattern '{rule.name}'" if named else f"the role '{rule.role}'"
    hint = f"; the nearest name is '{nearest(str(rule.name), named)}'" if named else ""
    return InputError(
        f"{rule.origin}: {what} matches no op that takes quantized activations, nor the weight of "
        f"one{hint}."
    )


def _in_function(function: Function, index: int) -> Iterator[tuple[Op, Eligible]]:
    top = set(function.block.ops)
    computed = downstream(function, function.inputs)
    products = [op for op in function.block.ops if op.type in _LEARNED]
    weighted = [op for op in products if sum(name in computed for name in op.reads()) == 1]
    activations = downstream(function, (n for op in products for n in op.outputs), ["shape"])
    activations |= _floats_behind(function, (n for op in weighted for n in op.reads()))
    states = (name for name, declared in function.inputs.items() if declared.kind == "state")
    remembered = downstream(function, states, _ENDS)
    exponents = [
        str(argument)
        for op in function.block.ops
        if (argument := op.argument("x" if op.type in ("softmax", "exp") else "attn_mask"))
    ]
    scores = _floats_behind(function, exponents)

    def reason(op: Op, names: Sequence[str]) -> str | None:
        if op not in top:
            return "it is inside a branch or a loop"
        if not computed.issuperset(names):
            return "it takes a constant"
        if op.type == "add" and op.output in scores:
            return "it adds to the scores of a softmax, as a mask does"
        if op.type == "add" and not remembered.isdisjoint(names):
            return "it updates a state"
        if op.type not in PRODUCTS and not activations.issuperset(names):
            return "it works on a mask, a position or a cache"
        return None

    for op in function.ops:
        if names := pairs.operands(function, op):
            lacking = [name for name in names if not pairs.is_rounded(function, name)]
            result = _result(function, op) if lacking else None
            yield (
                op,
                Eligible(
                    op.output,
                    (index, op.output),
                    op.type,
                    tuple((index, name) for name in dict.fromkeys(lacking)),
                    None if result is None else (index, result),
                    reason=reason(op, names) if lacking else None,
                    is_done=not lacking,
                ),
            )


def _floats_behind(function: Function, names: Iterable[str]) -> set[str]:
    """The floats that these are computed from, back to the last product."""
    found = {name for name in names if function.types[name].dtype.is_float}
    for op in reversed(function.block.ops):
        if op.type not in _ENDS and not found.isdisjoint(op.outputs):
            found.update(name for name in op.reads() if function.types[name].dtype.is_float)
    return found


def _result(function: Function, op: Op) -> str | None:
    """What the pair after an op rounds. A value that is only returned would gain nothing."""
    readers = [reader for reader, _ in function.consumers(op.output)]
    name = readers[0].output if len(readers) == 1 and readers[0].type in _FUSED else op.output
    is_paired = any(reader.type == "quantize" for reader, _ in function.consumers(name))
    return None if is_paired or _is_only_moved(function, [name]) else name


def _is_only_moved(function: Function, names: Collection[str]) -> bool:
    readers = (reader for name in names for reader, _ in function.consumers(name))
    return all(
        op.type in (*MOVES, "stack") and _is_only_moved(function, op.outputs) for op in readers
    )
