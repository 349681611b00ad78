"""How a weight's codes are chosen. Matrices go in and codes come out; nothing here knows MIL."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import numpy as np

from quantlab.methods.kmeans import cluster
from quantlab.methods.rtn import round_to_nearest
from quantlab.schemes import Encoded, Scheme
from quantlab.schemes.affine import Affine, AffineCodes
from quantlab.schemes.half import HalfValues
from quantlab.schemes.layout import Layout
from quantlab.schemes.palette import Palette

Encoder = Callable[[np.ndarray, Affine, int], AffineCodes]
"""From a matrix, a scheme and the number of scales per row to codes."""


@dataclass(frozen=True)
class Method:
    """`fitter` names a class that makes an `Encoder` from `Statistics`; it is imported on use,
    as it needs torch. Raise `version` when the same input would give other codes."""

    name: str
    version: int
    fitter: str | None = None

    @property
    def needs_calibration(self) -> bool:
        return self.fitter is not None

    def fit(self, statistics: object, *, negative_scales: bool) -> Encoder:
        if self.fitter is None:
            return round_to_nearest
        module, _, name = self.fitter.rpartition(".")
        return getattr(import_module(module), name)(statistics, negative_scales=negative_scales)


METHODS = {
    method.name: method
    for method in (
        Method("rtn", version=1),
        Method("gptq", version=1, fitter="quantlab.methods.gptq.Gptq"),
    )
}


def encode(
    matrix: np.ndarray, scheme: Scheme, layout: Layout, encoder: Encoder = round_to_nearest
) -> Encoded:
    if isinstance(scheme, Affine):
        return encoder(matrix, scheme, scheme.blocks(layout))
    if isinstance(scheme, Palette):
        return cluster(matrix, scheme, scheme.tables(layout))
    return HalfValues(matrix.astype(np.float16, copy=False))
