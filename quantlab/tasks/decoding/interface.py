"""A decoder as data: its tokens per call, its parts, what fills each input, and its logits."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import UnionType

from quantlab.support.amounts import counted
from quantlab.support.errors import InputError
from quantlab.tasks.decoding.feeds import Cache, Counter, Feed, Mask, Tokens
from quantlab.tasks.names import MASK_KINDS, Names
from quantlab.weights.sites.parts import in_part

_HINTS = {
    "tokens": "the input that takes token ids",
    "logits": "the output to score",
    "split_logits": "the outputs that hold the logits, in order",
    "positions": "inputs that count from 0; `lengths` count from 1",
    "masks": ", ".join(MASK_KINDS),
    "windows": "how many tokens each attends to, itself included",
    "constants": "inputs that always take one number",
    "caches": "each input, and the output that renews it",
    "parts": "the packages, in the order that they run",
}


@dataclass(frozen=True)
class Part:
    """One package of a decoder. `name` is empty if there is only one.

    A part that `takes_one` token a call while the others take more is called for each in turn.
    """

    name: str
    function: str | None
    feeds: Mapping[str, Feed]
    takes_one: bool = False

    def of_kind(self, kind: type | UnionType) -> list[str]:
        return [name for name, feed in self.feeds.items() if isinstance(feed, kind)]


@dataclass(frozen=True)
class Logits:
    """`pieces` are variables of the last part, to be joined in order, each with the axis of its
    tokens. They need not be outputs. If `are_shares`, they hold probabilities."""

    pieces: Mapping[str, int | None]
    vocabulary: int
    are_shares: bool = False


@dataclass(frozen=True)
class Interface:
    """`counts` are the numbers of tokens that a call may take, in rising order.

    A sequence has at most `length` tokens, and text is cut into windows of `window` by default.
    If it `resumes`, a call goes on from the ones before; else each starts the sequence again. Up to
    `kept` tokens, no cache has to drop any.
    """

    parts: Sequence[Part]
    logits: Logits
    counts: Sequence[int]
    length: int
    window: int
    resumes: bool
    kept: int

    @property
    def vocabulary(self) -> int:
        return self.logits.vocabulary

    @property
    def tokens(self) -> str:
        return self.parts[0].of_kind(Tokens)[0]

    def count_for(self, total: int) -> int:
        """The tokens per call for a known text: all of them, with padding, if one call can."""
        index = bisect_left(self.counts, total)
        if index < len(self.counts):
            return self.counts[index]
        return next(count for count in reversed(self.counts) if self.length % count == 0)

    def describe(self) -> str:
        least, most = self.counts[0], self.counts[-1]
        counts = counted(most, "token") if least == most else f"{least:,} to {most:,} tokens"
        kind = "probabilities" if self.logits.are_shares else "logits"
        parts = [part.name for part in self.parts if part.name]
        return (
            f"A call takes {counts}, and a text at most {self.length:,}. The "
            f"{self.vocabulary:,} {kind} are in {quoted(list(self.logits.pieces))}."
            + f" The parts run in the order {quoted(parts)}."
            * bool(parts)
        )


class DoubtError(InputError):
    """What an input or output means is not known. `parts` hold what was worked out.

    `problem` is a sentence, and `blanks` are the keys of `interface` that would settle it, each
    with the names that lack a value there.
    """

    def __init__(
        self,
        problem: str,
        blanks: Mapping[str, Sequence[str]],
        names: Names,
        parts: Sequence[Part] = (),
    ) -> None:
        self.problem, self.parts = problem, parts
        self.section = "\n".join(_section(blanks, names, parts))
        super().__init__(
            f"{problem} Put this in a recipe, and fill in or remove each `?`; for a model of "
            f"another kind, give a folder of .npz files as the data.\n{self.section}"
        )


def feeding(parts: Sequence[Part]) -> dict[str, str]:
    """How each input is fed, in words."""
    return {
        in_part(part.name, name) if part.name else name: str(feed)
        for part in parts
        for name, feed in part.feeds.items()
    }


def quoted(names: Sequence[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def _section(
    blanks: Mapping[str, Sequence[str]], names: Names, parts: Sequence[Part]
) -> Iterator[str]:
    """What the user said and what was worked out, and a `?` for each blank."""
    entries: dict[str, dict[str, object]] = {key: {} for key in vars(names)}
    for key, said in vars(names).items():
        listed = [said] if isinstance(said, str) else said or ()
        entries[key] = dict(said) if isinstance(said, Mapping) else dict.fromkeys(listed)
    for name, feed in (pair for part in parts for pair in part.feeds.items()):
        for key, value in _keys_of(feed):
            entries[key].setdefault(name, value)
    for key, lacking in blanks.items():
        is_mapping = isinstance(getattr(names, key), Mapping)
        entries[key] |= dict.fromkeys(lacking, "?") if is_mapping else {"?": None}
    yield "interface:"
    for key, entry in filter(lambda pair: pair[1], entries.items()):
        if isinstance(getattr(names, key), Mapping):
            text = f"{{{', '.join(f'{_plain(n)}: {_plain(v)}' for n, v in entry.items())}}}"
        elif key in ("tokens", "logits"):
            text = _plain(list(entry)[-1])
        else:
            text = f"[{', '.join(map(_plain, entry))}]"
        yield f"  {key}: {text}" + (f"   # {_HINTS[key]}" if key in blanks else "")


def _keys_of(feed: Feed) -> Iterator[tuple[str, object]]:
    if isinstance(feed, Tokens):
        yield "tokens", None
    elif isinstance(feed, Cache):
        yield "caches", feed.output
    elif isinstance(feed, Counter):
        yield "lengths" if feed.first else "positions", None
        yield from [("rings", feed.period)] * bool(feed.period)
    elif isinstance(feed, Mask) and feed.kind:
        yield "masks", feed.kind


def _plain(value: object) -> str:
    """As YAML, in quotes only where they are needed."""
    is_word = re.fullmatch(
        r"\?|(?!(?i:true|false|null|yes|no|on|off)$)[A-Za-z_][\w.-]*", str(value)
    )
    return str(value) if is_word else json.dumps(value)
