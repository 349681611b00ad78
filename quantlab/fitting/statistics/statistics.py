"""What calibration tells a method about a weight matrix. All of it is tensors, and none is MIL."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

Split = Literal["rows", "columns", "interleaved columns"]

DAMPING = 0.01


@dataclass(frozen=True, eq=False)
class Drift:
    """How the float model's values differ from those that the quantized model gives a layer.

    With x and r the float model's input and residual stream, and x' and r' the quantized model's,
    `inputs` sums (x - x') x'^T and `residual` sums (r - r') x'^T. Each has a first axis of two,
    for the even and the odd samples. `residual` is None unless the output is added to a stream.
    Only W (x - x') matters, so where that is cheaper, it is added to r - r' and `inputs` is None.
    """

    inputs: Tensor | None = None
    residual: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Statistics:
    """`hessian` is the sum of x x^T over `count` input rows x, as [problems, n, n].

    Most weights are one problem. A grouped convolution is one per run of its rows, and a batched
    `matmul` one per set of its columns: `split` says which. `damping`, [problems, n], replaces
    the usual addition to the diagonal.
    """

    hessian: Tensor
    count: int
    split: Split = "rows"
    drift: Drift | None = None
    damping: Tensor | None = None
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def derived(self, function: Callable[["Statistics"], T]) -> T:
        """`function` of these, worked out once for all the weights and schemes that share them."""
        if function not in self._derived:
            self._derived[function] = function(self)
        return self._derived[function]

    def problems(self, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """The indices of each problem's rows and of its columns in the weight matrix."""
        problems, device = len(self.hessian), self.hessian.device
        row, column = torch.arange(rows, device=device), torch.arange(columns, device=device)
        if self.split == "rows":
            return row.view(problems, -1), column.expand(problems, -1)
        if self.split == "columns":
            return row.expand(problems, -1), column.view(problems, -1)
        return row.expand(problems, -1), column.view(-1, problems).T

    def spread(self, per_input: Tensor, rows: int, columns: int) -> Tensor:
        """Values of shape [problems, n] as [rows, columns]: each at the weights that it meets."""
        own_rows, own_columns = self.problems(rows, columns)
        placed = per_input.new_zeros(len(per_input), columns).scatter_(1, own_columns, per_input)
        if self.split == "rows" and len(placed) > 1:
            return placed.repeat_interleave(own_rows.shape[1], dim=0)
        return placed.sum(dim=0).expand(rows, columns)

    def damped_diagonal(self) -> Tensor:
        """The diagonal, [problems, n], with which the Hessian is positive definite."""
        diagonal = self.hessian.diagonal(dim1=1, dim2=2)
        mean = diagonal.mean(dim=1, keepdim=True)
        added = DAMPING * mean if self.damping is None else self.damping
        return diagonal + torch.where(mean > 0, added, 1.0)

    def damped(self) -> Tensor:
        return self.hessian.diagonal_scatter(self.damped_diagonal(), dim1=1, dim2=2)


@dataclass(frozen=True, eq=False)
class Gradients:
    """What the end loss says of a weight, through the gradient d at its output for the input x.

    `rows` sums |x|^2 d^2 for each row, and `correlation` is that of d between rows. For a weight
    whose rows are looked up, `lookups` sums d d^T at the lookups, and `products` sums
    |d|^2 x x^T at its other uses, if it has any. Each is None where it was not recorded.
    """

    rows: Tensor | None = None
    correlation: Tensor | None = None
    lookups: Tensor | None = None
    products: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Fold:
    """Channels that one factor each can rescale exactly, unless it is `pinned`.

    The mappings give, by key, the channel of each column of the weights that read them, of each
    row of the weight that writes them, and of each element of the gains and biases on the way.
    """

    pinned: Tensor
    readers: Mapping[Hashable, Tensor]
    writers: Mapping[Hashable, Tensor]
    vectors: Mapping[Hashable, Tensor]
