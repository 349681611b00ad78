"""A weight of any rank seen as a matrix: a row per output channel, a column per input."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Layout:
    """`order` lists the weight's axes: output channels, input channels, then the rest.

    Blocks are cut along the input channels and span the rest (a kernel's taps, say) whole.
    With `groups`, each equal part of the input axis has output channels of its own, as in a
    grouped `conv_transpose`.
    """

    shape: tuple[int, ...]
    order: tuple[int, ...]
    groups: int = 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return self.shape[self.order[0]] * self.groups

    @property
    def columns(self) -> int:
        return self.size // self.rows

    @property
    def inputs(self) -> int:
        """The input channels of one row."""
        return self.shape[self.order[1]] // self.groups

    def table_counts(self, group: int) -> tuple[int, ...] | None:
        """How many tables lie along each axis if `group` consecutive rows share one. None if
        such runs of rows are not equal boxes of the weight, as MIL needs."""
        channels = self.shape[self.order[0]]
        if self.rows % group or (channels % group and group % channels):
            return None
        outputs = max(1, channels // group)
        counts = {self.order[0]: outputs, self.order[1]: self.rows // group // outputs}
        return tuple(counts.get(axis, 1) for axis in range(len(self.shape)))

    def to_matrix(self, weight: np.ndarray) -> np.ndarray:
        grouped = weight.transpose(self.order).reshape(-1, self.groups, self.columns)
        return grouped.swapaxes(0, 1).reshape(self.rows, self.columns)

    def from_matrix(self, matrix: np.ndarray) -> np.ndarray:
        return self._restore(matrix, [self.shape[axis] for axis in self.order[2:]])

    def from_blocks(self, per_block: np.ndarray) -> np.ndarray:
        """Values of shape [rows, blocks] in the weight's rank and order, as MIL holds scales."""
        return self._restore(per_block, [1] * (len(self.shape) - 2))

    def _restore(self, matrix: np.ndarray, rest: list[int]) -> np.ndarray:
        channels = self.shape[self.order[0]]
        ordered = matrix.reshape(self.groups, channels, -1).swapaxes(0, 1)
        return ordered.reshape(channels, -1, *rest).transpose(np.argsort(self.order))
