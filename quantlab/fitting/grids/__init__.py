"""The torch side of each scheme: the values that GPTQ rounds to, and what distillation tunes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from quantlab.fitting.methods.interface import Format
from quantlab.fitting.statistics.matrices import decoded_matrix
from quantlab.runtime.accelerators import at_once
from quantlab.weights.schemes import Codes, Scheme, grid_name

Snap = Callable[[int, Tensor], Tensor]
"""Takes a column's number and its values, [problems, 1, rows], and returns the nearest allowed."""

ParameterKind = Literal["scale", "offset", "table", "gain"]
"""Decides how distillation moves an array, and how fast."""

_CHUNK = 2**18


class Grid(ABC):
    """The values that each element of a matrix may take, once its scales or tables are chosen."""

    tunable: ClassVar[Mapping[ParameterKind, str]]
    """The fields of the codes that `differentiable` takes. Distillation tunes the float ones."""
    refits = False
    """Whether GPTQ should fit a second grid to the values that it rounded on this one."""

    @abstractmethod
    def __init__(self, form: Format, weight: Tensor, importance: Tensor) -> None:
        """Choose the grid with about the least squared error, weighted by `importance`."""

    @abstractmethod
    def snapper(self, rows: Tensor, columns: Tensor) -> Snap:
        """Rounding for `rows`, [problems, 1, rows], and `columns`, [problems, n, 1], in order."""

    @abstractmethod
    def encode(self, values: Tensor) -> Codes: ...

    @staticmethod
    @abstractmethod
    def differentiable(
        start: Any, codes: Tensor, parameters: Mapping[ParameterKind, Tensor], dtype: torch.dtype
    ) -> Tensor:
        """Decode the `Codes` `start`, with these tensors in place of its arrays."""

    def rounded(self, values: Tensor) -> Tensor:
        return decoded_matrix(self.encode(values), values.device)

    def keep_better(self, old: Self, old_values: Tensor, values: Tensor, cost: Tensor) -> Tensor:
        """After a refit, take back the parts of `old` that did better. Return values to match."""
        return values

    def refit_rows(self, rows: Tensor, values: Tensor, importance: Tensor) -> None:  # noqa: B027
        """Fit these rows again to new values, if they share nothing with the other rows."""


def grid_type(scheme: Scheme) -> type[Grid]:
    return resolve_name(grid_name(scheme))


def fit_grid(form: Format, weight: Tensor, importance: Tensor) -> Grid:
    return grid_type(form.scheme)(form, weight, importance)


def row_chunks(*matrices: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split the matrices into runs of rows that fit in the processor's cache."""
    rows = max(1, at_once(_CHUNK, matrices[0].device) // matrices[0][0].numel())
    return zip(*(matrix.split(rows) for matrix in matrices), strict=True)
