"""Write quantlab/mil/opsets.json from coremltools' op registry: python scripts/generate_opsets.py

Each line is one version of one op: its name, the iOS version that brought it, its parameters,
its type domains and its defaults. quantlab/mil/opsets.py reads the result.
"""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import coremltools as ct
import numpy as np
from coremltools.converters.mil.mil import input_type, types
from coremltools.converters.mil.mil.ops.registry import SSAOpRegistry

TABLE = Path(__file__).resolve().parents[1] / "quantlab" / "mil" / "opsets.json"

# The registry has no entries for iOS 26, which changed no op.
TARGETS = {os: getattr(ct.target, f"iOS{os}") for os in (15, 16, 17, 18)}

KINDS = {
    input_type.TupleInputType: "tuple",
    input_type.ListInputType: "list",
    input_type.StateInputType: "state",
    input_type.ListOrTensorOrDictInputType: "any",
    input_type.InternalInputType: "any",
}

# coremltools writes this op, but only registers the Python-side op that it comes from.
WRITE_STATE = ["write_state", 18, {"input": "state", "data": "T"}, {"T": "fp16|fp32"}, {}]


def dtype_names(domain: tuple[type, ...]) -> str:
    return "|".join(sorted(types.builtin_to_string(dtype) for dtype in domain))


def describe(parameter: Any) -> str:
    accepted = (
        KINDS.get(type(parameter)) or parameter.type_domain_id or dtype_names(parameter.type_domain)
    )
    return "optional " * parameter.optional + "const " * parameter.const + accepted


def probe_defaults(op_class: Any, rank: int) -> dict[str, Any]:
    """The defaults that an op chooses when every argument is an fp32 tensor of this rank."""
    op = object.__new__(op_class)
    tensor = SimpleNamespace(rank=rank, shape=(rank,) * rank, dtype=types.fp32, val=True)
    vars(op).update(dict.fromkeys(op_class.input_spec.input_types, tensor))
    return {name: value for name, value in op.default_inputs().items() if value is not None}


def defaults(op_class: Any) -> dict[str, Any]:
    """Each default's value, or None for one that follows from the arguments' shapes."""
    one, other = probe_defaults(op_class, 3), probe_defaults(op_class, 4)
    return {
        name: plain(value) if np.array_equal(value, other[name]) else None
        for name, value in one.items()
    }


def plain(value: Any) -> Any:
    return float(str(value)) if isinstance(value, np.floating) else value


def rows() -> list[list[Any]]:
    found = [WRITE_STATE]
    for name, versions in SSAOpRegistry.core_ops.items():
        previous = None
        for os, target in TARGETS.items():
            op_class = versions.get(target)
            if name.startswith("_") or op_class is previous:
                continue
            previous = op_class
            parameters = {
                key: describe(parameter)
                for key, parameter in op_class.input_spec.input_types.items()
                if not key.startswith("_")
            }
            domains = getattr(op_class, "type_domains", {})
            named = {key: dtype_names(domain) for key, domain in domains.items()}
            found.append([name, os, parameters, named, defaults(op_class)])
    return sorted(found, key=lambda row: row[:2])


def table() -> str:
    return "[\n" + ",\n".join(json.dumps(row) for row in rows()) + "\n]\n"


if __name__ == "__main__":
    TABLE.write_text(table())
