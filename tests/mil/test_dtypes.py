import numpy as np
import pytest
from coremltools import libmilstoragepython
from hypothesis import given
from hypothesis import strategies as st

from quantlab.mil.blobs import BlobFile, BlobWriter
from quantlab.mil.dtypes import DTYPES, pack, unpack

NARROW = ["int4", "uint1", "uint2", "uint3", "uint4", "uint6"]


def values_of(name, count, seed):
    dtype, generator = DTYPES[name], np.random.default_rng(seed)
    if dtype.is_float:
        return generator.standard_normal(count).astype(dtype.numpy)
    lowest = -(2 ** (dtype.bits - 1)) if name.startswith("int") else 0
    return generator.integers(lowest, lowest + 2**dtype.bits, count).astype(dtype.numpy)


def test_int4_is_packed_low_nibble_first():
    assert pack(np.array([1, -2, 7]), DTYPES["int4"]).tobytes() == b"\xe1\x07"


@given(st.sampled_from(NARROW), st.integers(0, 70), st.integers(0, 99))
def test_packing_matches_a_plain_bit_stream_and_round_trips(name, count, seed):
    dtype, values = DTYPES[name], values_of(name, count, seed)
    number = sum((int(v) % 2**dtype.bits) << (i * dtype.bits) for i, v in enumerate(values))
    stream = pack(values, dtype)
    assert stream.tobytes() == number.to_bytes(dtype.byte_count(count), "little")
    np.testing.assert_array_equal(unpack(stream, dtype, count), values, strict=True)


@pytest.mark.parametrize("name", [*NARROW, "int8", "uint8", "int16", "int32", "fp16", "fp32"])
def test_weight_files_equal_those_of_apples_writer(name, tmp_path):
    dtype, arrays = DTYPES[name], [values_of(name, count, count) for count in (77, 128, 13)]
    theirs = libmilstoragepython._BlobStorageWriter(str(tmp_path / "theirs.bin"))
    write = getattr(theirs, f"write_{'float' if name == 'fp32' else name}_data")
    expected = [write(a.view(np.uint16) if name == "fp16" else a) for a in arrays]
    del theirs, write

    with (tmp_path / "ours.bin").open("wb") as file:
        ours = BlobWriter(file)
        offsets = [ours.append(pack(a, dtype), dtype, a.size) for a in arrays]
        ours.finish()
    assert offsets == expected
    assert (tmp_path / "ours.bin").read_bytes() == (tmp_path / "theirs.bin").read_bytes()
    for offset, array in zip(offsets, arrays, strict=True):
        stream = BlobFile(tmp_path / "theirs.bin").raw(offset, dtype, array.size)
        read = unpack(stream, dtype, array.size)
        np.testing.assert_array_equal(read, array, strict=True)
