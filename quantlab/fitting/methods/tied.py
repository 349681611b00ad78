"""A tied embedding, fitted for its use as the head and for its lookups at once.

An error e in a row changes that token's logit by e . h for the hidden state h, and changes the
loss by e . d wherever the token is looked up, for the gradient d there. Both grow with how common
the token is, so one Hessian serves all rows: the sum of |d_logits|^2 h h^T and of d d^T.

It needs no inputs from the quantized model. So the embedding is fitted first, and the layers
after it can make up for its errors.
"""

from dataclasses import replace

from quantlab.fitting.methods.interface import Layer
from quantlab.fitting.statistics.statistics import Statistics


def fit_both_uses(layer: Layer) -> Layer:
    gradients = layer.gradients
    if gradients is None or gradients.lookups is None or gradients.products is None:
        return layer
    hessian = gradients.products + gradients.lookups
    return replace(layer, statistics=Statistics(hessian[None], len(hessian)))
