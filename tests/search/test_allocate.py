import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import Bounds, LinearConstraint, milp

from quantlab.search.allocate import allocate


def total(table, choices):
    return table[np.arange(len(table)), list(choices)].sum()


@pytest.mark.slow
@given(st.integers(1, 6), st.integers(1, 4), st.floats(0, 1.2), st.booleans(), st.integers(0, 9999))
def test_the_allocation_equals_exhaustive_search(sites, schemes, room, ties, seed):
    generator = np.random.default_rng(seed)
    sizes = generator.integers(1, 5 if ties else 1000, (sites, schemes))
    losses = generator.random((sites, schemes)) ** 4
    losses = losses.round(1) if ties else losses
    budget = int(sizes.min(1).sum() + room * np.ptp(sizes, axis=1).sum())
    plans = itertools.product(range(schemes), repeat=sites)
    best = min(total(losses, plan) for plan in plans if total(sizes, plan) <= budget)
    chosen = allocate(losses, sizes, budget)
    assert total(sizes, chosen) <= budget
    assert total(losses, chosen) == pytest.approx(best, abs=1e-12)


def test_a_model_sized_problem_equals_an_integer_program():
    generator, bits = np.random.default_rng(0), np.array([4.03, 4.25, 4.5, 5, 8.03, 16])
    elements = np.append(generator.choice([110_592, 331_776, 884_736], 120), 28_000_000)
    sizes = (elements[:, None] * bits / 8).astype(int) + 128
    losses = (
        generator.lognormal(0, 1.5, (121, 1))
        * 4.0 ** (4 - bits)
        * generator.uniform(0.9, 1.1, sizes.shape)
    )
    budget = int(elements.sum() * 5.2 / 8)
    one_each = LinearConstraint(np.kron(np.eye(121), np.ones(6)), 1, 1)
    fits = LinearConstraint(sizes.ravel(), 0, budget)
    solved = milp(
        losses.ravel(),
        constraints=[one_each, fits],
        integrality=1,
        bounds=Bounds(0, 1),
        options={"mip_rel_gap": 0},
    )
    chosen = allocate(losses, sizes, budget)
    assert total(sizes, chosen) <= budget
    assert total(losses, chosen) == pytest.approx(solved.fun, rel=1e-7)
