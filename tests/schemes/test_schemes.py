import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantlab.errors import InputError
from quantlab.schemes import parse_scheme
from quantlab.schemes.layout import Layout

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
    ("typo", "meant"), [("itn8", "int8"), ("int4-g64", "int4-b64"), ("uint8sym", "uint8-sym")]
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
