"""Checks on the outputs of ops that compute: their number, their dtypes, and the plainer shapes.

There is no general shape inference. Shapes are checked for elementwise ops, norms, `linear`,
states and control flow.
"""

from collections.abc import Callable
from itertools import zip_longest

from quantlab.mil.opsets import definition
from quantlab.mil.program import Op
from quantlab.mil.validate.scope import Fault, Scope, Shape, agree
from quantlab.mil.values import ValueType

_COMPARISONS = {"equal", "greater", "greater_equal", "less", "less_equal", "not_equal"}
_BROADCASTING = (
    _COMPARISONS
    | {"add", "floor_div", "maximum", "minimum", "mod", "mul", "pow", "real_div", "select", "sub"}
    | {"logical_and", "logical_or", "logical_xor"}
)
_SHAPE_KEEPING = (
    {"abs", "cast", "ceil", "clip", "erf", "exp", "exp2", "floor", "inverse", "log", "round"}
    | {"rsqrt", "sign", "sqrt", "square", "threshold", "logical_not", "cumsum", "identity"}
    | {"acos", "asin", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan", "tanh"}
    | {"clamped_relu", "elu", "gelu", "leaky_relu", "linear_activation", "prelu", "relu", "relu6"}
    | {"scaled_tanh", "sigmoid", "sigmoid_hard", "silu", "softmax", "softplus", "softsign"}
    | {"softplus_parametric", "thresholded_relu", "quantize", "dequantize", "read_state"}
    | {"batch_norm", "instance_norm", "l2_norm", "layer_norm", "local_response_norm"}
)

# An op's first output has the dtype of its first parameter, but for the ops in these tables.
_FIXED_DTYPES = dict.fromkeys(_COMPARISONS, "bool") | dict.fromkeys(
    ("argsort", "list_length", "non_zero", "shape"), "int32"
)
_DTYPE_NAMED_BY = {
    "cast": "dtype",
    "make_list": "dtype",
    "quantize": "output_dtype",
    "reduce_argmax": "output_dtype",
    "reduce_argmin": "output_dtype",
}
_DTYPE_TAKEN_FROM = {
    "classify": "classes",
    "dequantize": "scale",
    "fill": "value",
    "fill_like": "value",
    "one_hot": "on_value",
    "random_bernoulli": "prob",
    "random_normal": "mean",
    "random_uniform": "low",
    "select": "a",
}
_OUTPUT_COUNTS = {"classify": 2, "gru": 2, "lstm": 3, "rnn": 2, "write_state": 0}


def check_outputs(op: Op, returned: list[list[ValueType]], scope: Scope, os: int) -> None:
    """`returned` holds the types that each of the op's blocks returns."""
    if op.type in ("cond", "while_loop"):
        _check_control_flow(op, returned, scope)
        return
    if op.blocks:
        raise Fault("cannot have blocks")
    count = _output_count(op, scope, os)
    if count is not None and len(op.outputs) != count:
        raise Fault(f"has {len(op.outputs)} outputs, but should have {count} in iOS {os}")
    if rule := _RULES.get(op.type):
        rule(op, scope, os)
    if not op.outputs:
        return
    version = definition(op.type, os)
    assert version is not None
    first = scope.given(op, "x" if "x" in op.inputs else next(iter(version.parameters)))
    declared = op.outputs[op.output]
    dtype = _output_dtype(op, first, scope)
    if dtype is not None and declared.dtype.name != dtype:
        raise Fault(f"declares the output {declared}, but its dtype is {dtype}")
    shape = _output_shape(op, first, scope)
    if shape is not None and not agree(declared.shape, shape):
        raise Fault(f"declares the output {declared}, but gives {ValueType(declared.dtype, shape)}")


def _output_count(op: Op, scope: Scope, os: int) -> int | None:
    match op.type:
        case "split":
            sizes = scope.given(op, "split_sizes")
            return sizes.shape[0] if sizes and sizes.shape else scope.scalar(op, "num_splits")
        case "topk":
            return 1 if scope.scalar(op, "return_indices") is False else 2
        case "non_maximum_suppression":
            return 4 if os < 17 else 3
    return _OUTPUT_COUNTS.get(op.type, 1)


def _output_dtype(op: Op, first: ValueType | None, scope: Scope) -> str | None:
    if op.type in _FIXED_DTYPES:
        return _FIXED_DTYPES[op.type]
    if op.type in _DTYPE_NAMED_BY:
        return scope.scalar(op, _DTYPE_NAMED_BY[op.type])
    if op.type in _DTYPE_TAKEN_FROM:
        first = scope.given(op, _DTYPE_TAKEN_FROM[op.type])
    elif op.type == "matmul" and _is_constant(op, "x", scope) and not _is_constant(op, "y", scope):
        first = scope.given(op, "y")
    return first.dtype.name if first else None


def _is_constant(op: Op, parameter: str, scope: Scope) -> bool:
    argument = op.argument(parameter)
    return not isinstance(argument, str) or argument in scope.constant_ops


def _output_shape(op: Op, first: ValueType | None, scope: Scope) -> Shape | None:
    if op.type in _BROADCASTING:
        return _broadcast([scope.type_of(bound[0]) for bound in op.inputs.values()])
    if first is None or first.kind == "list":
        return None
    if op.type == "linear":
        return _linear_shape(op, first, scope)
    return first.shape if op.type in _SHAPE_KEEPING else None


def _broadcast(operands: list[ValueType]) -> Shape | None:
    shapes = {operand.shape for operand in operands} - {()}
    if len(shapes) == 1 or None in shapes:
        return None if None in shapes else shapes.pop()
    result: list[int | None] = []
    for sizes in zip_longest(*(reversed(shape or ()) for shape in shapes), fillvalue=1):
        fixed = set(sizes) - {1, None}
        if len(fixed) > 1:
            raise Fault(f"cannot broadcast {' with '.join(map(str, operands))}")
        result.append(fixed.pop() if fixed else None if None in sizes else 1)
    return tuple(reversed(result))


def _linear_shape(op: Op, x: ValueType, scope: Scope) -> Shape | None:
    weight, bias = scope.given(op, "weight"), scope.given(op, "bias")
    if weight is None or weight.shape is None or x.shape is None:
        return None
    if len(weight.shape) != 2 or not agree(x.shape[-1:], weight.shape[1:]):
        raise Fault(f"cannot apply the weight {weight} to {x}")
    if bias and not agree(bias.shape, weight.shape[:1]):
        raise Fault(f"has the bias {bias} for the weight {weight}")
    return (*x.shape[:-1], weight.shape[0])


def _check_control_flow(op: Op, returned: list[list[ValueType]], scope: Scope) -> None:
    if len(op.blocks) != 2:
        raise Fault(f"needs 2 blocks, not {len(op.blocks)}")
    if op.type == "cond":
        carried = {"its first block returns": returned[0], "its second block returns": returned[1]}
    else:
        if [value.dtype.name for value in returned[0]] != ["bool"]:
            raise Fault("has a condition that does not return one bool")
        carried = {
            "it starts from": [scope.type_of(argument) for argument in op.inputs["loop_vars"]],
            "its condition takes": list(op.blocks[0].inputs.values()),
            "its body takes": list(op.blocks[1].inputs.values()),
            "its body returns": returned[1],
        }
    # Shapes may differ from one branch or iteration to the next.
    declared = [value.dtype.name for value in op.outputs.values()]
    for role, values in carried.items():
        if (dtypes := [value.dtype.name for value in values]) != declared:
            raise Fault(f"declares ({', '.join(declared)}), but {role} ({', '.join(dtypes)})")


def _check_clip(op: Op, scope: Scope, os: int) -> None:
    alpha, beta = scope.scalar(op, "alpha"), scope.scalar(op, "beta")
    if os >= 17 and alpha is not None and beta is not None and alpha >= beta:
        raise Fault(f"needs alpha below beta from iOS 17 on, not {alpha} and {beta}")


def _check_joined(op: Op, scope: Scope, os: int) -> None:
    dtypes = {scope.type_of(argument).dtype.name for argument in op.inputs["values"]}
    if len(dtypes) > 1:
        raise Fault(f"needs one dtype for all its values, not {' and '.join(sorted(dtypes))}")


def _check_quantization(op: Op, scope: Scope, os: int) -> None:
    data, scale, zero_point = (scope.given(op, name) for name in ("input", "scale", "zero_point"))
    assert data is not None
    assert scale is not None
    if zero_point and zero_point.shape != scale.shape:
        raise Fault(f"needs a zero point shaped like its scale, {scale}, not {zero_point}")
    if len(scale.fixed_shape) != ("axis" in op.inputs):
        raise Fault("needs either a scalar scale, or a vector and an 'axis'")
    axis = scope.scalar(op, "axis")
    if axis is not None and data.shape is not None:
        rank = len(data.shape)
        if not -rank <= axis < rank or not agree((data.shape[axis],), scale.shape):
            raise Fault(f"cannot apply the scale {scale} along axis {axis} of {data}")
    if op.type == "quantize":
        allowed = [zero_point.dtype.name] if zero_point else ["int8", "uint8"]
        if (dtype := op.outputs[op.output].dtype.name) not in allowed:
            raise Fault(f"can only give {' or '.join(allowed)}, not {dtype}")


def _check_write_state(op: Op, scope: Scope, os: int) -> None:
    state, data = (scope.type_of(op.inputs[name][0]) for name in ("input", "data"))
    if data.kind != "tensor" or data.dtype is not state.dtype or not agree(state.shape, data.shape):
        raise Fault(f"cannot write {data} into {state}")


_RULES: dict[str, Callable[[Op, Scope, int], None]] = {
    "clip": _check_clip,
    "concat": _check_joined,
    "dequantize": _check_quantization,
    "quantize": _check_quantization,
    "stack": _check_joined,
    "write_state": _check_write_state,
}
