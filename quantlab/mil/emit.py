"""Edit a function in its protobuf form, and build ops to put into it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from quantlab.mil.dtypes import DTYPES, DType
from quantlab.mil.proto import Message, mil_pb
from quantlab.mil.values import ValueType, inline_message, type_message

Operand = str | Message
"""A variable's name, or a `Value` message."""


def body_of(function: Message) -> Message:
    """A function's outermost block."""
    return function.block_specializations[function.opset]


def blocks_in(block: Message) -> Iterator[Message]:
    """A block, and all the blocks inside it."""
    yield block
    for operation in block.operations:
        for inner in operation.blocks:
            yield from blocks_in(inner)


def set_name(operation: Message, name: str) -> None:
    operation.attributes["name"].CopyFrom(inline_message(np.array(name), DTYPES["string"]))


def bind(operation: Message, parameter: str, operands: Operand | Sequence[Operand]) -> None:
    """Give an input its value, or a list of values, in place of any that it had."""
    arguments = operation.inputs[parameter].arguments
    del arguments[:]
    for operand in operands if isinstance(operands, list) else [operands]:
        if isinstance(operand, str):
            arguments.add(name=operand)
        else:
            arguments.add().value.CopyFrom(operand)


def operand_of(operation: Message, parameter: str) -> Operand:
    binding = operation.inputs[parameter].arguments[0]
    return binding.value if binding.HasField("value") else binding.name


class Emitter:
    """Collects ops in `operations`. New variables are named after `stem`, and added to `taken`."""

    def __init__(self, stem: str, taken: set[str]) -> None:
        self.operations: list[Message] = []
        self._stem = stem
        self._taken = taken

    def fresh(self, hint: str) -> str:
        name, count = f"{self._stem}_{hint}", 0
        while name in self._taken:
            count += 1
            name = f"{self._stem}_{hint}_{count}"
        self._taken.add(name)
        return name

    def const(self, values: Any, dtype: DType = DTYPES["int32"], hint: str = "const") -> str:
        array = np.asarray(values, dtype.numpy)
        name = self.fresh(hint)
        operation = self.add("const", {name: ValueType(dtype, array.shape)})
        operation.attributes["val"].CopyFrom(inline_message(array, dtype))
        return name

    def op(self, op_type: str, output: ValueType, name: str = "", **inputs: Operand) -> str:
        """Add an op with one output, and return that output's name."""
        name = name or self.fresh(op_type)
        self.add(op_type, {name: output}, **inputs)
        return name

    def add(self, op_type: str, outputs: Mapping[str, ValueType], **inputs: Operand) -> Message:
        operation = mil_pb.Operation(type=op_type)
        set_name(operation, next(iter(outputs)))
        for name, declared in outputs.items():
            message = type_message(declared.dtype, declared.shape or ())
            if declared.shape is None:
                message.tensorType.rank = -1
            operation.outputs.add(name=name, type=message)
        for parameter, operands in inputs.items():
            bind(operation, parameter, operands)
        self.operations.append(operation)
        return operation
