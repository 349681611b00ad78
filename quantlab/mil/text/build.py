"""A syntax tree made into the `Program` message that a package would hold."""

from quantlab.mil.proto import Message, mil_pb
from quantlab.mil.text.literals import build_type, build_value
from quantlab.mil.text.syntax import Block, Function, Literal, Op, Program, Type, Variable
from quantlab.mil.text.tokens import Source, shown, unquote
from quantlab.mil.versions import OPSET_NAMES

# Apple's tools number iOS 26 as 19 in places.
OPSETS = {f"ios{os}": name for os, name in OPSET_NAMES.items()} | {"ios19": OPSET_NAMES[26]}
_STRING = Type("string")

Scope = dict[str, None]
"""The names defined so far, in order, so that leaving a block costs only what it defined."""


def build_program(tree: Program, source: Source) -> Message:
    """Every attribute is kept, those that the compiler adds included."""
    if tree.version.partition(".")[0] != "1":
        raise source.error(0, f"the program has version {shown(tree.version)}; quantlab reads 1.x.")
    builder, message = _Builder(source), mil_pb.Program(version=1)
    builder.attributes(tree.attributes, message)
    for function in tree.functions:
        if function.name in message.functions:
            raise source.error(function.at, f"the function '{function.name}' is defined twice.")
        builder.function(function, message.functions[function.name])
    return message


class _Builder:
    """Fills messages in. A program repeats its types and small values, so each is built once."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._types: dict[Type, Message] = {}
        self._values: dict[object, Message] = {}

    def function(self, function: Function, message: Message) -> None:
        if function.opset not in OPSETS:
            raise self._source.error(
                function.at,
                f"the opset {shown(function.opset)} is unknown; quantlab reads "
                f"{', '.join(OPSETS)}.",
            )
        message.opset = OPSETS[function.opset]
        self.attributes(function.attributes, message)
        defined: Scope = {}
        self._declare(function.inputs, message.inputs, defined)
        self._block(function.block, message.block_specializations[message.opset], defined)

    def attributes(self, attributes: dict[str, Literal], message: Message) -> None:
        for name, literal in attributes.items():
            self._literal(literal, message.attributes[name])

    def _block(self, block: Block, message: Message, defined: Scope) -> None:
        outer_count = len(defined)
        self._declare(block.inputs, message.inputs, defined)
        for op in block.ops:
            self._op(op, message.operations.add(), defined)
        for name in block.outputs:
            if name not in defined:
                raise self._source.error(block.at, f"nothing in the block defines '{name}'.")
        message.outputs.extend(block.outputs)
        while len(defined) > outer_count:
            defined.popitem()

    def _op(self, op: Op, message: Message, defined: Scope) -> None:
        message.type = op.type
        for parameter, arguments in op.inputs.items():
            bindings = message.inputs[parameter].arguments
            for argument in arguments:
                if not isinstance(argument, str):
                    self._literal(argument, bindings.add().value)
                elif argument in defined:
                    bindings.add().name = argument
                else:
                    raise self._source.error(
                        op.at, f"{op.type} reads '{argument}', which nothing before it defines."
                    )
        self.attributes(op.attributes, message)
        for block in op.blocks:
            self._block(block, message.blocks.add(), defined)
        self._declare(op.outputs, message.outputs, defined)

    def _declare(self, variables: list[Variable], messages: Message, defined: Scope) -> None:
        for variable in variables:
            message = messages.add()
            message.name = variable.name
            message.type.CopyFrom(self._type(variable.type, variable.at))
            defined[variable.name] = None

    def _type(self, kind: Type, at: int) -> Message:
        if kind not in self._types:
            try:
                self._types[kind] = build_type(kind)
            except ValueError as error:
                raise self._source.error(at, f"{str(error).rstrip('.')}.") from error
        return self._types[kind]

    def _literal(self, literal: Literal, message: Message) -> None:
        kind, value, at = literal
        declared = self._type(kind, at)
        try:
            if kind == _STRING and isinstance(value, str):
                # Every op has a name of its own, which no cache would help with.
                message.type.CopyFrom(declared)
                message.immediateValue.tensor.strings.values.append(unquote(value))
                return
            # A blob is a tuple too, and would equal a row of the same two items.
            key = kind, type(value), value
            if key not in self._values:
                self._values[key] = build_value(kind, value)
        except ValueError as error:
            raise self._source.error(at, f"{str(error).rstrip('.')}.") from error
        message.CopyFrom(self._values[key])
