"""What fuzzing found, each cut down to its cause."""

import pytest
from builders import linear_package, normal
from feature_packages import read_spec, write_spec

from quantlab.mil.read import read_package
from quantlab.models.inspect import inspect_model
from quantlab.support.errors import InputError
from quantlab.weights.prepare import prepare
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.write import write_plan


def test_a_skipped_op_takes_the_names_in_its_blocks_with_it(tmp_path):
    (tmp_path / "dump.mil").write_text(
        """program(1.3) { func main<ios18>(tensor<fp32, [2]> x) {
            tensor<fp32, [2]> x = cond(pred = x) {
                tensor<fp32, [2]> y = identity(x = x);
            } -> (y);
        } -> (y); }"""
    )
    report = inspect_model(tmp_path / "dump.mil")
    assert report.truncated
    assert report.functions["main"].outputs == {"y": None}


def lose_the_value(op):
    del op.attributes["val"]


def empty_the_value(op):
    value = op.attributes["val"]
    value.type.tensorType.dimensions[0].constant.size = 0
    value.immediateValue.tensor.bytes.values = b""


def empty_the_table(op):
    value = op.inputs["lut"].arguments[0].value
    value.type.tensorType.dimensions[-2].constant.size = 0
    value.immediateValue.tensor.bytes.values = b""


@pytest.mark.parametrize("damage", [lose_the_value, empty_the_value, empty_the_table])
def test_a_malformed_weight_is_named(tmp_path, damage):
    path = tmp_path / "model.mlpackage"
    linear_package(path, normal(48, 64))
    if damage is empty_the_table:
        prepared = prepare(read_package(path), [scheme := parse_scheme("lut4")], [], 18)
        path = write_plan(
            prepared.package, prepared.uniform(scheme), tmp_path / "lut.mlpackage"
        ).path
    spec = read_spec(path)
    function = spec.mlProgram.functions["main"]
    operations = function.block_specializations[function.opset].operations
    weight = next(op for op in operations if op.outputs[0].type.tensorType.rank == 2)
    damage(weight)
    if damage is empty_the_value:
        del operations[-1].inputs["weight"]
    write_spec(path, spec)
    with pytest.raises(InputError, match=weight.outputs[0].name):
        inspect_model(path)
