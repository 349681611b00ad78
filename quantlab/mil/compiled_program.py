"""Undo the compiler's changes: it adds attributes and parameters, and removes the `classify` op."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from quantlab.mil.dtypes import DTYPES
from quantlab.mil.emit import blocks_in, set_name
from quantlab.mil.proto import Message, mil_pb
from quantlab.mil.values import inline_message, read_type, type_message
from quantlab.support.errors import InputError

_ADDED_TO_RESAMPLE = {"coordinates_format": "xy", "coordinates_type": "absolute"}


def plain_value(value: Message) -> Any:
    """An attribute of strings, 32-bit numbers and containers, as Python values."""
    immediate = value.immediateValue
    match immediate.WhichOneof("value"):
        case "dictionary":
            pairs = immediate.dictionary.values
            return {plain_value(pair.key): plain_value(pair.value) for pair in pairs}
        case "list" | "tuple" as kind:
            return [plain_value(item) for item in getattr(immediate, kind).values]
    items = list(getattr(immediate.tensor, immediate.tensor.WhichOneof("value")).values)
    return items if value.type.tensorType.rank else items[0]


def remove_compiler_versions(program: Message) -> None:
    """Leave in `buildInfo` only what the converter wrote."""
    if "buildInfo" not in program.attributes:
        return
    pairs = program.attributes["buildInfo"].immediateValue.dictionary.values
    for index in reversed(range(len(pairs))):
        if any(key.startswith("coremlc-") for key in _strings(pairs[index].key)):
            del pairs[index]
    if not pairs:
        del program.attributes["buildInfo"]


def restore_ops(block: Message) -> None:
    """Name the ops that have no name, as a package must, and remove added parameters."""
    for op in (op for inner in blocks_in(block) for op in inner.operations):
        if "name" not in op.attributes:
            _name(op)
        if op.type == "resample":
            _restore_resample(op)


def restore_classify(
    block: Message, labels: Sequence[str] | Sequence[int], names: Sequence[str], kept: set[str]
) -> None:
    """Append the op that makes the label and dictionary `names`, in place of the probabilities.

    `kept` are the outputs that the model returns as they are.
    """
    probabilities = _find_probabilities(block, len(labels), kept)
    dtype = DTYPES["string" if isinstance(labels[0], str) else "int64"]
    label_type = type_message(dtype, ())
    op = block.operations.add(type="classify")
    op.inputs["probabilities"].arguments.add(name=probabilities)
    classes = op.inputs["classes"].arguments.add().value
    classes.type.listType.type.CopyFrom(label_type)
    classes.type.listType.length.constant.size = len(labels)
    for label in labels:
        classes.immediateValue.list.values.append(inline_message(np.array(label, object), dtype))
    dictionary = mil_pb.DictionaryType(
        keyType=label_type, valueType=type_message(DTYPES["fp64"], ())
    )
    op.outputs.add(name=names[0], type=label_type)
    op.outputs.add(name=names[1], type=mil_pb.ValueType(dictionaryType=dictionary))
    _name(op)
    block.outputs[:] = [*(name for name in block.outputs if name in kept), *names]


def _find_probabilities(block: Message, count: int, kept: set[str]) -> str:
    if hidden := [name for name in block.outputs if name not in kept]:
        candidates = hidden
    else:
        candidates = [
            output.name
            for op in block.operations
            for output in op.outputs
            if output.name in block.outputs and count in (read_type(output.type).shape or ())
        ]
    if len(candidates) != 1:
        raise ValueError(f"no one output of the program holds the {count} classes' probabilities")
    return candidates[0]


def _restore_resample(op: Message) -> None:
    for parameter, implied in _ADDED_TO_RESAMPLE.items():
        if parameter in op.inputs:
            if [_strings(bound.value) for bound in op.inputs[parameter].arguments] != [[implied]]:
                raise InputError(
                    f"a resample op has a {parameter} other than '{implied}', which a package "
                    "cannot express; use the model's .mlpackage."
                )
            del op.inputs[parameter]


def _name(op: Message) -> None:
    if op.outputs:
        name = op.outputs[0].name
    else:
        read = [bound.name for key in sorted(op.inputs) for bound in op.inputs[key].arguments]
        name = "_".join([*read, op.type])
    set_name(op, name)


def _strings(value: Message) -> list[str]:
    return list(value.immediateValue.tensor.strings.values)
