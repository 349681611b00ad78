"""Writing out the parameters that an op leaves to their defaults, which Core ML's parser wants."""

from typing import Any

import numpy as np

from quantlab.mil.dtypes import DTYPES, DType
from quantlab.mil.emit import bind
from quantlab.mil.opsets import Definition, definition
from quantlab.mil.program import Function, Op
from quantlab.mil.upgrade.ops import Edit
from quantlab.mil.validate.ops import omitted
from quantlab.mil.validate.scope import Fault, Scope

# The dtype of these ops' values decides the dtype of their output.
_GENERATORS = (
    "fill",
    "fill_like",
    "one_hot",
    "random_bernoulli",
    "random_normal",
    "random_uniform",
)


def omitted_by(function: Function, op: Op) -> list[str]:
    version = definition(op.type, function.os)
    if version is None or version.defaults.keys() <= op.inputs.keys():
        return []
    sources = {name: function.producers[name] for name in op.reads() if name in function.producers}
    return omitted(op, version, Scope(constant_ops=sources))


def write_defaults(edit: Edit) -> None:
    version = definition(edit.op.type, edit.function.os)
    assert version is not None
    for parameter in omitted_by(edit.function, edit.op):
        value = version.defaults[parameter]
        if parameter == "box_indices":
            variable = edit.positions("boxes", 2)
        else:
            value = _from_shapes(edit, parameter) if value is None else value
            variable = edit.emit.const(value, _dtype(edit, version, parameter), parameter)
        bind(edit.message, parameter, variable)
    edit.keep()


def _from_shapes(edit: Edit, parameter: str) -> Any:
    if parameter == "bias":
        outputs, _ = edit.shape("weight", 2)
        if outputs is None:
            raise Fault(f"cannot take {edit.type('weight')} for 'weight'")
        return np.zeros(outputs)
    rank = len(edit.shape("x"))
    spatial = rank - 2
    by_rank = {
        "axes": list(range(rank)),
        "dilations": [1] * spatial,
        "pad": [0, 0] * spatial,
        "strides": [1] * spatial,
    }
    return by_rank[parameter]


def _dtype(edit: Edit, version: Definition, parameter: str) -> DType:
    described = version.parameters[parameter]
    if len(described.dtypes) == 1:
        return DTYPES[min(described.dtypes)]
    for other in edit.op.inputs:
        if version.parameters[other].domain == described.domain:
            return edit.type(other).dtype
    if edit.op.type in _GENERATORS:
        return edit.op.outputs[edit.op.output].dtype
    return DTYPES["fp32" if isinstance(version.defaults[parameter], float) else "int32"]
