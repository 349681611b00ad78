"""Each site as a report gives it, and what its zero point must be when that cannot be read."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from quantlab.mil.values import Constant, ValueType
from quantlab.models.inspect.offsets import AFFINE, Recovery
from quantlab.models.inspect.report import Weight, named
from quantlab.support.amounts import counted
from quantlab.weights.sites import Site
from quantlab.weights.sites.graph import literal
from quantlab.weights.sites.stored import chain, coding_op, describe_scheme, known_value

_MIN_SHARED = 100
"""coremltools stores equal constants once only if they have this many elements."""


class ZeroPoints:
    """Zero points fitted to two weights are never equal, so one that is shared is a constant."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self._unread = {site: c for site in sites if (c := _unread_zero_point(site))}
        self._users = Counter(constant.blob for constant in self._unread.values())
        self._blobs = Counter(kind for kind, _ in {(c.type, c.blob) for c in self._unread.values()})
        self._shown = {site: self._evidence(c) for site, c in self._unread.items()}

    def is_constant(self, site: Site) -> bool:
        """With no evidence, a site is taken to be like the others, or as coremltools makes it."""
        if site not in self._unread:
            return False
        if (shown := self._shown[site]) is not None:
            return shown
        dtype = self._unread[site].type.dtype
        alike = [v for s, v in self._shown.items() if self._unread[s].type.dtype == dtype]
        if alike.count(True) != alike.count(False):
            return alike.count(True) > alike.count(False)
        return not dtype.name.startswith("uint")

    def inferences(self) -> list[str]:
        shown = list(self._shown.values())
        texts = {
            True: "share a zero-point blob with another weight, so their zero point is constant: "
            "the scheme is symmetric",
            False: "have a zero-point blob of their own though others are of the same size, so "
            "their zero points vary",
            None: "have zero points that cannot be read or compared, and are taken to be like the "
            "rest, or else symmetric if signed",
        }
        return [
            f"{shown.count(value)} of {counted(len(shown), 'quantized weight')} {text}."
            for value, text in texts.items()
            if value in shown
        ]

    def _evidence(self, constant: Constant) -> bool | None:
        if self._users[constant.blob] > 1:
            return True
        has_twin = self._blobs[constant.type] > 1 and constant.size >= _MIN_SHARED
        return False if has_twin else None


def _unread_zero_point(site: Site) -> Constant | None:
    function, op = site.definitions[0]
    op = coding_op(function, op)
    stored = literal(function, op.argument("zero_point") or op.argument("offset"))
    return stored if stored and not stored.is_readable else None


def inferred_tables(sites: Sequence[Site]) -> list[str]:
    found = [s.name for s in sites if s.reason and s.roles[0] == "table" and not s.has_plain_values]
    text = "Shape and use mark {} as fixed, as the exact values are not there: {}."
    return [text.format(counted(len(found), "table"), named(found))] if found else []


def describe(site: Site, zero_points: ZeroPoints, recovery: Recovery) -> Weight:
    function, op = site.definitions[0]
    scheme = site.scheme
    if zero_points.is_constant(site):
        scheme = describe_scheme(function, op, site.layout, symmetric=True)
    consumers = tuple(dict.fromkeys(use.op.type for use in site.uses))
    shape, size = site.layout.shape, site.stored_bytes
    weight = Weight(site.name, shape, scheme, site.roles, size, consumers, site=site)
    if coding_op(function, op).argument("scale") and not scheme.startswith("lut"):
        weight = _with_scales(weight, site)
    key = function.name, op.output
    if key not in recovery.restored:
        return weight
    if key in recovery.shapeless:
        weight = replace(weight, shape=None, scales=None, has_own_scales=True)
    if key in recovery.sizeless:
        weight = replace(weight, bytes=None)
    return _without_types(weight, site)


def _part(site: Site, parameter: str) -> ValueType | None:
    function, op = site.definitions[0]
    given = (link.argument(parameter) for link in chain(function, op))
    return next((function.type_of(argument) for argument in given if argument), None)


def _with_scales(weight: Weight, site: Site) -> Weight:
    (function, op), layout = site.definitions[0], site.layout
    scale = _part(site, "scale")
    counts = list(scale.fixed_shape if scale else ())
    if (axis := known_value(function, op.argument("axis"))) is not None:
        along = int(axis.sum()) % len(layout.shape)
        counts = [math.prod(counts) if a == along else 1 for a in range(len(layout.shape))]
    if math.prod(counts) == 1:
        return replace(weight, scales="tensor", has_own_scales=layout.rows == 1)
    if len(counts) == len(layout.shape):
        channels, blocks, *rest = (counts[axis] for axis in layout.order)
        if channels == layout.channels and math.prod(rest) == layout.matrices:
            return replace(weight, scales="block" if blocks > layout.groups else "channel")
    return replace(weight, scales="other", has_own_scales=False)


def _without_types(weight: Weight, site: Site) -> Weight:
    """The types of codes and tables were made up, so the scheme must not claim to know them."""
    function, op = site.definitions[0]
    if weight.scheme.startswith("lut"):
        indices = _part(site, "indices")
        is_sized = indices is not None and weight.shape and weight.bytes
        bits = 8 * math.prod(indices.fixed_shape) // site.layout.size if indices else 0
        return replace(weight, scheme=f"lut{bits if is_sized else ''}")
    zero_point = op.argument("zero_point") or op.argument("offset")
    if not weight.scheme.startswith("int") or zero_point is None:
        return weight
    if "-offset" not in weight.scheme:
        is_read = known_value(function, zero_point) is not None
        unsigned = f"u{weight.scheme[:4]}-sym{weight.scheme[4:]}"
        # From iOS 18, signed symmetric codes need no zero point, so these are unsigned.
        if op.type == AFFINE[1]:
            return replace(weight, scheme=unsigned)
        return replace(weight, alternative=None if is_read else unsigned)
    unsigned = f"u{weight.scheme.replace('-offset', '')}"
    return replace(weight, scheme=unsigned, alternative=weight.scheme)
