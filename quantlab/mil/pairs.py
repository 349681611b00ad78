"""The `quantize` and `dequantize` pairs that round activations: finding, adding and removing."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from quantlab.mil.dtypes import DTYPES
from quantlab.mil.emit import Emitter
from quantlab.mil.insert import Readers, Variable, with_inserted
from quantlab.mil.package import Package
from quantlab.mil.parts import joined
from quantlab.mil.program import Function, Op
from quantlab.mil.upgrade import rewritten
from quantlab.mil.upgrade.ops import Edit
from quantlab.mil.values import ValueType
from quantlab.support.errors import warn

MIN_OS = 17
SCHEMES = ("int8", "uint8")
"""As for weights, the first is symmetric and the second has a zero point."""

OPERANDS = {"conv": "x", "linear": "x", "avg_pool": "x", "max_pool": "x", "add": "xy"}
"""The ops that coremltools gives pairs, each with the letters of the parameters that get one."""

_REASONS = "quantlab.float_ops.1"
"""The metadata that lists, under each reason, the ops that were left with float inputs."""


@dataclass(frozen=True)
class Pair:
    """With no zero point the codes are int8, and with one uint8."""

    scale: float
    zero_point: int | None = None

    @property
    def scheme(self) -> str:
        return SCHEMES[self.zero_point is not None]


def operands(function: Function, op: Op) -> list[str]:
    """The variables that an op could take in 8 bits; none if any is a constant or no float."""
    arguments = [op.argument(parameter) for parameter in OPERANDS.get(op.type, "")]
    names = [
        name
        for name in arguments
        if isinstance(name, str)
        and function.types[name].dtype.is_float
        and not (name in function.producers and function.producers[name].is_constant)
    ]
    return names if len(names) == len(arguments) else []


def is_rounded(function: Function, name: str) -> bool:
    return name in function.producers and function.producers[name].type == "dequantize"


def has_pairs(functions: Sequence[Function]) -> bool:
    return any(op.type == "dequantize" for function in functions for op in function.ops)


def with_pairs(package: Package, readers: Readers, pairs: Mapping[Variable, Pair]) -> Package:
    """The package with each variable rounded for its readers. Every name in it stays."""

    def emit(variable: Variable, declared: ValueType, emitters: Sequence[Emitter]) -> list[str]:
        pair, first = pairs[variable], emitters[0]
        dtype = DTYPES[pair.scheme]
        grid = {"scale": first.const(pair.scale, declared.dtype, "scale")}
        if pair.zero_point is not None:
            grid["zero_point"] = first.const(pair.zero_point, dtype, "zero_point")
        named = first.const(dtype.name, DTYPES["string"], "dtype")
        coded = ValueType(dtype, declared.shape)
        codes = first.op("quantize", coded, input=variable[1], output_dtype=named, **grid)
        return [own.op("dequantize", declared, input=codes, **grid) for own in emitters]

    return with_inserted(package, readers, emit)


def with_probes(package: Package, readers: Readers) -> tuple[Package, dict[Op, Variable]]:
    """The package with an `identity` where each pair would be, and those ops."""
    names: dict[Variable, str] = {}

    def emit(variable: Variable, declared: ValueType, emitters: Sequence[Emitter]) -> list[str]:
        names[variable] = emitters[0].op("identity", declared, x=variable[1])
        return [names[variable]] * len(emitters)

    probed = with_inserted(package, readers, emit)
    functions = probed.functions
    return probed, {functions[v[0]].producers[name]: v for v, name in names.items()}


def without_pairs(package: Package) -> Package:
    """The package with each `dequantize` giving what its `quantize` was given."""

    def source(function: Function, op: Op) -> str | None:
        first = function.producers.get(str(op.argument("input")))
        is_pair = op.type == "dequantize" and first is not None and first.type == "quantize"
        name = first.argument("input") if first and is_pair else None
        is_alike = isinstance(name, str) and function.types[name] == op.outputs[op.output]
        return str(name) if is_alike else None

    def bypass(edit: Edit) -> None:
        op = edit.op
        edit.emit.op("identity", op.outputs[op.output], op.output, x=source(edit.function, op))

    return joined({name: rewritten(part, source, bypass) for name, part in package.parts.items()})


def op_name(functions: Sequence[Function], function: Function, op: Op) -> str:
    """What an op is called among the functions of one package."""
    if len(functions) == 1:
        return op.output
    is_unique = sum(other.name == function.name for other in functions) == 1
    return f"{function.name if is_unique else functions.index(function)}/{op.output}"


def record_reasons(part: Package, reasons: Mapping[str, str]) -> None:
    """Note why ops stay in float, in a package that was just made and is not yet written."""
    grouped = defaultdict(list)
    for name, reason in reasons.items():
        grouped[reason].append(name)
    part.spec.description.metadata.userDefined[_REASONS] = json.dumps(grouped)


def recorded_reasons(part: Package) -> dict[str, str]:
    """By `op_name`."""
    try:
        grouped = TypeAdapter(dict[str, list[str]]).validate_json(part.metadata.get(_REASONS, "{}"))
    except ValidationError:
        warn(f"the metadata {_REASONS} of {part.path.name} is damaged, and is ignored.")
        return {}
    return {name: reason for reason, names in grouped.items() for name in names}
