"""Comparing embeddings, as [items, features], by their directions alone."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quantlab.support.errors import InputError
from quantlab.tasks.intervals import resamples, with_interval
from quantlab.tasks.task import Metrics, NonFiniteOutputError

NEIGHBOURS = 10

_SIMILARITIES_AT_ONCE = 2**24
_TIE = 1e-6


def directions(vectors: Tensor, name: str) -> np.ndarray:
    """Unit vectors, in double precision as cosines near 1 are subtracted from it."""
    if not vectors.isfinite().all():
        raise NonFiniteOutputError(f"the model's output holds NaN or inf on {name}.")
    return F.normalize(vectors.detach().cpu().double(), dim=-1).numpy()


def mean_cosine(ours: np.ndarray, theirs: np.ndarray) -> float:
    if ours.shape != theirs.shape:
        raise InputError(
            f"the reference gives {theirs.shape[-1]} features and the model {ours.shape[-1]}; "
            "give the float model that the model was made from."
        )
    cosines = np.where((ours == theirs).all(-1), 1.0, (ours * theirs).sum(-1))
    return min(float(cosines.mean()), 1.0)


def cosine_distance(vectors: Tensor, reference: Tensor) -> Tensor:
    """The mean of 1 - cosine, in a form that keeps its digits when it is small."""
    gaps = F.normalize(vectors, dim=-1) - F.normalize(reference.float(), dim=-1)
    return gaps.square().sum(-1).mean() / 2


def cosine_probe(vectors: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.randn(vectors.shape, generator=generator).to(vectors.device)
    return (F.normalize(vectors, dim=-1) * noise).sum() / (2 * len(vectors)) ** 0.5


def recall(ours: np.ndarray, theirs: np.ndarray) -> Metrics:
    """The share of each item's nearest neighbours that are also its nearest under `theirs`.

    Repeated items count once. Among few items fewer neighbours are taken, or all would be found.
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
    """Rows of the matrix of cosines, in which no item is near itself."""
    matrix, step = torch.from_numpy(vectors), max(1, _SIMILARITIES_AT_ONCE // len(vectors))
    for start in range(0, len(matrix), step):
        block = matrix[start : start + step] @ matrix.T
        block.diagonal(start).fill_(-torch.inf)
        yield block


def spearman(
    scores: Sequence[float], ours: Sequence[float], theirs: Sequence[float] | None
) -> Metrics:
    """The rank correlation of `ours` with `scores`, and how far it is above that of `theirs`.

    Both intervals come from the same resamples of the pairs. What is constant has no correlation.
    """
    columns = [scores, ours] if theirs is None else [scores, ours, theirs]
    levels = [np.unique(column, return_inverse=True)[1] for column in columns]

    def correlations(chosen: np.ndarray) -> list[float]:
        truth, *models = (_centred_ranks(level[chosen]) for level in levels)
        with np.errstate(invalid="ignore"):
            found = [truth @ ranks / np.sqrt((truth @ truth) * (ranks @ ranks)) for ranks in models]
        return [found[0], *(found[0] - other for other in found[1:])]

    count = len(scores)
    draws = [correlations(chosen) for block in resamples(count) for chosen in block]
    names = ("spearman", "spearman_change")
    metrics: Metrics = {}
    for name, value, drawn in zip(
        names, correlations(np.arange(count)), np.transpose(draws), strict=False
    ):
        found: list[float | None] = [None] * 3
        if np.isfinite(value):
            found = [float(value), *np.nanquantile(drawn, [0.025, 0.975]).tolist()]
        metrics |= dict(zip((name, f"{name}_low", f"{name}_high"), found, strict=True))
    return metrics


def _centred_ranks(levels: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    counts = np.bincount(levels)
    return (counts.cumsum() - counts / 2 - len(levels) / 2)[levels]
