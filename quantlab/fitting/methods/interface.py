"""The arguments of a method: one weight as a `Layer`, or the whole model as a `Network`."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from quantlab.fitting.methods.settings import Settings
from quantlab.fitting.statistics.matrices import decoded_matrix
from quantlab.fitting.statistics.statistics import Fold, Gradients, Statistics
from quantlab.runtime.saved_work import SavedWork
from quantlab.support.errors import InputError
from quantlab.weights.schemes import Codes, Scheme
from quantlab.weights.schemes.pruned import pruned_places

LARGEST_PART = 2**25
"""A method holds several copies of its matrix, so one with more elements is taken in parts."""


@dataclass(frozen=True, eq=False)
class Format:
    """The scheme and dtype of one weight. `groups` is its `Scheme.groups`."""

    scheme: Scheme
    groups: int
    dtype: np.dtype
    negative_scales: bool = False

    def array(self, weight: Tensor) -> np.ndarray:
        """A matrix in the weight's own dtype."""
        limit, dtype = float(np.finfo(self.dtype).max), getattr(torch, self.dtype.name)
        return weight.to(dtype, copy=True).clamp_(-limit, limit).cpu().numpy()

    def exact(self, weight: Tensor) -> Codes | None:
        """The codes of a matrix that the scheme can store as it is. A method must not move it."""
        return self.scheme.exact(self.array(weight), self.groups, self.negative_scales)

    def pruned(self, weight: Tensor) -> Tensor | None:
        """The places that a method must leave at zero, if there are any."""
        return pruned_places(weight) if self.scheme.keeps_zeros else None


@dataclass(frozen=True, eq=False)
class Layer:
    """One weight, as a float32 matrix with a row per output channel and a column per input.

    A method takes a layer and returns one, made by `with_weight` or `with_codes`. A layer that
    has no codes when the last method returns it is rounded to nearest.
    """

    name: str
    weight: Tensor
    format: Format = field(repr=False)
    statistics: Statistics | None = field(default=None, repr=False)
    gradients: Gradients | None = field(default=None, repr=False)
    codes: Codes | None = field(default=None, repr=False)
    row_weights: Tensor | None = field(default=None, repr=False)
    row_correlation: Tensor | None = field(default=None, repr=False)
    settings: Settings = field(default=Settings(), repr=False)
    shrinkage: bool = field(default=True, repr=False)

    @property
    def scheme(self) -> str:
        return self.format.scheme.name

    @property
    def hessian(self) -> Tensor | None:
        """The sum of x x^T over the calibration inputs x, as [groups, inputs, inputs]. Only a
        grouped convolution or a batched product has several groups. None if there were none."""
        return None if self.statistics is None else self.statistics.hessian

    @property
    def importance(self) -> Tensor:
        """For each element of the weight, the sum of squares of the input that it multiplies."""
        if self.statistics is None:
            return torch.ones_like(self.weight)
        diagonal = self.statistics.hessian.diagonal(dim1=1, dim2=2)
        return self.statistics.spread(diagonal, *self.weight.shape)

    def rounded(self, weight: Tensor | None = None) -> Tensor:
        """The matrix that the layer decodes to now, or that `weight` decodes to once rounded."""
        layer = self if weight is None else self.with_weight(weight)
        return decoded_matrix(layer.encoded(), self.weight.device)

    def with_weight(self, weight: Tensor) -> "Layer":
        """The layer with another matrix to encode, and no codes yet."""
        weight = torch.as_tensor(weight).detach().to(self.weight)
        if weight.shape != self.weight.shape or not weight.isfinite().all():
            raise InputError(
                f"a method gave '{self.name}' a weight of shape {list(weight.shape)}; it must be "
                f"finite, and of shape {list(self.weight.shape)}."
            )
        return replace(self, weight=weight, codes=None)

    def with_codes(
        self,
        codes: Any,
        *,
        scale: Any = None,
        zero_point: Any = None,
        tables: Any = None,
        **others: Any,
    ) -> "Layer":
        """The layer with integer codes of the weight's shape. An affine scheme takes `scale` and,
        unless it is symmetric, `zero_point`, each [rows, blocks]; a palette takes `tables`."""
        scheme, (rows, columns) = self.format.scheme, self.weight.shape
        specs = scheme.array_specs(rows, columns, self.format.groups)
        if unknown := others.keys() - specs.keys():
            raise TypeError(f"with_codes takes no `{min(unknown)}` for {scheme.name}")
        others |= {"codes": codes, "scale": scale, "zero_point": zero_point, "tables": tables}
        arrays = {name: self._array(name, others.get(name), *spec) for name, spec in specs.items()}
        return replace(self, codes=scheme.codes_type(**arrays).kept_finite())

    def encoded(self) -> Codes:
        if self.codes is not None:
            return self.codes
        return self.format.scheme.encode(self.format.array(self.weight), self.format.groups)

    def parts(self) -> list["Layer"]:
        """A very large layer as runs of rows that can be encoded apart. Any other, whole."""
        form, (rows, columns) = self.format, self.weight.shape
        run = rows // form.groups if form.scheme.uses_tables else 1
        is_tied = self.row_correlation is not None or (
            self.hessian is not None and len(self.hessian) > 1
        )
        if rows * columns <= LARGEST_PART or is_tied or form.pruned(self.weight) is not None:
            return [self]
        step = max(1, LARGEST_PART // 2 // columns // run) * run
        return [
            Layer(
                self.name,
                (weight := self.weight[start : start + step]),
                replace(form, groups=len(weight) // run) if form.scheme.uses_tables else form,
                self.statistics,
                row_weights=None
                if self.row_weights is None
                else self.row_weights[start : start + step],
            )
            for start in range(0, rows, step)
        ]

    def _array(
        self, what: str, given: Any, shape: Sequence[int], integers: tuple[int, int] | None
    ) -> np.ndarray:
        if given is None and (0 in shape or (integers and integers[0] == integers[1])):
            given = np.full(shape, integers[0] if integers else 0)
        values = np.asarray(given.detach().cpu() if isinstance(given, Tensor) else given, float)
        limit = float(np.finfo(self.format.dtype).max)
        low, high = integers or (-limit, limit)
        fits = values.shape == tuple(shape) and ((low <= values) & (values <= high)).all()
        if not fits or (integers and (values != values.round()).any()):
            raise InputError(
                f"a method gave '{self.name}' `{what}` that {self.scheme} cannot store; it needs "
                f"{'integers' if integers else 'numbers'} from {low:g} to {high:g}, of shape "
                f"{list(shape)}."
            )
        return values.astype(self.format.scheme.dtype.numpy if integers else self.format.dtype)


class Network(Protocol):
    """The whole model, for a method that cannot take one weight at a time. Weights and gains have
    opaque keys. A method leaves its result in `codes` and `gains`, or calls `rescale`.
    It can offer its progress to `saved`, and resume from there."""

    codes: dict[Hashable, Codes]
    gains: dict[Hashable, np.ndarray]
    formats: Mapping[Hashable, Format]
    device: torch.device
    samples: int
    seed: int
    settings: Settings
    saved: SavedWork

    def folds(self) -> Sequence[Fold]:
        """The sets of channels that can be rescaled with no change to the float model."""

    def weight(self, key: Hashable) -> Tensor:
        """A weight's float matrix."""

    def layers(
        self, keys: Sequence[Hashable], done: Collection[Hashable] = ()
    ) -> Iterator[tuple[Hashable, Layer]]:
        """Each weight that is not `done`, with gradients and with some samples' statistics."""

    def rescale(self, fold: Fold, factors: Tensor) -> None:
        """Multiply the readers' columns by a factor per channel, and divide what feeds them."""

    def product_dtype(self, key: Hashable) -> torch.dtype:
        """The fastest type in which `loss` takes a weight."""

    def loss(self, sample: int, values: Callable[[Hashable], Tensor]) -> Tensor:
        """The loss against the float model on one sample, differentiable in the matrices and
        gains that `values` gives for each key."""

    def validation_loss(self) -> float:
        """The loss of `codes` and `gains` on samples that no method is fitted on."""


def exact_weights(network: Network) -> set[Hashable]:
    """The keys of the weights that their schemes can store as they are."""
    return {key for key, form in network.formats.items() if form.exact(network.weight(key))}
