"""Score a model that gives one number for each text or pair, as a reranker does."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from quantlab.tasks import vectors
from quantlab.tasks.intervals import with_change, with_interval
from quantlab.tasks.metrics import Measures, Metrics
from quantlab.tasks.runner import Outputs, whole


class ScoreError:
    """The mean squared change of `logits`. KL would ignore the order of the scores that are far
    from zero, which are most of a reranker's."""

    name = "squared_error"

    def select(self, outputs: Outputs) -> Tensor:
        return whole(outputs["logits"])

    def measure(self, ours: Tensor, theirs: Tensor, sample: str) -> Measures:
        return {self.name: self.divergence(ours, theirs).item()}

    def summarize(self, measures: Sequence[Measures]) -> Metrics:
        return with_interval(self.name, [m[self.name] for m in measures])

    def loss(self, measures: Measures) -> float:
        return measures[self.name]

    def divergence(self, ours: Tensor, theirs: Tensor) -> Tensor:
        return (ours - theirs.float()).square().mean()

    def probe(self, ours: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.randn(ours.shape, generator=generator).to(ours.device)
        return (ours * noise).sum() / ours.numel() ** 0.5


def ranking_metrics(measures: Sequence[Measures], threshold: float) -> Metrics:
    """A sample's `scores` are [rows, models], with any reference last. One above `threshold`
    stands for the label 1."""
    metrics: Metrics = {}
    if labelled := [m for m in measures if "label" in m]:
        labels = np.array([m["label"] for m in labelled])
        scores = np.concatenate([m["scores"] for m in labelled]).T
        if set(labels) <= {0, 1}:
            is_right = (scores > threshold) == labels
            metrics |= with_change("accuracy", *is_right.astype(float).tolist())
            if ranks := _reciprocal_ranks([m["query"] for m in labelled], labels, scores):
                metrics |= with_change("mrr", *zip(*ranks, strict=True)) | {"queries": len(ranks)}
        else:
            ours, *theirs = scores.tolist()
            metrics |= vectors.spearman(labels.tolist(), ours, theirs[0] if theirs else None)
    ours, *theirs = np.concatenate([m["scores"] for m in measures]).T.tolist()
    if theirs:
        agreement = vectors.spearman(theirs[0], ours, None)
        metrics |= {k.replace("spearman", "rank_agreement"): v for k, v in agreement.items()}
    return metrics


def _reciprocal_ranks(
    queries: Sequence[tuple[str, ...]], labels: np.ndarray, scores: np.ndarray
) -> list[np.ndarray]:
    """By each model, for each query that has relevant and other texts. A tie counts as a loss."""
    places = defaultdict(list)
    for index, query in enumerate(queries):
        places[query].append(index)
    ranks = []
    for query, rows in places.items():
        is_relevant, own = labels[rows] == 1, scores[:, rows]
        if query and is_relevant.any() and not is_relevant.all():
            best = own[:, is_relevant].max(1, keepdims=True)
            ranks.append(1 / (1 + (own[:, ~is_relevant] >= best).sum(1)))
    return ranks
