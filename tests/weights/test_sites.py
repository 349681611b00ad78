import coremltools as ct
import numpy as np
import pytest
from builders import build, linear_package, mb, normal, reload_with_coremltools

import quantlab
from quantlab.mil.read import read_package
from quantlab.weights.prepare import prepare
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.sites import survey
from quantlab.weights.sites.stored import weight_bytes
from quantlab.weights.write import write_plan


def sites_of(path):
    return {site.name: site for site in survey(read_package(path)).sites}


def quantized(path, scheme="int8"):
    prepared = prepare(read_package(path), [parse_scheme(scheme)], [], None)
    plan = prepared.uniform(parse_scheme(scheme))
    return write_plan(prepared.package, plan, path.with_name("quantized.mlpackage"))


def test_a_language_models_roles_come_from_its_graph(llama_package):
    found = survey(read_package(llama_package))
    roles = {site.name: site.roles for site in found.sites}
    assert roles.pop("model_embed_tokens_weight") == ("embedding", "head")
    assert len(roles) == 14
    for name, role in roles.items():
        assert role == (("attention",) if "self_attn" in name else ("mlp",)), name
    # The mask and the rotary tables, of rank 4, are not counted; gains, biases and scalars are.
    floats = {c.key: c for c in read_package(llama_package).literals() if c.type.dtype.is_float}
    assert found.weight_count == sum(c.size for c in floats.values() if len(c.type.shape) < 4)


@pytest.mark.parametrize("masked", [-np.inf, -65504, -1e4, -100])
@pytest.mark.parametrize("looked_up", [False, True])
def test_masks_and_rotary_tables_are_left_alone(masked, looked_up, tmp_path):
    angles = np.outer(np.arange(77), 0.9 ** np.arange(64))
    tables = {
        "mask": np.triu(np.full((77, 77), masked), 1),
        "cos": np.cos(angles),
        "sin": np.sin(angles),
    }

    def body(x, positions):
        mask, cos, sin = (mb.const(val=v.astype(np.float16), name=n) for n, v in tables.items())
        if looked_up:
            mask, cos, sin = (mb.gather(x=table, indices=positions) for table in (mask, cos, sin))
        q = mb.linear(x=x, weight=mb.const(val=normal(64, 64), name="query"), bias=normal(64))
        q = mb.add(x=mb.mul(x=q, y=cos), y=mb.mul(x=mb.reverse(x=q, axes=[1]), y=sin))
        return mb.softmax(x=mb.add(x=mb.matmul(x=q, y=x, transpose_y=True), y=mask))

    path = build(tmp_path / "m.mlpackage", body, [((77, 64), "fp16"), ((77,), "int32")])
    found = survey(quantized(path))
    assert {site.name: (*site.roles, site.scheme) for site in found.sites} == {
        "query": ("attention", "int8"),
        "mask": ("mask", "fp16"),
        "cos": ("table", "fp16"),
        "sin": ("table", "fp16"),
    }
    assert found.weight_count == 64 * 64 + 64


def test_a_constant_that_feeds_gather_and_linear_is_stored_once(tmp_path):
    def body(ids):
        table = mb.const(val=normal(100, 64), name="table")
        return mb.linear(x=mb.gather(x=table, indices=ids), weight=table, bias=normal(100))

    package = quantized(build(tmp_path / "m.mlpackage", body, [((3,), "int32")]))
    (site,) = survey(package).sites
    assert (site.roles, site.scheme) == (("embedding", "head"), "int8")
    assert weight_bytes(package) < 100 * 64 + 1024


def test_a_matrix_in_two_branches_is_one_site(tmp_path):
    weight = normal(64, 64)

    def body(x, flag):
        def branch(sign):
            return lambda: mb.matmul(x=mb.mul(x=x, y=np.float16(sign)), y=weight.copy())

        return mb.cond(
            pred=mb.cast(x=mb.squeeze(x=flag), dtype="bool"),
            _true_fn=branch(1),
            _false_fn=branch(-1),
            name="y",
        )

    package = quantized(build(tmp_path / "m.mlpackage", body, [((2, 64), "fp16"), ((1,), "int32")]))
    (site,) = survey(package).sites
    assert len(site.uses) == 2
    assert weight_bytes(package) < 64 * 64 + 512
    x = normal(2, 64, scale=1)
    y = quantlab.load(package.path).predict({"x": x, "flag": [0]})["y"]
    np.testing.assert_allclose(y, -x.astype(np.float32) @ weight, atol=0.03)


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_loop_variable_is_a_weight_only_if_it_stays_the_same(is_changed, tmp_path):
    def step(i, x, w):
        return mb.add(x=i, y=1), mb.matmul(x=x, y=w), mb.tanh(x=w) if is_changed else w

    def body(x):
        start = 0, x, mb.const(val=normal(64, 64), name="w")
        return mb.while_loop(_cond=lambda i, *_: mb.less(x=i, y=3), _body=step, loop_vars=start)[1]

    path = build(tmp_path / "m.mlpackage", body, [((2, 64), "fp16")])
    (site,) = survey(read_package(path)).sites
    expected = (("other",), (0, 1)) if is_changed else (("mlp",), (1, 0))
    assert (site.roles, site.layout.order) == expected


def test_a_matrix_in_two_functions_is_one_site(tmp_path):
    part, both = (
        str(linear_package(tmp_path / "part.mlpackage", normal(64, 64))),
        tmp_path / "both.mlpackage",
    )
    descriptor = ct.utils.MultiFunctionDescriptor()
    for name in ("first", "second"):
        descriptor.add_function(part, "main", name)
    descriptor.default_function_name = "second"
    ct.utils.save_multifunction(descriptor, str(both))

    package = quantized(both, "int4")
    (site,) = survey(package).sites
    assert [function.name for function, _ in site.definitions] == ["first", "second"]
    assert survey(package).weight_count == 64 * 64 + 64
    assert weight_bytes(package) < 64 * 64 / 2 + 1024
    assert set(reload_with_coremltools(package.path).functions) == {"first", "second"}


def lstm(x, w):
    state = np.zeros((1, 16), np.float32)
    return mb.lstm(
        x=x, initial_h=state, initial_c=state, weight_ih=w, weight_hh=np.zeros((64, 16), np.float32)
    )[0]


# name: (op, input shape, weight shape, the weight's axis of output channels)
CONSUMERS = {
    "transposed": (
        lambda x, w: mb.matmul(x=x, y=mb.transpose(x=w, perm=[1, 0])),
        (2, 64),
        (48, 64),
        0,
    ),
    "expanded": (
        lambda x, w: mb.matmul(x=x, y=mb.expand_dims(x=w, axes=[0])),
        (2, 64),
        (64, 48),
        1,
    ),
    "left": (lambda x, w: mb.matmul(x=w, y=x), (64, 2), (48, 64), 0),
    "right": (lambda x, w: mb.matmul(x=x, y=w), (2, 64), (64, 48), 1),
    "conv_transpose": (lambda x, w: mb.conv_transpose(x=x, weight=w), (1, 32, 4), (32, 16, 5), 1),
    "depthwise_transpose": (
        lambda x, w: mb.conv_transpose(x=x, weight=w, groups=96),
        (1, 96, 4),
        (96, 1, 25),
        0,
    ),
    "grouped": (lambda x, w: mb.conv(x=x, weight=w, groups=4), (1, 64, 5, 5), (16, 16, 3, 3), 0),
    "conv3d": (lambda x, w: mb.conv(x=x, weight=w), (1, 8, 4, 4, 4), (12, 8, 3, 3, 3), 0),
    "lstm": (lstm, (3, 1, 48), (64, 48), 0),
}


@pytest.mark.parametrize("os", [17, 18])
@pytest.mark.parametrize("name", CONSUMERS)
def test_scales_lie_along_the_output_channel(name, os, tmp_path):
    """Channels differ in size a thousandfold, so that any other axis would wipe the small ones."""
    op, x_shape, shape, axis = CONSUMERS[name]
    sizes = np.expand_dims(
        np.logspace(-3, 0, shape[axis]), [a for a in range(len(shape)) if a != axis]
    )
    weight = (normal(*shape, dtype=np.float32) * sizes).astype(np.float32)
    path = build(
        tmp_path / "m.mlpackage",
        lambda x: op(x, mb.const(val=weight, name="w")),
        [(x_shape, "fp32")],
        os,
    )
    site = sites_of(quantized(path).path)["w"]
    assert site.scheme == "int8"
    assert np.abs((site.values() - weight) / sizes).max() < 0.003


def test_each_group_of_a_transposed_convolution_has_its_own_scales(tmp_path):
    sizes = np.repeat([1e-3, 1.0], 32)[:, None, None]
    weight = (normal(64, 8, 5, dtype=np.float32) * sizes).astype(np.float32)

    def body(x):
        return mb.conv_transpose(x=x, weight=mb.const(val=weight, name="w"), groups=2)

    site = sites_of(quantized(build(tmp_path / "m.mlpackage", body, [((1, 64, 4), "fp32")])).path)[
        "w"
    ]
    assert site.scheme == "int8"
    assert np.abs((site.values() - weight) / sizes).max() < 0.003
