"""Draw samples from several sources, each by its share."""

from collections.abc import Sequence
from dataclasses import replace

from quantlab.tasks.data.samples import Dataset


def turns(shares: Sequence[float], count: int, most: Sequence[float]) -> list[int]:
    """The source of each of `count` samples, or of fewer if all sources have given their `most`.

    This is Sainte-Laguë's method, so every start of the list follows the shares too.
    """
    taken, order = [0] * len(shares), []
    for _ in range(count):
        if not (left := [i for i, own in enumerate(taken) if own < most[i]]):
            break
        order.append(max(left, key=lambda i: shares[i] / (taken[i] + 0.5)))
        taken[order[-1]] += 1
    return order


def mixed(name: str, parts: Sequence[Dataset], order: Sequence[int]) -> Dataset:
    """The next sample of the part that each entry of `order` names."""
    samples = [iter(part.samples) for part in parts]
    return replace(parts[0], name=name, samples=[next(samples[i]) for i in order], column=None)
