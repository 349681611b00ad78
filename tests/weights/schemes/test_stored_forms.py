"""What every scheme must do in every form and layout, with coremltools as the reader."""

from functools import cache

import coremltools as ct
import coremltools.optimize.coreml as cto
import numpy as np
import pytest
from builders import (
    build,
    decoded_by_coremltools,
    linear_package,
    mb,
    normal,
    reload_with_coremltools,
)

from quantlab.mil.read import read_package
from quantlab.mil.upgrade import upgrade
from quantlab.mil.write import write_package
from quantlab.support.errors import QuantlabWarning
from quantlab.weights.plan import bytes_besides, changes, note, site_bytes, warn_of_surprises
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.sites import survey
from quantlab.weights.sites.stored import weight_bytes
from quantlab.weights.write import rounded, write_plan

AFFINE = ["int8", "uint8", "uint8-sym"]
PALETTES = ["lut1", "lut2", "lut4", "lut6", "lut8"]
FORMS = [
    *((name, 16, "fp16") for name in (*AFFINE, *PALETTES)),
    *((name, 18, "fp16") for name in (*AFFINE, *PALETTES, "int4", "uint4-b16", "lut3")),
    *((name, 18, "fp16") for name in ("lut1-g1", "lut3-g4", "lut4-g16", "lut6-g8", "lut2-g24")),
    *((name, 18, "fp16") for name in ("uint4-b16-float", "uint8-float")),
    *((name, 18, "fp16") for name in ("lut4-scaled", "lut4-v2", "lut6-v2-scaled", "lut8-v2")),
    ("lut6-v2-scaled", 18, "fp32"),
    *((name, 16, "fp32") for name in ("fp16", "uint8", "lut6")),
    *((name, 18, "fp32") for name in ("fp16", "lut4-g16", "uint4-b16-float")),
]


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """The package of an OS and a dtype that has a weight in each layout."""

    @cache
    def package(os, dtype):
        numpy = np.float16 if dtype == "fp16" else np.float32

        def weight(name, *shape):
            return mb.const(val=normal(*shape, seed=sum(name.encode()), dtype=numpy), name=name)

        def body(x, image, ids):
            return (
                mb.linear(x=x, weight=weight("dense", 48, 64), bias=np.zeros(48, numpy)),
                mb.matmul(x=x, y=weight("right", 64, 120)),
                mb.matmul(x=x, y=weight("batched", 3, 64, 16)),
                mb.conv(x=image, weight=weight("grouped", 16, 32, 3, 3), groups=2),
                mb.conv(x=image, weight=weight("depthwise", 64, 1, 7, 7), groups=64),
                mb.conv_transpose(x=image, weight=weight("spread", 64, 32, 2, 1)),
                mb.conv_transpose(x=image, weight=weight("parted", 64, 8, 3, 3), groups=4),
                mb.gather(x=weight("odd", 51, 43), indices=ids),
            )

        path = tmp_path_factory.mktemp("layouts") / "float.mlpackage"
        inputs = [((4, 64), dtype), ((1, 64, 7, 7), dtype), ((3,), "int32")]
        return read_package(build(path, body, inputs, os))

    return package


def uniform(package, name):
    return dict.fromkeys(survey(package).sites, parse_scheme(name))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "os", "dtype"), FORMS)
def test_a_package_holds_what_was_encoded_in_the_bytes_planned(layouts, name, os, dtype, tmp_path):
    source = layouts(os, dtype)
    plan, scheme = uniform(source, name), parse_scheme(name)
    encoded = {site: rounded(site, fitted) for site, fitted in changes(plan).items()}
    written = write_plan(source, plan, tmp_path / "q.mlpackage", lambda site, _: encoded[site])
    theirs = decoded_by_coremltools(written.path)
    assert len(encoded) == 8
    for before, after in zip(encoded, survey(written).sites, strict=True):
        assert scheme.min_os(before.dtype) <= os
        expected = encoded[before].decode().astype(before.dtype.numpy)
        np.testing.assert_array_equal(before.layout.to_matrix(theirs[before.name]), expected)
        np.testing.assert_array_equal(after.matrix(), expected)
        part = slice(3, 14)
        np.testing.assert_array_equal(encoded[before].decode(part), encoded[before].decode()[part])
        assert after.scheme == before.name_under(scheme)
    assert not changes(uniform(written, name))
    planned = bytes_besides(source, list(plan)) + sum(site_bytes(site, scheme) for site in plan)
    shared_zero_points = 1024 if name in ("int8", "uint8-sym") else 0
    assert weight_bytes(written) <= planned < weight_bytes(written) + 64 + shared_zero_points


@pytest.mark.parametrize("name", ["lut1", "lut6", "lut8"])
def test_an_ios16_palette_survives_the_upgrade(layouts, name, tmp_path):
    source = layouts(16, "fp16")
    old = write_plan(source, uniform(source, name), tmp_path / "old.mlpackage")
    assert all(not s.ops[0].inputs and "shape" in s.ops[0].attributes for s in survey(old).sites)
    new = write_package(upgrade(old, 18), tmp_path / "new.mlpackage")
    np.testing.assert_equal(decoded_by_coremltools(new.path), decoded_by_coremltools(old.path))
    assert not changes(uniform(new, name))
    assert weight_bytes(new) == weight_bytes(old)


@pytest.mark.parametrize(
    ("name", "os"),
    [("lut4", 16), ("lut3-g16", 18), ("uint4-b32-float", 18), ("lut6-v2-scaled", 18)],
)
def test_coremltools_decompresses_to_the_same_values(name, os, tmp_path):
    source = read_package(linear_package(tmp_path / "float.mlpackage", normal(48, 64), os))
    written = write_plan(source, uniform(source, name), tmp_path / "q.mlpackage")
    model = ct.models.MLModel(str(written.path), skip_model_load=True)
    cto.decompress_weights(model).save(str(tmp_path / "dense.mlpackage"))
    (dense,) = survey(read_package(tmp_path / "dense.mlpackage")).sites
    assert dense.scheme == "fp16"
    np.testing.assert_array_equal(dense.values(), survey(written).sites[0].values())


def test_other_groups_and_offsets_are_not_taken_for_the_scheme(layouts, tmp_path):
    source = layouts(18, "fp16")
    for stored, asked in [("lut4-g8", "lut4"), ("lut4", "lut4-g8"), ("uint8-float", "uint8")]:
        written = write_plan(source, uniform(source, stored), tmp_path / f"{stored}.mlpackage")
        assert len(changes(uniform(written, asked))) == 8


def test_a_group_that_does_not_divide_is_noted_and_warned_of(layouts):
    plan = uniform(layouts(18, "fp16"), "lut4-g16")
    with pytest.warns(QuantlabWarning) as caught:
        warn_of_surprises(plan, "ane")
    (message,) = (str(warning.message) for warning in caught)
    assert "'right' has 120 outputs and gets lut4-g15" in message
    assert {site.name: text for site in plan if (text := note(site, plan))} == {
        "right": "lut4-g16 does not divide 120 outputs",
        "odd": "lut4-g16 does not divide 51 outputs",
    }


@pytest.mark.parametrize(
    ("name", "compute", "words"),
    [
        ("lut2-g4", "ane", "fewer than 8 rows are reported to leave the Neural Engine"),
        ("int4-b16", "ane", "per-block weights are reported to leave the Neural Engine"),
        ("lut8-g1", "gpu", "more bytes than they would in fp16"),
        ("lut2-g4", "gpu", None),
        ("int4-b16", "cpu", None),
        ("int4", "ane", None),
    ],
)
def test_a_plan_that_does_not_suit_its_target_warns(layouts, name, compute, words, recwarn):
    dense = survey(layouts(18, "fp16")).sites[0]
    recwarn.clear()
    warn_of_surprises({dense: parse_scheme(name)}, compute)
    assert [words in str(warning.message) for warning in recwarn] == ([True] if words else [])


@pytest.mark.slow
def test_the_command_raises_the_os_only_for_the_newer_palettes(layouts, cli, tmp_path):
    def quantize(name, *options):
        out = tmp_path / f"{name}.mlpackage"
        source = layouts(16, "fp16").path
        status, _, errors = cli("quantize", source, "--scheme", name, "--out", out, *options)
        return read_package(out).os if status == 0 else errors

    assert "lut3 needs iOS 18" in quantize("lut3", "--os", "ios17")
    assert [quantize(name) for name in ("lut4", "lut3", "lut4-g16")] == [16, 18, 18]


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_unsigned_codes_holds_the_same_values_and_is_still_int8(layouts, dtype, tmp_path, cli):
    def with_lowest_code(site, scheme):
        encoded = rounded(site, scheme)
        encoded.codes[0, 0] = -128
        return encoded

    source = layouts(16, dtype)
    signed, unsigned = (
        write_plan(source, uniform(source, "int8"), out, with_lowest_code, unsigned_codes=flag)
        for flag, out in enumerate([tmp_path / "s.mlpackage", tmp_path / "u.mlpackage"])
    )
    for package, zero_point in ((signed, np.int8(0)), (unsigned, np.uint8(128))):
        function = reload_with_coremltools(package.path).functions["main"]
        ops = function.find_ops(op_type="constexpr_affine_dequantize")
        assert len(ops) == 8
        assert all(op.quantized_data.val.dtype == zero_point.dtype for op in ops)
        assert all((op.zero_point.val == zero_point).all() for op in ops)
    np.testing.assert_equal(*(decoded_by_coremltools(p.path) for p in (signed, unsigned)))
    assert weight_bytes(unsigned) == weight_bytes(signed)
    assert not changes(uniform(unsigned, "int8"))
    assert "scheme: int8" in cli("inspect", unsigned.path, "--recipe")[1]


@pytest.mark.parametrize(("name", "os"), [("int8", 18), ("uint8-sym", 16), ("lut4", 16)])
def test_unsigned_codes_changes_no_other_form(layouts, name, os, tmp_path):
    source = layouts(os, "fp16")
    first, second = (
        write_plan(source, uniform(source, name), tmp_path / f"{on}.mlpackage", unsigned_codes=on)
        for on in (False, True)
    )
    assert first.digest == second.digest
