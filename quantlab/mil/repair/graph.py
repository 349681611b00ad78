"""What the repairs share: questions about a function, and the ops that replace its own."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from quantlab.mil.dtypes import DTYPES, DType
from quantlab.mil.emit import Emitter, Operand, bind
from quantlab.mil.opsets import definition
from quantlab.mil.program import Argument, Function, Op
from quantlab.mil.proto import Message
from quantlab.mil.values import Constant, ValueType, inline_message

FP16_MAX = 65504.0


class Graph:
    """A name that two sibling blocks both define has no known maker and no known readers."""

    def __init__(self, function: Function) -> None:
        self.function = function
        blocks = [function.block, *(block for op in function.ops for block in op.blocks)]
        names = Counter(name for op in function.ops for name in op.outputs)
        names.update(name for block in blocks for name in block.inputs)
        self._ambiguous = {name for name, count in names.items() if count > 1}
        self._escaping = self._ambiguous.union(*(block.outputs for block in blocks))

    def maker(self, argument: Argument | None) -> Op | None:
        if not isinstance(argument, str) or argument in self._ambiguous:
            return None
        return self.function.producers.get(argument)

    def escapes(self, name: str) -> bool:
        """Whether something other than its `readers` may see a variable."""
        return name in self._escaping

    def readers(self, name: str) -> list[tuple[Op, str]]:
        """The ops that read a variable's values and not only its shape, with their parameters."""
        uses = self.function.consumers(name)
        return [(op, key) for op, key in uses if op.type != "shape" and key != "ref_tensor"]

    def uncast(self, argument: Argument | None) -> Argument | None:
        """What an argument was before any casts from one float type to another."""
        while (op := self.maker(argument)) and op.type == "cast":
            source = op.inputs["x"][0]
            if not all(self.function.type_of(a).dtype.is_float for a in (source, op.output)):
                break
            argument = source
        return argument

    def values(self, argument: Argument | None) -> np.ndarray | None:
        """What a literal or an uncompressed constant holds, if its weight file is there."""
        if (op := self.maker(argument)) and op.type in ("const", "constexpr_cast"):
            argument = op.argument("val") or op.argument("source_val")
        return argument.array() if isinstance(argument, Constant) and argument.is_readable else None

    def number(self, op: Op, parameter: str) -> float | None:
        """A parameter that is one constant number, or its default."""
        if parameter not in op.inputs:
            version = definition(op.type, self.function.os)
            default = version.defaults.get(parameter) if version else None
            return float(default) if isinstance(default, int | float) else None
        argument = op.inputs[parameter][0]
        values = self.values(self.uncast(argument)) if self.is_scalar(argument) else None
        return None if values is None else float(values.item())

    def is_scalar(self, argument: Argument) -> bool:
        shape = self.function.type_of(argument).shape
        return shape is not None and all(size == 1 for size in shape)

    def is_half(self, argument: Argument) -> bool:
        return self.function.type_of(argument).dtype.name == "fp16"


def other(parameter: str) -> str:
    """The other operand of an op that has two."""
    return "y" if parameter == "x" else "x"


class Patch:
    """The new ops of one function. `ops` maps each op that goes to those that take its place."""

    def __init__(self, function: Function) -> None:
        self.ops: dict[Op, list[Message]] = {}
        self.types = dict(function.types)
        self._taken = set(function.types)
        self.emit = Emitter("", self._taken)

    def replace(self, op: Op) -> None:
        """Remove `op`. What is emitted from now on takes its place."""
        self.emit = Emitter(op.output, self._taken)
        self.ops[op] = self.emit.operations

    def op(self, op_type: str, output: ValueType, name: str = "", **inputs: Operand) -> str:
        name = self.emit.op(op_type, output, name, **inputs)
        self.types[name] = output
        return name

    def like(self, op_type: str, x: str, name: str = "", **others: str | float) -> str:
        """An elementwise op whose output has the type of `x`. Numbers become constants."""
        declared = self.types[x]
        inputs = {
            key: value if isinstance(value, str) else self.emit.const(value, declared.dtype, key)
            for key, value in others.items()
        }
        return self.op(op_type, declared, name, x=x, **inputs)

    def cast(self, x: str, dtype: DType) -> str:
        if self.types[x].dtype == dtype:
            return x
        wanted = self.emit.const(dtype.name, DTYPES["string"], "dtype")
        return self.op("cast", ValueType(dtype, self.types[x].shape), x=x, dtype=wanted)

    def copy(self, op: Op, name: str, dtype: DType | None = None, /, **changed: Any) -> str:
        """`op` again under `name`, with some parameters given another argument, or a list."""
        declared = op.outputs[op.output]
        self.op(op.type, ValueType(dtype or declared.dtype, declared.shape), name)
        for parameter, given in {**op.inputs, **changed}.items():
            bound: Sequence[Argument] = [given] if isinstance(given, str) else given
            bind(self.emit.operations[-1], parameter, [_operand(a) for a in bound])
        return name


def _operand(argument: Argument) -> Operand:
    if isinstance(argument, str):
        return argument
    return inline_message(argument.array(), argument.type.dtype)
