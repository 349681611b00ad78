"""What an inspection finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import TextWrapper
from typing import Any

from quantlab.weights.sites import Site

UNKNOWN = "unknown"


@dataclass(frozen=True)
class Weight:
    """A `shape` or `bytes` that the input does not give away is None.

    `alternative` is a scheme that fits the evidence as well as `scheme` does. `scales` says what
    has a scale of its own, and `has_own_scales` is false if quantlab would lay them out otherwise.
    """

    name: str
    shape: tuple[int, ...] | None
    scheme: str
    roles: tuple[str, ...]
    bytes: int | None
    consumers: tuple[str, ...] = ()
    alternative: str | None = None
    scales: str | None = None
    has_own_scales: bool = True
    site: Site | None = field(default=None, repr=False)

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "shape": None if self.shape is None else list(self.shape),
            "scheme": self.scheme,
            "role": self.roles[0],
            "bytes": self.bytes,
            "roles": list(self.roles),
            "consumers": list(self.consumers),
            "alternative_scheme": self.alternative,
            "scales": self.scales,
            "reason": self.site and self.site.reason,
        }


@dataclass(frozen=True)
class Signature:
    """A function's inputs and outputs, each with its type as text, or None."""

    inputs: Mapping[str, str | None]
    outputs: Mapping[str, str | None]


@dataclass(frozen=True)
class Report:
    """`inferred` lists what was worked out and not read; `unknown`, what cannot be known.

    `unlisted` counts the compressed constants that are too small, or too flat, to be sites.
    For a language model, `feeding` says what fills each input. If that is in doubt, `interface` is
    a recipe's section for the user to fill in. If any activation is quantized, `activations` has
    how many ops of each type take such inputs and how many could, and `float_ops` the rest.
    """

    source: str
    format: str
    functions: Mapping[str, Signature]
    ops: Mapping[str, int]
    weights: Sequence[Weight]
    os: int | None = None
    weight_bytes: int | None = None
    truncated: bool = False
    warnings: Sequence[str] = ()
    inferred: Sequence[str] = ()
    unknown: Sequence[str] = ()
    custom_ops: Sequence[str] = ()
    buffers: Sequence[str] = ()
    unlisted: int = 0
    feeding: Mapping[str, str] = field(default_factory=dict)
    interface: str | None = None
    activations: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    float_ops: Mapping[str, str] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "format": self.format,
            "os": None if self.os is None else f"ios{self.os}",
            "truncated": self.truncated,
            "functions": list(self.functions),
            "inputs": {name: dict(f.inputs) for name, f in self.functions.items()},
            "outputs": {name: dict(f.outputs) for name, f in self.functions.items()},
            "feeding": dict(self.feeding),
            "interface": self.interface,
            "ops": dict(self.ops),
            "custom_ops": list(self.custom_ops),
            "weight_bytes": self.weight_bytes,
            "weights": [weight.to_json() for weight in self.weights],
            "activations": {
                kind: {"quantized": own, "ops": total}
                for kind, (own, total) in self.activations.items()
            },
            "float_ops": dict(self.float_ops),
            "buffers": list(self.buffers),
            "warnings": list(self.warnings),
            "inferred": list(self.inferred),
            "unknown": list(self.unknown),
        }


def named(names: Sequence[str], limit: int = 2) -> str:
    """The first few names in quotes, and how many more there are."""
    shown = ", ".join(f"'{name}'" for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def wrapped(text: str, first: str, later: str) -> list[str]:
    """Lines of 100 columns with these prefixes. They never break at a no-break space."""
    wrapper = TextWrapper(100, first, later, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\xa0", " ") for line in wrapper.wrap(text)]
