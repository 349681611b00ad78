"""Read a model's inputs and outputs, to find out how it is called."""

import numpy as np

from quantlab.mil.package import Package, pipeline_of
from quantlab.mil.program import Function
from quantlab.runtime.features import Shape, Shapes
from quantlab.runtime.graph import MIXERS, downstream
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError

_MOVES = ("cast", "dequantize", "expand_dims", "identity", "quantize", "reshape", "squeeze")
_SAME = ("dequantize", "identity", "quantize")


def function_names(package: Package) -> list[str]:
    """The functions of a multifunction package; none for any other."""
    names = list(package.stages[0].functions)
    return names if len(names) > 1 and pipeline_of(package.spec) is None else []


def longest(shapes: Shapes) -> int | None:
    """The greatest size of an input's last axis; None if there is no limit."""
    return shapes.ranges[-1][1] if shapes.ranges else None


def is_flexible(shapes: Shapes) -> bool:
    """Whether an input's last axis takes a range of sizes, so that it needs little padding."""
    return not shapes.enumerated and (not shapes.ranges or shapes.ranges[-1][0] != longest(shapes))


def fitting_shape(shapes: Shapes, length: int) -> Shape:
    """The smallest shape that an input allows whose last axis holds `length` values."""
    if shapes.enumerated:
        fitting = (shape for shape in shapes.enumerated if shape[-1] >= length)
        return min(fitting, key=lambda shape: int(np.prod(shape)))
    *batch, (shortest, _) = shapes.ranges or ((1, 1), (1, None))
    return (*(max(least, 1) for least, _ in batch), max(shortest, length))


def input_shape(model: Model, name: str) -> Shape:
    return model.input_shapes(name).default or tuple(s or 1 for s in model.inputs[name].shape or ())


def table_shapes(function: Function, name: str) -> list[Shape]:
    """The shapes of the float tables in which an input is looked up."""
    reached = downstream(function, [name], stop=(*MIXERS, "gather"))
    lookups = (op for op in function.ops if op.type == "gather")
    tables = [
        function.type_of(op.inputs["x"][0]) for op in lookups if op.argument("indices") in reached
    ]
    floats = (t.shape for t in tables if t.dtype.is_float and t.shape and t.shape[0])
    return [tuple(size or 1 for size in shape) for shape in floats]


def table_rows(function: Function, name: str) -> list[int]:
    return [shape[0] for shape in table_shapes(function, name)]


def needed_inputs(model: Model) -> list[str]:
    return [name for name, feature in model.input_features.items() if feature.default is None]


def is_same_graph(first: Model, second: Model) -> bool:
    """Whether only constants and rounding differ, as between a model and its quantized copy."""

    def outline(model: Model) -> list[object]:
        ops = (op for function in model.package.functions for op in function.ops)
        shapes = [feature.shapes for feature in model.input_features.values()]
        steps = [(op.type, op.outputs) for op in ops if not op.is_constant and op.type not in _SAME]
        return [list(model.parts), model.inputs, model.states, model.outputs, shapes, steps]

    return outline(first) == outline(second)


def signature(model: Model) -> str:
    """A clause for messages: what a model takes and gives."""
    inputs, outputs = (
        ", ".join(f"{name}: {kind}" for name, kind in types.items())
        for types in (model.inputs | model.states, model.outputs)
    )
    return f"maps ({inputs}) to ({outputs})"


def unfit(model: Model, task: str, wanted: str) -> InputError:
    return InputError(
        f"the {task} task needs a model from {wanted}, but {model.package.path.name} "
        f"{signature(model)}. For any other model, give a folder of .npz files as the data, or "
        "write a `pipeline`."
    )


def last_op(model: Model, output: str) -> str | None:
    """The type of the op that computes an output, looking through those that only move it."""
    producers = model.executors[-1].function.producers
    op = producers.get(output)
    while op is not None and op.type in _MOVES:
        op = producers.get(str(op.argument("input" if "input" in op.inputs else "x")))
    return None if op is None else op.type
