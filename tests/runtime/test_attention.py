import numpy as np
import pytest
import torch

from quantlab.runtime.ops.attention import scaled_dot_product_attention

LENGTH = 300


def plain(query, key, value, mask):
    scores = query.double() @ key.double().mT / query.shape[-1] ** 0.5
    scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -np.inf)
    return (scores.softmax(-1) @ value.double()).float()


def window(width, masked):
    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    visible = (distance >= 0) & (distance < width)
    return visible if masked is None else torch.where(visible, 0.0, masked)


@pytest.mark.parametrize("width", [LENGTH, 40])
@pytest.mark.parametrize("masked", [None, -np.inf, -3e4, -200.0, -3.0])
@pytest.mark.parametrize("size", [1, 12])
def test_skipping_hidden_keys_changes_neither_values_nor_gradients(width, masked, size):
    """At the larger size, scores outweigh a mask of -200, so its keys must not be skipped."""
    generator = torch.Generator().manual_seed(0)
    operands = [
        torch.randn(1, 2, LENGTH, 8, generator=generator).mul(s).requires_grad_()
        for s in (size, size, 1)
    ]
    results = [
        attend(*operands, window(width, masked)) for attend in (scaled_dot_product_attention, plain)
    ]
    torch.testing.assert_close(*results, atol=2e-4, rtol=0)
    gradients = [torch.autograd.grad(result.square().sum(), operands) for result in results]
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=1e-3)


def test_a_wholly_hidden_row_of_a_long_window_is_nan():
    mask, x = window(LENGTH, None), torch.ones(1, 1, LENGTH, 4)
    mask[200] = False
    rows = scaled_dot_product_attention(x, x, x, mask).isnan().any(-1).flatten()
    assert rows.nonzero().flatten().tolist() == [200]
