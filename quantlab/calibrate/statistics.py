"""What calibration tells a method about a weight matrix's inputs."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Split = Literal["rows", "columns", "interleaved columns"]


@dataclass(frozen=True, eq=False)
class Statistics:
    """`hessian` is the sum of x x^T over `count` input rows x, as [problems, n, n].

    Most weights are one problem. A grouped convolution is one per run of its rows, and a batched
    `matmul` one per set of its columns: `split` says which.
    """

    hessian: Tensor
    count: int
    split: Split = "rows"

    def problems(self, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """The indices of each problem's rows and of its columns in the weight matrix."""
        problems, device = len(self.hessian), self.hessian.device
        row, column = torch.arange(rows, device=device), torch.arange(columns, device=device)
        if self.split == "rows":
            return row.view(problems, -1), column.expand(problems, -1)
        if self.split == "columns":
            return row.expand(problems, -1), column.view(problems, -1)
        return row.expand(problems, -1), column.view(-1, problems).T
