import re
from pathlib import Path

import pytest

from quantlab.mil.dtypes import DTYPES
from quantlab.weights.schemes.layout import Layout
from quantlab.weights.schemes.targets import search_schemes, why_unsuited

FP16 = DTYPES["fp16"]


@pytest.mark.parametrize("os", [16, 17, 18, 26, None])
@pytest.mark.parametrize("compute", ["ane", "gpu", "cpu", None])
def test_default_schemes_are_legal_suit_the_unit_and_grow(os, compute):
    schemes, layout = search_schemes(os, compute), Layout((768, 768), (0, 1))
    assert all(scheme.min_os(FP16) <= (os or 18) for scheme in schemes)
    assert not any(why_unsuited(scheme, compute) for scheme in schemes)
    bits = [8 * scheme.stored_bytes(layout, FP16, os or 18) / layout.size for scheme in schemes]
    assert bits == sorted(bits)
    assert bits[0] < 3.2 < 16 <= bits[-1]


@pytest.mark.parametrize(
    ("row", "os", "compute"),
    [
        ("iOS 16, 17 | any", 17, "ane"),
        ("iOS 18 on | `ane`", 18, "ane"),
        *(("iOS 18 on | `gpu`, `cpu` or none", 18, unit) for unit in ("gpu", "cpu", None)),
    ],
)
def test_the_manual_has_the_same_table(row, os, compute):
    manual = (Path(__file__).parents[3] / "docs/schemes.md").read_text()
    cell = manual.split(f"| {row} |")[1].split("|")[0]
    assert re.findall("`(.+?)`", cell) == [scheme.name for scheme in search_schemes(os, compute)]
