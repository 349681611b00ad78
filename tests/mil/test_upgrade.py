import json
import tarfile
import warnings

import numpy as np
import pytest
from builders import build, normal, reload_with_coremltools
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import get_new_symbol

import quantlab
from quantlab.mil.constexpr import constant_value
from quantlab.mil.opsets import definition
from quantlab.mil.package import Package
from quantlab.mil.read import read_package
from quantlab.mil.upgrade import upgrade
from quantlab.mil.validate import validate, validate_program
from quantlab.mil.write import write_package
from quantlab.support.errors import InputError, QuantlabWarning

pytestmark = pytest.mark.slow


def upgraded(source, os, out):
    """The package as written after an upgrade, and checked."""
    package = source if isinstance(source, Package) else read_package(source)
    written = write_package(upgrade(package, os), out)
    validate(written)
    assert written.os == max(os, package.os)
    return written


def predict(path, inputs):
    return quantlab.load(path).predict(inputs)


def assert_same(before, after, label=""):
    assert before.keys() == after.keys()
    for name in before:
        np.testing.assert_array_equal(after[name], before[name], strict=True, err_msg=label)


def checked_outputs(source, os, inputs, reload=True):
    """The upgraded package and its outputs, which are those of the source."""
    written = upgraded(source, os, source.with_name("upgraded.mlpackage"))
    if reload:
        reload_with_coremltools(written.path)
    outputs = predict(written.path, inputs)
    assert_same(predict(source, inputs), outputs)
    return written, [outputs[name] for name in written.functions[0].block.outputs]


def edited(path, change):
    package = read_package(path)
    change(package.spec)
    return Package(package.path, package.spec, package.blobs)


def operations(spec):
    function = spec.mlProgram.functions["main"]
    return function.block_specializations[function.opset].operations


def op_types(package):
    return [op.type for function in package.functions for op in function.ops]


@pytest.fixture(scope="module")
def cases(shared, tmp_path_factory):
    """Each conformance case's folder, with its package."""
    root = tmp_path_factory.mktemp("conformance")
    with tarfile.open(shared / "conformance.tar.xz") as archive:
        archive.extractall(root, filter="data")
    return {case: read_package(case / "model.mlpackage") for case in sorted(root.iterdir())}


# These three crop a normalized box that reaches 2, where MIL allows 0 to 1. No opset defines that.
UNDEFINED = "iOS15.image_resizing.TestCropResize."


def check_case(case, package, os, out):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", QuantlabWarning)
        written = upgraded(package, os, out)
    if case.name.startswith(UNDEFINED):
        return
    inputs = dict(np.load(case / "inputs.npz"))
    after = predict(written.path, inputs)
    if not any("a cast is added" in str(warning.message) for warning in caught):
        assert_same(predict(package.path, inputs), after, f"{case.name} at iOS {os}")
        return
    # The source contradicts itself, so the recorded outputs are the reference.
    for name, expected in np.load(case / "expected.npz").items():
        np.testing.assert_allclose(after[name], expected, atol=1e-2, rtol=1e-2)


@pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")
def test_every_conformance_case_is_valid_in_its_own_opset(cases, tmp_path):
    assert len(cases) == 1554
    for package in cases.values():
        upgraded(package, package.os, tmp_path / "out.mlpackage")


def test_every_older_conformance_case_computes_the_same_at_ios18(cases, tmp_path):
    older = {case: package for case, package in cases.items() if package.os < 18}
    assert len(older) > 1000
    for case, package in older.items():
        check_case(case, package, 18, tmp_path / "out.mlpackage")


def one_per_op(cases, below):
    """A case for each version of each op."""
    chosen = {}
    for case, package in cases.items():
        if package.os < below:
            for op_type in json.loads((case / "case.json").read_text())["op_types"]:
                if version := definition(op_type, package.os):
                    chosen.setdefault(version, case)
    return sorted(set(chosen.values()))


@pytest.mark.parametrize("os", [16, 17, 26])
def test_each_op_computes_the_same_in_the_other_opsets(cases, tmp_path, os):
    sample = one_per_op(cases, min(os, 18))
    assert len(sample) > 100
    for case in sample:
        check_case(case, cases[case], os, tmp_path / "out.mlpackage")


@pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")
def test_coremltools_reloads_each_upgraded_op(cases, tmp_path):
    reloaded = set()
    for case in one_per_op(cases, 18):
        written = upgraded(cases[case], 18, tmp_path / "out.mlpackage")
        try:
            program = reload_with_coremltools(written.path)
        except NotImplementedError:
            with pytest.raises(NotImplementedError, match="Variadic"):
                reload_with_coremltools(cases[case].path)
            continue
        reloaded |= {op.op_type for op in program.functions["main"].operations}
    assert len(reloaded) > 130


def test_real_packages_upgrade(shared, tmp_path):
    paths = [p for p in (shared / "models" / "packages").iterdir() if "legacy" not in p.name]
    assert len(paths) == 7
    for path in paths:
        source = read_package(path)
        for os in (source.os, 18):
            written = upgraded(source, os, tmp_path / "out.mlpackage")
            assert written.spec.description == source.spec.description
        if "silero" in path.name:
            declared = source.functions[0].inputs
            inputs = {name: normal(*value.shape) for name, value in declared.items()}
            assert_same(predict(path, inputs), predict(written.path, inputs), path.name)
            reload_with_coremltools(written.path)


def test_a_pipeline_gets_the_version_of_its_newest_stage(shared):
    source = read_package(shared / "models" / "packages" / "yolov8n_pipeline.mlpackage")
    for os, version in ((16, 7), (18, 9)):
        spec = upgrade(source, os).spec
        assert spec.specificationVersion == version
        assert [model.specificationVersion for model in spec.pipeline.models] == [version, 5]
    assert source.spec.specificationVersion == 5


@pytest.fixture(scope="module")
def relu(tmp_path_factory):
    path = tmp_path_factory.mktemp("relu") / "relu.mlpackage"
    return build(path, lambda x: mb.relu(x=mb.abs(x=x, name="state_"), name="y"), [X], os=16)


X = ((3, 4), "fp32")
DATA = normal(3, 4, dtype=np.float32)


def test_a_current_package_is_returned_as_it_is(relu):
    package = read_package(relu)
    assert upgrade(package, 15) is package
    assert upgrade(package, 16) is package


def test_the_source_is_left_alone(relu):
    package = read_package(relu)
    before = package.spec.SerializeToString(deterministic=True)
    result = upgrade(package, 26)
    assert package.spec.SerializeToString(deterministic=True) == before
    assert (result.path, result.blobs) == (package.path, package.blobs)
    assert result.spec.specificationVersion == 10
    assert list(result.spec.mlProgram.functions["main"].block_specializations) == ["CoreML9"]
    assert upgrade(result, 26) is result


@pytest.mark.parametrize(("version", "os"), [(5, 16), (8, 17)])
def test_a_misstated_version_is_put_right(relu, version, os):
    result = upgrade(edited(relu, lambda s: setattr(s, "specificationVersion", version)), 15)
    validate_program(result)
    assert result.os == os


def test_unknown_versions_are_refused(relu):
    with pytest.raises(InputError, match="unknown OS '19'"):
        upgrade(read_package(relu), 19)
    with pytest.raises(InputError, match="specification version 11"):
        upgrade(edited(relu, lambda spec: setattr(spec, "specificationVersion", 11)), 18)


def test_a_malformed_op_is_refused_before_it_is_rewritten(relu):
    package = edited(relu, lambda spec: setattr(operations(spec)[0], "type", "gather"))
    with pytest.raises(InputError, match="gather op 'state_' lacks the required parameter"):
        upgrade(package, 18)


def test_ops_without_names_get_them(relu):
    package = edited(relu, lambda spec: operations(spec)[0].attributes.clear())
    name = operations(upgrade(package, 16).spec)[0].attributes["name"]
    assert name.immediateValue.tensor.strings.values == ["state_"]


def test_a_variable_called_state_is_renamed_but_a_feature_is_not(relu, tmp_path):
    def rename_variable(spec):
        first, second = operations(spec)
        first.outputs[0].name = second.inputs["x"].arguments[0].name = "state"

    def rename_input(spec):
        spec.description.input[0].name = spec.mlProgram.functions["main"].inputs[0].name = "state"
        operations(spec)[0].inputs["x"].arguments[0].name = "state"

    written = upgraded(edited(relu, rename_variable), 18, tmp_path / "out.mlpackage")
    np.testing.assert_array_equal(predict(written.path, {"x": DATA})["y"], abs(DATA))
    validate_program(upgrade(edited(relu, rename_input), 17))
    with pytest.raises(InputError, match="'state' has a name that iOS 18 reserves"):
        upgrade(edited(relu, rename_input), 18)


def test_a_description_that_needs_a_later_os_raises_the_opset(tmp_path):
    def enumerate_shapes(spec):
        for feature in spec.description.input:
            for rows in (1, 2):
                feature.type.multiArrayType.enumeratedShapes.shapes.add(shape=[rows, 4])

    flexible = ((get_new_symbol(), 4), "fp32")
    path = build(tmp_path / "m.mlpackage", lambda x, y: mb.add(x=x, y=y), [flexible] * 2, os=16)
    with pytest.warns(QuantlabWarning, match="iOS 18, which more than one input with enumerated"):
        result = upgrade(edited(path, enumerate_shapes), 16)
    validate_program(result)
    assert result.os == 18


def with_defaults(x):
    weight = normal(2, 2, 1, 1, dtype=np.float32)
    values, _ = mb.topk(x=mb.conv_transpose(x=mb.conv(x=x, weight=weight), weight=weight))
    normed = mb.layer_norm(x=x, axes=[0, 1, 2, 3])
    pooled = mb.max_pool(x=normed, kernel_sizes=[2, 2], pad_type="valid")
    product = mb.linear(x=mb.reshape(x=x, shape=[4, 8]), weight=normal(12, 8, dtype=np.float32))
    return values, mb.pad(x=pooled, pad=[1, 1]), mb.rsqrt(x=mb.abs(x=product))


@pytest.mark.parametrize("os", [15, 18])
def test_omitted_defaults_are_written_as_coremltools_writes_them(tmp_path, os):
    def omit(spec):
        for operation in operations(spec):
            for parameter in definition(operation.type, os).defaults:
                del operation.inputs[parameter]

    def parameters(package):
        (function,) = package.functions
        return {
            (op.output, parameter): (value.dtype, value.tolist())
            for op in function.ops
            for parameter in op.inputs
            if (value := constant_value(function, op.argument(parameter))) is not None
        }

    path = build(tmp_path / "m.mlpackage", with_defaults, [((1, 2, 4, 4), "fp32")], os=os)
    bare = edited(path, omit)
    assert len(parameters(read_package(path))) - len(parameters(bare)) > 20
    written = upgraded(bare, os, tmp_path / "out.mlpackage")
    assert parameters(written) == parameters(read_package(path))


def test_topk_without_indices_names_no_dtype_for_them(tmp_path):
    path = build(tmp_path / "m.mlpackage", lambda x: mb.topk(x=x, return_indices=False), [X], os=16)
    written, _ = checked_outputs(path, 17, {"x": DATA})
    assert "output_indices_dtype" not in written.functions[0].ops[-1].inputs


def test_a_default_that_coremltools_mistypes_is_repaired(tmp_path):
    def body(x):
        return mb.pad(x=mb.layer_norm(x=x, axes=[1]), pad=[1, 1])

    path = build(tmp_path / "m.mlpackage", body, [((3, 4), "fp16")], os=16)
    with pytest.raises(ValueError, match="must have the same data type"):
        reload_with_coremltools(path)
    written = upgraded(path, 16, tmp_path / "out.mlpackage")
    reload_with_coremltools(written.path)
    assert op_types(written).count("const") == op_types(read_package(path)).count("const")
    (before,), (after,) = (predict(p, {"x": DATA}).values() for p in (path, written.path))
    np.testing.assert_allclose(after, before, atol=2e-3)


def test_an_input_that_coremltools_widens_gets_its_cast(tmp_path):
    path = build(tmp_path / "m.mlpackage", lambda x: mb.l2_norm(x=x), [((1, 3, 4), "fp16")], os=15)
    with pytest.warns(QuantlabWarning, match="'x' is declared as fp32 but read as fp16"):
        written = upgraded(path, 15, tmp_path / "out.mlpackage")
    reload_with_coremltools(written.path)
    (result,) = predict(written.path, {"x": DATA[None]}).values()
    np.testing.assert_allclose(result[0], DATA / np.linalg.norm(DATA), atol=2e-3)


def scattered(where):
    result = DATA.copy()
    result[where] = 7
    return result


def sevens(*shape):
    return np.full(shape, 7, np.float32)


ALONG = [[-1, 0], [-4, 2], [1, -2]]
PAIRS = [[-1, -4], [0, -2]]
INDEXING = {
    "gather": ([-1, 2, -4], lambda x, i: mb.gather(x=x, indices=i, axis=-1), DATA[:, [3, 2, 0]]),
    "gather_rows": ([-3, -1], lambda x, i: mb.gather(x=x, indices=i), DATA[[0, 2]]),
    "gather_along_axis": (
        ALONG,
        lambda x, i: mb.gather_along_axis(x=x, indices=i, axis=1),
        np.take_along_axis(DATA, np.array(ALONG), 1),
    ),
    "gather_nd": (PAIRS, lambda x, i: mb.gather_nd(x=x, indices=i), DATA[[2, 0], [0, 2]]),
    "gather_nd_batched": (
        [[-1], [-4], [1]],
        lambda x, i: mb.gather_nd(x=x, indices=i, batch_dims=1),
        DATA[[0, 1, 2], [3, 0, 1]],
    ),
    "scatter": (
        [-1, 0],
        lambda x, i: mb.scatter(data=x, indices=i, updates=sevens(2, 4), mode="update"),
        scattered([2, 0]),
    ),
    "scatter_along_axis": (
        ALONG,
        lambda x, i: mb.scatter_along_axis(
            data=x, indices=i, updates=sevens(3, 2), axis=1, mode="update"
        ),
        scattered((np.arange(3)[:, None], np.array(ALONG))),
    ),
    "scatter_nd": (
        PAIRS,
        lambda x, i: mb.scatter_nd(data=x, indices=i, updates=sevens(2), mode="update"),
        scattered(([2, 0], [0, 2])),
    ),
}


def assert_no_negative_indices(written, inputs, tmp_path):
    """Return the indices from the program itself, as the executor may forgive negative ones."""
    name = written.functions[0].ops[-1].argument("indices")

    def expose(spec):
        spec.mlProgram.functions["main"].block_specializations["CoreML7"].outputs[:] = [name]
        del spec.description.output[:]
        array = spec.description.output.add(name=name).type.multiArrayType
        array.dataType = array.INT32

    probe = write_package(edited(written.path, expose), tmp_path / "probe.mlpackage")
    assert predict(probe.path, inputs)[name].min() >= 0


@pytest.mark.parametrize("form", ["constant", "input", "constant into flexible"])
@pytest.mark.parametrize("name", INDEXING)
def test_negative_indices_still_count_from_the_end(tmp_path, name, form):
    listed, op, expected = INDEXING[name]
    indices, path = np.int32(listed), tmp_path / "m.mlpackage"
    if form == "input":
        inputs = {"x": DATA, "i": indices}
        build(path, op, [X, (indices.shape, "int32")], os=16)
    else:
        inputs = {"x": DATA}
        if form == "constant":
            build(path, lambda x: op(x, indices), [X], os=16)
        else:
            rows, columns = get_new_symbol(), get_new_symbol()
            shape = (3, columns) if "along_axis" in name else (rows, columns)
            build(path, lambda x: op(x, indices), [(shape, "fp32")], os=16)
            widened = edited(path, lambda s: allow_sizes(s, 8))
            path = write_package(widened, tmp_path / "flexible.mlpackage").path
    written, (result,) = checked_outputs(path, 17, inputs)
    np.testing.assert_array_equal(result, expected)
    assert_no_negative_indices(written, inputs, tmp_path)
    if form == "constant":
        assert "select" not in op_types(written)


def allow_sizes(spec, most):
    """Widen the ranges that coremltools gives to unknown sizes."""
    for feature in spec.description.input:
        for limits in feature.type.multiArrayType.shapeRange.sizeRanges:
            if limits.lowerBound != limits.upperBound:
                limits.upperBound = most


def test_indices_that_cannot_be_negative_get_no_guard(tmp_path):
    def body(x):
        picked = mb.gather(x=x, indices=mb.reduce_argmax(x=x, axis=0))
        return mb.gather(x=picked, indices=[0, 2])

    path = build(tmp_path / "m.mlpackage", body, [X], os=16)
    written, _ = checked_outputs(path, 18, {"x": DATA})
    assert "select" not in op_types(written)


def test_nested_blocks_are_upgraded(tmp_path):
    def body(x, i):
        def step(count, rows):
            return mb.add(x=count, y=1), mb.gather(x=rows, indices=i)

        def roll():
            _, rows = mb.while_loop(
                _cond=lambda count, rows: mb.less(x=count, y=2), _body=step, loop_vars=(0, x)
            )
            return mb.identity(x=rows)

        positive = mb.greater(x=mb.reduce_max(x=x), y=0.0)
        return mb.cond(pred=positive, _true_fn=roll, _false_fn=lambda: mb.abs(x=x))

    path = build(tmp_path / "m.mlpackage", body, [X, ((3,), "int32")], os=15)
    written, (result,) = checked_outputs(path, 18, {"x": DATA, "i": np.int32([-1, 0, -2])})
    np.testing.assert_array_equal(result, np.roll(DATA, 2, axis=0))
    assert "select" in op_types(written)


@pytest.mark.parametrize(("alpha", "beta"), [(0.05, 0.05), (0.1, -0.1)])
def test_a_clip_with_an_empty_range_is_spelt_out(tmp_path, alpha, beta):
    path = build(tmp_path / "m.mlpackage", lambda x: mb.clip(x=x, alpha=alpha, beta=beta), [X], 15)
    _, (result,) = checked_outputs(path, 17, {"x": DATA})
    np.testing.assert_array_equal(result, np.full_like(DATA, beta))


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize(
    ("threshold", "survivors"), [(0.0, [1, 2, 3]), (0.5, [1, 2]), (0.6, [1]), (0.99, [1])]
)
def test_non_maximum_suppression_keeps_its_outputs(tmp_path, threshold, survivors, per_class):
    def body(boxes, scores):
        return mb.non_maximum_suppression(
            boxes=boxes,
            scores=scores,
            iou_threshold=0.5,
            score_threshold=threshold,
            max_boxes=5,
            per_class_suppression=per_class,
        )

    boxes = np.float32([[[1, 1, 2, 2], [1.1, 1, 2, 2], [5, 5, 2, 2], [9, 9, 2, 2]]])
    scores = np.float32([[[0.8, 0.1], [0.9, 0.2], [0.1, 0.5], [0.3, 0.2]]])
    specs = [(boxes.shape, "fp32"), (scores.shape, "fp32")]
    path = build(tmp_path / "m.mlpackage", body, specs, os=15)
    _, outputs = checked_outputs(path, 18, {"boxes": boxes, "scores": scores})
    padding = 5 - len(survivors)
    for result, source in zip(outputs, (boxes, scores), strict=False):
        expected = np.pad(source[:, survivors], ((0, 0), (0, padding), (0, 0)))
        np.testing.assert_array_equal(result, expected)
    assert outputs[2].tolist() == [survivors + [-1] * padding]
    assert outputs[3].tolist() == [len(survivors)]


@pytest.mark.parametrize("flexible", [False, True])
@pytest.mark.parametrize("columns", [4, 5])
def test_crop_resize_crops_the_same_images(tmp_path, columns, flexible):
    def body(x, roi):
        return mb.crop_resize(
            x=x, roi=roi, target_height=2, target_width=2, sampling_mode="ALIGN_CORNERS"
        )

    images = normal(2, 1, 4, 4, dtype=np.float32)
    rows = np.float32([[1, 0, 0, 1, 1], [0, 2, 1, 3, 2], [1, 1, 2, 2, 3]])
    roi = rows[:, -columns:].reshape(3, 1, columns, 1, 1)
    specs = [
        ((get_new_symbol() if flexible else len(array), *array.shape[1:]), "fp32")
        for array in (images, roi)
    ]
    narrow = build(tmp_path / "m.mlpackage", body, specs, os=15)
    path = write_package(edited(narrow, lambda s: allow_sizes(s, 8)), tmp_path / "w.mlpackage").path
    # coremltools cannot build the newer op for an unknown number of boxes, and with five columns
    # it declares the older op's output with a batch axis that the op does not return.
    reload = columns == 4 and not flexible
    _, (result,) = checked_outputs(path, 17, {"x": images, "roi": roi}, reload)
    for crop, (image, top, left, _, _) in zip(result, rows.astype(int), strict=True):
        chosen = images if columns == 4 else images[[image]]
        np.testing.assert_allclose(crop, chosen[..., top : top + 2, left : left + 2], atol=1e-6)


def packed(values, bits):
    planes = (values.reshape(-1, 1) >> np.arange(bits)) & 1
    return np.packbits(planes.astype(np.uint8), bitorder="little")


def compressed(tmp_path, make):
    """The weight that `make` builds with iOS 16 ops, as coremltools decodes it at iOS 18."""
    path = build(tmp_path / "m.mlpackage", lambda x: mb.add(x=x, y=make()), [((1,), "fp32")], 16)
    written, _ = checked_outputs(path, 18, {"x": np.float32([0])})
    assert all(literal.blob for literal in written.literals() if literal.size >= 100)
    (op,) = reload_with_coremltools(written.path).find_ops(op_type="add")
    return op.y.op.materialized_val_inference()


@pytest.mark.parametrize("bits", [1, 2, 4, 6, 8])
def test_a_packed_palette_becomes_a_shaped_one(tmp_path, bits):
    indices = np.random.default_rng(bits).integers(0, 2**bits, (7, 5, 3))
    lut, shape = normal(2**bits, dtype=np.float32), np.uint32(indices.shape)
    weight = compressed(
        tmp_path,
        lambda: mb.constexpr_lut_to_dense(indices=packed(indices, bits), lut=lut, shape=shape),
    )
    np.testing.assert_array_equal(weight, lut[indices])


def test_a_packed_mask_becomes_a_shaped_one(tmp_path):
    dense = normal(13, 9, dtype=np.float32).clip(0)
    mask, shape = packed(dense != 0, 1), np.uint32(dense.shape)
    weight = compressed(
        tmp_path,
        lambda: mb.constexpr_sparse_to_dense(nonzero_data=dense[dense > 0], mask=mask, shape=shape),
    )
    np.testing.assert_array_equal(weight, dense)


def test_a_constant_cast_takes_inputs_at_ios18(tmp_path):
    half = normal(13, 9)
    weight = compressed(tmp_path, lambda: mb.constexpr_cast(source_val=half, output_dtype="fp32"))
    np.testing.assert_array_equal(weight, half.astype(np.float32))
