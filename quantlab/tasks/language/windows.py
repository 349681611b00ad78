"""Cut tokens into windows that each start as the model expects a text to start."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from quantlab.support.errors import InputError
from quantlab.support.file_formats import BLOCK
from quantlab.support.spool import Spool
from quantlab.tasks.data.samples import LazySamples, Sample
from quantlab.tasks.language.tokens import TOKEN, added_tokens

Beginning = tuple[int, ...]
"""What a tokenizer puts before every text: nothing, one token or, as for GLM, two."""


@dataclass(frozen=True)
class Window(Sample):
    """It starts with `beginning`, whose tokens are never targets, wherever they occur."""

    beginning: Beginning = ()


@dataclass(frozen=True)
class Windowing:
    """How a task cuts windows, makes a named sample of one, and gets a sample's tokens back."""

    length: int
    beginning: Beginning
    sample: Callable[[str, np.ndarray], Sample]
    tokens: Callable[[Sample], np.ndarray]


def beginning_of(tokenizer: Any) -> Beginning:
    if (added := added_tokens(tokenizer)) is None:
        raise InputError(
            "cannot tell whether the tokenizer starts a text with a special token; set "
            "`bos: false` or --no-bos to cut its tokens into windows as they are."
        )
    return tuple(added[0])


def cut(pieces: Iterable[np.ndarray], length: int, beginning: Beginning) -> Iterator[np.ndarray]:
    """Each window is `beginning`, once, and then the next tokens. The last may be shorter."""
    first, room = np.array(beginning, TOKEN), length - len(beginning)
    if room < 1:
        raise InputError(f"a window of {length} has no room for text; set a longer `context`.")
    tokens = first[:0]
    for piece, fewest in chain(((piece, length) for piece in pieces), [(tokens, 1)]):
        tokens = np.concatenate([tokens, piece])
        while len(tokens) >= fewest:
            if beginning and tuple(tokens[: len(beginning)]) == beginning:
                tokens = tokens[len(beginning) :]
            else:
                yield np.concatenate([first, tokens[:room]])
                tokens = tokens[room:]


def all_windows(pieces: Iterable[np.ndarray], windowing: Windowing) -> "Windows":
    """The remainder is dropped, unless it is the only window."""
    spool = Spool(w.tobytes() for w in cut(pieces, windowing.length, windowing.beginning))
    count = spool.size // TOKEN.itemsize
    width = min(count, windowing.length)
    return Windows(spool, width, windowing, np.arange(count // max(width, 1)))


@dataclass(frozen=True, eq=False)
class Windows(LazySamples):
    """The windows with these `numbers`, of those that lie end to end in `spool`."""

    spool: Spool
    width: int
    windowing: Windowing
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    def make(self, index: int) -> Sample:
        number, size = int(self.numbers[index]), self.width * TOKEN.itemsize
        tokens = np.frombuffer(self.spool.read(number * size, size), TOKEN).copy()
        return self.windowing.sample(f"window {number}", tokens)

    def without(self, others: Sequence[Sample]) -> "Windows":
        size = self.width * TOKEN.itemsize
        used = np.array([self.windowing.tokens(s).tobytes() for s in others], f"S{size}")
        step, end = size * max(1, BLOCK // size), self.spool.size // size * size
        blocks = (self.spool.read(start, min(step, end - start)) for start in range(0, end, step))
        is_used = np.concatenate([np.isin(np.frombuffer(b, used.dtype), used) for b in blocks])
        return replace(self, numbers=self.numbers[~is_used[self.numbers]])
