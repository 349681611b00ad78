"""Checks on a function's body: its names, and each op against its definition in the opset."""

import re
from collections.abc import Mapping

from quantlab.mil.emit import body_of
from quantlab.mil.opsets import Definition, Parameter, definition, first_os, op_types
from quantlab.mil.program import Argument, Block, Function, Op
from quantlab.mil.proto import Message
from quantlab.mil.validate.constexpr import check_constant
from quantlab.mil.validate.outputs import check_outputs
from quantlab.mil.validate.scope import Fault, Scope, about
from quantlab.mil.values import Constant, ValueType
from quantlab.support.errors import InputError, nearest

MAX_RANK = 5

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_@]*")
_KEYWORDS = frozenset(
    {"any", "dict", "false", "func", "list", "program", "tensor", "true", "tuple"}
    | {"bf16", "bool", "fp16", "fp32", "fp64", "string"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
_KEYWORDS_WITH_STATE = _KEYWORDS | {"state"}
_OLD_BLOB_DTYPES = ("fp16", "fp32", "int8", "uint8")


def keywords(os: int) -> frozenset[str]:
    """The words that cannot name a variable. `state` was free until there were states."""
    return _KEYWORDS_WITH_STATE if os >= 18 else _KEYWORDS


def check_name(name: str, os: int) -> None:
    if not _NAME.fullmatch(name):
        raise Fault(f"has the illegal name {name!r}, which does not match {_NAME.pattern}")
    if name in keywords(os):
        raise Fault(f"has the name '{name}', which is a reserved word in iOS {os}")


def omitted(op: Op, version: Definition, scope: Scope) -> list[str]:
    """The parameters that have a default and that an op leaves out."""
    names = [name for name in version.defaults if name not in op.inputs]
    if "output_indices_dtype" in names and scope.scalar(op, "return_indices") is False:
        names.remove("output_indices_dtype")
    return names


def check_function(function: Function, message: Message, complete: bool = True) -> None:
    """Without `complete`, ops may lack their names and defaults, which an upgrade supplies."""
    if extra := set(message.block_specializations) - {message.opset}:
        raise Fault(f"the opset is {message.opset}, but there is also a block for {min(extra)}")
    body = body_of(message)
    if body.inputs:
        raise Fault("the outermost block has inputs of its own")
    checker, scope = _Checker(function, complete), Scope()
    checker.define_inputs(function.inputs, message.inputs, scope)
    checker.check_block(function.block, body, scope)


class _Checker:
    def __init__(self, function: Function, complete: bool) -> None:
        self._function = function
        self._os = function.os
        self._complete = complete

    def define_inputs(self, inputs: Mapping[str, ValueType], listed: Message, scope: Scope) -> None:
        for variable in listed:
            with about(f"the input '{variable.name}'"):
                self._define(variable.name, inputs[variable.name], scope)

    def check_block(self, block: Block, message: Message, scope: Scope) -> list[ValueType]:
        """Returns the types of the block's outputs."""
        self.define_inputs(block.inputs, message.inputs, scope)
        for op, operation in zip(block.ops, message.operations, strict=True):
            returned = [
                self.check_block(inner, operation.blocks[index], scope.nested())
                for index, inner in enumerate(op.blocks)
            ]
            try:
                self._check_op(op, operation, returned, scope)
            except Fault as fault:
                raise Fault(f"the {op} {fault}") from None
            except InputError as error:
                raise Fault(f"the {op} is malformed: {str(error).rstrip('.')}") from None
        return [scope.types[name] for name in block.outputs]

    def _check_op(
        self, op: Op, operation: Message, returned: list[list[ValueType]], scope: Scope
    ) -> None:
        self._check_name_attribute(operation)
        if len(operation.outputs) != len(op.outputs):
            raise Fault("gives two of its outputs the same name")
        is_constant = op.is_constant
        # The app that ships a custom layer defines it, so there is nothing to hold it to.
        if op.type != "custom_layer":
            version = self._definition(op)
            self._check_parameters(op, version, scope)
            if is_constant:
                check_constant(op, version, scope)
            else:
                check_outputs(op, returned, scope, self._os)
        for name, declared in op.outputs.items():
            self._define(name, declared, scope, is_constant)
            if is_constant:
                scope.constant_ops[name] = op
        if is_constant or _is_known(op, scope):
            scope.known.update(op.outputs)

    def _check_name_attribute(self, operation: Message) -> None:
        attributes = operation.attributes
        if "name" in attributes:
            if len(attributes["name"].immediateValue.tensor.strings.values) != 1:
                raise Fault("has a 'name' attribute that is not one string")
        elif self._complete:
            raise Fault("has no 'name' attribute")

    def _definition(self, op: Op) -> Definition:
        if version := definition(op.type, self._os):
            return version
        if since := first_os(op.type):
            raise Fault(f"needs iOS {since}, but the opset is that of iOS {self._os}")
        raise Fault(f"is of no known type (the nearest is '{nearest(op.type, op_types())}')")

    def _check_parameters(self, op: Op, version: Definition, scope: Scope) -> None:
        given: Mapping[str, tuple[Argument, ...]]
        if version.takes_attributes:
            if op.inputs:
                raise Fault(f"has '{min(op.inputs)}' as an input, but takes only attributes")
            given = {name: (value,) for name, value in op.attributes.items()}
        else:
            if op.attributes:
                raise Fault(f"has '{min(op.attributes)}' as an attribute, but takes only inputs")
            given = op.inputs
        domains: dict[str, tuple[str, str]] = {}
        for name, bound in given.items():
            parameter = version.parameters.get(name)
            if parameter is None:
                raise Fault(f"has the parameter '{name}', which it does not take in iOS {self._os}")
            if len(bound) != 1 and (parameter.kind != "tuple" or not bound):
                raise Fault(f"is given {len(bound)} values for '{name}'")
            for argument in bound:
                dtype = self._check_argument(op, name, parameter, argument, scope)
            if parameter.domain:
                first, expected = domains.setdefault(parameter.domain, (name, dtype))
                if dtype != expected:
                    raise Fault(
                        f"needs one dtype for '{first}' and '{name}', not {expected} and {dtype}"
                    )
        if not version.required <= given.keys():
            raise Fault(f"lacks the required parameter '{min(version.required - given.keys())}'")
        if self._complete and version.defaults and (names := omitted(op, version, scope)):
            raise Fault(f"omits '{names[0]}', which must be written although it has a default")

    def _check_argument(
        self, op: Op, name: str, parameter: Parameter, argument: Argument, scope: Scope
    ) -> str:
        """Returns the name of the argument's dtype."""
        if isinstance(argument, str):
            actual = scope.types[argument]
            if parameter.const and argument not in scope.known:
                raise Fault(f"needs a constant for '{name}', but '{argument}' is not one")
        else:
            actual = argument.type
            self._check_literal(op, name, argument)
        dtype = actual.dtype.name
        if parameter.kind == "tensor":
            if actual.kind != "tensor" or dtype not in parameter.dtypes:
                allowed = " or ".join(sorted(parameter.dtypes))
                raise Fault(f"takes {allowed} for '{name}' in iOS {self._os}, not {actual}")
        elif parameter.kind in ("list", "state") and actual.kind != parameter.kind:
            raise Fault(f"takes a {parameter.kind} for '{name}', not {actual}")
        return dtype

    def _check_literal(self, op: Op, name: str, literal: Constant) -> None:
        declared = literal.type
        if not literal.blob:
            literal.array()
        elif not declared.is_fixed or declared.kind != "tensor":
            raise Fault(f"keeps '{name}' in a weight file, which cannot hold a {declared}")
        elif self._os < 18 and declared.dtype.name not in _OLD_BLOB_DTYPES:
            raise Fault(f"keeps {declared.dtype.name} values in a weight file, which needs iOS 18")
        if len(declared.shape or ()) > MAX_RANK and not op.is_constant:
            raise Fault(f"is given {declared} for '{name}', past the limit of rank {MAX_RANK}")

    def _define(
        self, name: str, declared: ValueType, scope: Scope, is_constant: bool = False
    ) -> None:
        check_name(name, self._os)
        if name in scope.types:
            raise Fault(f"defines '{name}' a second time")
        if self._os < 18 and (declared.dtype.bits < 8 or declared.kind == "state"):
            raise Fault(f"has the type {declared}, which needs iOS 18")
        too_deep = declared.kind != "list" and len(declared.shape or ()) > MAX_RANK
        if too_deep and not (is_constant and self._only_feeds_constants(name)):
            raise Fault(f"has the type {declared}, past the limit of rank {MAX_RANK}")
        scope.types[name] = declared

    def _only_feeds_constants(self, name: str) -> bool:
        """A table has two more axes than its weight, and never exists while the model runs."""
        return name not in self._function.block.outputs and all(
            reader.is_constant for reader, _ in self._function.consumers(name)
        )


def _is_known(op: Op, scope: Scope) -> bool:
    """Whether an op could be folded to a constant, which is all that coremltools asks of one."""
    if op.type in ("shape", "fill_like"):
        return all(scope.types[name].is_fixed for name in op.reads())
    return scope.known.issuperset(op.reads()) and not (op.blocks or op.type.startswith("random_"))
