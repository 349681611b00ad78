"""`quantlab quantize`, with coremltools as the reader of what it writes."""

import shutil
import subprocess
import sys

import coremltools as ct
import coremltools.optimize.coreml as cto
import numpy as np
import pytest
from builders import build, decoded_by_coremltools, linear_package, mb, normal

import quantlab
from quantlab.mil.read import read_package
from quantlab.weights.plan import bytes_besides, site_bytes
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.sites import survey
from quantlab.weights.sites.stored import weight_bytes


@pytest.fixture
def quantize(cli, tmp_path):
    def call(source, scheme, *options):
        out = tmp_path / f"{scheme}.mlpackage"
        status, _, errors = cli("quantize", source, "--scheme", scheme, "--out", out, *options)
        assert status == 0, errors
        return out, errors

    return call


def every_consumer(path, os, dtype):
    def weight(name, *shape):
        return mb.const(val=normal(*shape, seed=sum(name.encode()), dtype=dtype), name=name)

    def body(x, image, ids):
        return (
            mb.linear(x=x, weight=weight("dense", 48, 64), bias=np.zeros(48, dtype)),
            mb.matmul(x=x, y=weight("right", 64, 48)),
            mb.matmul(x=x, y=weight("right_t", 48, 64), transpose_y=True),
            mb.matmul(x=weight("left", 48, 64), y=x, transpose_y=True),
            mb.matmul(x=weight("left_t", 64, 48), y=x, transpose_x=True, transpose_y=True),
            mb.matmul(x=x, y=weight("batched", 3, 64, 16)),
            mb.conv(x=image, weight=weight("kernel", 8, 64, 3, 3)),
            mb.conv(x=image, weight=weight("grouped", 8, 32, 3, 3), groups=2),
            mb.conv_transpose(x=image, weight=weight("spread", 64, 8, 3, 3)),
            mb.gather(x=weight("lookup", 50, 64), indices=ids),
        )

    kind = "fp16" if dtype == np.float16 else "fp32"
    return build(path, body, [((4, 64), kind), ((1, 64, 5, 5), kind), ((3,), "int32")], os)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "os", "dtype"),
    [
        *((s, 18, np.float16) for s in ("int8", "uint8", "uint8-sym", "int4", "uint4")),
        *((s, 18, np.float16) for s in ("int8-b32", "uint8-b16", "int4-b32", "uint4-b32")),
        *((s, 17, np.float16) for s in ("int8", "uint8", "uint8-sym")),
        ("uint8", 16, np.float32),
        ("int4-b32", 18, np.float32),
    ],
)
def test_decoded_weights_equal_coremltools_bit_for_bit(scheme, os, dtype, quantize, tmp_path):
    source, parsed = every_consumer(tmp_path / "float.mlpackage", os, dtype), parse_scheme(scheme)
    config = cto.OpLinearQuantizerConfig(
        mode="linear_symmetric" if parsed.symmetric else "linear",
        dtype=parsed.dtype.name,
        granularity="per_block" if parsed.block else "per_channel",
        block_size=parsed.block or 32,
    )
    model = ct.models.MLModel(str(source), skip_model_load=True)
    theirs = str(tmp_path / "theirs.mlpackage")
    cto.linear_quantize_weights(model, cto.OptimizationConfig(config)).save(theirs)
    expected = {n.removesuffix("_quantized"): v for n, v in decoded_by_coremltools(theirs).items()}

    # coremltools has the matrices of a batch share their scales.
    out, _ = quantize(source, scheme, "--no-protect")
    package = read_package(out)
    actual = decoded_by_coremltools(out)
    sites = survey(package, protect=False).sites
    assert len(sites) == 10
    assert package.os == os
    for site in sites:
        assert site.scheme == scheme or site.layout.inputs == parsed.block
        form = "constexpr_blockwise_shift_scale" if os == 18 else "constexpr_affine_dequantize"
        assert site.ops[0].type == form
        assert actual[site.name].tobytes() == expected[site.name].tobytes(), site.name
        assert site.values().tobytes() == expected[site.name].tobytes(), site.name


def test_int8_on_ios18_has_a_scale_per_channel_and_no_offset(quantize, tmp_path):
    out, _ = quantize(linear_package(tmp_path / "float.mlpackage", normal(48, 64)), "int8")
    (site,) = survey(read_package(out)).sites
    types = {name: str(bound[0].type) for name, bound in site.ops[0].inputs.items()}
    assert types == {"data": "int8[48, 64]", "scale": "fp16[48, 1]"}


def test_layers_of_equal_size_share_their_zero_points_before_ios18(quantize, tmp_path):
    out, _ = quantize(every_consumer(tmp_path / "float.mlpackage", 17, np.float16), "uint8-sym")
    sites = [site for site in survey(read_package(out)).sites if site.layout.rows == 48]
    zero_points = [site.ops[0].attributes["zero_point"] for site in sites]
    assert len(sites) == 5
    assert len({constant.blob for constant in zero_points}) == 1
    assert (zero_points[0].array() == 127).all()


@pytest.mark.parametrize(
    ("scheme", "os"), [("int4-b32", 18), ("uint4", 18), ("uint8", 17), ("fp16", 17)]
)
def test_the_planned_size_is_the_files_or_just_above(scheme, os, quantize, tmp_path):
    source = read_package(every_consumer(tmp_path / "float.mlpackage", os, np.float32))
    sites = survey(source).sites
    planned = bytes_besides(source, sites) + sum(site_bytes(s, parse_scheme(scheme)) for s in sites)
    out, _ = quantize(source.path, scheme)
    size = (out / "Data/com.apple.CoreML/weights/weight.bin").stat().st_size
    assert weight_bytes(read_package(out)) == size
    assert size <= planned < size + 64


def test_fp16_halves_an_fp32_weight(quantize, tmp_path):
    weight = normal(48, 64, dtype=np.float32)
    out, _ = quantize(linear_package(tmp_path / "float.mlpackage", weight), "fp16")
    np.testing.assert_array_equal(decoded_by_coremltools(out)["w"], weight.astype(np.float16))
    assert survey(read_package(out)).sites[0].stored_bytes == weight.size * 2 + 64


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "inf"), (-np.inf, "inf")])
def test_a_weight_that_is_not_finite_is_named(value, word, cli, tmp_path):
    weight = normal(48, 64)
    weight[40, 3] = value
    source, out = linear_package(tmp_path / "float.mlpackage", weight), tmp_path / "q.mlpackage"
    status, _, errors = cli("quantize", source, "--scheme", "int8", "--out", out)
    assert (status, out.exists()) == (2, False)
    assert f"the site 'w' holds {word}" in errors


def test_a_block_that_does_not_divide_is_replaced_and_reported(quantize, tmp_path):
    out, errors = quantize(
        linear_package(tmp_path / "float.mlpackage", normal(8, 576)), "int4-b128"
    )
    assert "'w' has 576 inputs and gets int4-b96" in errors
    assert survey(read_package(out)).sites[0].scheme == "int4-b96"


@pytest.mark.parametrize("os", [17, 18])
def test_an_int8_package_is_really_requantized_with_a_warning(os, quantize, tmp_path):
    int8, _ = quantize(linear_package(tmp_path / "float.mlpackage", normal(48, 64), os), "int8")
    int4, errors = quantize(int8, "int4")
    assert "errors add up" in errors
    assert max(len(set(row)) for row in decoded_by_coremltools(int4)["w"]) <= 15
    assert weight_bytes(read_package(int4)) < 0.6 * weight_bytes(read_package(int8))


def test_the_os_is_kept_or_raised_as_little_as_the_scheme_needs(quantize, cli, tmp_path):
    source = linear_package(tmp_path / "float.mlpackage", normal(48, 64, dtype=np.float32), 15)
    out, errors = quantize(source, "int8")
    assert read_package(out).os == 16
    assert "raised from iOS 15 to iOS 16" in errors
    out, errors = quantize(source, "int4-b32", "--os", "iOS18")
    assert read_package(out).os == 18
    assert "warning" not in errors

    refused = tmp_path / "refused.mlpackage"
    status, _, errors = cli(
        "quantize", source, "--scheme", "int4-b32", "--os", "ios17", "--out", refused
    )
    assert status == 2
    assert "int4-b32 needs iOS 18, but the target is iOS 17" in errors
    status, _, errors = cli("quantize", out, "--scheme", "int8", "--os", "ios17", "--out", refused)
    assert status == 2
    assert "cannot be lowered" in errors


def test_a_model_with_nothing_to_quantize_says_so(cli, tmp_path):
    source = linear_package(tmp_path / "float.mlpackage", normal(8, 8))
    status, _, errors = cli(
        "quantize", source, "--scheme", "int8", "--out", tmp_path / "q.mlpackage"
    )
    assert status == 2
    assert "nothing in float.mlpackage is worth quantizing" in errors


def test_nothing_is_replaced_unasked_and_the_input_never(cli, tmp_path):
    source = linear_package(tmp_path / "float.mlpackage", normal(48, 64))
    digest, other = read_package(source).digest, tmp_path / "other.mlpackage"
    shutil.copytree(source, other)
    (tmp_path / "link.mlpackage").symlink_to(source)
    for out in (source, source / "inner.mlpackage", tmp_path / "link.mlpackage"):
        status, _, errors = cli("quantize", source, "--scheme", "int8", "--out", out, "--force")
        assert status == 2
        assert "overlaps the input" in errors
    assert cli("quantize", source, "--scheme", "int8", "--out", other)[0] == 2
    assert read_package(other).digest == digest
    assert cli("quantize", source, "--scheme", "int8", "--out", other, "--force")[0] == 0
    assert read_package(other).digest != digest == read_package(source).digest
    assert sorted(p.name for p in tmp_path.iterdir()) == [
        "float.mlpackage",
        "link.mlpackage",
        "other.mlpackage",
    ]


@pytest.mark.slow
def test_quantizing_imports_neither_torch_nor_coremltools(tmp_path):
    source = linear_package(tmp_path / "float.mlpackage", normal(48, 64))
    command = ["quantize", source, "--scheme", "int8", "--out", tmp_path / "q.mlpackage"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "quantlab", *command],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "coremltools", "transformers"}


REAL = [
    *("dtln_aec_128_part1_fp32", "silero_v6_fp16", "silero_v6_int8", "silero_v6_palette_4bit"),
    *("silero_v6_pruned_int8", "whisper_logmel_8s", "yolov8n_pipeline"),
]


def test_every_real_package_is_listed(shared):
    found = {path.stem for path in (shared / "models/packages").iterdir()}
    assert found == {*REAL, "legacy_neural_network"}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["uint8", "int4-b32"])
@pytest.mark.parametrize(
    "name", [*(f"packages/{n}.mlpackage" for n in REAL), "compiled/silero_v6_fp16.mlmodelc"]
)
def test_real_models_quantize_and_run(name, scheme, shared, quantize):
    source = read_package(shared / "models" / name)
    out, _ = quantize(source.path, scheme)
    description = read_package(out).spec.description
    del description.metadata.userDefined["quantlab.provenance"]
    assert description == source.spec.description
    for old, new in zip(survey(source).sites, survey(read_package(out)).sites, strict=True):
        assert new.stored_bytes <= old.stored_bytes
        if new.is_weight and not (old.is_compressed and new.scheme == old.scheme):
            assert new.scheme.startswith(scheme[:4])

    models = [
        quantlab.load(path, function=source.stages[0].name or None) for path in (source.path, out)
    ]
    generator = np.random.default_rng(0)
    inputs = {
        n: generator.uniform(0, 0.2, models[0].input_shapes(n).default) for n in models[0].inputs
    }
    expected, actual = (model.predict(inputs) for model in models)
    for output, value in expected.items():
        assert actual[output].shape == value.shape
        assert np.isfinite(actual[output]).all()
        if scheme == "uint8":
            assert np.linalg.norm(actual[output] - value) < 0.25 * np.linalg.norm(value), output


def test_one_scale_for_a_whole_weight_does_not_count_as_int8(quantize, tmp_path):
    def body(x):
        codes = np.random.default_rng(0).integers(-127, 128, (48, 64)).astype(np.int8)
        weight = mb.constexpr_blockwise_shift_scale(data=codes, scale=np.float16([[0.01]]))
        return mb.linear(x=x, weight=weight)

    source = build(tmp_path / "m.mlpackage", body, [((1, 64), "fp16")])
    assert "would make them larger" in quantize(source, "int8")[1]
    out, _ = quantize(source, "int8", "--no-protect", "--force")
    assert survey(read_package(out)).sites[0].ops[0].argument("scale").type.shape == (48, 1)


def test_a_tiled_weight_is_quantized_and_a_large_added_constant_is_reported(quantize, tmp_path):
    def body(x):
        weight = mb.tile(x=mb.const(val=normal(1, 64, 48), name="tiled"), reps=[2, 1, 1])
        return mb.add(x=mb.matmul(x=x, y=weight), y=mb.const(val=normal(50, 48), name="added"))

    out, errors = quantize(build(tmp_path / "m.mlpackage", body, [((2, 50, 64), "fp16")]), "int8")
    assert {s.name: s.scheme for s in survey(read_package(out)).sites} == {
        "tiled": "int8",
        "added": "fp16",
    }
    assert "constants such as 'added'" in errors
