"""A matrix too large to work on whole gets the result that it would get whole."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from quantlab.fitting.methods import interface, upstream
from quantlab.fitting.methods.gptq import gptq
from quantlab.fitting.methods.interface import Format, Layer
from quantlab.fitting.statistics.statistics import Drift, Statistics
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.schemes.layout import Layout

ROWS, COLUMNS = 112, 64


def layer_in(name):
    generator, scheme = torch.Generator().manual_seed(0), parse_scheme(name)
    weight, X, Y = (torch.randn(n, COLUMNS, generator=generator) for n in (ROWS, 256, ROWS))
    X = X + X.roll(1, 1)
    drift = Drift((0.1 * X.T @ X).expand(2, 1, -1, -1), torch.stack([Y, Y + weight])[:, None])
    form = Format(scheme, scheme.groups(Layout((ROWS, COLUMNS), (0, 1))), np.dtype("float32"))
    layer = Layer("w", weight, form, Statistics((X.T @ X)[None], len(X), drift=drift))
    return replace(layer, row_weights=torch.rand(ROWS, generator=generator) + 0.5)


@pytest.mark.parametrize(
    ("name", "count"), [("int4-b16", 4), ("uint8", 4), ("lut3-g16", 4), ("lut4", 1)]
)
def test_gptq_by_parts(name, count, monkeypatch):
    layer = layer_in(name)
    expected = gptq(layer).rounded()
    monkeypatch.setattr(interface, "LARGEST_PART", 64 * COLUMNS)
    assert len(layer.parts()) == count
    assert torch.isclose(gptq(layer).rounded(), expected, atol=1e-4).float().mean() > 0.99


def test_upstream_by_parts(monkeypatch):
    layer = layer_in("int4")
    expected = upstream.correct(layer).weight
    assert not torch.allclose(expected, layer.weight, atol=1e-2)
    monkeypatch.setattr(upstream, "LARGEST_PART", 32 * COLUMNS)
    torch.testing.assert_close(upstream.correct(layer).weight, expected)
