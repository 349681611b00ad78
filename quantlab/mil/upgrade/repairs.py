"""Repairs of two dtype mismatches that coremltools writes, although its own loader refuses them."""

import numpy as np

from quantlab.mil.constexpr import constant_value
from quantlab.mil.dtypes import DTYPES
from quantlab.mil.opsets import Definition, definition
from quantlab.mil.program import Function, Op
from quantlab.mil.upgrade.ops import Edit
from quantlab.mil.values import ValueType
from quantlab.support.errors import warn

_FP16, _FP32 = DTYPES["fp16"], DTYPES["fp32"]


def widened_inputs(function: Function, op: Op) -> list[tuple[str, int, str]]:
    """iOS 15 has no fp16 inputs, so coremltools declares them as fp32 but adds no cast.

    Gives the parameter, the position in it and the name of each such input that an op reads.
    """
    if function.os != 15 or op.type == "cast" or function.inputs.keys().isdisjoint(op.reads()):
        return []
    version = definition(op.type, function.os)
    if version is None or op.blocks:
        return []
    data = [
        (parameter, index, argument)
        for parameter, described in version.parameters.items()
        if described.domain == "T" or described.kind == "tuple"
        for index, argument in enumerate(op.inputs.get(parameter, ()))
    ]
    beside = [*op.outputs.values(), *(function.type_of(argument) for _, _, argument in data)]
    if all(value.dtype is not _FP16 for value in beside):
        return []
    return [
        (parameter, index, name)
        for parameter, index, name in data
        if isinstance(name, str)
        and name in function.inputs
        and function.inputs[name].dtype is _FP32
    ]


def narrow_inputs(edit: Edit) -> None:
    for parameter, index, name in widened_inputs(edit.function, edit.op):
        warn(f"the input '{name}' is declared as fp32 but read as fp16, so a cast is added.")
        narrow = ValueType(_FP16, edit.function.inputs[name].shape)
        cast = edit.emit.op("cast", narrow, x=name, dtype=edit.emit.const("fp16", DTYPES["string"]))
        edit.message.inputs[parameter].arguments[index].name = cast
    edit.keep()


def mistyped_defaults(function: Function, op: Op) -> list[str]:
    """coremltools fills in a default as fp32 or int32, whatever dtype the op needs it in."""
    version = definition(op.type, function.os)
    if version is None or not version.defaults:
        return []
    return [
        parameter
        for parameter, default in version.defaults.items()
        if isinstance(default, int | float)
        and _differs_from_domain(function, op, version, parameter)
        and (value := constant_value(function, op.argument(parameter))) is not None
        and value.dtype in (np.float32, np.int32)
        and np.array_equal(value, np.float32(default))
    ]


def drop_defaults(edit: Edit) -> None:
    """They come back in the right dtype when omitted defaults are written."""
    for parameter in mistyped_defaults(edit.function, edit.op):
        del edit.message.inputs[parameter]
    edit.keep()


def _differs_from_domain(function: Function, op: Op, version: Definition, parameter: str) -> bool:
    domain = version.parameters[parameter].domain
    if domain is None or parameter not in op.inputs:
        return False
    dtypes = {
        function.type_of(argument).dtype.name
        for name, described in version.parameters.items()
        if described.domain == domain
        for argument in op.inputs.get(name, ())
    }
    return len(dtypes) > 1
