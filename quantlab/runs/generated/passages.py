"""Sample rows of text side by side, and leave out what loops or repeats other passages."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from quantlab.support.errors import InputError

Step = Callable[[Tensor], Tensor]
"""Takes the next token of each row, and gives the logits that follow it, as [rows, vocabulary]."""

_RUN = 8
"""A token is a repeat if the run of this many that it ends has occurred before."""
_LOOP = 40
"""A passage loops once nine in ten of so many tokens are repeats. Lists and code stay below it."""
_FEWEST_WRITTEN = 4


class CannotWriteError(InputError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"the package cannot write its own calibration text, as {reason}.")


@dataclass
class Passage:
    prompt: list[int]
    written: list[int] = field(default_factory=list)

    @property
    def runs(self) -> list[tuple[int, ...]]:
        return [tuple(self.written[i : i + _RUN]) for i in range(len(self.written) - _RUN + 1)]


class _Row:
    """Passages that follow each other in one context, as documents do in training.

    A prompt is fed a token a step while other rows sample, so no row needs padding or a mask.
    """

    def __init__(
        self, prompts: Iterator[list[int]], stops: Collection[int], gap: Sequence[int]
    ) -> None:
        self._prompts, self._stops, self._gap = prompts, stops, gap
        self.passages: list[Passage] = []
        self._begin(())

    def follow(self, sampled: int) -> int:
        """The token to feed next, given the one that the model would write."""
        if self._due:
            return self._due.pop(0)
        written = self.passages[-1].written
        if sampled in self._stops:
            # The end of a chat's turn is often another token than the end of a text.
            own = [] if sampled in self._gap else [sampled]
            written += own
            self._begin([*own, *self._gap])
            return self._due.pop(0)
        written.append(sampled)
        self._repeats.append((run := tuple(written[-_RUN:])) in self._runs)
        self._runs.add(run)
        if sum(self._repeats[-_LOOP:]) >= 0.9 * _LOOP:
            del written[-_LOOP:]
            self._begin(self._gap)
        return sampled

    def _begin(self, gap: Sequence[int]) -> None:
        self.passages.append(Passage(next(self._prompts)))
        self._due = [*gap, *self.passages[-1].prompt]
        self._runs: set[tuple[int, ...]] = set()
        self._repeats: list[bool] = []


def write(
    step: Step,
    prompts: Sequence[Iterator[list[int]]],
    length: int,
    stops: Collection[int],
    gap: Sequence[int],
    generator: np.random.Generator,
) -> list[Passage]:
    """Fill a row of `length` tokens from each supply of prompts. `gap` separates its passages.

    Tokens come from the model's whole distribution, at temperature 1: any narrower choice gives
    text that loops more, and is easier than what the model will meet.
    """
    rows = [_Row(own, stops, gap) for own in prompts]
    tokens = [row.follow(0) for row in rows]
    for _ in range(length - 1):
        sampled = sample(step(torch.tensor(tokens)), generator)
        tokens = [row.follow(token) for row, token in zip(rows, sampled, strict=True)]
    return [passage for row in rows for passage in row.passages]


def sample(logits: Tensor, generator: np.random.Generator) -> list[int]:
    totals = logits.softmax(-1).cumsum(-1)
    points = torch.from_numpy(generator.random((len(totals), 1), np.float32)) * totals[:, -1:]
    return (
        torch.searchsorted(totals, points, right=True).clamp(max=totals.shape[1] - 1)[:, 0].tolist()
    )


def distinct(passages: Iterable[Passage], seen: set[tuple[int, ...]]) -> Iterator[Passage]:
    """Those that are more than a prompt, and mostly new. Their runs are added to `seen`."""
    for passage in passages:
        runs = passage.runs
        is_new = 2 * sum(run in seen for run in runs) <= len(runs) <= 2 * len(set(runs))
        if is_new and len(passage.written) >= _FEWEST_WRITTEN:
            seen.update(runs)
            yield passage
