import runpy
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from quantlab.mil.opsets import definition, first_os, op_types
from quantlab.mil.upgrade.ops import REWRITES
from quantlab.mil.versions import OPSET_NAMES

GENERATOR = Path(__file__).resolve().parents[2] / "scripts" / "generate_opsets.py"


def test_the_table_is_current():
    script = runpy.run_path(str(GENERATOR))
    assert script["TABLE"].read_text() == script["table"](), f"run python {GENERATOR}"


@pytest.mark.slow
def test_upgrading_and_validating_import_nothing_heavy():
    code = (
        "import sys, quantlab.mil.upgrade, quantlab.mil.opsets as opsets;"
        "assert opsets.definition('conv', 18);"
        "assert not {'coremltools', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("os", "count"), [(15, 151), (16, 158), (17, 161), (18, 168), (26, 168)])
def test_each_opset_has_its_ops(os, count):
    assert sum(definition(op_type, os) is not None for op_type in op_types()) == count


def test_a_definition_holds_its_rules():
    old, new = definition("conv", 16), definition("conv", 26)
    assert (old.since, new.since) == (15, 17)
    assert old.required == {"x", "weight"}
    assert old.parameters["x"].domain == old.parameters["weight"].domain
    assert new.parameters["x"].domain != new.parameters["weight"].domain
    assert old.parameters["bias"].const
    assert not new.parameters["bias"].const
    assert new.parameters["weight"].dtypes == {"fp16", "fp32"}
    assert (new.defaults["groups"], new.defaults["pad"]) == (1, None)
    assert "bias" not in new.defaults


def test_only_the_older_constant_ops_take_attributes():
    assert definition("constexpr_lut_to_dense", 17).takes_attributes
    assert definition("constexpr_affine_dequantize", 18).takes_attributes
    assert not definition("constexpr_lut_to_dense", 18).takes_attributes
    assert not definition("linear", 15).takes_attributes


def test_an_op_is_absent_before_its_opset():
    assert definition("write_state", 17) is None
    assert first_os("write_state") == 18
    assert first_os("no_such_op") is None


def accepts_all_of(new, old):
    return (
        new.required <= old.required
        and new.takes_attributes == old.takes_attributes
        and all(new.defaults.get(name, "absent") == value for name, value in old.defaults.items())
        and all(
            (later := new.parameters.get(name))
            and later.dtypes >= parameter.dtypes
            and later.const <= parameter.const
            for name, parameter in old.parameters.items()
        )
        and all(
            a.domain == b.domain
            for one, a in old.parameters.items()
            for other, b in old.parameters.items()
            if new.parameters[one].domain == new.parameters[other].domain is not None
        )
    )


def test_every_op_that_gets_stricter_has_a_rewrite():
    stricter = {
        (op_type, later)
        for op_type in op_types()
        for earlier, later in pairwise(OPSET_NAMES)
        if (old := definition(op_type, earlier))
        and not accepts_all_of(definition(op_type, later), old)
    }
    assert ("crop_resize", 17) in stricter
    assert stricter <= {(op_type, os) for op_type, (os, _) in REWRITES.items()}
