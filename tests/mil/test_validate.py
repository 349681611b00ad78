"""Each rule is tested by breaking it in a package that coremltools wrote."""

import contextlib
import json
import shutil
import struct

import coremltools as ct
import numpy as np
import pytest
from builders import build, normal
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types
from hypothesis import given, settings
from hypothesis import strategies as st

from quantlab.mil.blobs import BlobFile, BlobStore
from quantlab.mil.dtypes import DTYPES
from quantlab.mil.opsets import op_types
from quantlab.mil.package import Package
from quantlab.mil.proto import feature_pb, model_pb
from quantlab.mil.read import read_package
from quantlab.mil.upgrade import upgrade
from quantlab.mil.validate import validate, validate_program
from quantlab.mil.values import inline_message, type_message
from quantlab.support.errors import InputError

ARRAY, IMAGE = feature_pb.ArrayFeatureType, feature_pb.ImageFeatureType
MASK = np.uint8(np.arange(32).reshape(4, 8) % 4 == 0)


def narrow(values, dtype):
    return np.asarray(values).astype(types.nptype_from_builtin(getattr(types, dtype)))


def plain(x):
    weight = mb.const(val=normal(4, 8, dtype=np.float32), name="w")
    h = mb.linear(x=x, weight=weight, name="h")
    h = mb.add(x=h, y=mb.const(val=normal(4, dtype=np.float32), name="shift"), name="sum")
    h = mb.clip(x=h, alpha=0.0, beta=1.0, name="clipped")
    h = mb.quantize(input=h, scale=np.float32([1, 2]), axis=0, output_dtype="int8", name="q")
    h = mb.dequantize(input=h, scale=0.5, name="d")
    h, _ = mb.split(x=mb.concat(values=[h, h], axis=0, name="both"), num_splits=2, axis=0, name="s")
    flag = mb.greater(x=mb.reduce_sum(x=h), y=0.0, name="flag")
    h = mb.cond(
        pred=flag,
        _true_fn=lambda: mb.relu(x=h, name="inner"),
        _false_fn=lambda: mb.abs(x=h),
        name="chosen",
    )
    return mb.softmax(x=h, name="y")


def old_weights(x):
    codes, shape, scale = np.ones((4, 8), np.int8), np.uint32([4, 8]), normal(4)
    weights = [
        mb.constexpr_affine_dequantize(
            quantized_data=codes, zero_point=np.int8(0), scale=scale, axis=0, name="affine"
        ),
        mb.constexpr_lut_to_dense(
            indices=np.ones(16, np.uint8), lut=normal(16), shape=shape, name="palette"
        ),
        mb.constexpr_sparse_to_dense(
            nonzero_data=normal(4), mask=np.ones(4, np.uint8), shape=shape, name="sparse"
        ),
    ]
    wide = mb.constexpr_cast(source_val=normal(4, 8), output_dtype="fp32", name="wide")
    return mb.concat(values=[x, *weights, mb.cast(x=wide, dtype="fp16")], axis=0, name="y")


def new_weights(x):
    codes, scale, lut = narrow(np.ones((4, 8)), "int4"), normal(4, 2), normal(2, 1, 4, 1)
    mask = narrow(MASK, "uint1")
    looked_up = mb.constexpr_lut_to_sparse(
        indices_mask=mask, indices_nonzero_data=narrow([1] * 8, "uint2"), lut=lut, name="slut"
    )
    scaled = mb.constexpr_sparse_blockwise_shift_scale(
        data_mask=mask, nonzero_data=np.ones(8, np.int8), scale=scale, name="sblock"
    )
    weights = [
        mb.constexpr_blockwise_shift_scale(
            data=codes, scale=scale, offset=codes[:, :2], name="block"
        ),
        mb.constexpr_lut_to_dense(indices=narrow(MASK, "uint2"), lut=lut, name="palette"),
        mb.constexpr_sparse_to_dense(nonzero_data=looked_up[1], mask=looked_up[0], name="sparse"),
        mb.constexpr_sparse_to_dense(nonzero_data=scaled[1], mask=scaled[0]),
    ]
    return mb.concat(values=[x, *weights], axis=0, name="y")


def stateful(x, cache):
    total = mb.add(x=mb.read_state(input=cache), y=x)
    return mb.relu(x=mb.coreml_update_state(state=cache, value=total), name="y")


def build_classifier(path):
    @mb.program(input_specs=[mb.TensorSpec((1, 3, 4, 4))])
    def program(x):
        return mb.reduce_mean(x=x, axes=[2, 3], name="scores")

    ct.convert(
        program,
        inputs=[ct.ImageType("x", (1, 3, 4, 4))],
        classifier_config=ct.ClassifierConfig(["a", "b", "c"]),
        skip_model_load=True,
    ).save(str(path))


def build_functions(path, source):
    descriptor = ct.utils.MultiFunctionDescriptor()
    for name in ("first", "second"):
        descriptor.add_function(str(source), "main", name)
    descriptor.default_function_name = "first"
    ct.utils.save_multifunction(descriptor, str(path))


def build_pipeline(path, first):
    second = build(path.with_name("tail.mlpackage"), lambda y: mb.abs(x=y), [((2, 4), "fp32")], 17)
    models = [ct.models.MLModel(str(stage), skip_model_load=True) for stage in (first, second)]
    ct.utils.make_pipeline(*models).save(str(path))


NAMES = ("plain", "old", "new", "state", "flexible", "classifier", "functions", "pipeline")


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    root = tmp_path_factory.mktemp("good")
    paths = {name: root / f"{name}.mlpackage" for name in NAMES}
    half = ((4, 8), "fp16")
    build(paths["plain"], plain, [((2, 8), "fp32")], os=17)
    build(paths["old"], old_weights, [half], os=16)
    build(paths["new"], new_weights, [half])
    build(paths["state"], stateful, [half, mb.StateTensorSpec((4, 8), types.fp16)])
    rows = ct.converters.mil.mil.get_new_symbol()
    build(paths["flexible"], lambda x, z: mb.add(x=x, y=z), [((rows, 8), "fp32")] * 2, os=17)
    build_classifier(paths["classifier"])
    build_functions(paths["functions"], paths["state"])
    build_pipeline(paths["pipeline"], paths["plain"])
    return {name: read_package(path) for name, path in paths.items()}


class Draft:
    """A copy of a package's protobuf, with short ways to reach into it."""

    def __init__(self, package):
        self.source = package
        self.spec = model_pb.Model()
        self.spec.CopyFrom(package.spec)
        self.description = self.spec.description

    def package(self):
        return Package(self.source.path, self.spec, self.source.blobs)

    @property
    def function(self):
        return self.spec.mlProgram.functions["main"]

    @property
    def body(self):
        return self.function.block_specializations[self.function.opset]

    def op(self, name):
        """The op with this name, this first output or this type."""
        for op in self.body.operations:
            names = op.attributes["name"].immediateValue.tensor.strings.values
            if name in (op.type, *names, *(output.name for output in op.outputs[:1])):
                return op
        raise KeyError(name)

    def array(self, role="input", index=0):
        return getattr(self.description, role)[index].type.multiArrayType

    def give(self, name, parameter, values, dtype):
        op, value = self.op(name), inline_message(np.asarray(values), DTYPES[dtype])
        if parameter in op.attributes:
            op.attributes[parameter].CopyFrom(value)
        else:
            op.inputs[parameter].Clear()
            op.inputs[parameter].arguments.add(value=value)

    def wire(self, name, parameter, variable):
        self.op(name).inputs[parameter].arguments[0].name = variable

    def declare(self, name, dtype, *shape, index=0):
        self.op(name).outputs[index].type.CopyFrom(type_message(DTYPES[dtype], shape))

    def add_const(self, name, values=0.0, dtype="fp32"):
        value = inline_message(np.asarray(values), DTYPES[dtype])
        op = self.body.operations.add(type="const")
        op.attributes["name"].CopyFrom(inline_message(np.array(name), DTYPES["string"]))
        op.attributes["val"].CopyFrom(value)
        op.outputs.add(name=name, type=value.type)

    def to_input(self, name, parameter):
        op = self.op(name)
        op.inputs[parameter].arguments.add(value=op.attributes[parameter])
        del op.attributes[parameter]

    def to_attribute(self, name, parameter):
        op = self.op(name)
        op.attributes[parameter].CopyFrom(op.inputs[parameter].arguments[0].value)
        del op.inputs[parameter]

    def drop(self, name, parameter):
        del self.op(name).inputs[parameter]

    def relabel(self, opset, version):
        self.function.block_specializations[opset].CopyFrom(self.body)
        del self.function.block_specializations[self.function.opset]
        self.function.opset, self.spec.specificationVersion = opset, version

    def enumerate(self, index, *rows):
        for count in rows:
            self.array(index=index).enumeratedShapes.shapes.add(shape=[count, 8])

    def limit(self, *ranges):
        self.array().shapeRange.Clear()
        for low, high in ranges:
            self.array().shapeRange.sizeRanges.add(lowerBound=low, upperBound=high)


def put(message, **fields):
    for name, value in fields.items():
        message.ClearField(name)
        if isinstance(value, list):
            getattr(message, name).extend(value)
        else:
            setattr(message, name, value)


def rename_inner(draft, name):
    block = draft.op("chosen").blocks[0]
    block.operations[-1].outputs[0].name = block.outputs[0] = name


def shorten_inline(draft):
    del draft.op("shift").attributes["val"].immediateValue.tensor.floats.values[0]


def blob_of_integers(draft):
    draft.op("w").attributes["val"].type.tensorType.dataType = DTYPES["int32"].proto


def stage(draft, index):
    return draft.spec.pipeline.models[index]


def ones(*shape):
    return np.ones(shape)


# For each good package: what the error must say, and the change that provokes it.
FAULTS = {
    "plain": {
        "CoreML7 goes with specification version 8, not 9": lambda d: put(
            d.spec, specificationVersion=9
        ),
        "version 8, not 7": lambda d: put(d.spec, specificationVersion=7),
        "program's version is 2": lambda d: put(d.spec.mlProgram, version=2),
        "uses the opset 'ios17'": lambda d: d.relabel("ios17", 8),
        "no block for its opset CoreML8": lambda d: put(d.function, opset="CoreML8"),
        "also a block for CoreML5": lambda d: d.function.block_specializations["CoreML5"],
        "op 'y' is of no known type .*'softmax'": lambda d: put(d.op("y"), type="softmux"),
        "quantize op 'q' needs iOS 17": lambda d: d.relabel("CoreML6", 7),
        "op 'y' has the parameter 'mode'": lambda d: d.give("y", "mode", 1, "int32"),
        "op 'h' lacks the required parameter 'weight'": lambda d: d.drop("h", "weight"),
        "op 'y' omits 'axis'": lambda d: d.drop("y", "axis"),
        "op 'h' omits 'bias'": lambda d: d.drop("h", "bias"),
        "op 'y' takes int32 for 'axis'": lambda d: d.give("y", "axis", 1, "fp32"),
        "op 'sum' needs one dtype for 'x' and 'y'": lambda d: d.give("sum", "y", 1, "fp16"),
        "op 'h' needs a constant for 'weight'": lambda d: d.wire("h", "weight", "x"),
        "op 'y' is given 2 values": lambda d: d.op("y").inputs["x"].arguments.add(name="h"),
        "op 'both' is given 0 values": lambda d: d.op("both").inputs["values"].Clear(),
        "op 'both' needs one dtype for all": lambda d: d.wire("both", "values", "q"),
        "op 'w' has 'val' as an input": lambda d: d.to_input("w", "val"),
        "op 'y' has no 'name'": lambda d: d.op("y").attributes.clear(),
        "op 'y' has a 'name' attribute that is not": lambda d: d.give("y", "name", 1, "int32"),
        "op 'y' cannot have blocks": lambda d: d.op("y").blocks.add(),
        "defines 'h' a second time": lambda d: d.add_const("h"),
        "const op 'x' defines 'x' a second time": lambda d: d.add_const("x"),
        "relu op 'sum' defines 'sum' a second": lambda d: rename_inner(d, "sum"),
        "input 'x' defines": lambda d: d.function.inputs.append(d.function.inputs[0]),
        "two of its outputs": lambda d: d.op("y").outputs.append(d.op("y").outputs[0]),
        "illegal name 'a.b'": lambda d: d.add_const("a.b"),
        "illegal name '1st'": lambda d: rename_inner(d, "1st"),
        "'tensor', which is a reserved word": lambda d: d.add_const("tensor"),
        "op 'deep' .* limit of rank 5": lambda d: (
            d.add_const("deep", ones(1, 1, 1, 1, 1, 1)),
            d.body.outputs.append("deep"),
        ),
        "for 'y', past the limit": lambda d: d.give("sum", "y", ones(1, 1, 1, 1, 1, 1), "fp32"),
        r"int4\[\], which needs iOS 18": lambda d: d.add_const("nibble", 1, "int4"),
        "int32 values in a weight file, which needs iOS 18": blob_of_integers,
        "op 'shift' is malformed": shorten_inline,
        r"op 'w' declares fp32\[8, 4\]": lambda d: d.declare("w", "fp32", 8, 4),
        "op 'y' .* its dtype is fp32": lambda d: d.declare("y", "fp16", 2, 4),
        "op 'flag' .* its dtype is bool": lambda d: d.declare("flag", "fp32"),
        r"op 'y' .* gives fp32\[2, 4\]": lambda d: d.declare("y", "fp32", 4, 2),
        r"op 'h' .* gives fp32\[2, 4\]": lambda d: d.declare("h", "fp32", 2, 8),
        "op 'h' cannot apply the weight": lambda d: d.give("h", "weight", ones(4, 7), "fp32"),
        "op 'h' has the bias": lambda d: d.give("h", "bias", ones(3), "fp32"),
        "op 'sum' cannot broadcast": lambda d: d.give("sum", "y", ones(3), "fp32"),
        "has 2 outputs, but should have 4": lambda d: d.give("s", "num_splits", 4, "int32"),
        "needs alpha below beta": lambda d: d.give("clipped", "alpha", 1, "fp32"),
        "op 'q' needs either a scalar scale": lambda d: d.drop("q", "axis"),
        "op 'q' cannot apply the scale": lambda d: d.give("q", "axis", 1, "int32"),
        "op 'q' can only give uint8": lambda d: d.give("q", "zero_point", [0, 0], "uint8"),
        "op 'd' needs a zero point shaped": lambda d: d.give("d", "zero_point", [0], "int8"),
        "op 'chosen' needs 2 blocks": lambda d: d.op("chosen").blocks.pop(),
        "its first block returns": lambda d: put(d.op("chosen").blocks[0], outputs=["flag"]),
        "description lacks the input 'x'": lambda d: put(d.description.input[0], name="z"),
        "description lacks the output 'h'": lambda d: d.body.outputs.append("h"),
        "output 'z', which the program lacks": lambda d: d.description.output.add(name="z"),
        "input 'x' twice": lambda d: d.description.input.append(d.description.input[0]),
        "input 'x' .* described as fp16": lambda d: put(d.array(), dataType=ARRAY.FLOAT16),
        "output 'y' .* described as int32": lambda d: put(d.array("output"), dataType=ARRAY.INT32),
        r"input 'x' .* shape \[2, 9\]": lambda d: put(d.array(), shape=[2, 9]),
        r"output 'y' .* shape \[8\]": lambda d: put(d.array("output"), shape=[8]),
        "described with no shape": lambda d: put(d.array(), shape=[]),
        "described as nothing": lambda d: d.description.input[0].type.Clear(),
        r"shape \[3, 8\]": lambda d: d.enumerate(0, 2, 3),
        "axis 0 is described as ranging": lambda d: d.limit((1, 4), (8, 8)),
        "int8 feature 'x' needs iOS 26": lambda d: put(d.array(), dataType=ARRAY.INT8),
        "state needs iOS 18": lambda d: d.description.state.add(name="cache"),
        "can only have 'main'": lambda d: d.spec.mlProgram.functions["more"].CopyFrom(d.function),
    },
    "old": {
        "op 'affine' has 'axis' as an input": lambda d: d.to_input("affine", "axis"),
        "op 'affine' has axis 2": lambda d: d.give("affine", "axis", 2, "int32"),
        "8 values for 'scale'": lambda d: d.give("affine", "axis", 1, "int32"),
        "4 values for 'zero_point'": lambda d: d.give("affine", "zero_point", [0, 0], "int8"),
        "for 'quantized_data'": lambda d: d.give("affine", "quantized_data", ones(4, 8), "int4"),
        r"op 'affine' declares fp32\[4, 8\]": lambda d: d.declare("affine", "fp32", 4, 8),
        "a table of 8 entries": lambda d: d.give("palette", "lut", ones(8), "fp16"),
        "needs a vector for 'lut'": lambda d: d.give("palette", "lut", ones(4, 4), "fp16"),
        "needs 8 bytes of 'indices'": lambda d: d.give("palette", "lut", ones(4), "fp16"),
        r"give fp16\[8, 4\]": lambda d: d.give("palette", "shape", [8, 4], "uint32"),
        "needs 4 bytes of 'mask'": lambda d: d.give("sparse", "mask", ones(5), "uint8"),
        "not what its mask selects": lambda d: d.give("sparse", "nonzero_data", ones(5), "fp16"),
        "padding of its mask": lambda d: (
            d.give("sparse", "shape", [30], "uint32"),
            d.give("sparse", "mask", [1, 1, 1, 128], "uint8"),
        ),
        "can only cast to fp32": lambda d: d.give("wide", "output_dtype", "fp16", "string"),
        "op 'palette' has 'indices' as an attribute": lambda d: d.relabel("CoreML8", 9),
        "fp16 feature '.' needs iOS 16": lambda d: d.relabel("CoreML5", 6),
    },
    "new": {
        "op 'block' has 'scale' as an attribute": lambda d: d.to_attribute("block", "scale"),
        r"\[4, 3\] blocks": lambda d: d.give("block", "scale", ones(4, 3), "fp16"),
        r"\[4\] blocks": lambda d: d.give("block", "scale", ones(4), "fp16"),
        "an offset shaped like": lambda d: d.give("block", "offset", ones(4, 1), "int4"),
        "int4 or float, not int8": lambda d: d.give("block", "offset", ones(4, 2), "int8"),
        r"op 'block' .* give fp32\[4, 8\]": lambda d: d.give("block", "scale", ones(4, 2), "fp32"),
        r"op 'block' declares fp16\[32\]": lambda d: d.declare("block", "fp16", 32),
        "op 'block' needs a constant": lambda d: d.wire("block", "scale", "x"),
        r"'lut' in \[3, 1\]": lambda d: d.give("palette", "lut", ones(3, 1, 4, 1), "fp16"),
        "needs 4 table entries": lambda d: d.give("palette", "lut", ones(1, 1, 8, 1), "fp16"),
        "no 'vector_axis'": lambda d: d.give("palette", "lut", ones(1, 1, 4, 2), "fp16"),
        r"give fp16\[4, 16\]": lambda d: (
            d.give("palette", "lut", ones(1, 1, 4, 2), "fp16"),
            d.give("palette", "vector_axis", -1, "int32"),
        ),
        "has vector_axis 2": lambda d: d.give("palette", "vector_axis", 2, "int32"),
        "takes uint1 for 'mask'": lambda d: d.give("sparse", "mask", MASK, "uint8"),
        "op 'sparse' has 8 values": lambda d: d.give("sparse", "mask", 1 - MASK, "uint1"),
        "op 'slut_0' declares": lambda d: d.declare("slut", "fp16", 9, index=1),
        "op 'sblock_0' has 'scale' in": lambda d: d.give("sblock", "scale", ones(3, 1), "fp16"),
        "'state', which is a reserved word": lambda d: d.add_const("state"),
    },
    "state": {
        "description lacks the state 'cache'": lambda d: d.description.state.pop(),
        r"state 'cache' .* shape \[8, 4\]": lambda d: put(
            d.description.state[0].type.stateType.arrayType, shape=[8, 4]
        ),
        "takes a state for 'input'": lambda d: d.wire("read_state", "input", "x"),
        "cannot write fp16": lambda d: d.give("write_state", "data", ones(2), "fp16"),
    },
    "flexible": {
        "not among its enumerated shapes": lambda d: d.enumerate(0, 2, 3),
        "more than one input with enumerated shapes needs iOS 18": lambda d: (
            d.enumerate(0, 1, 2),
            d.enumerate(1, 1, 2),
        ),
        "size 1 lies outside its range of 2 to 4": lambda d: d.limit((2, 4), (8, 8)),
        "described with 1 ranges": lambda d: d.limit((1, 4)),
    },
    "classifier": {
        r"image needs the shape \[1, 1,": lambda d: put(
            d.description.input[0].type.imageType, colorSpace=IMAGE.GRAYSCALE
        ),
        "no colour space": lambda d: put(d.description.input[0].type.imageType, colorSpace=0),
        r"shape \[4, 5\]": lambda d: put(d.description.input[0].type.imageType, width=5),
        "predicts 'other'": lambda d: put(d.description, predictedProbabilitiesName="other"),
        "predicted feature is not": lambda d: put(d.description, predictedFeatureName=""),
        "described as int64Type": lambda d: d.description.output[0].type.int64Type.SetInParent(),
        "keys of 'classLabel_probs'": lambda d: d.description.output[
            1
        ].type.dictionaryType.int64KeyType.SetInParent(),
    },
    "functions": {
        "default function 'third'": lambda d: put(d.description, defaultFunctionName="third"),
        "default function 'main'": lambda d: put(d.description, defaultFunctionName=""),
        "lacks the function 'second'": lambda d: d.description.functions.pop(),
        "function 'third', which the program": lambda d: d.description.functions.add(name="third"),
        "features of its own": lambda d: d.description.input.add(name="x"),
        "function 'second', the description lacks the state": lambda d: d.description.functions[
            1
        ].state.pop(),
    },
    "pipeline": {
        "version 7 holds a model of version 8": lambda d: put(d.spec, specificationVersion=7),
        "model 0 of a pipeline takes 'x', which nothing": lambda d: d.description.input.pop(),
        "takes 'x' with another type": lambda d: put(d.array(), dataType=ARRAY.INT32),
        "a pipeline returns 'z'": lambda d: put(d.description.output[0], name="z"),
        "a name of its own": lambda d: put(d.spec.pipeline, names=["one"]),
        "of stage 'model1', the description lacks": lambda d: stage(d, 1).description.input.pop(),
    },
}


@pytest.mark.parametrize("name", NAMES)
def test_what_coremltools_writes_is_valid(good, name):
    validate(good[name])
    assert upgrade(good[name], 15) is good[name]
    validate(upgrade(good[name], 26))


@pytest.mark.parametrize(("name", "fault"), [(n, f) for n in FAULTS for f in FAULTS[n]])
def test_a_fault_in_the_program_is_named(good, name, fault):
    draft = Draft(good[name])
    FAULTS[name][fault](draft)
    with pytest.raises(InputError, match=fault):
        validate_program(draft.package())


def test_a_custom_layer_is_let_through(good):
    draft = Draft(good["plain"])
    draft.op("y").type = "custom_layer"
    draft.op("y").attributes["class_name"].CopyFrom(draft.op("y").attributes["name"])
    validate(upgrade(draft.package(), 18))


def test_no_weight_is_read(good, monkeypatch):
    monkeypatch.delattr(BlobFile, "raw")
    for package in good.values():
        validate(package)


def first_blob(package, op_type):
    op = next(op for op in package.functions[0].ops if op.type == op_type)
    return next(literal.blob[1] for literal in op.literals() if literal.blob)


# Offsets are from the start of the record of a blob of 32 int4 values.
@pytest.mark.parametrize(
    ("fault", "place", "layout", "change"),
    [
        ("has no blob at offset", 0, "<I", lambda sentinel: 0),
        ("16 bytes of dtype code 11", 4, "<I", lambda code: 11),
        ("its blob has 15 bytes", 8, "<Q", lambda size: size - 1),
        ("is cut off", 8, "<Q", lambda size: 2**40),
        ("is not aligned", 16, "<Q", lambda start: start - 8),
        ("overlaps", 16, "<Q", lambda start: start - 64),
        ("4 padding bits, where there should be 0", 24, "<Q", lambda padding: 4),
        (r"counts \d+ blobs but has", None, "<I", lambda count: count + 1),
    ],
)
def test_a_fault_in_the_weight_file_is_named(good, tmp_path, fault, place, layout, change):
    source = good["new"]
    shutil.copytree(source.blobs.root / "weights", tmp_path / "weights")
    file = tmp_path / "weights" / "weight.bin"
    data = bytearray(file.read_bytes())
    offset = 0 if place is None else first_blob(source, "constexpr_blockwise_shift_scale") + place
    struct.pack_into(layout, data, offset, change(*struct.unpack_from(layout, data, offset)))
    file.write_bytes(data)
    package = Package(tmp_path, source.spec, BlobStore(tmp_path))
    validate_program(package)
    with pytest.raises(InputError, match=fault):
        validate(package)


@pytest.mark.parametrize(
    ("fault", "fields"),
    [
        ("op 'w' .* not in @model_path/weights", {"fileName": "@model_path/weight.bin"}),
        ("op 'w' .* is missing", {"fileName": "@model_path/weights/other.bin"}),
        ("op 'w' .* where no blob starts", {"offset": 128}),
    ],
)
def test_a_wrong_reference_to_a_blob_is_named(good, fault, fields):
    draft = Draft(good["plain"])
    put(draft.op("w").attributes["val"].blobFileValue, **fields)
    with pytest.raises(InputError, match=fault):
        validate(draft.package())


def test_the_manifest_must_list_the_weights(good, tmp_path):
    path = shutil.copytree(good["plain"].path, tmp_path / "m.mlpackage")
    manifest = json.loads((path / "Manifest.json").read_text())
    root = manifest["rootModelIdentifier"]
    manifest["itemInfoEntries"] = {root: manifest["itemInfoEntries"][root]}
    (path / "Manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="does not list the folder of weights"):
        validate(read_package(path))


@pytest.mark.slow
@settings(max_examples=300)
@given(data=st.data())
def test_a_damaged_op_raises_nothing_but_an_input_error(good, data):
    draft = Draft(good[data.draw(st.sampled_from(NAMES[:6]))])
    op = draft.body.operations[data.draw(st.integers(0, len(draft.body.operations) - 1))]
    parameter = data.draw(st.sampled_from(sorted({*op.inputs, *op.attributes})))
    dtype = DTYPES[data.draw(st.sampled_from(sorted(DTYPES)))]
    shape = tuple(data.draw(st.lists(st.integers(0, 4), max_size=3)))
    value = inline_message(np.ones(shape).astype(dtype.numpy), dtype)
    match data.draw(st.sampled_from(["retype", "redeclare", "drop", "replace"])):
        case "retype":
            op.type = data.draw(st.sampled_from(op_types()))
        case "redeclare" if op.outputs:
            op.outputs[0].type.CopyFrom(value.type)
        case "drop":
            del (op.inputs if parameter in op.inputs else op.attributes)[parameter]
        case _ if parameter in op.inputs:
            op.inputs[parameter].arguments[0].value.CopyFrom(value)
        case _:
            op.attributes[parameter].CopyFrom(value)
    with contextlib.suppress(InputError):
        upgrade(draft.package(), 18)
    try:
        validate_program(draft.package())
    except InputError:
        return
    # What is valid stays valid.
    validate_program(upgrade(draft.package(), 18))
