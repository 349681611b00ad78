"""The description of a compiled function's inputs, outputs and state, rebuilt.

The signature and the compiler's attributes give types, flexible shapes and defaults. A schema
from `metadata.json` then adds what they lack: order, image types, and the author's words.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from quantlab.mil.proto import Message, feature_pb, model_pb
from quantlab.mil.values import ValueType
from quantlab.support.errors import InputError

Schema = Mapping[str, Any]
"""One feature's entry in metadata.json. Numbers, flags and shapes are all written as strings."""

_ARRAY = feature_pb.ArrayFeatureType
_IMAGE = feature_pb.ImageFeatureType
_SCHEMA_TYPES = {
    "Float16": _ARRAY.FLOAT16,
    "Float32": _ARRAY.FLOAT32,
    "Double": _ARRAY.DOUBLE,
    "Int32": _ARRAY.INT32,
    "Int8": _ARRAY.INT8,
}
_COLOR_SPACES = {
    "RGB": _IMAGE.RGB,
    "BGR": _IMAGE.BGR,
    "Grayscale": _IMAGE.GRAYSCALE,
    "Grayscale16Half": _IMAGE.GRAYSCALE_FLOAT16,
}


def describe(name: str, declared: ValueType, os: int) -> Message:
    """The `FeatureDescription` that a type alone implies."""
    if declared.kind not in ("tensor", "state") or declared.dtype.name == "string":
        raise InputError(f"'{name}' has the type {declared}, which a model cannot take or return.")
    feature = model_pb.FeatureDescription(name=name)
    array = _array_of(feature, declared.kind == "state")
    if declared.dtype.name == "fp16" and os >= 16:
        array.dataType = _ARRAY.FLOAT16
    elif declared.dtype.name == "int8" and os >= 26:
        array.dataType = _ARRAY.INT8
    else:
        array.dataType = _ARRAY.INT32 if "int" in declared.dtype.name else _ARRAY.FLOAT32
    if declared.is_fixed:
        array.shape.extend(declared.fixed_shape)
    return feature


def add_flexible_shapes(features: Mapping[str, Message], information: Mapping[str, Any]) -> None:
    """Apply a function's `FlexibleShapeInformation` to its inputs."""
    defaults = information["DefaultShapes"]
    # Each entry gives a shape for every input. Keeping entries whole keeps their shapes paired.
    entries = sorted(
        information.get("EnumeratedShapes", {}).values(),
        key=lambda entry: [(entry[n] != defaults[n], entry[n]) for n in defaults if n in entry],
    )
    for name, shape in defaults.items():
        array = features[name].type.multiArrayType
        array.shape[:] = shape
        if name in information.get("RangeDims", {}):
            set_ranges(array, information["RangeDims"][name])
        elif entries:
            _set_enumerated(array, [entry[name] for entry in entries])


def set_ranges(array: Message, ranges: Sequence[Sequence[int]]) -> None:
    """An upper bound of -1 means none."""
    array.ClearField("shapeRange")
    for low, high in ranges:
        array.shapeRange.sizeRanges.add(lowerBound=low, upperBound=high)


def add_default(feature: Message, value: float) -> None:
    """Make an input optional."""
    feature.type.isOptional = True
    array = feature.type.multiArrayType
    if array.dataType in (_ARRAY.INT32, _ARRAY.INT8):
        array.intDefaultValue = int(value)
    elif array.dataType == _ARRAY.DOUBLE:
        array.doubleDefaultValue = value
    else:
        array.floatDefaultValue = value


def apply_schema(feature: Message, schema: Schema) -> None:
    feature.shortDescription = schema.get("shortDescription", "")
    feature.type.isOptional = schema.get("isOptional") == "1"
    match schema["type"]:
        case "MultiArray" | "State":
            _apply_array(_array_of(feature, schema["type"] == "State"), schema)
        case "Image":
            _apply_image(feature.type.imageType, schema)
        case "String":
            feature.type.stringType.SetInParent()
        case "Int64":
            feature.type.int64Type.SetInParent()
        case "Dictionary" if schema["keyType"] == "String":
            feature.type.dictionaryType.stringKeyType.SetInParent()
        case "Dictionary":
            feature.type.dictionaryType.int64KeyType.SetInParent()
        case other:
            raise ValueError(f"'{feature.name}' is a {other}, which no ML Program has")


def _array_of(feature: Message, is_state: bool) -> Message:
    return feature.type.stateType.arrayType if is_state else feature.type.multiArrayType


def _set_enumerated(array: Message, shapes: Sequence[Sequence[int]]) -> None:
    array.ClearField("enumeratedShapes")
    for shape in shapes:
        array.enumeratedShapes.shapes.add(shape=shape)


def _apply_array(array: Message, schema: Schema) -> None:
    array.dataType = _SCHEMA_TYPES[schema["dataType"]]
    # Either side may give no shape, as for a flexible output.
    shape, known = json.loads(schema["shape"]), list(array.shape)
    if shape and known and shape != known and not array.WhichOneof("ShapeFlexibility"):
        raise ValueError(f"'{schema['name']}' has the shape {shape}, but {known} in the program")
    array.shape[:] = shape
    if "enumeratedShapes" in schema:
        _set_enumerated(array, json.loads(schema["enumeratedShapes"]))
    elif "shapeRange" in schema:
        set_ranges(array, json.loads(schema["shapeRange"]))


def _apply_image(image: Message, schema: Schema) -> None:
    image.colorSpace = _COLOR_SPACES[schema["colorspace"]]
    image.width, image.height = int(schema["width"]), int(schema["height"])
    if "enumeratedSizes" in schema:
        for width, height in json.loads(schema["enumeratedSizes"]):
            image.enumeratedSizes.sizes.add(width=width, height=height)
    elif "sizeRange" in schema:
        width, height = image.imageSizeRange.widthRange, image.imageSizeRange.heightRange
        (width.lowerBound, width.upperBound), (height.lowerBound, height.upperBound) = json.loads(
            schema["sizeRange"]
        )
