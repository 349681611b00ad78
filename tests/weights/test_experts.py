"""Stacks of experts, their routers, and transformers that are made of convolutions."""

import numpy as np
import pytest
import torch
from builders import build, decoded_by_coremltools, mb, normal
from run_files import read_csv, write_recipe

import quantlab
from quantlab.fitting.statistics.matrices import as_matrix, as_weight
from quantlab.fitting.statistics.taps import find_taps
from quantlab.mil.read import read_package
from quantlab.weights.plan import Rule, warn_of_surprises
from quantlab.weights.prepare import divide, prepare
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.schemes.layout import Layout
from quantlab.weights.sites import survey
from quantlab.weights.write import write_plan

E, I, O, T = 4, 64, 32, 6  # noqa: E741


def picked_by_slice(w, ids):
    begin = mb.concat(values=[mb.slice_by_size(x=ids, begin=[0], size=[1]), [0], [0]], axis=0)
    masks = {"end_mask": [False, True, True], "squeeze_mask": [True, False, False]}
    return mb.slice_by_index(x=w, begin=begin, end=[0, 0, 0], **masks)


# name: (how the stack is used, its stored axes)
STACKS = {
    "right": (lambda x, ids, w: mb.matmul(x=x, y=w), "eio"),
    "right, transposed": (lambda x, ids, w: mb.matmul(x=x, y=w, transpose_y=True), "eoi"),
    "left": (lambda x, ids, w: mb.matmul(x=w, y=x, transpose_y=True), "eoi"),
    "permuted": (lambda x, ids, w: mb.matmul(x=x, y=mb.transpose(x=w, perm=[2, 1, 0])), "oie"),
    "gathered": (lambda x, ids, w: mb.matmul(x=x, y=mb.gather(x=w, indices=ids)), "eio"),
    "gathered on an inner axis": (
        lambda x, ids, w: mb.matmul(
            x=x, y=mb.transpose(x=mb.gather(x=w, indices=ids, axis=1), perm=[1, 2, 0])
        ),
        "oei",
    ),
    "gather_nd": (
        lambda x, ids, w: mb.matmul(
            x=x, y=mb.gather_nd(x=w, indices=mb.expand_dims(x=ids, axes=[1])), transpose_y=True
        ),
        "eoi",
    ),
    "sliced": (lambda x, ids, w: mb.matmul(x=x, y=picked_by_slice(w, ids)), "eio"),
    "merged": (
        lambda x, ids, w: mb.matmul(x=x, y=mb.reshape(x=w, shape=[E * O, I]), transpose_y=True),
        "eoi",
    ),
    "gathered and laid side by side": (
        lambda x, ids, w: mb.matmul(
            x=x,
            y=mb.reshape(
                x=mb.transpose(x=mb.gather(x=w, indices=ids), perm=[1, 0, 2]), shape=[I, E * O]
            ),
        ),
        "eio",
    ),
    "einsum": (
        lambda x, ids, w: mb.einsum(
            values=(mb.transpose(x=x, perm=[1, 0, 2]), w), equation="chw,whr->chr"
        ),
        "ieo",
    ),
}
SIZES = np.geomspace(1, 1e-3, E)[:, None, None] * np.geomspace(1e-2, 1, O)


def stored_as(values, axes):
    return np.einsum(f"eio->{axes}", values).astype(np.float32).copy()


def stacks_package(path, os):
    def body(x, ids):
        weights = (normal(E, I, O, seed=seed) * SIZES for seed in range(len(STACKS)))
        return [
            use(x, ids, mb.const(val=stored_as(weight, axes), name=f"w{n}"))
            for n, (weight, (use, axes)) in enumerate(zip(weights, STACKS.values(), strict=True))
        ]

    return build(path, body, [((E, T, I), "fp32"), ((E,), "int32")], os)


@pytest.fixture(scope="module")
def stacks(tmp_path_factory):
    return stacks_package(tmp_path_factory.mktemp("stacks") / "m.mlpackage", 18)


def written(source, name, out):
    scheme = parse_scheme(name)
    prepared = prepare(read_package(source), [scheme], [], None)
    warn_of_surprises(plan := prepared.uniform(scheme), None)
    return write_plan(prepared.package, plan, out)


@pytest.mark.parametrize(
    ("scheme", "error"), [("int8", 0.003), ("uint4-b32", 0.04), ("lut4-g1", 0.04)]
)
def test_each_output_of_each_expert_is_scaled_alone(scheme, error, stacks, tmp_path):
    """Sizes span five orders of magnitude, so any shared scale would wipe out the small ones."""
    package = written(stacks, scheme, tmp_path / "q.mlpackage")
    before, after = decoded_by_coremltools(stacks), decoded_by_coremltools(package.path)
    for n, (name, (_, axes)) in enumerate(STACKS.items()):
        gaps = (after[f"w{n}"] - before[f"w{n}"]) / stored_as(SIZES * np.ones((I, 1)), axes)
        assert np.abs(gaps).max() < error, name
    assert {site.scheme for site in survey(package).sites} == {scheme}


def test_before_ios18_shared_scales_are_reported(tmp_path):
    source = stacks_package(tmp_path / "m.mlpackage", 17)
    with pytest.warns(quantlab.QuantlabWarning, match=f"{len(STACKS)} stack.*target iOS 18"):
        assert written(source, "int8", tmp_path / "q.mlpackage").os == 17


def test_without_protection_a_stack_is_one_matrix(stacks):
    sites = {s.name: s for s in divide(read_package(stacks), [], protect=False).free}
    assert sites["w0"].layout == Layout((E, I, O), (2, 1, 0))
    assert (sites["w4"].layout, sites["w4"].roles) == (Layout((E, I, O), (0, 1, 2)), ("embedding",))


@pytest.mark.parametrize("group", [1, 2, 4, 8, 24, 48])
def test_rows_and_tables_of_a_stack_keep_their_order(group):
    layout = Layout((3, 5, 2, 4, 2), (3, 1, 2, 0, 4), stacked=3)
    weight = np.arange(layout.size).reshape(layout.shape)
    matrix = np.einsum("bicod->cbdoi", weight).reshape(-1, 5)
    np.testing.assert_array_equal(layout.to_matrix(weight), matrix)
    np.testing.assert_array_equal(layout.from_matrix(matrix), weight)
    np.testing.assert_array_equal(as_matrix(layout, torch.tensor(weight)), matrix)
    np.testing.assert_array_equal(as_weight(layout, torch.tensor(matrix)), weight)
    tables = layout.from_tables(np.arange(48 // group)[:, None])[..., 0, 0]
    for axis, size in enumerate(layout.shape):
        tables = tables.repeat(size // tables.shape[axis], axis)
    np.testing.assert_array_equal(layout.to_matrix(tables)[:, 0], np.arange(48) // group)
    assert layout.table_counts(12) is None


def test_a_stacks_inputs_and_outputs_meet_the_same_rows(stacks):
    x = torch.randn(3, E, T, I)
    for site in survey(read_package(stacks)).sites[:4]:
        (tap,), W = find_taps(site), torch.tensor(site.matrix()).view(E, O, I)
        if tap.activation == "x":
            arguments, result = {"x": x, "y": W.mT}, x @ W.mT
        else:
            arguments, result = {"x": W, "y": x.mT}, W @ x.mT
        expected = torch.einsum("epi,eoi->peo", tap.rows(arguments), W).flatten(1)
        torch.testing.assert_close(tap.output_rows(result).reshape(3 * T, -1), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")
@pytest.mark.parametrize(("scheme", "method"), [("int4", "gptq"), ("lut3-g16", "best")])
def test_calibration_fits_each_expert_to_its_own_inputs(scheme, method, tmp_path):
    def body(x):
        return mb.matmul(x=x, y=mb.const(val=normal(E, I, O, dtype=np.float32), name="w"), name="y")

    # Each expert's inputs lie near a subspace of its own.
    mixes, generator = normal(E, 8, I, dtype=np.float32), np.random.default_rng(1)
    inputs = generator.standard_normal((9, E, 64, 8), np.float32) @ mixes
    (tmp_path / "data").mkdir()
    for index, x in enumerate(inputs[1:]):
        np.savez(tmp_path / f"data/{index}.npz", x=x)
    source = build(tmp_path / "m.mlpackage", body, [((E, 64, I), "fp32")])
    exact, errors = inputs[0] @ normal(E, I, O, dtype=np.float32), {}
    for own, protect in (("rtn", True), (method, False), (method, True)):
        quantize = {"scheme": scheme, "method": own, "protect": protect}
        keys = {"model": source, "quantize": quantize, "calibration": {"data": tmp_path / "data"}}
        out = tmp_path / f"{own}{protect}"
        package = quantlab.run(write_recipe(tmp_path / "r.yaml", **keys), out).package
        gaps = quantlab.load(package).predict({"x": inputs[0]})["y"] - exact
        errors[own] = np.square(gaps).sum(axis=(1, 2))
        assert own != "gptq" or read_csv(out / "layers.csv")[0]["method"] == "gptq"
    assert (errors[method] < errors["rtn"] / 4).all()


def matrix(name, *shape):
    return mb.const(val=normal(*shape, seed=sum(name.encode())), name=name)


def product(x, name, outputs=64):
    return mb.linear(x=x, weight=matrix(name, outputs, x.shape[-1]))


def weighed(x, scores):
    shares, ids = mb.topk(x=mb.softmax(x=scores), k=2)
    experts = mb.gather(x=matrix("experts", 40, 64, 8), indices=ids)
    outputs = mb.matmul(x=mb.reshape(x=x, shape=[T, 1, 1, 64]), y=experts)
    return mb.matmul(x=mb.expand_dims(x=shares, axes=[1]), y=mb.squeeze(x=outputs, axes=[2]))


def one_hot(x, scores):
    hot = mb.one_hot(indices=mb.reduce_argmax(x=scores, axis=-1), one_hot_vector_size=40)
    return mb.mul(x=mb.cast(x=hot, dtype="fp16"), y=product(x, "experts", 40))


def compared(x, scores):
    best = mb.reduce_max(x=scores, axes=[-1], keep_dims=True)
    return mb.select(cond=mb.equal(x=scores, y=best), a=product(x, "experts", 40), b=np.float16(0))


def biased(x, scores):
    ids = mb.topk(x=mb.add(x=mb.sigmoid(x=scores), y=normal(40)), k=2)[1]
    return mb.gather_along_axis(x=product(x, "experts", 40), indices=ids, axis=1)


def embedded(x, scores):
    rows = mb.gather(x=matrix("tokens", 40, 64), indices=mb.reduce_argmax(x=scores, axis=-1))
    return product(mb.mul(x=mb.add(x=rows, y=x), y=mb.sigmoid(x=x)), "next")


def best_tokens(x, scores):
    return mb.gather(x=x, indices=mb.topk(x=mb.reduce_max(x=scores, axes=[-1]), k=2)[1])


def gated(x, scores):
    shifted = mb.sub(x=scores, y=mb.reduce_max(x=scores, axes=[-1], keep_dims=True))
    return mb.mul(x=mb.exp(x=shifted), y=product(x, "up", 40))


def top_classes(x, scores):
    return mb.topk(x=mb.softmax(x=scores), k=5)


ROUTED = [weighed, one_hot, compared, biased]


@pytest.mark.parametrize("use", [*ROUTED, embedded, best_tokens, gated, top_classes])
def test_a_router_is_known_by_what_its_choice_does(use, tmp_path):
    def body(x):
        hidden = mb.gelu(x=product(x, "first"))
        return use(hidden, product(hidden, "scores", 40))

    package = read_package(build(tmp_path / "m.mlpackage", body, [((T, 64), "fp16")]))
    new, old = (divide(package, [], protect) for protect in (True, False))
    routers = [site.name for site in new.survey.sites if site not in new.free]
    assert routers == (["scores"] if use in ROUTED else [])
    assert len(old.free) == len(new.survey.sites)
    for site, before in zip(new.survey.sites, old.free, strict=True):
        assert site.roles[0] != "attention"
        assert set(before.roles) <= set(site.roles)
        assert (site.roles[0] == "router") == (site.name in routers)


def test_a_rule_that_rounds_a_router_coarsely_is_reported(tmp_path):
    def body(x):
        return biased(x, product(x, "scores", 40))

    package = read_package(build(tmp_path / "m.mlpackage", body, [((T, 64), "fp16")]))
    plan = divide(package, [Rule(parse_scheme("int4"), role="mlp")]).fixed
    with pytest.warns(quantlab.QuantlabWarning, match="'scores' gets int4, though it is a router"):
        warn_of_surprises(plan, None)


def conv(x, name, outputs=64, taps=1):
    weight = matrix(name, outputs, x.shape[1], taps, taps)
    return mb.conv(x=x, weight=weight, pad_type="same")


def attend(x):
    def tokens(name):
        return mb.reshape(x=conv(x, name), shape=[1, 64, -1])

    scores = mb.softmax(x=mb.matmul(x=tokens("q"), y=tokens("k"), transpose_x=True))
    mixed = mb.matmul(x=tokens("v"), y=scores, transpose_y=True)
    return mb.add(x=x, y=conv(mb.reshape(x=mixed, shape=x.shape), "o"))


@pytest.mark.parametrize("height", [1, 3])
@pytest.mark.parametrize("has_attention", [False, True])
def test_only_a_transformers_pointwise_convolutions_are_projections(
    has_attention, height, tmp_path
):
    def body(x):
        x = conv(mb.relu(x=conv(x, "narrow")), "kernel", taps=3)
        x = attend(x) if has_attention else x
        return conv(mb.add(x=x, y=conv(mb.gelu(x=conv(x, "up")), "down")), "last")

    path = build(tmp_path / "m.mlpackage", body, [((1, 64, height, 4), "fp16")])
    roles = dict.fromkeys(["narrow", "kernel", "up", "down", "last"], ("conv",))
    if has_attention:
        roles |= dict.fromkeys("qkvo", ("attention", "conv")) | {"last": ("head", "conv")}
        roles |= dict.fromkeys(["up", "down", *["narrow"] * (height == 1)], ("mlp", "conv"))
    ruled = divide(read_package(path), [Rule(parse_scheme("int4"), role="conv")])
    assert {site.name: site.roles for site in ruled.fixed} == roles
