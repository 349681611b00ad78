"""MIL's element types, and the packing of those narrower than a byte."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class DType:
    """`numpy` holds one element per item, unpacked. `blob` is the type's code in a weight file."""

    name: str
    proto: int
    numpy: type[np.generic]
    bits: int
    blob: int | None = None

    @property
    def is_float(self) -> bool:
        return issubclass(self.numpy, np.floating)

    def byte_count(self, elements: int) -> int:
        return (elements * self.bits + 7) // 8


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bool", 1, np.bool_, 8),
        DType("string", 2, np.str_, 8),
        DType("fp16", 10, np.float16, 16, blob=1),
        DType("fp32", 11, np.float32, 32, blob=2),
        DType("fp64", 12, np.float64, 64),
        DType("int4", 25, np.int8, 4, blob=8),
        DType("int8", 21, np.int8, 8, blob=4),
        DType("int16", 22, np.int16, 16, blob=6),
        DType("int32", 23, np.int32, 32, blob=14),
        DType("int64", 24, np.int64, 64),
        DType("uint1", 37, np.uint8, 1, blob=9),
        DType("uint2", 36, np.uint8, 2, blob=10),
        DType("uint3", 39, np.uint8, 3, blob=12),
        DType("uint4", 35, np.uint8, 4, blob=11),
        DType("uint6", 38, np.uint8, 6, blob=13),
        DType("uint8", 31, np.uint8, 8, blob=3),
        DType("uint16", 32, np.uint16, 16, blob=7),
        DType("uint32", 33, np.uint32, 32, blob=15),
        DType("uint64", 34, np.uint64, 64),
    )
}

_WORDS_AT_ONCE = 2**15


def pack(values: np.ndarray, dtype: DType) -> np.ndarray:
    """The stored bytes of `values`: one row-major stream, low bit first, with no row padding."""
    flat = np.ascontiguousarray(values, dtype=dtype.numpy).reshape(-1).view(np.uint8)
    if dtype.bits >= 8:
        return flat
    per_word, word_bytes, word = _word(dtype.bits)
    words = np.zeros(-(-flat.size // per_word), word)
    for index in range(per_word):
        column = flat[index::per_word] & (2**dtype.bits - 1)
        words[: column.size] |= column.astype(word, copy=False) << (index * dtype.bits)
    stream = words.view(np.uint8).reshape(-1, words.itemsize)[:, :word_bytes].reshape(-1)
    return np.ascontiguousarray(stream[: dtype.byte_count(flat.size)])


def unpack(stream: np.ndarray, dtype: DType, count: int) -> np.ndarray:
    """The first `count` elements of a byte stream; a view of it, for whole-byte types."""
    stream = stream[: dtype.byte_count(count)]
    if dtype.bits >= 8:
        return stream.view(dtype.numpy)
    per_word, word_bytes, _ = _word(dtype.bits)
    # Each word is read into an integer that has a byte for each element, and spread over those.
    wide, mask = np.dtype(f"<u{per_word}"), 2**dtype.bits - 1
    padded = np.concatenate([stream, np.zeros(per_word, np.uint8)])
    words: np.ndarray = np.ndarray(-(-count // per_word), wide, padded, 0, (word_bytes,))
    values = np.zeros(words.size, wide)
    for start in range(0, words.size, _WORDS_AT_ONCE):
        part = slice(start, start + _WORDS_AT_ONCE)
        own, spread = words[part].copy(), values[part]
        for index in range(per_word):
            spread |= (own << index * (8 - dtype.bits)) & (mask << 8 * index)
    flat = values.view(np.uint8)[:count]
    if dtype.numpy is np.int8:
        spare = 8 - dtype.bits
        return (flat << spare).view(np.int8) >> spare
    return flat


def _word(bits: int) -> tuple[int, int, type[np.unsignedinteger]]:
    """The shortest run that ends on a byte boundary: its elements, its bytes, a type to hold it."""
    word_bits = math.lcm(bits, 8)
    return word_bits // bits, word_bits // 8, np.uint8 if word_bits == 8 else np.uint32
