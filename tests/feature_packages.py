"""Packages built by coremltools, one for each thing that a description can say."""

import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import coremltools as ct
import numpy as np
from builders import build, normal
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import get_new_symbol, types

WEIGHT = normal(4, 8, dtype=np.float32)
SECOND_WEIGHT = normal(3, 4, seed=1, dtype=np.float32)
LABELS = ["cat", 'a "dog"', "émeu", "fox"]
SPEC = "Data/com.apple.CoreML/model.mlmodel"
WEIGHTS = "Data/com.apple.CoreML/weights/weight.bin"

_folder = TemporaryDirectory()


@cache
def package(kind, *options):
    """The path of a package, built once. Tests that damage one use `copy_of`."""
    name = "-".join([kind, *map(str, options)])
    path = Path(_folder.name) / f"{name}.mlpackage"
    KINDS[kind](path, *options)
    return path


def copy_of(kind, folder, *options):
    return Path(shutil.copytree(package(kind, *options), folder / f"{kind}.mlpackage"))


def read_spec(path):
    return ct.proto.Model_pb2.Model.FromString((path / SPEC).read_bytes())


def write_spec(path, spec):
    (path / SPEC).write_bytes(spec.SerializeToString())


def _linear(x):
    return mb.linear(x=x, weight=WEIGHT, name="y")


def plain(path):
    build(path, _linear, [((1, 8), "fp32")])
    spec = read_spec(path)
    about = spec.description.metadata
    about.author, about.license, about.versionString = "Ada", "MIT", "1.2"
    about.shortDescription = "One layer"
    about.userDefined["größe"] = 'a "quoted" value'
    spec.description.input[0].shortDescription = "Eight numbers"
    write_spec(path, spec)


def typed(path):
    def body(ids, half):
        return mb.add(x=ids, y=1, name="next"), mb.identity(x=half, name="same")

    build(path, body, [((2,), "int32"), ((1,), "fp16")])


def stateful(path):
    def body(x, index, total):
        updated = mb.coreml_update_state(
            state=total, value=mb.add(x=mb.read_state(input=total), y=x)
        )
        return mb.identity(x=updated, name="sum"), mb.reshape(x=x, shape=index, name="shaped")

    state = mb.StateTensorSpec((4,), dtype=types.fp16)
    build(path, body, [((4,), "fp16"), ((2,), "int32"), state])


def ranged(path):
    shape = (ct.RangeDim(1, 5, default=2), 8)
    _convert_flexible(path, [ct.TensorType("x", shape, dtype=np.float32)])


def enumerated(path):
    shapes = ct.EnumeratedShapes([(1, 8), (2, 8), (4, 8)], default=(2, 8))
    _convert_flexible(path, [ct.TensorType("x", shapes, dtype=np.float32)])


def _convert_flexible(path, inputs):
    program = mb.program([mb.TensorSpec((get_new_symbol(), 8))], opset_version=ct.target.iOS18)
    _convert(path, program(_linear), inputs=inputs)


def _convert(path, program, **options):
    ct.convert(
        program,
        minimum_deployment_target=ct.target.iOS18,
        compute_precision=ct.precision.FLOAT32,
        skip_model_load=True,
        **options,
    ).save(str(path))


def optional(path):
    def body(x, gain, count):
        return mb.mul(x=x, y=gain, name="y"), mb.add(x=count, y=1, name="more")

    build(path, body, [((2,), "fp32"), ((2,), "fp32"), ((1,), "int32")])
    spec = read_spec(path)
    _, gain, count = (feature.type for feature in spec.description.input)
    gain.isOptional = count.isOptional = True
    gain.multiArrayType.floatDefaultValue = 2.5
    count.multiArrayType.intDefaultValue = 7
    write_spec(path, spec)


def image(path, color_space):
    """Takes an image 3 wide and 2 high, and returns it doubled, as an image and as an array."""

    def body(picture):
        doubled = mb.mul(x=picture, y=2.0, name="doubled")
        return doubled, mb.identity(x=picture, name="array")

    build(path, body, [((1, 1 if "GRAY" in color_space else 3, 2, 3), "fp32")])
    spec = read_spec(path)
    for feature in (spec.description.input[0], spec.description.output[0]):
        kind = feature.type.imageType
        kind.width, kind.height, kind.colorSpace = 3, 2, kind.ColorSpace.Value(color_space)
    write_spec(path, spec)


def flexible_image(path, flexibility):
    if flexibility == "range":
        shape = (1, 3, ct.RangeDim(2, 4, default=2), ct.RangeDim(3, 9, default=3))
    else:
        shape = ct.EnumeratedShapes([(1, 3, 2, 3), (1, 3, 4, 9)])
    specs = [mb.TensorSpec((1, 3, get_new_symbol(), get_new_symbol()))]
    program = mb.program(specs, opset_version=ct.target.iOS18)(lambda x: mb.relu(x=x, name="y"))
    _convert(path, program, inputs=[ct.ImageType("x", shape)])


def classifier(path, label_type):
    labels = LABELS if label_type == "string" else [7, -3, 2**40, 0]
    config = ct.ClassifierConfig(labels, predicted_feature_name="label")
    specs = [mb.TensorSpec((1, 8))]
    program = mb.program(specs, opset_version=ct.target.iOS18)(lambda x: mb.softmax(x=_linear(x)))
    _convert(path, program, classifier_config=config)


def two_functions(path):
    """`project` and `negated`, the default, which share their weight."""

    def negated(x):
        return mb.mul(x=mb.linear(x=x, weight=WEIGHT), y=-1.0, name="z")

    other = build(path.with_name("negated.mlpackage"), negated, [((2, 8), "fp32")])
    functions = ct.utils.MultiFunctionDescriptor()
    functions.add_function(str(package("plain")), "main", "project")
    functions.add_function(str(other), "main", "negated")
    functions.default_function_name = "negated"
    ct.utils.save_multifunction(functions, str(path))


def pipeline(path):
    """Two programs. The second reads the first's `y`, and an input of its own."""

    def second(y, shift):
        return mb.add(x=mb.linear(x=y, weight=SECOND_WEIGHT), y=shift, name="z")

    last = build(path.with_name("last.mlpackage"), second, [((1, 4), "fp32"), ((3,), "fp32")])
    stages = [ct.models.MLModel(str(p), skip_model_load=True) for p in (package("plain"), last)]
    ct.utils.make_pipeline(*stages).save(str(path))


def mixed_pipeline(path):
    """The same, with a stage that is not a program between the two."""
    shutil.copytree(package("pipeline"), path)
    spec = read_spec(path)
    scaler = ct.proto.Model_pb2.Model(specificationVersion=1)
    scaler.scaler.scaleValue.append(2.0)
    scaler.description.input.extend(spec.pipeline.models[0].description.output)
    scaler.description.output.extend(spec.pipeline.models[0].description.output)
    spec.pipeline.models.insert(1, scaler)
    spec.pipeline.names[:] = ["first", "scale", "last"]
    write_spec(path, spec)


KINDS = {
    maker.__name__: maker
    for maker in (
        plain,
        typed,
        stateful,
        ranged,
        enumerated,
        optional,
        image,
        flexible_image,
        classifier,
        two_functions,
        pipeline,
        mixed_pipeline,
    )
}

PROGRAMS = [
    ("plain",),
    ("typed",),
    ("stateful",),
    ("ranged",),
    ("enumerated",),
    ("optional",),
    ("image", "BGR"),
    ("image", "GRAYSCALE_FLOAT16"),
    ("flexible_image", "range"),
    ("flexible_image", "enumerated"),
    ("classifier", "string"),
    ("classifier", "int64"),
    ("two_functions",),
]
"""Arguments for `package`: every kind but the pipelines."""
