"""Changes that keep an input well formed, since most changes to its bytes stop at the parser."""

import re
from collections.abc import Iterator
from contextlib import suppress
from random import Random

from google.protobuf.message import DecodeError
from readers import SEPARATOR

from quantlab.mil.proto import Message, model_pb

_NUMBERS = (0, 1, 2, 3, 4, 10, 11, 21, 23, 25, 31, 35, 48, 64, 128, 4096, 65536, 2**31 - 1, 2**40)
_WORDS = (
    *("fp16", "fp32", "int4", "uint1", "uint4", "int8", "int32", "bool", "string", "const", "cast"),
    *("linear", "matmul", "conv", "conv_transpose", "gather", "lstm", "transpose", "layer_norm"),
    *("softmax", "mul", "add", "pow", "reduce_mean", "rsqrt", "constexpr_cast", "dequantize"),
    *("constexpr_lut_to_sparse", "constexpr_sparse_to_dense", "constexpr_lut_to_dense", "offset"),
    *("x", "y", "weight", "bias", "axis", "perm", "groups", "epsilon", "transpose_y", "mask"),
)


def text(data: bytes, random: Random) -> bytes:
    """Replace a number, a word, a shape or an argument, or repeat or drop a line."""
    pattern, others = random.choice(
        [
            (rb"\b\d+\b", [b"%d" % number for number in (*_NUMBERS, -1)]),
            (rb"\b[A-Za-z_]\w*", [word.encode() for word in _WORDS]),
            (rb"\[[\d?, ]*\]", [b"[]", b"[0]", b"[?, 64]", b"[64, 64]", b"[64, 64, 1, 1]"]),
            (rb"\w+ = \w+, ", [b""]),
            (rb".*\n", [b""]),
        ]
    )
    if not (matches := list(re.finditer(pattern, data))):
        return data
    old = random.choice(matches)
    new = random.choice([random.choice(others), random.choice(matches)[0]])
    if random.random() < 0.2:
        return data.replace(old[0], new)
    return data[: old.start()] + new + data[old.end() :]


def blobs(data: bytes, random: Random) -> bytes:
    """Change or clear one field of the protobuf, or one number in a blob's record."""
    spec, _, weights = data.partition(SEPARATOR)
    records = [match.start() for match in re.finditer(b"\xef\xbe\xad\xde", weights)]
    if records and random.random() < 0.2:
        at = random.choice(records) + random.choice((4, 8, 16, 24))
        number = random.choice(_NUMBERS).to_bytes(8, "little")
        return spec + SEPARATOR + weights[:at] + number + weights[at + 8 :]
    with suppress(DecodeError, IndexError, TypeError, ValueError):
        model = model_pb.Model.FromString(spec)
        fields = list(_fields(model))
        message, name, value = random.choice(fields)
        if random.random() < 0.3 or not isinstance(value, int | str):
            _drop(message, name, value, random)
        elif isinstance(value, str):
            strings = [other for _, _, other in fields if isinstance(other, str)]
            setattr(message, name, random.choice(random.choice([strings, _WORDS])))
        else:
            setattr(message, name, random.choice(_NUMBERS))
        spec = model.SerializeToString()
    return spec + SEPARATOR + weights


def _drop(message: Message, name: str, value: Message, random: Random) -> None:
    if hasattr(value, "keys"):
        del value[random.choice(sorted(value))]
    elif hasattr(value, "append"):
        del value[random.randrange(len(value))]
    else:
        message.ClearField(name)


def _fields(message: Message) -> Iterator[tuple[Message, str, object]]:
    for field, value in message.ListFields():
        yield message, field.name, value
        if field.message_type:
            is_list = hasattr(value, "append")
            for item in value.values() if hasattr(value, "keys") else value if is_list else [value]:
                if hasattr(item, "ListFields"):
                    yield from _fields(item)


MUTATORS = {"text": text, "blobs": blobs}
