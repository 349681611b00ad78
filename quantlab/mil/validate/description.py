"""Checks that a model's description says what its functions and pipelines really take and give."""

from collections.abc import Iterable, Mapping

from quantlab.mil.package import Stage, description_of, pipeline_of
from quantlab.mil.program import Function
from quantlab.mil.proto import Message, feature_pb
from quantlab.mil.validate.scope import Fault, Shape, about, agree
from quantlab.mil.values import ValueType

_ARRAY, _IMAGE = feature_pb.ArrayFeatureType, feature_pb.ImageFeatureType
_ARRAY_DTYPES = {
    _ARRAY.FLOAT16: "fp16",
    _ARRAY.FLOAT32: "fp32",
    _ARRAY.DOUBLE: "fp64",
    _ARRAY.INT32: "int32",
    _ARRAY.INT8: "int8",
}
_CHANNELS = {_IMAGE.GRAYSCALE: 1, _IMAGE.GRAYSCALE_FLOAT16: 1, _IMAGE.RGB: 3, _IMAGE.BGR: 3}
_LABEL_DTYPES = {"stringType": "string", "int64Type": "int64"}
_KEY_DTYPES = {"stringKeyType": "string", "int64KeyType": "int64"}


def needed_os(description: Message) -> tuple[int, str]:
    """The oldest iOS that has everything in a program's description, and what needs it."""
    needs = [(15, "an ML Program")]
    if description.functions:
        needs.append((18, "a list of functions"))
    for described in (description, *description.functions):
        if described.state:
            needs.append((18, "state"))
        if sum(_is_enumerated(feature.type) for feature in described.input) > 1:
            needs.append((18, "more than one input with enumerated shapes"))
        for feature in (*described.input, *described.output):
            dtype, colours = feature.type.multiArrayType.dataType, feature.type.imageType.colorSpace
            if dtype == _ARRAY.INT8:
                needs.append((26, f"the int8 feature '{feature.name}'"))
            if dtype == _ARRAY.FLOAT16 or colours == _IMAGE.GRAYSCALE_FLOAT16:
                needs.append((16, f"the fp16 feature '{feature.name}'"))
    return max(needs)


def _is_enumerated(described: Message) -> bool:
    shapes, sizes = described.multiArrayType.enumeratedShapes, described.imageType.enumeratedSizes
    return len(shapes.shapes) + len(sizes.sizes) > 1


def check_function_list(stage: Stage) -> None:
    description = stage.spec.description
    if stage.default_function not in stage.functions:
        raise Fault(f"the default function '{stage.default_function}' is not in the program")
    if not description.functions:
        if description.defaultFunctionName or len(stage.functions) > 1:
            raise Fault("the description lists no functions, so the program can only have 'main'")
        return
    if description.input or description.output or description.state:
        raise Fault("the description lists functions, so it cannot have features of its own")
    if not description.defaultFunctionName:
        raise Fault("the description lists functions, but names no default")
    _match("function", description.functions, stage.functions)


def check_description(function: Function, described: Message) -> None:
    states = {name: value for name, value in function.inputs.items() if value.kind == "state"}
    inputs = {name: value for name, value in function.inputs.items() if name not in states}
    outputs = {name: _output_type(function, name) for name in function.block.outputs}
    for role, values in (("input", inputs), ("state", states), ("output", outputs)):
        features = getattr(described, role)
        _match(role, features, values)
        for feature in features:
            with about(f"the {role} '{feature.name}' is {values[feature.name]}, but"):
                _check_feature(feature.type, values[feature.name], role)
    _check_classifier(function, described)


def _output_type(function: Function, name: str) -> ValueType:
    # Outputs come last, so this ends sooner than indexing the whole function.
    found = (op.outputs[name] for op in reversed(function.block.ops) if name in op.outputs)
    return next(found, None) or function.inputs[name]


def _match(role: str, described: Iterable[Message], actual: Iterable[str]) -> None:
    names = [item.name for item in described]
    if len(set(names)) < len(names):
        raise Fault(f"the description lists the {role} '{max(names, key=names.count)}' twice")
    if missing := set(actual) - set(names):
        raise Fault(f"the description lacks the {role} '{min(missing)}'")
    if extra := set(names) - set(actual):
        raise Fault(f"the description lists the {role} '{min(extra)}', which the program lacks")


def _check_feature(described: Message, value: ValueType, role: str) -> None:
    kind = described.WhichOneof("Type")
    if kind == "multiArrayType" and value.kind == "tensor":
        _check_array(described.multiArrayType, value, role)
    elif kind == "imageType" and value.kind == "tensor":
        _check_image(described.imageType, value)
    elif kind == "stateType" and value.kind == "state":
        array = described.stateType.arrayType
        if value.dtype.name != "fp16" or not value.is_fixed or array.WhichOneof("ShapeFlexibility"):
            raise Fault("a state must be fp16 and of a fixed shape")
        _check_array(array, value, role)
    elif role != "output" or not _is_classifier_output(kind, value):
        raise Fault(f"it is described as {kind or 'nothing'}")


def _is_classifier_output(kind: str | None, value: ValueType) -> bool:
    if value.kind == "dictionary":
        return kind == "dictionaryType"
    return value.kind == "tensor" and _LABEL_DTYPES.get(kind or "") == value.dtype.name


def _check_array(array: Message, value: ValueType, role: str) -> None:
    dtype = _ARRAY_DTYPES.get(array.dataType, "no dtype")
    # No op takes fp64, so an array of doubles stands for an fp32 tensor.
    if value.dtype.name != ("fp32" if dtype == "fp64" else dtype):
        raise Fault(f"it is described as {dtype}")
    default = tuple(array.shape)
    choices = [tuple(choice.shape) for choice in array.enumeratedShapes.shapes]
    ranges = list(array.shapeRange.sizeRanges)
    if role != "output" and not (default or choices or ranges):
        raise Fault("it is described with no shape")
    # A scalar is passed as an array of one element.
    _check_shapes((1,) if value.shape == () else value.shape, default, choices, ranges, role)


def _check_image(image: Message, value: ValueType) -> None:
    if image.colorSpace not in _CHANNELS:
        raise Fault("it is described as an image with no colour space")
    channels = _CHANNELS[image.colorSpace]
    if value.shape is None or not agree(value.shape, (1, channels, None, None)):
        raise Fault(f"its image needs the shape [1, {channels}, height, width]")
    if not value.dtype.is_float and value.dtype.name != "uint8":
        raise Fault("an image needs a float or uint8 tensor")
    choices: list[Shape] = [(size.height, size.width) for size in image.enumeratedSizes.sizes]
    limits = image.imageSizeRange
    ranges = [limits.heightRange, limits.widthRange] if image.HasField("imageSizeRange") else []
    _check_shapes(value.shape[2:], (image.height, image.width), choices, ranges, "image")


def _check_shapes(
    shape: Shape | None,
    default: tuple[int, ...],
    choices: list[Shape],
    ranges: list[Message],
    role: str,
) -> None:
    for choice in [default, *choices]:
        if choice and not agree(shape, choice):
            raise Fault(f"it is described with the shape {list(choice)}")
    if default and choices and default not in choices:
        raise Fault(f"its default shape {list(default)} is not among its enumerated shapes")
    if not ranges:
        return
    if not agree(shape, (None,) * len(ranges)) or len(default) not in (0, len(ranges)):
        raise Fault(f"it is described with {len(ranges)} ranges")
    for axis, limits in enumerate(ranges):
        low, high = limits.lowerBound, limits.upperBound
        fixed = shape[axis] if shape else None
        size = default[axis] if default else low if fixed is None else fixed
        if size < low or 0 <= high < size:
            raise Fault(f"the size {size} lies outside its range of {low} to {high}")
        # An output may promise less than the program does; an input may not allow more.
        if role == "input" and fixed is not None and low != high:
            raise Fault(f"axis {axis} is described as ranging from {low} to {high}")


def _check_classifier(function: Function, described: Message) -> None:
    outputs = {feature.name: feature.type for feature in described.output}
    _check_predicted(described, outputs)
    for op in function.block.ops:
        if op.type != "classify":
            continue
        label, probabilities = op.outputs
        if described.predictedFeatureName != label:
            raise Fault(f"the predicted feature is not '{label}', which the classify op gives")
        if probabilities in outputs:
            key = outputs[probabilities].dictionaryType.WhichOneof("KeyType")
            if _KEY_DTYPES.get(key) != op.outputs[label].dtype.name:
                raise Fault(f"the keys of '{probabilities}' are not described as its labels are")


def _check_predicted(described: Message, outputs: Mapping[str, Message]) -> None:
    for name in (described.predictedFeatureName, described.predictedProbabilitiesName):
        if name and name not in outputs:
            raise Fault(f"the description predicts '{name}', which is not an output")


def check_pipeline(spec: Message) -> None:
    """Check a pipeline, and those inside it. Any other model passes."""
    pipeline = pipeline_of(spec)
    if pipeline is None:
        return
    if not pipeline.models:
        raise Fault("a pipeline has no models")
    names = pipeline.names
    if names and not len(set(names)) == len(names) == len(pipeline.models):
        raise Fault("a pipeline does not give each of its models a name of its own")
    available = {feature.name: feature.type for feature in spec.description.input}
    for index, model in enumerate(pipeline.models):
        if model.specificationVersion > spec.specificationVersion:
            raise Fault(
                f"a pipeline of specification version {spec.specificationVersion} holds a model "
                f"of version {model.specificationVersion}"
            )
        check_pipeline(model)
        described = description_of(model, model.description.defaultFunctionName)
        _check_supplied(described.input, available, f"model {index} of a pipeline takes")
        available |= {feature.name: feature.type for feature in described.output}
    _check_supplied(spec.description.output, available, "a pipeline returns")
    _check_predicted(spec.description, {f.name: f.type for f in spec.description.output})


def _check_supplied(features: Message, available: Mapping[str, Message], use: str) -> None:
    for feature in features:
        if feature.name in available:
            if not _fits(available[feature.name], feature.type):
                raise Fault(f"{use} '{feature.name}' with another type than it is supplied with")
        elif not feature.type.isOptional:
            raise Fault(f"{use} '{feature.name}', which nothing before it supplies")


def _fits(supplied: Message, wanted: Message) -> bool:
    if supplied.WhichOneof("Type") != wanted.WhichOneof("Type"):
        return False
    one, other = supplied.multiArrayType, wanted.multiArrayType
    fixed = all(array.shape and not array.WhichOneof("ShapeFlexibility") for array in (one, other))
    return one.dataType == other.dataType and (not fixed or one.shape == other.shape)
