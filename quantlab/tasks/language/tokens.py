"""Tokenize a text of any length in pieces, with the tokens that one call on all of it would give.

One call takes over 100 bytes of memory for each byte of text. A piece cannot simply be tokenized
alone: a token may span the cut, and many tokenizers put a space before each text. So a piece starts
with the end of the last one, its *overlap*, whose tokens are dropped. A cut is used only if

1. the overlap alone gives the tokens that the piece before it ends with, and
2. the piece after it starts with all those tokens.

Then both pieces have the same tokens up to the cut, and a token ends there. BPE's tokens are right
if every two neighbours are, and here each two were made by one call. Rules that split text into
words can look far only along a run of spaces, which is never cut.
"""

import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

import numpy as np

from quantlab.support import progress
from quantlab.support.errors import InputError
from quantlab.support.file_formats import BLOCK
from quantlab.support.quiet import without_logs
from quantlab.support.text_file import extended
from quantlab.tasks.data.body import BREAK
from quantlab.tasks.data.text import Text

TOKEN = np.dtype(np.int32)

_PIECE = 2**15
"""A piece has from this many characters to twice as many. It doubles while no cut is found."""
_LONGEST_WORD = 2**17
"""Only a piece of this size is cut inside a word."""
_LONGEST_PIECE = 2**22
_OVERLAP = 256
_TRIES = 32
_QUICK = 8 * BLOCK
"""Up to this many bytes are tokenized with no progress bar."""

_BETWEEN_WORDS = re.compile(r"(?<=\S)(?=\s)|(?<=\n)(?=\S)")
_ANYWHERE = re.compile(r"(?<=\S)")


def added_tokens(tokenizer: Any) -> tuple[list[int], list[int]] | None:
    """What goes before and after a text. Try it, as many name a `bos_token` and never add it."""
    whole, bare = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (True, False))
    for start in range(len(whole) - len(bare) + 1):
        if whole[start : start + len(bare)] == bare:
            return whole[:start], whole[start + len(bare) :]
    return None


@dataclass(frozen=True)
class Tokens:
    """With `adds_special`, the tokenizer puts its special tokens around the text."""

    text: Text
    tokenizer: Any
    adds_special: bool

    def whole(self) -> Iterator[np.ndarray]:
        body = self.text.body
        if body.size <= _QUICK:
            yield from self._of(body.pieces())
            return
        with progress.stage(f"Tokenizing {self.text.name}", -(-body.size // BLOCK)) as advance:

            def counted() -> Iterator[str]:
                for piece in body.pieces():
                    yield piece
                    advance()

            yield from self._of(counted())

    def between(self, start: int, end: int) -> np.ndarray:
        """The tokens of a range of bytes, as if it were all the text."""
        return np.concatenate([np.empty(0, TOKEN), *self._of(self.text.body.pieces(start, end))])

    def _of(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        for _, parts in groupby(_numbered(pieces), itemgetter(0)):
            for tokens in self._passage(part for _, part in parts):
                yield np.array(tokens, TOKEN)

    def _passage(self, pieces: Iterator[str]) -> Iterator[list[int]]:
        text = extended("", pieces, 2 * _PIECE)
        if len(text) < 2 * _PIECE:
            yield self._encode(text, self.adds_special)
            return
        if (added := added_tokens(self.tokenizer) if self.adds_special else ([], [])) is None:
            raise self._uncut()
        yield added[0]
        yield from self._stitched(text, pieces)
        yield added[1]

    def _stitched(self, text: str, pieces: Iterator[str]) -> Iterator[list[int]]:
        """`text` starts with an overlap, whose tokens are `known`. The tokens before them are
        `held` until the piece confirms its cut. If it does not, `undo` restores the last piece."""
        known, held, size, undo = list[int](), list[int](), _PIECE, None
        while size <= _LONGEST_PIECE:
            text = extended(text, pieces, 2 * size)
            is_last = len(text) < 2 * size
            found = (self._encode(text), len(text), []) if is_last else self._cut(text, size)
            if found is None:
                size *= 2
                continue
            tokens, start, overlap = found
            if tokens[: len(known)] != known:
                if undo is None:
                    break
                text, known, size, held, undo = undo[0] + text, undo[1], 2 * undo[2], [], None
                continue
            yield held
            held, undo = tokens[len(known) :], (text[:start], known, size)
            if is_last:
                yield held
                return
            text, known, size = text[start:], overlap, _PIECE
        raise self._uncut()

    def _cut(self, text: str, size: int) -> tuple[list[int], int, list[int]] | None:
        """The tokens up to a cut after `size` characters, where the overlap starts, and its own."""
        # Vary the overlap, as in a run of one character it must start where a token does.
        lengths = random.Random(size)
        for places in (_BETWEEN_WORDS, _ANYWHERE)[: 1 + (size >= _LONGEST_WORD)]:
            for place in islice(places.finditer(text, size, 2 * size - _OVERLAP), _TRIES):
                end = place.start()
                start = end - lengths.randint(_OVERLAP, 2 * _OVERLAP)
                overlap = self._encode(text[start:end])
                if (
                    overlap
                    and self._encode(text[start : end + _OVERLAP])[: len(overlap)] == overlap
                ):
                    # The first tokens of the overlap lack what came before them.
                    tokens, settled = self._encode(text[:end]), overlap[len(overlap) // 2 :]
                    if tokens[-len(settled) :] == settled:
                        return tokens, start, overlap
        return None

    def _encode(self, text: str, adds_special: bool = False) -> list[int]:
        with without_logs():  # It warns that the text is longer than the model's context.
            return self.tokenizer(text, add_special_tokens=adds_special)["input_ids"]

    def _uncut(self) -> InputError:
        return InputError(
            f"{self.text.name} cannot be tokenized in pieces, as it has a long stretch in which "
            "every cut changes the tokens, such as millions of spaces; remove that stretch."
        )


def _numbered(pieces: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Split pieces at each `BREAK`, and give each part the number of its passage."""
    number = 0
    for piece in pieces:
        parts = piece.split(BREAK)
        yield from enumerate(parts, number)
        number += len(parts) - 1
