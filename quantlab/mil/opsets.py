"""What each op takes in each opset, known without importing coremltools.

scripts/generate_opsets.py writes the table, opsets.json, from coremltools' registry.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

Default = bool | int | float | str | None
"""None stands for a default that follows from the shapes of the op's arguments."""

_KINDS = ("tuple", "list", "state", "any")


@dataclass(frozen=True)
class Parameter:
    """`kind` is tensor, list, state, any, or tuple (several values).

    Only a tensor has `dtypes`. Parameters with the same `domain` must be given the same dtype.
    """

    kind: str
    optional: bool
    const: bool
    dtypes: frozenset[str]
    domain: str | None


@dataclass(frozen=True, eq=False)
class Definition:
    """One version of an op. `since` is the iOS version that brought it."""

    type: str
    since: int
    parameters: Mapping[str, Parameter]
    required: frozenset[str]
    defaults: Mapping[str, Default]

    @property
    def takes_attributes(self) -> bool:
        """Whether the parameters are written as attributes and not as inputs."""
        return self.type == "const" or (self.type.startswith("constexpr_") and self.since < 18)


@cache
def definition(op_type: str, os: int) -> Definition | None:
    """The version of an op that an opset has, or None if it has none."""
    rows = [row for row in _table().get(op_type, ()) if row[0] <= os]
    if not rows:
        return None
    since, described, domains, defaults = rows[-1]
    parameters = {name: _parameter(text, domains) for name, text in described.items()}
    required = frozenset(name for name, parameter in parameters.items() if not parameter.optional)
    return Definition(op_type, since, parameters, required, defaults)


def op_types() -> list[str]:
    """Every op of any opset."""
    return list(_table())


def first_os(op_type: str) -> int | None:
    """The oldest iOS that has an op, or None if none does."""
    rows = _table().get(op_type)
    return rows[0][0] if rows else None


def _parameter(text: str, domains: Mapping[str, str]) -> Parameter:
    *flags, accepted = text.split()
    optional, const = "optional" in flags, "const" in flags
    if accepted in _KINDS:
        return Parameter(accepted, optional, const, frozenset(), None)
    dtypes = frozenset(domains.get(accepted, accepted).split("|"))
    return Parameter("tensor", optional, const, dtypes, accepted if accepted in domains else None)


@cache
def _table() -> dict[str, list[list[Any]]]:
    versions: dict[str, list[list[Any]]] = {}
    for op_type, *row in json.loads(Path(__file__).with_suffix(".json").read_bytes()):
        versions.setdefault(op_type, []).append(row)
    return versions
