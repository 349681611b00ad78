import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantlab.mil.constexpr import constexpr_lut_to_dense
from quantlab.mil.dtypes import DTYPES
from quantlab.support.errors import InputError
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.schemes.layout import Layout
from quantlab.weights.schemes.palette import Palette, PaletteCodes

FAMILIES = st.sampled_from(["int8", "uint8", "uint8-sym", "int4", "uint4", "uint4-sym"])


@given(FAMILIES, st.none() | st.integers(1, 4096))
def test_names_round_trip_in_any_case(family, block):
    name = f"{family}-b{block}" if block else family
    assert parse_scheme(f" {name.upper()} ").name == name


@given(st.text("fintuplsymb-0123468 ", max_size=12))
def test_any_text_is_a_scheme_or_a_clear_error(text):
    try:
        outcome = parse_scheme(text).name
    except InputError as error:
        outcome = str(error)
    assert outcome == text.strip() or "did you mean" in outcome


@pytest.mark.parametrize(
    ("typo", "meant"),
    [
        ("itn8", "int8"),
        ("int4-g64", "int4-b64"),
        ("uint8sym", "uint8-sym"),
        ("lut4-b32", "lut4-g32"),
        ("int4-b32-float", "uint4-b32-float"),
        ("uint4-float-b64", "uint4-float"),
    ],
)
def test_a_misspelt_scheme_gets_the_nearest_name(typo, meant):
    with pytest.raises(InputError, match=f"did you mean '{meant}'"):
        parse_scheme(typo)


@pytest.mark.parametrize(
    ("asked", "inputs", "given"),
    [
        ("int4-b128", 576, "int4-b96"),
        ("int4-b32", 64, "int4-b32"),
        ("uint4-b32", 67, "uint4"),
        ("int8-b32", 3, "int8"),
        ("int4-b32", 24, "int4"),
    ],
)
def test_a_block_that_does_not_divide_falls_back_and_still_compresses(asked, inputs, given):
    assert parse_scheme(asked).fitted(Layout((10, inputs), (0, 1))).name == given


@given(st.data(), st.lists(st.integers(1, 3), min_size=2, max_size=5), st.integers(1, 3))
def test_a_layouts_blocks_line_up_with_mils(data, sizes, groups):
    order = tuple(data.draw(st.permutations(range(len(sizes)))))
    sizes[order[1]] *= 2 * groups
    layout = Layout(tuple(sizes), order, groups)
    weight = np.arange(layout.size).reshape(sizes)
    np.testing.assert_array_equal(layout.from_matrix(layout.to_matrix(weight)), weight)

    per_block = np.arange(layout.rows * 2).reshape(layout.rows, 2)
    spread = layout.from_blocks(per_block)
    for axis, size in enumerate(sizes):
        spread = spread.repeat(size // spread.shape[axis], axis)
    np.testing.assert_array_equal(
        layout.to_matrix(spread), per_block.repeat(layout.columns // 2, 1)
    )


@given(st.sampled_from([1, 2, 3, 4, 6, 8]), st.none() | st.integers(1, 4096))
def test_palette_and_float_offset_names_round_trip(bits, size):
    for name in f"lut{bits}-g{size}", f"uint4-b{size}-float", f"uint8-b{size}-float":
        name = name.replace("-gNone", "").replace("-bNone", "")
        assert parse_scheme(name).name == name


@pytest.mark.parametrize("name", ["lut5", "lut7-g16"])
def test_index_types_that_core_ml_lacks_are_refused(name):
    with pytest.raises(InputError, match=f"Core ML has no {name[3]}-bit index type"):
        parse_scheme(name)


@pytest.mark.parametrize(
    ("asked", "shape", "given"),
    [
        ("lut4-g16", (120, 576), "lut4-g15"),
        ("lut4-g16", (30_522, 384), "lut4-g5087"),
        ("lut4-g16", (50_257, 768), "lut4-g29"),
        ("lut4-g4", (30_522, 384), "lut4-g6"),
        ("lut8-g16", (120, 64), "lut8-g40"),
        ("lut4-g16", (67, 576), "lut4"),
        ("lut4-g16", (3, 4096), "lut4"),
        ("lut4-g16", (16, 576), "lut4-g16"),
    ],
)
def test_a_group_that_does_not_divide_falls_back_and_still_compresses(asked, shape, given):
    layout, fp16 = Layout(shape, (0, 1)), DTYPES["fp16"]
    fitted = parse_scheme(asked).fitted(layout)
    assert fitted.name == given
    assert fitted.fitted(layout) == fitted
    assert 8 * fitted.stored_bytes(layout, fp16, 18) < 1.3 * fitted.bits * layout.size


@given(
    data=st.data(),
    sizes=st.lists(st.integers(1, 6), min_size=2, max_size=5),
    groups=st.integers(1, 4),
    bits=st.sampled_from([1, 2, 3, 4, 6, 8]),
    group=st.none() | st.integers(1, 12),
)
def test_a_stored_palette_decodes_to_its_matrix(data, sizes, groups, bits, group):
    order = tuple(data.draw(st.permutations(range(len(sizes)))))
    sizes[order[1]] *= groups
    layout, rng = Layout(tuple(sizes), order, groups), np.random.default_rng(0)
    scheme = Palette(bits, group).fitted(layout)
    codes = rng.integers(0, 2**bits, (layout.rows, layout.columns), np.uint8)
    tables = rng.normal(size=(scheme.groups(layout), 2**bits)).astype(np.float32)
    expected = np.take_along_axis(tables.repeat(layout.rows // len(tables), 0), codes, 1)
    np.testing.assert_array_equal(PaletteCodes(codes, tables).decode(), expected)
    for os in {scheme.min_os(DTYPES["fp32"]), 18}:
        stored = scheme.store(PaletteCodes(codes, tables), layout, DTYPES["fp32"], os)
        parts = {name: values for name, (values, _) in stored.parameters.items()}
        np.testing.assert_array_equal(layout.to_matrix(constexpr_lut_to_dense(**parts)), expected)
        if os < 18:
            flat = layout.from_matrix(codes).reshape(-1, 1)
            stream = np.unpackbits(flat, axis=1, count=bits, bitorder="little")
            np.testing.assert_array_equal(parts["indices"], np.packbits(stream, bitorder="little"))


@pytest.mark.parametrize("name", ["fp16", "int4-b16", "uint8", "uint4-b16-float", "lut4-g4"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_codes_decode_to_the_same_values_as_tensors(name, dtype):
    import torch

    scheme, weight = parse_scheme(name), np.random.default_rng(0).normal(size=(8, 32))
    codes = scheme.encode(weight.astype(dtype), scheme.groups(Layout((8, 32), (0, 1))))
    np.testing.assert_array_equal(codes.decode_on(torch.tensor).numpy(), codes.decode())
