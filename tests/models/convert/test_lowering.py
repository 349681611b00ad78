"""Rewritten programs against the modules that they came from, in torch and in a package."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from builders import reload_with_coremltools

import quantlab
from quantlab.models.convert import lowering
from quantlab.models.convert.export import export


class Calls(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.table = call, torch.nn.Parameter(torch.randn(1, 1, 3, 3))

    def forward(self, x):
        return self.call(self, x)


def six_axes(self, x):
    wide = x.view(1, 2, 2, 2, 2, 2)
    mixed = (wide.permute(0, 3, 1, 2, 4, 5) * wide[:, :, :1] + x[0, :2]).cumsum(-2)
    return torch.cat([mixed, wide.softmax(2)], 3).sum(1), torch.stack([mixed[:, 0]] * 2, 2)[..., 1]


def lacking_ops(self, x):
    flags = (x > 0) | (x < -1) ^ (x > 1)
    resized = F.interpolate(self.table, size=(4, 8), mode="bicubic")[0, 0]
    chosen = torch.zeros_like(x).scatter(1, x.topk(2).indices, 1)
    return (
        torch.diff(x) + x.new_ones(()),
        (3 * x).trunc() + flags + resized + chosen,
        torch.histc(x, 5, -1, 1) + torch.histc(x, 5),
    )


@pytest.mark.slow
@pytest.mark.parametrize("call", [six_axes, lacking_ops])
def test_a_rewritten_module_agrees_with_torch(call, tmp_path):
    torch.manual_seed(0)
    module, (example, other) = Calls(call), torch.randn(2, 4, 8).half().float()
    path = quantlab.convert_module(module, example.clone(), tmp_path / "a.mlpackage")
    reload_with_coremltools(path)
    found = quantlab.load(path).predict({"x": other}).values()
    for ours, theirs in zip(found, module(other), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=3e-3)


def test_a_program_that_lacks_nothing_is_left_as_it_is():
    program = export(Calls(lambda self, x: x * self.table.exp().sum()), torch.ones(4, 8))
    assert str(lowering.lowered(program).graph) == str(program.run_decompositions({}).graph)
    assert "exp" not in lowering.lowered(program, folds_all=True).graph_module.code


@pytest.mark.parametrize("limits", [(0, 4), (0, 0), (-2, 1.5)])
@pytest.mark.parametrize("values", [[0, 4, 4.5, -0.1, 2, 1.5, 1], [3, 3]])
def test_histograms_have_torchs_edges(values, limits):
    x = torch.tensor(values).float()
    assert lowering._histc(x, 4, *limits).tolist() == torch.histc(x, 4, *limits).tolist()
