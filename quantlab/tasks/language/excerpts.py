"""Take a few windows from a long text, and tokenize only the places where they lie."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantlab.support import progress
from quantlab.support.errors import InputError
from quantlab.tasks.data.body import LONG_TEXT
from quantlab.tasks.data.samples import LazySamples, Sample
from quantlab.tasks.language.tokens import Tokens
from quantlab.tasks.language.windows import Windowing, cut

_EDGE = 32
"""This many tokens at a cut are dropped, as the whole text might give others there."""
_BYTES_A_TOKEN = 16
"""Places lie this far apart for each token. It is more than text needs, so no windows overlap."""
_SPARE = 4
"""There must be this many places for each window that is needed."""
_TRIES = 10


def excerpts(tokens: Tokens, windowing: Windowing, needed: int | None) -> "Excerpts | None":
    """None if the text is short, or so much of it is needed that all of it is to be tokenized."""
    text, found = tokens.text, Excerpts(tokens, windowing)
    if needed is None or text.body.size <= LONG_TEXT or len(found) < _SPARE * needed:
        return None
    progress.say(
        f"{text.name} has {text.body.size / 1e6:,.0f} MB of text, so its windows are taken at "
        "evenly spaced bytes, and the rest is not tokenized."
    )
    return found


@dataclass(frozen=True, eq=False)
class Excerpts(LazySamples):
    """A window at each of many evenly spaced places. None has a digest that is `used`."""

    tokens: Tokens
    windowing: Windowing
    used: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return self.tokens.text.body.size // self._spacing

    def make(self, index: int) -> Sample:
        step = 1 if 2 * index < len(self) else -1
        for place in range(index, len(self) if step > 0 else -1, step)[: _TRIES**2]:
            if (sample := self._at(place * self._spacing)).digest not in self.used:
                return sample
        raise InputError(
            f"{self.tokens.text.name} repeats itself, so it has no windows for the search besides "
            "those that are calibrated on; give more varied text."
        )

    def without(self, others: Sequence[Sample]) -> "Excerpts":
        return replace(self, used=self.used | {sample.digest for sample in others})

    @property
    def _spacing(self) -> int:
        return _BYTES_A_TOKEN * (self.windowing.length + 2 * _EDGE)

    def _at(self, offset: int) -> Sample:
        """Read ever more until it fills a window. At the end of the text, read further back."""
        text, windowing = self.tokens.text, self.windowing
        for attempt in range(_TRIES):
            count = self._spacing // 2 << attempt
            start = max(0, min(offset, text.body.size - count))
            tokens = self.tokens.between(start, start + count)[_EDGE if start else 0 : -_EDGE]
            window = next(cut([tokens], windowing.length, windowing.beginning), tokens[:0])
            if len(window) == windowing.length:
                return windowing.sample(f"window at byte {start}", window)
        raise InputError(
            f"{text.name} has too few tokens for a window in the {count:,} bytes after byte "
            f"{start:,}; remove what is blank there, or check `tokenizer`."
        )
