"""Rewrites for the ops whose form or meaning changes from one opset to the next.

Each takes an op of the older opset and emits ops that compute the same outputs, under the same
names, in the newer one. Ops that merely gain a parameter need only its default.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantlab.mil.constexpr import constant_value
from quantlab.mil.dtypes import DTYPES, DType
from quantlab.mil.emit import Emitter, Operand, bind, operand_of
from quantlab.mil.opsets import definition
from quantlab.mil.program import Function, Op
from quantlab.mil.proto import Message, mil_pb
from quantlab.mil.validate.scope import Fault, Shape
from quantlab.mil.values import ValueType, type_message

_BOOL, _INT32, _STRING = DTYPES["bool"], DTYPES["int32"], DTYPES["string"]
_NEVER_NEGATIVE = ("argsort", "non_zero", "reduce_argmax", "reduce_argmin", "shape")


@dataclass(frozen=True)
class Edit:
    """One op being rewritten. `message` is a copy of it, which `keep` puts among the new ops."""

    function: Function
    op: Op
    message: Message
    emit: Emitter

    def keep(self) -> None:
        self.emit.operations.append(self.message)

    def operand(self, parameter: str) -> Operand:
        return operand_of(self.message, parameter)

    def type(self, parameter: str) -> ValueType:
        return self.function.type_of(self.op.inputs[parameter][0])

    def shape(self, parameter: str, rank: int | None = None) -> Shape:
        shape = self.type(parameter).shape
        if shape is None or rank not in (None, len(shape)):
            raise Fault(f"cannot take {self.type(parameter)} for '{parameter}'")
        return shape

    def values(self, parameter: str) -> np.ndarray | None:
        return constant_value(self.function, self.op.argument(parameter))

    def option(self, parameter: str) -> Any:
        """A constant scalar parameter, or its default; None if the op has neither."""
        if parameter not in self.op.inputs:
            version = definition(self.op.type, self.function.os)
            return version.defaults.get(parameter) if version else None
        values = self.values(parameter)
        if values is None or values.size != 1:
            raise Fault(f"needs one value from a const op for '{parameter}'")
        return values.item()

    def sizes(self, parameter: str, axes: int | list[int]) -> str:
        """A variable that holds an argument's size along an axis, or along each of several."""
        shape = self.shape(parameter)
        sizes = np.array(shape, object)[axes]
        if None not in np.ravel(sizes):
            return self.emit.const(sizes, hint="size")
        whole = self.emit.op("shape", ValueType(_INT32, (len(shape),)), x=self.operand(parameter))
        picked = ValueType(_INT32, np.shape(axes))
        return self.emit.op("gather", picked, x=whole, indices=self.emit.const(axes))

    def positions(self, parameter: str, rank: int) -> str:
        """A variable that holds 0, 1, 2 and so on, as far as an argument's first axis goes."""
        if (count := self.shape(parameter, rank)[0]) is not None:
            return self.emit.const(range(count), hint="positions")
        start, end, step = self.emit.const(0), self.sizes(parameter, 0), self.emit.const(1)
        return self.emit.op("range_1d", ValueType(_INT32, (None,)), start=start, end=end, step=step)

    def redeclare(self, outputs: list[ValueType]) -> list[str]:
        """Give the op new outputs, which frees the old names for the ops that follow it."""
        del self.message.outputs[:]
        for output in outputs:
            declared = type_message(output.dtype, output.shape or ())
            self.message.outputs.add(name=self.emit.fresh("raw"), type=declared)
        return [output.name for output in self.message.outputs]


def _half_pixel_centers(edit: Edit) -> None:
    centred = not edit.option("align_corners")
    bind(edit.message, "half_pixel_centers", edit.emit.const(centred, _BOOL, "half_pixel_centers"))
    edit.keep()


def _wrap_indices(edit: Edit) -> None:
    """From iOS 17 on, a negative index is out of bounds; before, it counted from the end."""
    if _may_be_negative(edit):
        data = "x" if "x" in edit.op.inputs else "data"
        bind(edit.message, "indices", _wrapped(edit, data, _indexed_axes(edit, data)))
    edit.keep()


def _may_be_negative(edit: Edit) -> bool:
    if (values := edit.values("indices")) is not None:
        return bool((values < 0).any())
    source = edit.function.producers.get(edit.operand("indices"))
    unsigned = edit.type("indices").dtype.name.startswith("uint")
    return not unsigned and not (source and source.type in _NEVER_NEGATIVE)


def _indexed_axes(edit: Edit, data: str) -> int | list[int]:
    rank = len(edit.shape(data))
    if not edit.op.type.endswith("_nd"):
        axis = edit.option("axis")
        if not -rank <= axis < rank:
            raise Fault(f"has the axis {axis}, which {edit.type(data)} lacks")
        return axis % rank
    first, shape = edit.option("batch_dims") or 0, edit.shape("indices")
    if not shape or shape[-1] is None or not 0 <= first <= rank - shape[-1]:
        raise Fault(f"cannot index {edit.type(data)} with {edit.type('indices')}")
    return list(range(first, first + shape[-1]))


def _wrapped(edit: Edit, data: str, axes: int | list[int]) -> str:
    emit, values = edit.emit, edit.values("indices")
    known = np.array(edit.shape(data), object)[axes]
    if values is not None and None not in np.ravel(known):
        return emit.const(np.where(values < 0, values + np.int32(known), values), hint="indices")
    indices, declared = edit.operand("indices"), edit.type("indices")
    wide = ValueType(_INT32, declared.shape)
    if declared.dtype is not _INT32:
        indices = emit.op("cast", wide, x=indices, dtype=emit.const("int32", _STRING))
    usable = emit.op("greater_equal", ValueType(_BOOL, wide.shape), x=indices, y=emit.const(0))
    shifted = emit.op("add", wide, x=indices, y=edit.sizes(data, axes))
    return emit.op("select", wide, cond=usable, a=indices, b=shifted)


def _clip(edit: Edit) -> None:
    """From iOS 17 on, the lower bound must be below the upper."""
    alpha, beta = edit.values("alpha"), edit.values("beta")
    if alpha is None or beta is None or (alpha < beta).all():
        edit.keep()
        return
    ((name, output),) = edit.op.outputs.items()
    raised = edit.emit.op("maximum", output, x=edit.operand("x"), y=edit.operand("alpha"))
    edit.emit.op("minimum", output, name, x=raised, y=edit.operand("beta"))


def _crop_resize(edit: Edit) -> None:
    """iOS 17 takes a list of boxes, each with its image's index, and returns a flat batch."""
    emit = edit.emit
    count, _, columns, _, _ = edit.shape("roi", 5)
    batch, channels, _, _ = edit.shape("x", 4)
    if columns not in (4, 5):
        raise Fault(f"cannot take {edit.type('roi')} for 'roi'")
    ((name, output),) = edit.op.outputs.items()
    size = [edit.option("target_height"), edit.option("target_width")]
    rows = ValueType(output.dtype, (count, columns))
    table = emit.op("squeeze", rows, x=edit.operand("roi"), axes=emit.const([1, 3, 4]))
    if columns == 5:
        boxes, indices = _split_boxes(emit, table, output.dtype, count)
    else:
        total = None if count is None or batch is None else count * batch
        boxes, indices = _repeat_boxes(edit, table, output.dtype, total)
        count = total
    del edit.message.inputs["roi"]
    bind(edit.message, "boxes", boxes)
    bind(edit.message, "box_indices", indices)
    (crops,) = edit.redeclare([ValueType(output.dtype, (count, channels, *size))])
    edit.keep()
    if columns == 5:
        emit.op("expand_dims", output, name, x=crops, axes=emit.const([1]))
    elif batch is not None and channels is not None:
        emit.op("reshape", output, name, x=crops, shape=emit.const([-1, batch, channels, *size]))
    else:
        shape = _joined(emit, 5, emit.const([-1]), edit.sizes("x", [0, 1]), emit.const(size))
        emit.op("reshape", output, name, x=crops, shape=shape)


def _split_boxes(emit: Emitter, table: str, dtype: DType, count: int | None) -> tuple[str, str]:
    """Boxes whose first column says which image each is for."""
    column, boxes = emit.fresh("images"), emit.fresh("boxes")
    parts = {column: ValueType(dtype, (count, 1)), boxes: ValueType(dtype, (count, 4))}
    emit.add("split", parts, x=table, split_sizes=emit.const([1, 4]), axis=emit.const(1))
    flat = emit.op("squeeze", ValueType(dtype, (count,)), x=column, axes=emit.const([1]))
    to_integers = emit.const("int32", _STRING)
    return boxes, emit.op("cast", ValueType(_INT32, (count,)), x=flat, dtype=to_integers)


def _repeat_boxes(edit: Edit, table: str, dtype: DType, total: int | None) -> tuple[str, str]:
    """Boxes that are each for every image."""
    emit, count, batch = edit.emit, edit.shape("roi")[0], edit.shape("x")[0]
    if batch is None:
        repeats = _joined(emit, 2, emit.const([1]), edit.sizes("x", [0]))
    else:
        repeats = emit.const([1, batch])
    images = edit.positions("x", 4)
    wide = emit.op("tile", ValueType(dtype, (count, batch and 4 * batch)), x=table, reps=repeats)
    boxes = emit.op("reshape", ValueType(dtype, (total, 4)), x=wide, shape=emit.const([-1, 4]))
    indices = emit.op("tile", ValueType(_INT32, (total,)), x=images, reps=edit.sizes("roi", [0]))
    return boxes, indices


def _joined(emit: Emitter, length: int, *parts: str) -> str:
    return emit.op("concat", ValueType(_INT32, (length,)), values=list(parts), axis=emit.const(0))


def _non_maximum_suppression(edit: Edit) -> None:
    """iOS 17 puts boxes on the last axis, and has neither a score threshold nor a count.

    A box can only suppress boxes that score lower, so the threshold can be applied afterwards.
    """
    emit, dtype = edit.emit, edit.type("boxes").dtype
    batch, _, classes = edit.shape("scores", 3)
    limit, threshold = edit.option("max_boxes"), edit.operand("score_threshold")
    del edit.message.inputs["score_threshold"]
    swap = emit.const([0, 2, 1])
    for parameter in ("boxes", "scores"):
        first, second, third = edit.shape(parameter, 3)
        swapped = ValueType(dtype, (first, third, second))
        operand = emit.op("transpose", swapped, x=edit.operand(parameter), perm=swap)
        bind(edit.message, parameter, operand)
    slots, flags = ValueType(_INT32, (batch, limit)), ValueType(_BOOL, (batch, limit))
    boxes, scores, indices = edit.redeclare(
        [ValueType(dtype, (batch, 4, limit)), ValueType(dtype, (batch, classes, limit)), slots]
    )
    edit.keep()

    best = emit.op("reduce_max", ValueType(dtype, flags.shape), x=scores, axes=emit.const([1]))
    passed = emit.op("greater_equal", flags, x=best, y=threshold)
    # The older op returns the best box even when none reaches the threshold.
    passed = emit.op("logical_or", flags, x=passed, y=emit.const(np.arange(limit) == 0, _BOOL))
    filled = emit.op("greater_equal", flags, x=indices, y=emit.const(0))
    kept = emit.op("logical_and", flags, x=passed, y=filled)

    *tables, (index_name, index_type), (count_name, count_type) = edit.op.outputs.items()
    rows = emit.op("expand_dims", ValueType(_BOOL, (batch, limit, 1)), x=kept, axes=emit.const([2]))
    for (name, output), raw in zip(tables, (boxes, scores), strict=True):
        restored = emit.op("transpose", output, x=raw, perm=swap)
        emit.op("select", output, name, cond=rows, a=restored, b=emit.const(0, dtype))
    emit.op("select", index_type, index_name, cond=kept, a=indices, b=emit.const(-1))
    ones = emit.op("cast", slots, x=kept, dtype=emit.const("int32", _STRING))
    emit.op("reduce_sum", count_type, count_name, x=ones, axes=emit.const([1]))


def _attributes_to_inputs(edit: Edit) -> None:
    for parameter in edit.op.attributes:
        if parameter != "shape":
            bind(edit.message, parameter, edit.message.attributes[parameter])
        del edit.message.attributes[parameter]
    edit.keep()


def _retype(edit: Edit, parameter: str, dtype: DType, shape: tuple[int, ...]) -> None:
    """Declare an attribute's bytes as another type. Both opsets pack bits the same way."""
    constant, value = edit.op.attributes[parameter], edit.message.attributes[parameter]
    # A blob's record states its dtype, so under another one the bytes need a blob of their own.
    if dtype is not constant.type.dtype:
        value.CopyFrom(mil_pb.Value())
        value.immediateValue.tensor.bytes.values = constant.raw().tobytes()
    value.type.CopyFrom(type_message(dtype, shape))


def _lut_to_dense(edit: Edit) -> None:
    shape, lut = edit.op.outputs[edit.op.output].fixed_shape, edit.op.attributes["lut"]
    _retype(edit, "indices", DTYPES[f"uint{lut.size.bit_length() - 1}"], shape)
    _retype(edit, "lut", lut.type.dtype, (*[1] * len(shape), lut.size, 1))
    _attributes_to_inputs(edit)


def _sparse_to_dense(edit: Edit) -> None:
    _retype(edit, "mask", DTYPES["uint1"], edit.op.outputs[edit.op.output].fixed_shape)
    _attributes_to_inputs(edit)


REWRITES: dict[str, tuple[int, Callable[[Edit], None]]] = {
    "clip": (17, _clip),
    "constexpr_cast": (18, _attributes_to_inputs),
    "constexpr_lut_to_dense": (18, _lut_to_dense),
    "constexpr_sparse_to_dense": (18, _sparse_to_dense),
    "crop_resize": (17, _crop_resize),
    "gather": (17, _wrap_indices),
    "gather_along_axis": (17, _wrap_indices),
    "gather_nd": (17, _wrap_indices),
    "non_maximum_suppression": (17, _non_maximum_suppression),
    "scatter": (17, _wrap_indices),
    "scatter_along_axis": (17, _wrap_indices),
    "scatter_nd": (17, _wrap_indices),
    "upsample_bilinear": (16, _half_pixel_centers),
}
"""For each op that changes, the iOS version that changes it and its rewrite."""
