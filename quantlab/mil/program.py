"""A light, read-only view of an ML Program: functions, blocks and ops.

Ops compare by identity, so one can key a mapping across all the functions of a package.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from quantlab.mil.blobs import BlobStore
from quantlab.mil.proto import Message
from quantlab.mil.values import Constant, ValueType, read_type
from quantlab.mil.versions import os_of_opset
from quantlab.support.errors import InputError

MAX_DEPTH = 16

Argument = str | Constant
"""What is bound to an op's parameter: a variable's name, or a literal."""


@dataclass(frozen=True, eq=False)
class Op:
    """`inputs` holds a tuple per parameter, as a few take several values. `attributes` lacks
    the name, which every op has."""

    type: str
    inputs: Mapping[str, tuple[Argument, ...]] = field(repr=False)
    attributes: Mapping[str, Constant] = field(repr=False)
    outputs: Mapping[str, ValueType]
    blocks: tuple["Block", ...] = field(default=(), repr=False)

    @property
    def is_constant(self) -> bool:
        return self.type == "const" or self.type.startswith("constexpr_")

    @property
    def output(self) -> str:
        """The first output's name, which stands for the op in messages."""
        return next(iter(self.outputs), self.type)

    def argument(self, parameter: str) -> Argument | None:
        """What a one-valued parameter is given, whether as an input or an attribute."""
        bound = self.inputs.get(parameter)
        return bound[0] if bound else self.attributes.get(parameter)

    def reads(self) -> Iterator[str]:
        """The variables that the op reads itself, leaving out what its blocks read."""
        return (a for bound in self.inputs.values() for a in bound if isinstance(a, str))

    def literals(self) -> Iterator[Constant]:
        yield from self.attributes.values()
        yield from (a for bound in self.inputs.values() for a in bound if isinstance(a, Constant))

    def walk(self) -> Iterator["Op"]:
        """The ops of this op's blocks at any depth, then the op itself."""
        for block in self.blocks:
            yield from block.walk()
        yield self

    def __str__(self) -> str:
        return f"{self.type} op '{self.output}'"


@dataclass(frozen=True, eq=False)
class Block:
    inputs: Mapping[str, ValueType]
    ops: tuple[Op, ...]
    outputs: tuple[str, ...]

    def walk(self) -> Iterator[Op]:
        """Every op at any depth, each after the ops that it depends on."""
        for op in self.ops:
            yield from op.walk()


@dataclass(frozen=True, eq=False)
class Function:
    """`os` is the iOS version of the function's opset."""

    name: str
    os: int
    inputs: Mapping[str, ValueType]
    block: Block

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        """Every op, those of nested blocks included."""
        return tuple(self.block.walk())

    @cached_property
    def producers(self) -> Mapping[str, Op]:
        return {name: op for op in self.ops for name in op.outputs}

    @cached_property
    def types(self) -> Mapping[str, ValueType]:
        types = dict(self.inputs)
        for op in self.ops:
            types.update(op.outputs)
            for block in op.blocks:
                types.update(block.inputs)
        return types

    def consumers(self, name: str) -> list[tuple[Op, str]]:
        """Each op that reads a variable, with the parameter that it reads it through."""
        return self._consumers.get(name, [])

    def type_of(self, argument: Argument) -> ValueType:
        return self.types[argument] if isinstance(argument, str) else argument.type

    @cached_property
    def _consumers(self) -> Mapping[str, list[tuple[Op, str]]]:
        consumers = defaultdict(list)
        for op in self.ops:
            for parameter, bound in op.inputs.items():
                for argument in bound:
                    if isinstance(argument, str):
                        consumers[argument].append((op, parameter))
        return consumers


def read_function(name: str, message: Message, blobs: BlobStore) -> Function:
    os = os_of_opset(message.opset)
    if message.opset not in message.block_specializations:
        raise InputError(f"function '{name}' has no block for its opset {message.opset}.")
    inputs = _read_variables(message.inputs)
    body = message.block_specializations[message.opset]
    return Function(name, os, inputs, _read_block(body, blobs, dict.fromkeys(inputs), 0))


def _read_variables(messages: Message) -> dict[str, ValueType]:
    return {variable.name: read_type(variable.type) for variable in messages}


def _read_block(message: Message, blobs: BlobStore, defined: dict[str, None], depth: int) -> Block:
    """`defined` is the names in scope, in order, so that a block can take its own back off."""
    if depth > MAX_DEPTH:
        raise InputError(f"the program nests blocks past the limit of {MAX_DEPTH} levels.")
    inputs = _read_variables(message.inputs)
    outside = len(defined)
    defined.update(dict.fromkeys(inputs))
    ops = []
    for operation in message.operations:
        op = _read_op(operation, blobs, defined, depth)
        for name in op.reads():
            if name not in defined:
                raise InputError(f"{op} reads '{name}', which nothing before it defines.")
        defined.update(dict.fromkeys(op.outputs))
        ops.append(op)
    for name in message.outputs:
        if name not in defined:
            raise InputError(f"a block returns '{name}', which nothing in it defines.")
    while len(defined) > outside:
        defined.popitem()
    return Block(inputs, tuple(ops), tuple(message.outputs))


def _read_op(message: Message, blobs: BlobStore, defined: dict[str, None], depth: int) -> Op:
    # Protobuf maps have no order; sorting keeps everything built on them reproducible.
    inputs = {
        parameter: tuple(
            Constant(binding.value, blobs) if binding.HasField("value") else binding.name
            for binding in message.inputs[parameter].arguments
        )
        for parameter in sorted(message.inputs)
    }
    attributes = {
        key: Constant(message.attributes[key], blobs)
        for key in sorted(message.attributes)
        if key != "name"
    }
    blocks = tuple(_read_block(block, blobs, defined, depth + 1) for block in message.blocks)
    return Op(message.type, inputs, attributes, _read_variables(message.outputs), blocks)
