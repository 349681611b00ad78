"""Sites: each stored float constant with all of its consumers, in all functions."""

from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from quantlab.mil.constexpr import decode
from quantlab.mil.dtypes import DType
from quantlab.mil.package import Package
from quantlab.mil.program import Function, Op
from quantlab.mil.values import Constant
from quantlab.support.errors import InputError
from quantlab.weights.schemes import Scheme
from quantlab.weights.schemes.layout import Layout
from quantlab.weights.sites.analytic import SINUSOIDS, analytic_kind
from quantlab.weights.sites.graph import MOVES, is_part, readers
from quantlab.weights.sites.roles import WEIGHT_ROLES, Flow
from quantlab.weights.sites.stored import chain, describe_scheme, known_value, literal_bytes
from quantlab.weights.sites.uses import CONVOLUTIONS, GATHERS, Use, find_uses

MIN_ELEMENTS = 2049
"""Smaller constants are not worth quantizing. coremltools draws the line in the same place."""

_NOT_WEIGHTS = ("mask", "table")
_MASKING_VALUE = -1e4
_LARGEST_DECODED = 2**17
"""A larger compressed matrix is not decoded just to see whether it is a fixed table."""


@dataclass(frozen=True, eq=False)
class Site:
    """`definitions` are the ops that define the constant. `dtype` is the type that they yield,
    and `scheme` how it is stored now. The first of its `roles` says best what it is.

    `reason` says why a constant that looks like a weight is not quantized. A scheme that needs
    more than `most_bytes` leaves the site as it is stored.
    """

    name: str
    roles: tuple[str, ...]
    dtype: DType = field(repr=False)
    layout: Layout
    scheme: str
    definitions: tuple[tuple[Function, Op], ...] = field(repr=False)
    uses: tuple[Use, ...] = field(repr=False)
    reason: str | None = None
    is_stack: bool = False
    most_bytes: int | None = None

    @property
    def is_weight(self) -> bool:
        """Whether it is quantized without a rule that asks for it."""
        return self.roles[0] in WEIGHT_ROLES

    @property
    def is_compressed(self) -> bool:
        return self.scheme not in ("fp16", "fp32")

    @property
    def has_plain_values(self) -> bool:
        return not self.is_compressed and all(literal.is_readable for literal in self.literals)

    @property
    def ops(self) -> list[Op]:
        return [op for _, op in self.definitions]

    @property
    def os(self) -> int:
        return min(function.os for function, _ in self.definitions)

    @property
    def literals(self) -> list[Constant]:
        return [constant for pair in self.definitions for constant in _literals(*pair)]

    @cached_property
    def stored_bytes(self) -> int:
        return literal_bytes(self.literals)

    def name_under(self, scheme: Scheme) -> str:
        """What `self.scheme` would be. A block that spans a row is no block, and a group of
        all the rows no group."""
        whole = f"b{self.layout.inputs}", f"g{self.layout.rows}"
        parts = scheme.fitted(self.layout).name.split("-")
        return "-".join(part for part in parts if part not in whole)

    def is_stored_in(self, scheme: Scheme) -> bool:
        """One scale for the whole weight has a scheme's name, but is not that scheme."""
        function, op = self.definitions[0]
        scale = op.argument("scale")
        scales = self.layout.rows if scale is None else np.prod(function.type_of(scale).fixed_shape)
        return self.scheme == self.name_under(scheme) and bool(scales >= self.layout.rows)

    def values(self) -> np.ndarray:
        return decode(*self.definitions[0])[0]

    def matrix(self) -> np.ndarray:
        return self.layout.to_matrix(self.values())


@dataclass(frozen=True)
class Survey:
    """A package's sites, in the order of their first use, and the count of its weights: the
    elements of all float constants but masks and rotary tables, shared ones counted once."""

    sites: tuple[Site, ...]
    weight_count: int


def survey(package: Package, protect: bool = True) -> Survey:
    """Without `protect`, a site's roles and layout follow from the ops that read it alone."""
    return survey_functions(package.functions, protect)


def survey_functions(functions: Sequence[Function], protect: bool = True) -> Survey:
    identify = _Identities()
    shared: dict[Hashable, list[tuple[Function, Op]]] = {}
    for function in functions:
        for op in function.ops:
            if _is_float_constant(function, op):
                key = op.type, op.outputs[op.output], *map(identify, _literals(function, op))
                shared.setdefault(key, []).append((function, op))

    flows = {function: Flow(function) for function in functions}
    sites, weight_count = [], 0
    for definitions in shared.values():
        op = definitions[0][1]
        shape = op.outputs[op.output].fixed_shape
        site = _site(definitions, flows) if len(shape) >= 2 and all(shape) else None
        if site is None or site.roles[0] not in _NOT_WEIGHTS:
            weight_count += int(np.prod(shape))
        if site is not None and site.layout.size >= MIN_ELEMENTS:
            sites.append(_understood(site, flows) if protect and site.is_weight else site)
    position = {op: i for i, op in enumerate(op for f in functions for op in f.ops)}
    sites.sort(key=lambda site: min((position[use.op] for use in site.uses), default=0))
    return Survey(tuple(_named_apart(sites)), weight_count)


class _Identities:
    """Keys that are equal for literals that share a blob, and for large ones stored twice."""

    def __init__(self) -> None:
        self._alike: dict[Hashable, list[Constant]] = {}

    def __call__(self, constant: Constant) -> Hashable:
        if constant.blob is None or constant.size < MIN_ELEMENTS or not constant.is_readable:
            return constant.key
        # Whole blobs are read only to confirm a match of a few bytes.
        raw = constant.raw()
        sketch = raw[:: max(1, raw.size // 7) | 1].tobytes(), raw[:64].tobytes()
        known = self._alike.setdefault((constant.type, sketch), [])
        for other in known:
            if other.blob == constant.blob or other.raw().data == raw.data:
                return other.key
        known.append(constant)
        return constant.key


def _is_float_constant(function: Function, op: Op) -> bool:
    """True for a float constant as the graph sees it, not for the scales or tables behind one."""
    if not op.is_constant or is_part(function, op):
        return False
    return op.outputs[op.output].kind == "tensor" and op.outputs[op.output].dtype.is_float


def _literals(function: Function, op: Op) -> list[Constant]:
    return [constant for link in chain(function, op) for constant in link.literals()]


def _site(definitions: Sequence[tuple[Function, Op]], flows: dict[Function, Flow]) -> Site:
    function, op = definitions[0]
    declared = op.outputs[op.output]
    shape = declared.fixed_shape
    uses = [use for f, defining in definitions for use in find_uses(f, defining.output)]
    found = {flows[use.function].role(use) for use in uses}
    roles = tuple(role for role in WEIGHT_ROLES if role in found)
    if not roles:
        values = known_value(function, op.output)
        is_mask = "mask" in found or (values is not None and values.min() <= _MASKING_VALUE)
        is_table = found == {"table"} and sum(size > 1 for size in shape) > 1
        roles = ("mask" if is_mask else "table" if is_table else "other",)
    # A product's channels matter more than a lookup's, so its view of the axes comes first.
    ranked = sorted(uses, key=lambda use: use.op.type in GATHERS)
    layouts = (layout for use in ranked if (layout := use.layout(shape)) is not None)
    layout = next(layouts, Layout(shape, tuple(range(len(shape)))))
    scheme = describe_scheme(function, op, layout)
    return Site(op.output, roles, declared.dtype, layout, scheme, tuple(definitions), tuple(uses))


def _understood(site: Site, flows: dict[Function, Flow]) -> Site:
    """A weight as a fixed table, a router, a stack or a projection, if it is one. The roles that
    its ops gave it come last, so that a rule for those matches too."""
    uses, shape = site.uses, site.layout.shape
    if sum(size > 1 for size in shape) > 2:
        picked = [u for f, op in site.definitions for u in find_uses(f, op.output, picked=True)]
        if stack := next(filter(None, (use.stack_layout(shape) for use in picked)), None):
            # Before iOS 18, scales lie along a single axis, so the matrices must share them.
            layout = stack if site.os >= 18 else site.layout
            scheme = describe_scheme(*site.definitions[0], layout)
            site, uses = replace(site, layout=layout, scheme=scheme, is_stack=True), tuple(picked)
    found = {flows[use.function].purpose(use) for use in uses}
    roles, reason = [role for role in WEIGHT_ROLES if role in found], None
    if kind := _fixed_kind(site):
        roles, reason = ["table"], f"it is {kind}, and was not learned"
    elif "router" in found:
        roles, reason = ["router"], "it is a router, so a small error picks other experts"
    return replace(site, roles=tuple(dict.fromkeys([*roles, *site.roles])), reason=reason)


def _fixed_kind(site: Site) -> str | None:
    """Where values are absent, or blurred by compression, only a Fourier basis is known."""
    is_filter = site.layout.inputs == 1 and any(use.op.type in CONVOLUTIONS for use in site.uses)
    if is_filter and not site.has_plain_values and all(map(_is_used_as_fourier, site.uses)):
        return SINUSOIDS
    is_slow = site.is_compressed and site.layout.size > _LARGEST_DECODED
    if is_slow or site.roles == ("recurrent",):
        return None
    function, op = site.definitions[0]
    with suppress(InputError):  # Whatever goes on to use a damaged weight reports it.
        if (values := known_value(function, op.output)) is not None:
            return analytic_kind(values, is_filter)
    return None


def _is_used_as_fourier(use: Use) -> bool:
    """Whether a convolution has one or two outputs for each frequency, which are then squared."""
    weight = use.op.argument("weight") if use.op.type == "conv" else None
    shape = (use.function.type_of(weight).shape if weight else None) or (0,)
    bins = (shape[-1] or 0) // 2 + 1
    return shape[0] in (bins, 2 * bins) and any(
        op.type in ("pow", "square") or (op.type == "mul" and op.argument("x") == op.argument("y"))
        for op, _ in readers(use.function, use.op.outputs, (*MOVES, "stack"))
    )


def _named_apart(sites: Sequence[Site]) -> list[Site]:
    """Functions and stages can each use one name for different constants."""
    seen: Counter[str] = Counter()
    named = []
    for site in sites:
        seen[site.name] += 1
        count = seen[site.name]
        named.append(site if count == 1 else replace(site, name=f"{site.name}#{count}"))
    return named
