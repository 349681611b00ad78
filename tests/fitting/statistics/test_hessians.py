import numpy as np
import pytest
import torch
from builders import build, mb, normal
from language_models import LENGTH, load_source, random_text, windows_of

import quantlab
from quantlab.fitting.statistics.hessians import input_statistics
from quantlab.support.errors import InputError
from quantlab.tasks.data.samples import Padding, Sample
from quantlab.tasks.runner import OneCall
from quantlab.weights.sites import survey


def samples_of(*inputs, padding=None):
    return [Sample(str(i), str(i), lambda x=x: x, padding) for i, x in enumerate(inputs)]


def statistics_of(model, samples):
    found = input_statistics(OneCall(model), samples, survey(model.package).sites)
    return {site.name: statistics for sites, statistics in found for site in sites}


@pytest.mark.parametrize("real", [LENGTH, 9])
def test_hessians_equal_those_from_hooks_on_the_source(real, llama, llama_package):
    windows, source, expected = windows_of(random_text(0, 3)), load_source(llama), {}
    for name, module in source.named_modules():
        if isinstance(module, torch.nn.Linear):
            name = "model.embed_tokens" if name == "lm_head" else name
            key = f"{name.replace('.', '_')}_weight"
            module.register_forward_pre_hook(
                lambda _, x, key=key: expected.update({key: x[0].flatten(0, 1)})
            )
    with torch.no_grad():
        source(windows[:, :real])

    padding = Padding(real, LENGTH) if real < LENGTH else None
    samples = samples_of(*({"input_ids": w[None].numpy()} for w in windows), padding=padding)
    found = statistics_of(quantlab.load(llama_package, device="cpu"), samples)
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        assert found[name].count == 3 * real
        assert (found[name].hessian[0] - x.T @ x).norm() < 2e-3 * (x.T @ x).norm(), name
    shared = [found[f"model_layers_0_self_attn_{p}_proj_weight"] for p in "qkv"]
    assert shared[0] is shared[1] is shared[2]


def looped(x, w, carries_weight=False):
    def step(i, value, _):
        operands = {"x": x, "y": value} if carries_weight else {"x": value, "y": w}
        return mb.add(x=i, y=1), value, mb.matmul(**operands)

    start = 0, w if carries_weight else x, np.zeros((5, 48), np.float32)
    return mb.while_loop(_cond=lambda i, *_: mb.less(x=i, y=1), _body=step, loop_vars=start)[2]


# name: (op, input shape, weight shape)
PRODUCTS = {
    "wide linear": (lambda x, w: mb.linear(x=x, weight=w), (2, 5, 900), (4, 900)),
    "right": (lambda x, w: mb.matmul(x=x, y=w), (2, 5, 64), (64, 48)),
    "vector": (lambda x, w: mb.matmul(x=x, y=w), (64,), (64, 48)),
    "both transposed": (
        lambda x, w: mb.matmul(x=x, y=w, transpose_x=True, transpose_y=True),
        (64, 5),
        (48, 64),
    ),
    "left": (lambda x, w: mb.matmul(x=w, y=x), (3, 64, 5), (48, 64)),
    "left transposed": (
        lambda x, w: mb.matmul(x=w, y=x, transpose_x=True, transpose_y=True),
        (5, 64),
        (64, 48),
    ),
    "through transpose": (
        lambda x, w: mb.matmul(x=x, y=mb.transpose(x=w, perm=[1, 0])),
        (5, 64),
        (48, 64),
    ),
    "batched": (lambda x, w: mb.matmul(x=x, y=w), (2, 3, 5, 32), (3, 32, 24)),
    "broadcast": (lambda x, w: mb.matmul(x=x, y=w), (5, 32), (3, 32, 24)),
    "conv1d": (
        lambda x, w: mb.conv(x=x, weight=w, pad_type="custom", pad=[2, 1], strides=[2]),
        (2, 32, 11),
        (16, 32, 5),
    ),
    "grouped": (
        lambda x, w: mb.conv(x=x, weight=w, groups=4, pad_type="same", dilations=[2, 1]),
        (1, 64, 6, 5),
        (16, 16, 3, 3),
    ),
    "depthwise": (lambda x, w: mb.conv(x=x, weight=w, groups=96), (1, 96, 7, 7), (96, 1, 5, 5)),
    "conv3d": (
        lambda x, w: mb.conv(x=x, weight=w, strides=[1, 2, 1]),
        (1, 8, 4, 5, 4),
        (24, 8, 2, 3, 2),
    ),
    "transposed": (
        lambda x, w: mb.conv_transpose(x=x, weight=w, strides=[2, 1], output_shape=[1, 16, 9, 6]),
        (1, 16, 4, 4),
        (16, 16, 3, 3),
    ),
    "grouped transposed": (
        lambda x, w: mb.conv_transpose(x=x, weight=w, groups=2, strides=[2]),
        (1, 64, 4),
        (64, 8, 5),
    ),
    "depthwise transposed": (
        lambda x, w: mb.conv_transpose(x=x, weight=w, groups=96),
        (1, 96, 4),
        (96, 1, 25),
    ),
    "as a loop variable": (lambda x, w: looped(x, w, carries_weight=True), (5, 64), (64, 48)),
    "in a loop": (looped, (5, 64), (64, 48)),
}


@pytest.mark.parametrize("os", [17, 18])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_hessian_gives_the_squared_output_of_any_weight(name, os, tmp_path):
    """The op is linear in its weight D, so its output's energy must be the sum of d H d^T."""
    op, x_shape, shape = PRODUCTS[name]
    weight = normal(*shape, dtype=np.float32)
    path = build(
        tmp_path / "m.mlpackage",
        lambda x: op(x, mb.const(val=weight, name="w")),
        [(x_shape, "fp32")],
        os,
    )
    model = quantlab.load(path, device="cpu")
    samples = samples_of(*({"x": normal(*x_shape, seed=i, scale=1) + 0.5} for i in range(2)))
    (site,) = survey(model.package).sites
    statistics = statistics_of(model, samples)["w"]

    matrix = torch.tensor(site.matrix())
    rows, columns = statistics.problems(*matrix.shape)
    D = matrix[rows[:, :, None], columns[:, None, :]]
    energy = sum(y.square().sum() for s in samples for y in OneCall(model).run(s).values())
    assert ((D @ statistics.hessian) * D).sum().item() == pytest.approx(energy.item(), rel=1e-4)


def test_lookups_and_branches_never_taken_have_no_statistics(tmp_path):
    def body(ids):
        x = mb.gather(x=mb.const(val=normal(50, 64), name="table"), indices=ids)
        skipped = mb.const(val=normal(64, 64), name="skipped")
        negative = mb.less(x=mb.reduce_min(x=ids), y=0)
        return mb.cond(
            pred=negative,
            _true_fn=lambda: mb.matmul(x=x, y=skipped),
            _false_fn=lambda: mb.identity(x=x),
        )

    model = quantlab.load(build(tmp_path / "m.mlpackage", body, [((3,), "int32")]))
    assert statistics_of(model, samples_of({"ids": [1, 2, 3]})) == {"table": None, "skipped": None}


def test_inputs_that_are_not_finite_are_named(tmp_path):
    def body(x):
        return mb.matmul(x=mb.log(x=x), y=mb.const(val=normal(64, 48), name="w"))

    model = quantlab.load(build(tmp_path / "m.mlpackage", body, [((1, 64), "fp16")]))
    with pytest.raises(InputError, match="the inputs of 'w' hold NaN"):
        statistics_of(model, samples_of({"x": -np.ones((1, 64))}))
