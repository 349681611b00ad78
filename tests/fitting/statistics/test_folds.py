"""A fold must leave the float model as it is, and be found only where it would."""

from functools import partial

import numpy as np
import pytest
import torch
from builders import build, normal
from coremltools.converters.mil import Builder as mb
from method_inputs import calibration_for

from quantlab.fitting.chain.network import SiteNetwork
from quantlab.fitting.chain.state import ChainState
from quantlab.fitting.statistics.vectors import find_vectors
from quantlab.runtime.saved_work import SavedWork
from quantlab.tasks.runner import whole
from quantlab.weights.schemes import parse_scheme


def rescaled_at_random(calibration):
    """The folds, after checking that random factors on all of them change no output."""
    scheme = parse_scheme("int8")
    formats = {site: calibration.format_of(site, scheme) for site in calibration.sites}
    vectors = find_vectors(calibration.runner.model.package.functions, calibration.sites)
    network = SiteNetwork(calibration, formats, vectors, None, ChainState(), SavedWork(None))
    folds, generator = network.folds(), torch.Generator().manual_seed(0)
    for fold in folds:
        # Powers of two are exact in fp16.
        factors = 2.0 ** torch.randint(-2, 3, fold.pinned.shape, generator=generator)
        network.rescale(fold, torch.where(fold.pinned, 1.0, factors))
    sample = calibration.data.samples[0]
    before, after = (calibration.runner.run(sample, w) for w in (None, network.float_weights()))
    for name in before:
        torch.testing.assert_close(whole(after[name]), whole(before[name]), rtol=1e-4, atol=1e-4)
    return folds, network


def described(folds):
    def names(sites):
        return " ".join(sorted(site.name.split("_")[-3] for site in sites))

    return [(names(fold.writers), names(fold.readers)) for fold in folds]


def test_a_transformer_has_four_folds_a_block_and_a_gain_for_each_norm(llama_package, texts):
    folds, network = rescaled_at_random(calibration_for(llama_package, texts / "test.txt"))
    assert described(folds) == 2 * [("", "k q v"), ("v", "o"), ("", "gate up"), ("up", "down")]
    assert len(network.gains) == 5


def first(x, rows=64):
    weight = mb.const(val=normal(rows, 64, dtype=np.float32), name="a_w_w")
    return mb.linear(x=x, weight=weight, bias=normal(rows, seed=2, dtype=np.float32))


def second(x):
    weight = mb.const(val=normal(48, 64, seed=1, dtype=np.float32), name="b_w_w")
    return mb.linear(x=x, weight=weight, bias=np.zeros(48, np.float32))


def fused(x):
    gate, value = mb.split(x=first(x, 128), num_splits=2, axis=-1)
    return second(mb.mul(x=mb.sigmoid(x=gate), y=value))


def shared_heads(x):
    values = mb.tile(x=mb.reshape(x=first(x, 64), shape=[4, 2, 1, 32]), reps=[1, 1, 2, 1])
    kept = mb.slice_by_index(x=mb.reshape(x=values, shape=[4, 128]), begin=[0, 0], end=[4, 64])
    return second(kept)


def attended(x):
    heads = mb.reshape(x=first(x, 192), shape=[1, 4, 192])
    query, key, value = mb.split(x=heads, num_splits=3, axis=-1)
    return second(mb.scaled_dot_product_attention(query=query, key=key, value=value))


def normed(x):
    gamma, beta = (1 + normal(64, seed=seed, dtype=np.float32) for seed in (3, 4))
    return second(mb.layer_norm(x=x, axes=[-1], gamma=gamma, beta=beta))


def convolved(x, between=mb.relu):
    kernels = [normal(32, 32, 3, seed=seed, dtype=np.float32) for seed in (0, 1)]
    x = mb.reshape(x=x, shape=[1, 32, 8])
    x = between(x=mb.conv(x=x, weight=kernels[0], pad_type="same"))
    return mb.conv(x=x, weight=kernels[1], pad_type="same")


def pooled(pool):
    return partial(convolved, between=partial(pool, kernel_sizes=[3], strides=[2], pad_type="same"))


GRAPHS = {
    "relu": (lambda x: second(mb.relu(x=first(x))), 64),
    "added bias": (lambda x: second(mb.add(x=first(x), y=normal(64, dtype=np.float32))), 64),
    "fused gate": (fused, 64),
    "shared heads": (shared_heads, 64),
    "fused attention": (attended, 64),
    "layer norm": (normed, 64),
    "conv": (lambda x: convolved(x), 32),
    "max pool": (lambda x: pooled(mb.max_pool)(x), 32),
    "average pool": (lambda x: pooled(mb.avg_pool)(x), 32),
    "gelu": (lambda x: second(mb.gelu(x=first(x))), 0),
    "residual": (lambda x: second(mb.add(x=first(x), y=x)), 0),
    "added scalar": (lambda x: second(mb.add(x=first(x), y=1.0)), 0),
    "square": (lambda x: second(mb.mul(x=(y := first(x)), y=y)), 0),
    "also an output": (lambda x: (second(y := first(x)), y), 0),
    "mixed axes": (
        lambda x: second(mb.reshape(x=mb.transpose(x=first(x), perm=[1, 0]), shape=[4, 64])),
        0,
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_channels_are_free_only_where_a_factor_commutes(name, tmp_path):
    body, free = GRAPHS[name]
    package = build(tmp_path / "m.mlpackage", body, [((4, 64), "fp32")])
    (tmp_path / "data").mkdir()
    np.savez(tmp_path / "data" / "0.npz", x=normal(4, 64, scale=1, dtype=np.float32))
    folds, _ = rescaled_at_random(calibration_for(package, tmp_path / "data", "tensors"))
    assert sum(int((~fold.pinned).sum()) for fold in folds) == free
