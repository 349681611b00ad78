import contextlib
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from mil_printer import Printer, nested

from quantlab.mil.blobs import BlobStore
from quantlab.mil.compiled import rebuild_model
from quantlab.mil.dtypes import DTYPES
from quantlab.mil.package import Package
from quantlab.mil.program import MAX_DEPTH
from quantlab.mil.proto import mil_pb, model_pb
from quantlab.mil.text import read_program
from quantlab.mil.values import Constant
from quantlab.support.errors import InputError

SAMPLE = """program(1.3)
[buildInfo = dict<string, string>({{"coremlc-version", "1"}, {"source", "a \\"test\\""}})]
{
    func main<ios18>(state<tensor<fp16, [2]>> cache, tensor<fp16, [?, 2]> x, tensor<bool, []> p)
    [CoreML_InputDefaultValues = dict<string, fp32>({{"x", 0.5}}), FlexibleShapeInformation =
    tuple<tuple<string, dict<string, tensor<int32, [?]>>>, tuple<string, dict<string,
    list<tensor<int32, [2]>, ?>>>>((("DefaultShapes", {{"x", [1, 2]}}),
    ("RangeDims", {{"x", [[1, -1], [2, 2]]}})))] {
        tensor<fp16, [2]> w = const()[name = string("w"), val = tensor<fp16, [2]>(BLOBFILE(
            path = string("@model_path/weights/weight.bin"), offset = uint64(64)))];
        tensor<int4, [2, 2]> q = const()[val = tensor<int4, [2, 2]>([[1, -2], [7, -8]])];
        list<tensor<fp16, [2]>, ?> items = make_list(dynamic_length = bool(true));
        tensor<fp16, [?, 2]> y = cond(pred = p)
            {
                tensor<fp16, [?, 2]> a = mul(x = x, y = fp16(-0x1.8p-3));
            } -> (a)
            {
                tensor<fp16, [?, 2]> b = concat(axis = int32(0), values = (x, x));
            } -> (b);
        tensor<fp16, [2]> u, bool v = while_loop(loop_vars = (w, p))
            (tensor<fp16, [2]> u_0, bool v_0) {
            } -> (v_0)
            (tensor<fp16, [2]> u_1, bool v_1) {
            } -> (u_1, v_1);
        write_state(data = u, input = cache);
    } -> (y, u);
}"""


def program_of(statements, outputs="x"):
    return f"program(1.3) {{ func main<ios18>(fp32 x) {{\n{statements}\n}} -> ({outputs}); }}"


def ops_of(program):
    return program.functions["main"].block_specializations["CoreML8"].operations


def value_of(literal):
    return ops_of(read_program(program_of(f"fp32 c = const()[val = {literal}];")))[0].attributes[
        "val"
    ]


def test_blocks_state_lists_and_flexible_dimensions():
    spec = model_pb.Model(mlProgram=read_program(SAMPLE))
    function = Package(Path(), spec, BlobStore(Path())).functions[0]
    assert function.os == 18
    assert [str(t) for t in function.inputs.values()] == ["state<fp16[2]>", "fp16[?, 2]", "bool[]"]
    weight, _, items, cond, loop, write = function.block.ops
    assert weight.attributes["val"].blob == ("@model_path/weights/weight.bin", 64)
    assert str(items.outputs["items"]) == "list<fp16[2]>"
    assert [block.outputs for block in cond.blocks] == [("a",), ("b",)]
    assert cond.blocks[0].ops[0].argument("y").array() == -0.1875
    assert cond.blocks[1].ops[0].inputs["values"] == ("x", "x")
    assert [list(block.inputs) for block in loop.blocks] == [["u_0", "v_0"], ["u_1", "v_1"]]
    assert (write.type, write.outputs) == ("write_state", {})


@pytest.mark.parametrize(
    "text",
    [
        SAMPLE.replace("\n", "\r\n"),
        ("\ufeff" + SAMPLE.replace("\n", "\r\n")).encode(),
        SAMPLE.encode("utf-16"),
        re.sub(r"\s+", " ", SAMPLE),
        re.sub(r"([][,<])", r" \1\t", SAMPLE).replace('" ,\t', '",') + "\n\n",
    ],
    ids=["crlf", "byte-order mark", "utf-16", "one line", "spread out"],
)
def test_encoding_and_spacing_do_not_matter(text):
    assert read_program(text) == read_program(SAMPLE)


@pytest.mark.parametrize(
    ("literal", "field", "stored"),
    [
        ("tensor<int4, [3]>([1, -2, 7])", "bytes", b"\xe1\x07"),
        ("tensor<uint1, [3, 3]>([[1, 0, 0], [0, 0, 0], [0, 1, 1]])", "bytes", b"\x81\x01"),
        ("tensor<uint3, [3]>([7, 0, 5])", "bytes", b"\x47\x01"),
        ("tensor<uint32, [1]>([4294967295])", "bytes", b"\xff" * 4),
        ("tensor<fp16, [3]>([0x1p-24, -inf, -0x0p+0])", "bytes", b"\x01\x00\x00\xfc\x00\x80"),
        ("fp16(nan)", "bytes", b"\x00\x7e"),
        ("tensor<fp32, []>(0x1.1p-20)", "floats", [17 / 16 / 2**20]),
        ("tensor<fp32, [3]>([-1.5e+2, 3, inf])", "floats", [-150, 3, np.inf]),
        ("tensor<int16, [2]>([-32768, 32767])", "ints", [-32768, 32767]),
        ("tensor<int32, [2, 0]>([[], []])", "ints", []),
        ("int64(-9223372036854775808)", "longInts", [-(2**63)]),
        ("tensor<bool, [2]>([true, false])", "bools", [True, False]),
        (r'string("a\"b\\c\n\x41\101\u00e9é")', "strings", ['a"b\\c\nAAéé']),
        ('tensor<string, [2]>(["], ;", ""])', "strings", ["], ;", ""]),
    ],
)
def test_literals_are_stored_as_in_a_package(literal, field, stored):
    tensor = value_of(literal).immediateValue.tensor
    assert tensor.WhichOneof("value") == field
    assert getattr(tensor, field).values == stored


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from([d for d in DTYPES.values() if d.name != "string"]))
    elements = None
    if dtype.bits < 8:
        low = -8 if dtype.name == "int4" else 0
        elements = st.integers(low, low + 2**dtype.bits - 1)
    shapes = array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
    return dtype, draw(arrays(dtype.numpy, shapes, elements=elements))


@pytest.mark.slow
@given(tensors())
def test_any_tensor_survives_as_text(tensor):
    dtype, values = tensor
    literal = f"tensor<{dtype.name}, {list(values.shape)}>({nested(values.tolist())})"
    np.testing.assert_array_equal(Constant(value_of(literal), None).array(), values, strict=True)


@given(st.text())
def test_any_string_survives_as_text(text):
    assert value_of(f"string({nested(text)})").immediateValue.tensor.strings.values == [text]


@pytest.mark.slow
def test_conformance_programs_survive_as_text(shared):
    """The messages that coremltools wrote are the oracle, down to each value's field."""
    seen = set()
    with tarfile.open(shared / "conformance.tar.xz", "r|xz") as archive:
        for member in archive:
            if member.name.endswith("model.mlmodel"):
                spec = model_pb.Model.FromString(archive.extractfile(member).read())
                if "TestFill.builder_to_backend_symbolic" in member.name:
                    continue  # These have a tensor of unknown rank, whose text form is unknown.
                printer = Printer("1.3" if spec.specificationVersion >= 9 else "1.0")
                text = printer.program(spec.mlProgram)
                assert read_program(text) == spec.mlProgram, member.name
                seen.update(re.findall(r" = (\w+)\(", text))
    assert {"while_loop", "cond", "make_list", "read_state", "constexpr_lut_to_dense"} <= seen


@pytest.mark.parametrize("name", ["depth_decoder", "embedder", "llm_step"])
def test_dumps_are_read_whole(shared, name):
    text = (shared / "dumps" / f"{name}.mil").read_text()
    package = Package(Path(), model_pb.Model(mlProgram=read_program(text)), BlobStore(Path()))
    assert sum(len(f.ops) for f in package.functions) == text.count("];\n")
    offsets = re.findall(r"offset = (?:uint64|tensor<uint64, \[\]>)\((\d+)\)", text)
    assert sorted(c.blob[1] for c in package.literals() if c.blob) == sorted(map(int, offsets))


def test_a_dump_without_its_types_is_explained(shared):
    with pytest.raises(InputError, match=r"line 1, column 31: the text has lost its <\.\.\.>"):
        read_program((shared / "dumps" / "tts_step.mil").read_bytes())


@pytest.mark.parametrize(
    ("statement", "culprit", "problem"),
    [
        ("fp32 y = relu(x = x) fp32", "fp32", "expected ';', but found 'fp32'"),
        ("fp32 y = relu(x = z);", "relu", "relu reads 'z', which nothing before it defines"),
        ("fp32 y = add(x = x, x = x);", "x = x)", "'x' is given twice"),
        ("fp23 y = relu(x = x);", "fp23", "unknown element type 'fp23'"),
        ("tensor<fp32, [1,,2]> y = f();", "tensor", "expected sizes"),
        ("tensor<fp32, [-1]> y = f();", "<", "expected a tensor type"),
        ("f(x = int4(8));", "int4", "'8' is not a value of type int4"),
        ("f(x = uint8(-1));", "uint8", "'-1' is not a value of type uint8"),
        ("f(x = int32(1.5));", "int32", "'1.5' is not a value of type int32"),
        ("f(x = fp16(0x1p+16));", "fp16", "is not a value of type fp16"),
        ("f(x = fp64(0x1p+9999));", "fp64", "is not a value of type fp64"),
        ("f(x = bool(1));", "bool", "is not a value of type bool"),
        ("f(x = string(7));", "string", "is not a string"),
        (r'f(x = string("\q"));', "string", "unknown escape"),
        (r'f(x = string("\ud800"));', "string", "not valid Unicode"),
        ("f(x = tensor<int32, [3]>([1, 2]));", "tensor", "has 2 items where its type declares 3"),
        ("f(x = tensor<int32, [2, ?]>([[1], [2, 3]]));", "tensor", "has 2 items"),
        ("f(x = int32([1]));", "int32", "has brackets where"),
        ("f(x = tensor<int32, [1]>(1));", "tensor", "calls for brackets"),
        ('f(x = fp16(BLOBFILE(path = string("a"))));', "(path", "a path and an offset"),
        ("f(x = tensor<int8, [65536, 65536]>([]));", "tensor", "past the limit"),
        ("tensor<fp32, [99999999999999999999]> y = f();", "tensor", "past the limit"),
        ("list<fp32, 99999999999> y = f();", "list", "past the limit"),
        (f"tensor<fp32, {[1] * 17}> y = f();", "tensor", "rank 17, past the limit"),
    ],
)
def test_errors_give_the_place(statement, culprit, problem):
    with pytest.raises(InputError, match=re.escape(problem)) as caught:
        read_program(program_of(statement).replace("\n", "\r\n"), "a.mil")
    assert str(caught.value).startswith(f"a.mil, line 2, column {statement.rindex(culprit) + 1}: ")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "line 1, column 1: this is not the text of an ML Program"),
        (b"program(1.3)\n {\xff", "line 2, column 3: this is not UTF-8 text"),
        (SAMPLE.replace("1.3", "2.0"), "version '2.0'"),
        (SAMPLE.replace("ios18", "ios99"), "line 4, column 10: the opset 'ios99' is unknown"),
        (SAMPLE.replace("(y, u)", "(y, a)"), "nothing in the block defines 'a'"),
        (SAMPLE + "}", "expected nothing after the program"),
        (SAMPLE[:-1] + "func main<ios18>() {} -> (); }", "'main' is defined twice"),
    ],
    ids=range(7),
)
def test_faults_in_the_whole_text(text, problem):
    with pytest.raises(InputError, match=re.escape(problem)):
        read_program(text)


def nested_blocks(depth, innermost=""):
    return program_of("cond() {" * depth + innermost + "} -> (x);" * depth)


def test_the_deepest_program_allowed_is_one_that_protobuf_reads_back():
    kind, data = "dict<int32, " * 8 + "tensor<int32, [1]>" + ">" * 8, "{{1, " * 8 + "[1]" + "}}" * 8
    program = read_program(nested_blocks(MAX_DEPTH, f"f(x = {kind}({data}));"))
    assert mil_pb.Program.FromString(program.SerializeToString()) == program


@pytest.mark.parametrize(
    "text",
    [
        nested_blocks(MAX_DEPTH + 1),
        nested_blocks(5000),
        program_of("list<" * 5000),
        program_of("f(x = int32(" + "[" * 5000),
    ],
    ids=["one block too many", "blocks", "types", "values"],
)
def test_deep_nesting_is_refused(text):
    with pytest.raises(InputError, match=r"nests .*past the limit"):
        read_program(text)


def test_text_cut_off_anywhere_is_refused():
    for length in range(len(SAMPLE)):
        with pytest.raises(InputError, match=r"line \d+, column \d+"):
            read_program(SAMPLE[:length])


def read_as_far_as_a_package(text):
    with contextlib.suppress(InputError):
        spec = rebuild_model(read_program(text), None, Path()).spec
        Package(Path(), model_pb.Model.FromString(spec.SerializeToString()), BlobStore(Path()))


PIECES = re.findall(r'"[^"]*"|[\w.+-]+|\s+|.', SAMPLE)
ODD_PIECES = ["", "9" * 5000, "-1", "0", "nan", "1e999", "\x00", "\ud800", "٣", '"', "\\", "[]"]


@pytest.mark.slow
@settings(max_examples=500)
@given(
    st.dictionaries(
        st.integers(0, len(PIECES) - 1),
        st.sampled_from(sorted(set(PIECES)) + ODD_PIECES),
        min_size=1,
        max_size=2,
    )
)
def test_swapped_tokens_raise_nothing_but_input_errors(changes):
    read_as_far_as_a_package("".join(changes.get(i, piece) for i, piece in enumerate(PIECES)))


@pytest.mark.slow
@settings(max_examples=200)
@given(st.integers(0, len(SAMPLE)), st.integers(0, 40), st.binary(max_size=3))
def test_damaged_bytes_raise_nothing_but_input_errors(start, length, inserted):
    text = SAMPLE.encode()
    read_as_far_as_a_package(text[:start] + inserted + text[start + length :])
