"""Attention is spelled out, unless the fused op is asked for."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from encoder_models import SIZES, save_vision
from language_models import LENGTH
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

import quantlab
from quantlab.mil.read import read_package
from quantlab.models.convert import open_model
from quantlab.weights.sites import survey

pytestmark = pytest.mark.slow


def counts(path):
    types = [op.type for op in read_package(path).functions[0].ops]
    return types.count("softmax"), types.count("scaled_dot_product_attention")


def test_both_forms_of_a_language_model_agree(llama, llama_package, cli, tmp_path):
    fused = tmp_path / "fused.mlpackage"
    assert cli("convert", llama, "--length", LENGTH, "--fused-attention", "--out", fused)[0] == 0
    assert (counts(llama_package), counts(fused)) == ((2, 0), (0, 2))
    tokens = {"input_ids": np.arange(LENGTH)[None]}
    logits = (quantlab.load(path).predict(tokens)["logits"] for path in (llama_package, fused))
    np.testing.assert_allclose(*logits, atol=1e-3)
    first, second = (survey(read_package(path)).sites for path in (llama_package, fused))
    assert {s.name: s.roles for s in first if s.is_weight} == {
        s.name: s.roles for s in second if s.is_weight
    }
    status, _, errors = cli(
        "convert", fused, "--fused-attention", "--out", tmp_path / "a.mlpackage"
    )
    assert (status, "cannot apply" in errors) == (2, True)


def test_an_earlier_export_does_not_change_the_graph(tmp_path, monkeypatch):
    model = save_vision(tmp_path / "vit", "vit", ["a", "b"], **SIZES, patch_size=8, image_size=32)

    def converted(cache):
        monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path / cache))
        return open_model(str(model), fused_attention=True).digest

    first = converted("first")
    FakeTensorMode.cache_clear()
    with sdpa_kernel(SDPBackend.MATH):
        converted("other")
    assert converted("again") == first


class EveryMask(torch.nn.Module):
    """None of these calls gives a scale, so coremltools would fuse them all."""

    def __init__(self):
        super().__init__()
        self.register_buffer("future", torch.full((6, 6), -torch.inf).triu(1))

    def forward(self, x):
        visible = x[..., :1].mT > -1
        padding = torch.zeros(visible.shape).masked_fill(~visible, -torch.inf)
        masks = {"none": None, "constant": self.future, "boolean": visible, "filled": padding}
        outputs = {key: F.scaled_dot_product_attention(x, x, x, m) for key, m in masks.items()}
        return outputs | {"causal": F.scaled_dot_product_attention(x, x, x, is_causal=True)}


def test_any_module_is_spelled_out_with_finite_masks(tmp_path):
    module, x = EveryMask(), torch.randn(1, 2, 6, 8, generator=torch.Generator().manual_seed(0))
    plain = quantlab.convert_module(module, x, tmp_path / "plain.mlpackage")
    fused = quantlab.convert_module(module, x, tmp_path / "fused.mlpackage", fused_attention=True)
    assert (counts(plain), counts(fused)) == ((5, 0), (0, 5))
    floats = [c.array() for c in read_package(plain).literals() if c.type.dtype.is_float]
    assert max(np.abs(array).max() for array in floats) <= 30000
    outputs = quantlab.load(plain, precision="fp16").predict({"x": x.numpy()})
    for name, expected in module(x).items():
        np.testing.assert_allclose(outputs[name], expected, atol=0.01)


def test_an_older_target_says_that_it_cannot_fuse(tmp_path):
    out = tmp_path / "old.mlpackage"
    with pytest.warns(quantlab.QuantlabWarning, match="iOS 17 has no fused attention"):
        quantlab.convert_module(
            EveryMask(), torch.ones(1, 2, 6, 8), out, os="ios17", fused_attention=True
        )
    assert counts(out) == (5, 0)
