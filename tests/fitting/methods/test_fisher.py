from dataclasses import replace

import numpy as np
import pytest
import torch
from method_inputs import correlated_inputs, layer_of, tensor, weight_of

from quantlab.fitting.methods import fisher
from quantlab.fitting.methods.gptq import gptq
from quantlab.fitting.statistics.statistics import Gradients


def error_on_new_inputs(rows):
    inputs = correlated_inputs(256, rows=rows + 4096)
    inputs += 2 * inputs.std() * np.random.default_rng(2).standard_normal(inputs.shape)
    layer = layer_of(weight_of(64, 256), [inputs[:rows]], "int4", 1, gradients=Gradients())
    error = gptq(fisher.weigh_by_loss(layer)).rounded() - layer.weight
    return (error @ tensor(inputs[rows:]).T).square().mean().item()


@pytest.mark.parametrize(("rows", "most"), [(200, 0.8), (8192, 1.01)])
def test_shrinking_helps_with_few_rows_and_does_no_harm_with_many(monkeypatch, rows, most):
    shrunk = error_on_new_inputs(rows)
    monkeypatch.setattr(fisher, "_SHRINKAGE", 0.0)
    assert shrunk < most * error_on_new_inputs(rows)


@pytest.mark.parametrize(
    ("rows", "shrinkage", "trust", "damping"),
    [(64, True, 0.8 / 3, 3.52), (1280, True, 0.8 / 1.1, 0.195), (64, False, 0.75, 0.02)],
)
def test_few_rows_are_trusted_less(rows, shrinkage, trust, damping):
    inputs = np.tile(np.eye(64), (rows // 64, 1))
    gradients = Gradients(torch.ones(16), torch.ones(16, 16), None, None)
    layer = layer_of(weight_of(16, 64), [inputs], "int4", 1, gradients=gradients)
    found = fisher.weigh_by_loss(replace(layer, shrinkage=shrinkage))
    assert found.row_correlation[0, 1].item() == pytest.approx(trust)
    added = found.statistics.damping / (rows // 64)
    assert added[0, 0].item() == pytest.approx(damping + 0.005)
