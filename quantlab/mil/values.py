"""Types and literal values, read from their protobuf form and written back to it."""

import hashlib
import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from quantlab.mil.blobs import BlobStore
from quantlab.mil.dtypes import DTYPES, DType, pack, unpack
from quantlab.mil.proto import Message, mil_pb
from quantlab.support.errors import InputError

MAX_ELEMENTS = 2**31
MAX_RANK = 16

_BY_CODE = {dtype.proto: dtype for dtype in DTYPES.values()}

# The repeated field that holds each type inline; every other type is packed into `bytes`.
_INLINE_FIELDS = {
    "bool": "bools",
    "string": "strings",
    "fp32": "floats",
    "fp64": "doubles",
    "int16": "ints",
    "uint16": "ints",
    "int32": "ints",
    "int64": "longInts",
}

Kind = Literal["tensor", "list", "state", "dictionary"]


@dataclass(frozen=True)
class ValueType:
    """A variable's type. For a list, state or dictionary, `dtype` and `shape` are its values'.

    An unknown dimension is None, and so is the whole shape when the rank is unknown.
    """

    dtype: DType
    shape: tuple[int | None, ...] | None
    kind: Kind = "tensor"

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and None not in self.shape

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        if self.shape is None or None in self.shape:
            raise InputError(f"the program uses the type {self} where a fixed shape is needed.")
        return tuple(size for size in self.shape if size is not None)

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if s is None else s for s in self.shape]
        tensor = f"{self.dtype.name}[{', '.join(map(str, sizes))}]"
        return tensor if self.kind == "tensor" else f"{self.kind}<{tensor}>"


def read_type(message: Message) -> ValueType:
    # A large program repeats a few dozen types thousands of times.
    return _read_type(message.SerializeToString())


@lru_cache(maxsize=4096)
def _read_type(serialized: bytes) -> ValueType:
    message = mil_pb.ValueType.FromString(serialized)
    kind: Kind = "tensor"
    match message.WhichOneof("type"):
        case "listType":
            kind, message = "list", message.listType.type
        case "stateType":
            kind, message = "state", message.stateType.wrappedType
        case "dictionaryType":
            kind, message = "dictionary", message.dictionaryType.valueType
    if not message.HasField("tensorType"):
        raise InputError("the program has a value whose type is missing, a tuple, or nested.")
    tensor = message.tensorType
    if tensor.dataType not in _BY_CODE:
        names = {code: name for name, code in mil_pb.DataType.items()}
        name = names.get(tensor.dataType, tensor.dataType)
        raise InputError(f"the program uses the element type {name}, which no Core ML op takes.")
    if tensor.rank < 0:
        return ValueType(_BY_CODE[tensor.dataType], None, kind)
    if tensor.rank != len(tensor.dimensions) or tensor.rank > MAX_RANK:
        raise InputError(
            f"the program declares a tensor of rank {tensor.rank} with {len(tensor.dimensions)} "
            f"dimensions; the two must agree, and the limit is {MAX_RANK}."
        )
    shape = tuple(d.constant.size if d.HasField("constant") else None for d in tensor.dimensions)
    check_size([size or 1 for size in shape], "the program declares a tensor")
    return ValueType(_BY_CODE[tensor.dataType], shape, kind)


def check_size(shape: list[int], what: str) -> None:
    """Refuse a shape too large to allocate."""
    if math.prod(shape) > MAX_ELEMENTS:
        raise InputError(f"{what} of shape {shape}, past the limit of {MAX_ELEMENTS:,} elements.")


def type_message(dtype: DType, shape: tuple[int | None, ...]) -> Message:
    message = mil_pb.ValueType()
    message.tensorType.dataType = dtype.proto
    message.tensorType.rank = len(shape)
    for size in shape:
        dimension = message.tensorType.dimensions.add()
        if size is None:
            dimension.unknown.SetInParent()
        else:
            dimension.constant.size = size
    return message


def inline_message(values: np.ndarray, dtype: DType) -> Message:
    """A `Value` that holds a tensor in the protobuf itself."""
    message = mil_pb.Value(type=type_message(dtype, values.shape))
    tensor = message.immediateValue.tensor
    if dtype.name in _INLINE_FIELDS:
        field = getattr(tensor, _INLINE_FIELDS[dtype.name])
        field.SetInParent()
        field.values.extend(values.reshape(-1).tolist())
    else:
        tensor.bytes.values = pack(values, dtype).tobytes()
    return message


def blob_message(dtype: DType, shape: tuple[int, ...], file: str, offset: int) -> Message:
    """A `Value` that points into a weight file."""
    message = mil_pb.Value(type=type_message(dtype, shape))
    message.blobFileValue.fileName = file
    message.blobFileValue.offset = offset
    return message


class AbsentWeights(BlobStore):
    """Stands for weight files that are not there: values have a place, but cannot be read."""


class Constant:
    """A literal in a program. Its values stay where they are stored until they are asked for."""

    __slots__ = ("_blobs", "_message", "type")

    def __init__(self, message: Message, blobs: BlobStore) -> None:
        self._message = message
        self._blobs = blobs
        self.type = read_type(message.type)

    @property
    def blob(self) -> tuple[str, int] | None:
        """The weight file and record offset, or None for an inline value."""
        if not self._message.HasField("blobFileValue"):
            return None
        return self._message.blobFileValue.fileName, self._message.blobFileValue.offset

    @property
    def is_readable(self) -> bool:
        return not isinstance(self._blobs, AbsentWeights) or self.blob is None

    @property
    def size(self) -> int:
        return math.prod(self.type.fixed_shape)

    @property
    def key(self) -> Hashable:
        """Equal for two literals that share a blob, or are inline and alike."""
        return self.blob or hashlib.sha256(self._message.SerializeToString()).digest()

    def raw(self) -> np.ndarray:
        """The packed bytes."""
        if blob := self.blob:
            return self._blobs.file(blob[0]).raw(blob[1], self.type.dtype, self.size)
        return pack(self.array(), self.type.dtype)

    def array(self) -> np.ndarray:
        """The values, read-only. A list's items are stacked along a new first axis."""
        if self.type.kind == "list":
            items = self._message.immediateValue.list.values
            return np.array([Constant(item, self._blobs).array() for item in items])
        flat = unpack(self.raw(), self.type.dtype, self.size) if self.blob else self._inline()
        return flat.reshape(self.type.fixed_shape)

    def _inline(self) -> np.ndarray:
        tensor, dtype = self._message.immediateValue.tensor, self.type.dtype
        field = tensor.WhichOneof("value")
        values = getattr(tensor, field or "bytes").values
        expected = dtype.byte_count(self.size) if field == "bytes" else self.size
        if len(values) != expected or (field and (field == "strings") != (dtype.name == "string")):
            raise InputError(f"an inline constant does not hold the {self.type} that it declares.")
        if field == "bytes":
            return unpack(np.frombuffer(values, np.uint8), dtype, self.size)
        return np.array(list(values)).astype(dtype.numpy)
