"""The types and literals of a syntax tree, as protobuf messages.

A fault is a ValueError with no place in it: the caller knows the place.
"""

import numpy as np

from quantlab.mil.dtypes import DTYPES, DType
from quantlab.mil.proto import Message, mil_pb
from quantlab.mil.text.syntax import Blob, Data, Type
from quantlab.mil.text.tokens import shown, unquote
from quantlab.mil.values import MAX_RANK, check_size, inline_message, type_message
from quantlab.support.errors import unknown


def build_type(kind: Type) -> Message:
    if len(kind.shape) > MAX_RANK:
        raise ValueError(f"a tensor has rank {len(kind.shape)}, past the limit of {MAX_RANK}")
    check_size([size or 1 for size in kind.shape], "the program declares a value")
    if not kind.items:
        return type_message(_dtype(kind), kind.shape)
    message, items = mil_pb.ValueType(), [build_type(item) for item in kind.items]
    match kind.name:
        case "state":
            message.stateType.wrappedType.CopyFrom(items[0])
        case "tuple":
            message.tupleType.types.extend(items)
        case "dict":
            message.dictionaryType.keyType.CopyFrom(items[0])
            message.dictionaryType.valueType.CopyFrom(items[1])
        case "list":
            message.listType.type.CopyFrom(items[0])
            if kind.shape[0] is None:
                message.listType.length.unknown.SetInParent()
            else:
                message.listType.length.constant.size = kind.shape[0]
    return message


def build_value(kind: Type, data: Data | Blob) -> Message:
    # Building the type first refuses a size past the limits.
    message = mil_pb.Value(type=build_type(kind))
    if isinstance(data, Blob):
        if kind.items or None in kind.shape:
            raise ValueError("only a tensor of fixed shape can be stored in a weight file")
        message.blobFileValue.fileName = unquote(_atom(data.path))
        message.blobFileValue.offset = _integers([_atom(data.offset)], DTYPES["uint64"])[0]
        return message
    if not kind.items:
        return _tensor(kind, data)
    immediate = message.immediateValue
    match kind.name:
        case "tuple":
            items = _items(data, len(kind.items))
            immediate.tuple.values.extend(map(build_value, kind.items, items))
        case "list":
            immediate.list.SetInParent()
            for item in _items(data, kind.shape[0]):
                immediate.list.values.append(build_value(kind.items[0], item))
        case "dict":
            immediate.dictionary.SetInParent()
            for pair in _items(data, None):
                key, value = map(build_value, kind.items, _items(pair, 2))
                immediate.dictionary.values.add(key=key, value=value)
        case _:
            raise ValueError("a state cannot be a literal")
    return message


def _dtype(kind: Type) -> DType:
    if kind.name not in DTYPES:
        raise unknown("element type", kind.name[:40], DTYPES)
    return DTYPES[kind.name]


def _tensor(kind: Type, data: Data) -> Message:
    level, shape = [data], []
    for declared in kind.shape:
        size = len(level[0]) if declared is None and level else declared or 0
        level = [item for row in level for item in _items(row, size)]
        shape.append(size)
    atoms, dtype = list(map(_atom, level)), _dtype(kind)
    if dtype.name == "string":
        # NumPy's own string type would drop a trailing NUL.
        values = np.array(list(map(unquote, atoms)), object)
    elif dtype.name == "bool":
        values = np.array(list(map(_boolean, atoms)), bool)
    elif dtype.is_float:
        values = _floats(atoms, dtype)
    else:
        values = np.array(_integers(atoms, dtype), dtype.numpy)
    return inline_message(values.reshape(shape), dtype)


def _items(data: Data, count: int | None) -> tuple[Data, ...]:
    if isinstance(data, str):
        raise ValueError(f"a literal has {shown(data)} where its type calls for brackets")
    if count is not None and len(data) != count:
        raise ValueError(f"a literal has {len(data)} items where its type declares {count}")
    return data


def _atom(data: Data) -> str:
    if not isinstance(data, str):
        raise ValueError("a literal has brackets where its type calls for one value")
    return data


def _boolean(atom: str) -> bool:
    if atom not in ("true", "false"):
        raise _misfit(atom, DTYPES["bool"])
    return atom == "true"


def _floats(atoms: list[str], dtype: DType) -> np.ndarray:
    numbers = []
    for atom in atoms:
        try:
            numbers.append(float.fromhex(atom) if "x" in atom or "X" in atom else float(atom))
        except (ValueError, OverflowError) as error:
            raise _misfit(atom, dtype) from error
    with np.errstate(over="ignore"):
        values = np.array(numbers).astype(dtype.numpy)
    for index in np.flatnonzero(np.isinf(values)):
        if "inf" not in atoms[index].lower():
            raise _misfit(atoms[index], dtype)
    return values


def _integers(atoms: list[str], dtype: DType) -> list[int]:
    low = -(2 ** (dtype.bits - 1)) if dtype.name.startswith("int") else 0
    allowed = range(low, low + 2**dtype.bits)
    numbers = []
    for atom in atoms:
        try:
            numbers.append(int(atom))
        except ValueError as error:
            raise _misfit(atom, dtype) from error
        if numbers[-1] not in allowed:
            raise _misfit(atom, dtype)
    return numbers


def _misfit(atom: str, dtype: DType) -> ValueError:
    return ValueError(f"{shown(atom)} is not a value of type {dtype.name}")
