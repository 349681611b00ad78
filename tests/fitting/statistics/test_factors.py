"""The blocked factoring and solving, against NumPy in float64."""

import numpy as np
import pytest
import torch

from quantlab.fitting.statistics import factors
from quantlab.fitting.statistics.statistics import Statistics


@pytest.fixture(params=[7, 25, 384], autouse=True)
def block(request, monkeypatch):
    monkeypatch.setattr(factors, "_BLOCK", request.param)


def statistics_of(rows, problems=2, n=50):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(problems, rows, n, generator=generator) * torch.logspace(-1, 1, n)
    return Statistics(x.mT @ x, rows)


def damped(statistics):
    H = statistics.hessian.double().numpy()
    return H + 0.01 * np.trace(H, axis1=1, axis2=2)[:, None, None] / H.shape[1] * np.eye(H.shape[1])


def multiplied(found, problem):
    order = found.order[problem].numpy()
    U = found.Ut[problem].double().numpy().T + np.eye(len(order))
    D = (found.D * found.mean)[problem].numpy()[order]
    assert not np.tril(U, -1).any()
    return ((U * D) @ U.T)[np.ix_(order.argsort(), order.argsort())]


@pytest.mark.parametrize("rows", [10, 200])
def test_the_factors_multiply_to_the_damped_hessian(rows):
    found = factors.factor(statistics := statistics_of(rows))
    for problem, H in enumerate(damped(statistics)):
        assert np.abs(multiplied(found, problem) - H).max() < 1e-5 * H.max()
        assert (np.diff(H.diagonal()[found.order[problem]]) <= 0).all()


def test_whitening_there_and_back_solves():
    found = factors.factor(statistics := statistics_of(30))
    rows = torch.randn(2, 9, 50, generator=torch.Generator().manual_seed(1))
    solved = factors.whitened(factors.whitened(rows, found), found, back=True)
    expected = rows.numpy() @ np.linalg.inv(damped(statistics))
    assert np.abs(solved.numpy() - expected).max() < 1e-3 * np.abs(expected).max()


def test_a_hessian_that_float32_cannot_factor_is_factored_in_float64(monkeypatch):
    statistics, cholesky = statistics_of(30), torch.linalg.cholesky
    monkeypatch.setattr(
        torch.linalg, "cholesky", lambda H: cholesky(H if H.dtype == torch.float64 else -H)
    )
    H = damped(statistics)[0]
    assert np.abs(multiplied(factors.factor(statistics), 0) - H).max() < 1e-5 * H.max()
