"""A weight of any rank seen as a matrix: a row per output channel, a column per input."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Layout:
    """`order` lists the weight's axes: output channels, input channels, then the rest.

    Blocks are cut along the input channels and span the rest (a kernel's taps, say) whole.
    With `groups`, each equal part of the input axis has output channels of its own, as in a
    grouped `conv_transpose`. The last `stacked` axes of `order` count whole matrices, such as
    experts, each of which has rows of its own.
    """

    shape: tuple[int, ...]
    order: tuple[int, ...]
    groups: int = 1
    stacked: int = 0

    @property
    def stack(self) -> tuple[int, ...]:
        return self.order[len(self.order) - self.stacked :]

    @property
    def axes(self) -> tuple[int, ...]:
        """`order`, with the stack first."""
        return self.stack + self.order[: len(self.order) - self.stacked]

    @property
    def matrices(self) -> int:
        return math.prod(self.shape[axis] for axis in self.stack)

    @property
    def channels(self) -> int:
        """The output channels of one group of one matrix."""
        return self.shape[self.order[0]]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return self.matrices * self.groups * self.channels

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
        counts = [1] * len(self.shape)
        sizes = (self.channels, self.groups, *(self.shape[axis] for axis in self.stack[::-1]))
        for axis, size in zip(self._row_axes[::-1], sizes, strict=True):
            if size % group and group % size:
                return None
            counts[axis], group = max(1, size // group), max(1, group // size)
        return tuple(counts) if group == 1 else None

    def from_tables(self, tables: np.ndarray) -> np.ndarray:
        """Tables of shape [tables, entries], in the order of their rows, as MIL holds them."""
        counts, axes = self.table_counts(self.rows // len(tables)), self._row_axes
        assert counts is not None, "the scheme was not fitted to the layout"
        boxed = tables.reshape(*(counts[axis] for axis in axes), -1)
        return boxed.transpose(*np.argsort(axes), -1).reshape(*counts, -1, 1)

    def to_matrix(self, weight: np.ndarray) -> np.ndarray:
        grouped = weight.transpose(self.axes).reshape(self.matrices, -1, self.groups, self.columns)
        return grouped.swapaxes(1, 2).reshape(self.rows, self.columns)

    def from_matrix(self, matrix: np.ndarray) -> np.ndarray:
        return self._restore(matrix, [self.shape[axis] for axis in self.axes[self.stacked + 2 :]])

    def from_blocks(self, per_block: np.ndarray) -> np.ndarray:
        """Values of shape [rows, blocks] in the weight's rank and order, as MIL holds scales."""
        return self._restore(per_block, [1] * (len(self.shape) - self.stacked - 2))

    @property
    def _row_axes(self) -> tuple[int, ...]:
        """The axes that rows run through, the slowest first. Groups lie on the input axis."""
        return *self.stack, self.order[1], self.order[0]

    def _restore(self, matrix: np.ndarray, rest: list[int]) -> np.ndarray:
        ordered = matrix.reshape(self.matrices, self.groups, self.channels, -1).swapaxes(1, 2)
        stack = [self.shape[axis] for axis in self.stack]
        return ordered.reshape(*stack, self.channels, -1, *rest).transpose(np.argsort(self.axes))
