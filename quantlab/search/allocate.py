"""The exact allocation: one choice per site with the least total loss that fits in the budget.

This is the multiple-choice knapsack problem. Sites are added one at a time to a list of partial
plans, keeping only those that no smaller plan beats and that could still lead to the best one.
Bytes stay integers throughout, so a budget is never exceeded by a solver's tolerance.
"""

import numpy as np

_SLACK = 1e-9


def allocate(losses: np.ndarray, sizes: np.ndarray, budget: int) -> np.ndarray:
    """The index of each site's choice. Both arrays are [sites, choices]; the smallest must fit."""
    price, known = _relax(losses, sizes, budget)
    # At any price per byte, the cheapest priced choices bound what the remaining sites can reach.
    priced_rest = _suffix_sums((losses + price * sizes).min(axis=1))
    smallest_rest = _suffix_sums(sizes.min(axis=1))
    ceiling = known + _SLACK * (abs(known) + price * budget)

    size, loss, trail = np.zeros(1, np.int64), np.zeros(1), []
    for site in range(len(losses)):
        size, loss = (size[:, None] + sizes[site]).ravel(), (loss[:, None] + losses[site]).ravel()
        bound = loss + priced_rest[site + 1] - price * (budget - size)
        alive = np.flatnonzero((size + smallest_rest[site + 1] <= budget) & (bound <= ceiling))
        alive = alive[np.lexsort((loss[alive], size[alive]))]
        best_so_far = np.minimum.accumulate(loss[alive])
        alive = alive[np.r_[True, best_so_far[1:] < best_so_far[:-1]]]
        size, loss = size[alive], loss[alive]
        trail.append(alive)

    choices, state = np.empty(len(losses), np.int64), len(loss) - 1
    for site in reversed(range(len(losses))):
        state, choices[site] = divmod(trail[site][state], losses.shape[1])
    return choices


def _relax(losses: np.ndarray, sizes: np.ndarray, budget: int) -> tuple[float, float]:
    """The lowest price per byte at which each site's own best choice fits, and that plan's loss."""
    sites = np.arange(len(losses))
    low, high = 0.0, float(np.ptp(losses)) + 1.0
    fitting = sizes.argmin(axis=1)
    for _ in range(200):
        price = (low + high) / 2
        choices = (losses + price * sizes).argmin(axis=1)
        if sizes[sites, choices].sum() <= budget:
            high, fitting = price, choices
        else:
            low = price
    return high, float(losses[sites, fitting].sum())


def _suffix_sums(values: np.ndarray) -> np.ndarray:
    return np.append(np.cumsum(values[::-1])[::-1], 0)
