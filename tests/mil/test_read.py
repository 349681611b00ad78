import contextlib
import json
import shutil
import struct

import coremltools as ct
import numpy as np
import pytest
from builders import reload_with_coremltools
from feature_packages import (
    PROGRAMS,
    SPEC,
    WEIGHT,
    WEIGHTS,
    copy_of,
    package,
    read_spec,
    write_spec,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from quantlab.mil.package import stage_specs
from quantlab.mil.program import MAX_DEPTH
from quantlab.mil.proto import model_pb
from quantlab.mil.read import read_package
from quantlab.mil.write import write_package
from quantlab.support.errors import InputError

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


@pytest.fixture
def path(tmp_path):
    return copy_of("plain", tmp_path)


@contextlib.contextmanager
def editing(path):
    spec = read_spec(path)
    yield spec
    write_spec(path, spec)


def block_of(spec):
    return spec.mlProgram.functions["main"].block_specializations["CoreML8"]


def weight_of(spec):
    values = (op.attributes["val"] for op in block_of(spec).operations if op.type == "const")
    return next(value for value in values if value.HasField("blobFileValue"))


def weights_in(model):
    return [c.array() for c in model.literals() if c.type.shape == WEIGHT.shape]


def refused(path, problem):
    with pytest.raises(InputError, match=problem):
        read_package(path)


def test_a_package_or_its_model_file_is_read(path):
    for source in (path, str(path), path / SPEC):
        np.testing.assert_array_equal(weights_in(read_package(source)), [WEIGHT])


@pytest.mark.parametrize("name", ["absent.mlpackage", "~absent.mlpackage", "a\0b"])
def test_a_path_that_is_not_there(name):
    refused(name, "does not exist")


def test_paths_that_are_not_models(tmp_path):
    refused(tmp_path, "has no Manifest.json")
    refused(tmp_path / ("x" * 5000), "cannot read|does not exist")
    (tmp_path / "notes.txt").write_text("not a model")
    refused(tmp_path / "notes.txt", "is not a Core ML model")


def test_a_legacy_model(tmp_path):
    array = ct.models.datatypes.Array(2)
    network = ct.models.neural_network.NeuralNetworkBuilder([("x", array)], [("y", array)])
    network.add_activation("relu", "RELU", "x", "y")
    (tmp_path / "old.mlmodel").write_bytes(network.spec.SerializeToString())
    refused(tmp_path / "old.mlmodel", r"legacy model \(neuralNetwork\).*mlprogram")


def test_a_real_legacy_package(shared):
    path = shared / "models" / "packages" / "legacy_neural_network.mlpackage"
    refused(path, r"legacy model \(neuralNetworkClassifier\)")


@pytest.mark.parametrize(
    ("file", "problem"),
    [(WEIGHTS, "weight.bin is missing"), (SPEC, "mlmodel is missing"), ("Manifest.json", "has no")],
)
def test_a_missing_file(path, file, problem):
    (path / file).unlink()
    refused(path, problem)


@pytest.mark.parametrize("file", [WEIGHTS, SPEC, "Manifest.json"])
def test_a_git_lfs_pointer(path, file):
    (path / file).write_bytes(LFS_POINTER)
    refused(path, "Git LFS pointer.*git lfs pull")


@pytest.mark.slow
def test_weights_cut_off_anywhere(path):
    whole = (path / WEIGHTS).read_bytes()
    for length in range(len(whole)):
        (path / WEIGHTS).write_bytes(whole[:length])
        refused(path, "weight.bin is cut off")


@pytest.mark.slow
def test_a_model_file_cut_off_anywhere(path):
    whole = (path / SPEC).read_bytes()
    for length in range(len(whole)):
        (path / SPEC).write_bytes(whole[:length])
        refused(path, "is not a Core ML model")


@pytest.mark.parametrize(
    "manifest",
    [
        b"",
        b"\xff\xfe\x00",
        b"[]",
        b"[" * 100_000,
        b'{"rootModelIdentifier": "a"}',
        b'{"rootModelIdentifier": "a", "itemInfoEntries": {}}',
        b'{"rootModelIdentifier": "a", "itemInfoEntries": ["a"]}',
        b'{"rootModelIdentifier": [], "itemInfoEntries": {}}',
        b'{"rootModelIdentifier": "a", "itemInfoEntries": {"a": {"path": 1}}}',
    ],
    ids=range(9),
)
def test_a_damaged_manifest(path, manifest):
    (path / "Manifest.json").write_bytes(manifest)
    refused(path, "Manifest.json is damaged")


def test_a_manifest_that_leads_out(path, tmp_path):
    shutil.copyfile(path / SPEC, tmp_path / "other.mlmodel")
    items = {"a": {"path": "../../other.mlmodel"}}
    manifest = {"rootModelIdentifier": "a", "itemInfoEntries": items}
    (path / "Manifest.json").write_text(json.dumps(manifest))
    refused(path, "leads outside")


@pytest.mark.parametrize("name", ["@model_path/../../../other.bin", "@model_path/{}", "{}"])
def test_a_blob_path_that_leads_out(path, tmp_path, name):
    other = shutil.copyfile(path / WEIGHTS, tmp_path / "other.bin")
    with editing(path) as spec:
        weight_of(spec).blobFileValue.fileName = name.format(other)
    refused(path, "outside")


@pytest.mark.parametrize("link", [WEIGHTS, "Data/com.apple.CoreML/weights", SPEC, "Data"])
def test_a_link_that_leads_out(path, tmp_path, link):
    (path / link).symlink_to((path / link).rename(tmp_path / "elsewhere"))
    refused(path, "leads outside")


def test_a_link_to_the_whole_package_is_followed(path, tmp_path):
    (tmp_path / "link.mlpackage").symlink_to(path)
    np.testing.assert_array_equal(weights_in(read_package(tmp_path / "link.mlpackage")), [WEIGHT])


@pytest.mark.parametrize(
    ("offset", "problem"), [(2**64 - 1, "lies outside it"), (0, "no blob at offset 0")]
)
def test_a_wrong_blob_offset(path, offset, problem):
    with editing(path) as spec:
        weight_of(spec).blobFileValue.offset = offset
    refused(path, problem)


@pytest.mark.parametrize("field", [8, 16], ids=["size", "start"])
def test_a_record_that_points_outside_its_file(path, field):
    data = bytearray((path / WEIGHTS).read_bytes())
    struct.pack_into("<Q", data, 64 + field, 2**63)
    (path / WEIGHTS).write_bytes(data)
    refused(path, "lies outside it")


@pytest.mark.parametrize(
    ("size", "problem"), [(5, "does not hold 40 fp32 values"), (2**40, "past the limit")]
)
def test_a_declared_size_that_is_wrong(path, size, problem):
    with editing(path) as spec:
        weight_of(spec).type.tensorType.dimensions[0].constant.size = size
    refused(path, problem)


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 200])
def test_blocks_nested_past_the_limit(path, depth):
    # Written as bytes, since protobuf will not write what it would not read.
    def field(number, payload):
        return b"".join(map(varint, (number << 3 | 2, len(payload)))) + payload

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    block = b""
    for _ in range(depth):
        block = field(3, field(4, block))
    function = field(2, b"CoreML8") + field(3, field(1, b"CoreML8") + field(2, block))
    (path / SPEC).write_bytes(field(502, field(2, field(1, b"main") + field(2, function))))
    refused(path, "nest.* past .*limit")


def test_pipelines_nested_past_the_limit(path):
    inner = outer = model_pb.Model()
    for _ in range(MAX_DEPTH + 1):
        inner = inner.pipeline.models.add()
    inner.CopyFrom(read_spec(path))
    write_spec(path, outer)
    refused(path, "nests pipelines past the limit")


def test_inline_weights_need_no_weight_file(path, tmp_path):
    with editing(path) as spec:
        weight_of(spec).immediateValue.tensor.floats.values.extend(WEIGHT.ravel())
    shutil.rmtree((path / WEIGHTS).parent)
    written = write_package(read_package(path), tmp_path / "out.mlpackage")
    np.testing.assert_array_equal(weights_in(written), [WEIGHT])
    reload_with_coremltools(written.path)


def test_inline_weights_of_the_wrong_length(path):
    with editing(path) as spec:
        weight_of(spec).immediateValue.tensor.floats.values.append(1.0)
    with pytest.raises(InputError, match=r"does not hold the fp32\[4, 8\]"):
        weights_in(read_package(path))


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    return copy_of("plain", tmp_path_factory.mktemp("damaged"))


@pytest.mark.slow
@settings(max_examples=300)
@given(data=st.data(), file=st.sampled_from([SPEC, WEIGHTS]), byte=st.integers(0, 255))
def test_any_damaged_byte_raises_nothing_but_input_errors(damaged, data, file, byte):
    whole = (package("plain") / file).read_bytes()
    index = data.draw(st.integers(0, len(whole) - 1))
    (damaged / file).write_bytes(whole[:index] + bytes([byte]) + whole[index + 1 :])
    with contextlib.suppress(InputError):
        for constant in read_package(damaged).literals():
            assert constant.array().size == constant.size
    (damaged / file).write_bytes(whole)


def without_blob_places(path):
    spec = read_spec(path)
    for _, model in stage_specs(spec):
        for function in model.mlProgram.functions.values():
            for op in function.block_specializations[function.opset].operations:
                for value in op.attributes.values():
                    value.ClearField("blobFileValue")
    return spec


@pytest.mark.parametrize("kind", [*PROGRAMS, ("pipeline",), ("mixed_pipeline",)], ids="-".join)
def test_a_rewrite_keeps_everything(kind, tmp_path):
    source = read_package(package(*kind))
    written = write_package(source, tmp_path / "out.mlpackage")
    assert without_blob_places(written.path) == without_blob_places(source.path)
    for before, after in zip(source.literals(), written.literals(), strict=True):
        np.testing.assert_array_equal(before.array(), after.array(), strict=True)
    reloaded = ct.models.MLModel(str(written.path), skip_model_load=True)
    assert reloaded.get_spec().description == read_spec(source.path).description
    if len(source.stages) == 1:
        assert set(reload_with_coremltools(written.path).functions) == set(
            source.stages[0].functions
        )


def test_a_rewrite_keeps_a_shared_blob_shared(tmp_path):
    written = write_package(read_package(package("two_functions")), tmp_path / "out.mlpackage")
    blobs = [constant.blob for constant in written.literals() if constant.blob]
    assert len(blobs) == 2
    assert blobs[0] == blobs[1]
    assert (written.path / WEIGHTS).stat().st_size == 128 + WEIGHT.nbytes
