"""A model's inputs and outputs as a caller sees them: what is accepted, and what comes back.

The program knows only tensors. Which of them are images, which are optional and which shapes
are allowed is in the model's description.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from quantlab.mil.dtypes import DType
from quantlab.mil.proto import Message, feature_pb
from quantlab.mil.values import ValueType, check_size
from quantlab.support.errors import InputError, first_line, warn

Shape = tuple[int, ...]

PIL_MODES = {"RGB": "RGB", "BGR": "RGB", "GRAYSCALE": "L", "GRAYSCALE_FLOAT16": "F"}
_CARRIER_RANGE = np.iinfo(np.int32)


@dataclass(frozen=True)
class Shapes:
    """The shapes that an input takes: one of `enumerated` if there are any, else any within
    `ranges`, which holds each axis's least and greatest size (None for no limit).

    A fixed shape is its own default, and has ranges of one size each. `ranges` is None when not
    even the rank is known.
    """

    default: Shape | None
    enumerated: tuple[Shape, ...]
    ranges: tuple[tuple[int, int | None], ...] | None

    def allows(self, shape: Shape) -> bool:
        if self.enumerated:
            return shape in self.enumerated
        if self.ranges is None:
            return True
        return len(shape) == len(self.ranges) and all(
            low <= size and (high is None or size <= high)
            for size, (low, high) in zip(shape, self.ranges, strict=True)
        )

    def __str__(self) -> str:
        if self.enumerated:
            return " or ".join(str(list(shape)) for shape in self.enumerated)
        if self.ranges is None:
            return "[...]"
        sizes = (
            str(low) if low == high else f"{low} or more" if high is None else f"{low} to {high}"
            for low, high in self.ranges
        )
        return f"[{', '.join(sizes)}]"


@dataclass(frozen=True)
class Feature:
    """`color_space` is set for an image, and `default`, the value of every element, for an
    optional input."""

    name: str
    type: ValueType
    shapes: Shapes
    color_space: str | None = None
    default: float | None = None

    def accept(self, value: Any) -> np.ndarray:
        """What a caller passed (None for nothing), checked and in the declared dtype.

        An array given for an image is the program's own tensor: NCHW, in its channel order.
        """
        what = f"the input '{self.name}'"
        found = None
        if isinstance(value, Image.Image):
            found = f"is {value.width} wide and {value.height} high"
            value = self._pixels(value)
        elif value is None:
            if self.default is None or self.shapes.default is None:
                raise InputError(f"{what} has no default; pass a value for it.")
            check_size(list(self.shapes.default), f"{what} has a default")
            value = np.full(self.shapes.default, self.default)
        array = as_declared(value, self.type.dtype, what)
        if array.ndim == 0 and self.shapes.allows((1,)):
            # Core ML has no inputs of rank 0, so a model declares a scalar as one element.
            array = array.reshape(1)
        if not self.shapes.allows(array.shape):
            layout = " (batch, channels, height, width)" if self.color_space else ""
            found = found or f"has the shape {list(array.shape)}"
            raise InputError(f"{what} {found}; the model expects {self.shapes}{layout}.")
        return array

    def present(self, value: Any, copy: bool = True) -> Any:
        """An output as a caller gets it, copied if it may share memory with the model."""
        if isinstance(value, Tensor):
            array = to_array(value, self.type.dtype, copy)
            return self._image(array) if self.color_space else array
        if isinstance(value, np.ndarray):
            return value.copy() if value.ndim else value.item()
        if isinstance(value, dict):
            return {label: float(probability) for label, probability in value.items()}
        if isinstance(value, list):
            return [self.present(item) for item in value]
        return value

    def __str__(self) -> str:
        kind = f"{self.color_space} image" if self.color_space else self.type.dtype.name
        return f"{self.name} ({'' if self.default is None else 'optional '}{kind} {self.shapes})"

    def _pixels(self, image: Image.Image) -> np.ndarray:
        if self.color_space is None:
            raise InputError(f"the model expects an array, not an image, for {self}.")
        mode = PIL_MODES[self.color_space]
        if image.mode != mode:
            raise InputError(
                f"the input '{self.name}' takes a PIL image of mode {mode}, not {image.mode}; "
                f'pass image.convert("{mode}").'
            )
        channels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        return (channels[::-1] if self.color_space == "BGR" else channels)[None]

    def _image(self, array: np.ndarray) -> Image.Image:
        count = 3 if self.color_space in ("RGB", "BGR") else 1
        if array.ndim != 4 or array.shape[:2] != (1, count):
            raise InputError(
                f"the output '{self.name}' has the shape {list(array.shape)}, but is described "
                f"as a {self.color_space} image; the model's description is wrong."
            )
        channels = array[0, ::-1] if self.color_space == "BGR" else array[0]
        if self.color_space != "GRAYSCALE_FLOAT16":
            channels = np.nan_to_num(channels).round().clip(0, 255).astype(np.uint8)
        return Image.fromarray(channels.transpose(1, 2, 0) if count == 3 else channels[0])


def read_feature(name: str, declared: ValueType, described: Message) -> Feature:
    """A program's input or output, with what the list of `FeatureDescription`s says of it."""
    kind = next((f.type for f in described if f.name == name), feature_pb.FeatureType())
    if kind.HasField("imageType"):
        spaces = {code: space for space, code in feature_pb.ImageFeatureType.ColorSpace.items()}
        space = spaces.get(kind.imageType.colorSpace)
        if space not in PIL_MODES:
            raise InputError(f"the description of the image '{name}' has no known colour space.")
        channels = 3 if PIL_MODES[space] == "RGB" else 1
        return Feature(name, declared, _image_shapes(kind.imageType, channels), space)
    array = kind.multiArrayType
    default = getattr(array, array.WhichOneof("defaultOptionalValue") or "intDefaultValue")
    shapes = _array_shapes(array, declared)
    return Feature(name, declared, shapes, default=default if kind.isOptional else None)


def as_declared(value: Any, dtype: DType, what: str) -> np.ndarray:
    """Numbers in any container, cast to `dtype`. An integer that would change is refused."""
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{what} is not an array: {first_line(error)}.") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{what} takes numbers ({dtype.name}), not values of type {array.dtype}.")
    if array.dtype == dtype.numpy and dtype.is_float:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(dtype.numpy)
    if dtype.is_float:
        if (np.isinf(cast) & np.isfinite(array)).any():
            warn(f"{what} has values past the range of {dtype.name}, which became infinite.")
    elif cast.dtype.kind in "iu":
        changed = (cast != array) | (cast < _CARRIER_RANGE.min) | (cast > _CARRIER_RANGE.max)
        if changed.any():
            raise InputError(
                f"{what} is {dtype.name}, which cannot hold the value {array[changed][0]}; "
                "pass whole numbers within its range."
            )
    return cast


def to_array(value: Tensor, dtype: DType, copy: bool = True) -> np.ndarray:
    """A tensor as an array: float32 for any float, else in the declared dtype."""
    kind = np.float32 if dtype.is_float else dtype.numpy
    return value.detach().cpu().numpy().astype(kind, "C", copy=copy)


def _array_shapes(array: Message, declared: ValueType) -> Shapes:
    if declared.is_fixed:
        return _fixed(declared.fixed_shape)
    default = tuple(array.shape) or None
    if array.enumeratedShapes.shapes:
        return _enumerated(default, [tuple(s.shape) for s in array.enumeratedShapes.shapes])
    if array.shapeRange.sizeRanges:
        return Shapes(default, (), tuple(_range(r) for r in array.shapeRange.sizeRanges))
    if declared.shape is None:
        return Shapes(default, (), None)
    return Shapes(default, (), tuple((size or 0, size) for size in declared.shape))


def _image_shapes(image: Message, channels: int) -> Shapes:
    default = (1, channels, image.height, image.width)
    if sizes := image.enumeratedSizes.sizes:
        return _enumerated(default, [(1, channels, size.height, size.width) for size in sizes])
    if image.HasField("imageSizeRange"):
        height, width = image.imageSizeRange.heightRange, image.imageSizeRange.widthRange
        return Shapes(default, (), ((1, 1), (channels, channels), _range(height), _range(width)))
    return _fixed(default)


def _fixed(shape: Shape) -> Shapes:
    return Shapes(shape, (), tuple((size, size) for size in shape))


def _enumerated(default: Shape | None, shapes: list[Shape]) -> Shapes:
    ranges = tuple((min(sizes), max(sizes)) for sizes in zip(*shapes, strict=False))
    return Shapes(default or shapes[0], tuple(shapes), ranges)


def _range(sizes: Message) -> tuple[int, int | None]:
    return sizes.lowerBound, None if sizes.upperBound < 0 else sizes.upperBound
