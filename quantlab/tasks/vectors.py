"""Comparing embeddings, as [items, features], by their directions alone."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quantlab.tasks.intervals import Statistic, bootstrapped, with_interval
from quantlab.tasks.metrics import Metrics, NonFiniteOutputError, other_reference

NEIGHBOURS = 10

_SIMILARITIES_AT_ONCE = 2**24
_TIE = 1e-6


def directions(vectors: Tensor, name: str) -> np.ndarray:
    """Unit vectors. They are in double precision because 1 - cosine is often tiny."""
    if not vectors.isfinite().all():
        raise NonFiniteOutputError(f"the model's output holds NaN or inf on {name}.")
    return F.normalize(vectors.detach().cpu().double(), dim=-1).numpy()


def mean_cosine(ours: np.ndarray, theirs: np.ndarray) -> float:
    if ours.shape != theirs.shape:
        raise other_reference(
            f"the reference gives {theirs.shape[-1]} features and the model {ours.shape[-1]}"
        )
    cosines = np.where((ours == theirs).all(-1), 1.0, (ours * theirs).sum(-1))
    return min(float(cosines.mean()), 1.0)


def recall(ours: np.ndarray, theirs: np.ndarray) -> Metrics:
    """The share of each item's nearest neighbours that are also its nearest under `theirs`.

    Repeated items count once. A small set uses fewer neighbours, or recall would always be 1.
    """
    distinct = np.unique(theirs, axis=0, return_index=True)[1]
    count = min(NEIGHBOURS, (len(distinct) - 1) // 2)
    if count < 1:
        return {}
    shares = []
    blocks = (_similarities(vectors[np.sort(distinct)]) for vectors in (ours, theirs))
    for found, true in zip(*blocks, strict=True):
        least = true.topk(count).values[:, -1:] - _TIE
        shares += (true.gather(1, found.topk(count).indices) >= least).double().mean(1).tolist()
    return {**with_interval("recall", shares), "neighbours": count}


def nearest_others(vectors: np.ndarray) -> np.ndarray:
    return torch.cat([block.argmax(1) for block in _similarities(vectors)]).numpy()


def _similarities(vectors: np.ndarray) -> Iterator[Tensor]:
    """Blocks of rows of the matrix of cosines, with -inf on the diagonal."""
    matrix, step = torch.from_numpy(vectors), max(1, _SIMILARITIES_AT_ONCE // len(vectors))
    for start in range(0, len(matrix), step):
        block = matrix[start : start + step] @ matrix.T
        block.diagonal(start).fill_(-torch.inf)
        yield block


def spearman(
    scores: Sequence[float], ours: Sequence[float], theirs: Sequence[float] | None
) -> Metrics:
    """The rank correlation of `ours` with `scores`, and how far it is above that of `theirs`.

    Both intervals use the same resamples of the pairs. A constant column gives None.
    """
    from scipy.stats import rankdata

    def correlation(values: Sequence[float], chosen: np.ndarray) -> np.ndarray:
        # `spearmanr` takes one resample a call, and its rounding can make a change of 0 positive.
        middle = (len(scores) + 1) / 2
        a, b = (rankdata(np.take(column, chosen), axis=-1) - middle for column in (scores, values))
        return (a * b).sum(-1) / np.sqrt((a * a).sum(-1) * (b * b).sum(-1))

    def found(name: str, columns: Sequence[Sequence[float]], statistic: Statistic) -> Metrics:
        if any(np.ptp(column) == 0 for column in (scores, ours, *columns)):
            return dict.fromkeys((name, f"{name}_low", f"{name}_high"))
        return bootstrapped(name, len(scores), statistic)

    own = partial(correlation, ours)
    metrics = found("spearman", [], own)
    if theirs is not None:
        metrics |= found("spearman_change", [theirs], lambda c: own(c) - correlation(theirs, c))
    return metrics
