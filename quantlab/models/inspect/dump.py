"""A salvaged syntax tree made into functions that sites can be read from, with no weight file."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from quantlab.mil.constexpr import DECODERS
from quantlab.mil.dtypes import DTYPES, DType
from quantlab.mil.program import Argument, Block, Function, Op
from quantlab.mil.text import syntax
from quantlab.mil.text.build import OPSETS
from quantlab.mil.text.literals import build_type, build_value
from quantlab.mil.text.salvage import UNTYPED, SalvagedProgram
from quantlab.mil.text.syntax import Blob, Data, Literal, Type
from quantlab.mil.values import AbsentWeights, Constant, ValueType, read_type
from quantlab.mil.versions import os_of_opset

FP16, FP32 = DTYPES["fp16"], DTYPES["fp32"]

_NO_WEIGHTS = AbsentWeights(Path())
_UNSIZED_BLOB = Type("uint8", (1,))
_IOS18_OPS = {
    *("constexpr_blockwise_shift_scale", "constexpr_lut_to_sparse", "read_state", "slice_update"),
    *("constexpr_sparse_blockwise_shift_scale", "scaled_dot_product_attention"),
}
_REQUIRED = {
    name: {p.name for p in inspect.signature(decoder).parameters.values() if p.default is p.empty}
    for name, decoder in DECODERS.items()
}


@dataclass(frozen=True)
class Restored:
    """The types that a constant op has lost: of its result, and of its blobs by parameter."""

    output: Type
    blobs: Mapping[str, Type]


Restorations = Mapping[tuple[str, str], Restored]
"""By the function's name and the constant's."""


@dataclass(frozen=True)
class DumpedProgram:
    """A function's `inputs` include the variables whose definitions are missing from the text."""

    functions: list[Function]
    skipped: int


def read_functions(tree: SalvagedProgram, restored: Restorations) -> DumpedProgram:
    """A variable that has lost its type has no shape, unless `restored` gives one."""
    functions, skipped = [], tree.skipped
    for function in tree.functions:
        reader = _Reader(function.name, restored)
        inputs = reader.declare(function.inputs)
        block = reader.block(function.block)
        known = function.opset in OPSETS
        os = os_of_opset(OPSETS[function.opset]) if known else _oldest_os(tree.version, block)
        functions.append(Function(function.name, os, inputs | reader.undefined, block))
        skipped += reader.skipped
    return DumpedProgram(functions, skipped)


def _oldest_os(version: str, block: Block) -> int:
    ops = list(block.walk())
    if version not in ("", "1.0") or any(op.type in _IOS18_OPS for op in ops):
        return 18
    if any("validate_indices" in op.inputs or op.type in ("quantize", "dequantize") for op in ops):
        return 17
    return 16 if any(op.type.startswith("constexpr_") for op in ops) else 15


class _Reader:
    """Reads one function. An op that makes no sense is left out, like one that does not parse."""

    def __init__(self, name: str, restored: Restorations) -> None:
        self._name = name
        self._restored = restored
        self._defined: dict[str, ValueType] = {}
        self._constants: dict[str, Op] = {}
        self._types: dict[Type, ValueType] = {}
        self._literals: dict[object, Constant] = {}
        self.undefined: dict[str, ValueType] = {}
        self.skipped = 0

    def declare(self, variables: Iterable[syntax.Variable]) -> dict[str, ValueType]:
        declared = {}
        for variable in variables:
            try:
                declared[variable.name] = self._type(variable.type, FP32)
            except ValueError:
                self.skipped += 1
        self._defined.update(declared)
        return declared

    def block(self, block: syntax.Block) -> Block:
        inputs, ops = self.declare(block.inputs), []
        for statement in block.ops:
            known = len(self._defined)
            try:
                op = self._op(statement)
            except ValueError:
                self._forget_since(known)
                self.skipped += 1
                continue
            self._require(op.reads())
            self._defined.update(op.outputs)
            if op.is_constant:
                self._constants.update(dict.fromkeys(op.outputs, op))
            ops.append(op)
        self._require(block.outputs)
        return Block(inputs, tuple(ops), tuple(block.outputs))

    def _forget_since(self, known: int) -> None:
        """What the blocks of a skipped op defined or needed goes with it."""
        while len(self._defined) > known:
            name, _ = self._defined.popitem()
            self._constants.pop(name, None)
            self.undefined.pop(name, None)

    def _require(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._defined:
                self._defined[name] = self.undefined[name] = ValueType(FP32, None)

    def _op(self, op: syntax.Op) -> Op:
        names = [variable.name for variable in op.outputs]
        restored = self._restored.get((self._name, names[0])) if names else None
        blobs = restored.blobs if restored else {}
        floats = FP16 if all(v.type != UNTYPED for v in op.outputs) else self._float_type(op)

        def argument(parameter: str, given: str | Literal) -> Argument:
            if isinstance(given, str):
                return given
            return self._literal(given, blobs.get(parameter, _UNSIZED_BLOB), floats)

        inputs = {p: tuple(argument(p, a) for a in bound) for p, bound in op.inputs.items()}
        attributes = {
            p: self._literal(literal, blobs.get(p, _UNSIZED_BLOB), floats)
            for p, literal in op.attributes.items()
            if p != "name"
        }
        outputs = {
            v.name: self._type(restored.output if restored else v.type, floats) for v in op.outputs
        }
        if op.type == "const" and names and (value := attributes.get("val")):
            if op.outputs[0].type != UNTYPED and outputs[names[0]] != value.type:
                raise ValueError("a constant is not of the type that it declares")
            outputs = outputs if value.blob else {names[0]: value.type}
        result = Op(op.type, inputs, attributes, outputs, tuple(map(self.block, op.blocks)))
        self._check(result)
        return result

    def _check(self, op: Op) -> None:
        if any(name in self._defined or name in op.reads() for name in op.outputs):
            raise ValueError("a name is defined twice")
        if not op.outputs and op.type != "write_state":
            raise ValueError("an op has lost its results")
        if op.is_constant and not self._is_whole(op):
            raise ValueError("a constant lacks one of its parts, or a fixed shape")

    def _is_whole(self, op: Op) -> bool:
        if not all(name in self._constants for name in op.reads()):
            return False
        table = op.argument("lut")
        table_type = self._defined[table] if isinstance(table, str) else table and table.type
        shape = table_type.shape if table_type else None
        return (
            op.type in _REQUIRED
            and all(op.argument(parameter) is not None for parameter in _REQUIRED[op.type])
            and all(None not in (kind.shape or ()) for kind in op.outputs.values())
            and (shape is None or (len(shape) > 0 and all(shape)))
        )

    def _float_type(self, op: syntax.Op) -> DType:
        """The likely type of an untyped op. coremltools marks in its name each that it narrows."""
        operands = [a for bound in op.inputs.values() for a in bound if isinstance(a, str)]
        if op.type == "cast":
            for name in operands:
                value = self._constants[name].argument("val") if name in self._constants else None
                if isinstance(value, Constant) and value.type.dtype.name == "string":
                    return DTYPES.get(str(value.array()), FP32)
        is_narrowed = "fp16" in op.outputs[0].name or any(
            self._defined[name].dtype == FP16 for name in operands if name in self._defined
        )
        return FP16 if is_narrowed else FP32

    def _type(self, kind: Type, dtype: DType) -> ValueType:
        if kind == UNTYPED:
            return ValueType(dtype, None)
        if kind not in self._types:
            self._types[kind] = read_type(build_type(kind))
        return self._types[kind]

    def _literal(self, literal: Literal, blob_type: Type, floats: DType) -> Constant:
        kind, value, _ = literal
        if kind == UNTYPED:
            kind = blob_type if isinstance(value, Blob) else _inline_type(value, floats)
        key = kind, type(value), value
        if key not in self._literals:
            self._literals[key] = Constant(build_value(kind, value), _NO_WEIGHTS)
        return self._literals[key]


def _inline_type(data: Data, floats: DType) -> Type:
    shape = []
    while isinstance(data, tuple):
        shape.append(len(data))
        data = data[0] if data else "0"
    if data.startswith('"'):
        return Type("string", tuple(shape))
    if data in ("true", "false"):
        return Type("bool", tuple(shape))
    is_integer = data.lstrip("+-").isdecimal()
    return Type("int32" if is_integer else floats.name if floats.is_float else "fp32", tuple(shape))
