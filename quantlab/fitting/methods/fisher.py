"""Weighting by the end loss, after GuidedQuant (Kim et al. 2025, arXiv:2505.07004).

Plain GPTQ counts every position and every output channel alike. The loss does not: the values of
an attention sink can matter a hundred times more than the rest. With this method, calibration
weights each position of a Hessian by its gradient, and a layer learns what each of its rows costs
and how they are correlated. A table that is only looked up gets its gradients' Hessian.

A Hessian from few rows has correlations that other text lacks, and codes that lean on them do worse
there. So its diagonal is raised by a share that falls as the rows per input grow.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch

from quantlab.fitting.methods.interface import Layer
from quantlab.fitting.statistics.statistics import Statistics

# Gradients are noisy, so what they say is drawn towards independent rows that count alike.
_LEAST_ROW_WEIGHT = 0.1
_TRUST_IN_CORRELATION = 0.8
_FIXED_TRUST = 0.75
_ROWS_TO_HALVE_TRUST = 8
"""With this many calibration rows for each output, the trust is half of its most."""

_SHRINKAGE = 3.5
"""The share that is added to the diagonal when there are as many rows as inputs."""


def weigh_by_loss(layer: Layer) -> Layer:
    gradients, statistics, settings = layer.gradients, layer.statistics, layer.settings
    if gradients is None:
        return layer
    if statistics is not None:
        statistics = statistics.derived(_shrinking(settings.damping if layer.shrinkage else 0))
    elif gradients.lookups is not None:
        statistics = _damped(Statistics(gradients.lookups[None], len(gradients.lookups)), 0.0)
    rows, correlation = gradients.rows, gradients.correlation
    if rows is None or len(rows) != len(layer.weight) or not rows.any():
        return replace(layer, statistics=statistics)
    if correlation is not None:
        count = max(statistics.count if statistics else 0, 1)
        trust = _TRUST_IN_CORRELATION / (1 + _ROWS_TO_HALVE_TRUST * len(rows) / count)
        trust = trust if layer.shrinkage else _FIXED_TRUST
        correlation = (correlation * (trust * settings.coupling)).fill_diagonal_(1.0)
    weights = rows / rows.mean() + _LEAST_ROW_WEIGHT
    return replace(layer, statistics=statistics, row_weights=weights, row_correlation=correlation)


@cache
def _shrinking(factor: float) -> Callable[[Statistics], Statistics]:
    """One function for each factor, so that layers with the same input share its result."""

    def shrunk(statistics: Statistics) -> Statistics:
        inputs_per_row = statistics.hessian.shape[1] / max(statistics.count, 1)
        return _damped(statistics, factor * _SHRINKAGE * inputs_per_row)

    return shrunk


def _damped(statistics: Statistics, share: float) -> Statistics:
    """Weighting can raise a few inputs so far that a share of the mean would drown the others."""
    diagonal = statistics.hessian.diagonal(dim1=1, dim2=2)
    mean = diagonal.mean(dim=1, keepdim=True)
    median = diagonal.quantile(0.5, dim=1, keepdim=True, interpolation="lower")
    usual = torch.where(median > 0, mean.minimum(4 * median), mean)
    return replace(statistics, damping=(0.02 + share) * diagonal + 0.005 * usual)
