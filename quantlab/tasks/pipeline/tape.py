"""Record the calls that the user's function makes on one sample, in bounded memory.

A loop that follows its own outputs makes other calls on a quantized model, which then cannot be
compared with the float model's. So calibration and the search replay the float model's calls.
Where one part's output was passed to another, a replay passes on its own, with its errors.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from quantlab.runtime.store import kept
from quantlab.tasks.pipeline.parts import Arrays
from quantlab.tasks.pipeline.views import Sought, Source, View

_VERSION = 1
"""Part of the cache key: raise it when the same calls would give another tape."""

_BYTES_A_CALL = 2**23
"""The room for each call that may be kept. Fewer are kept of larger ones."""

_ALIGNMENT = 16
_GOLDEN = (5**0.5 - 1) / 2
"""Its multiples fall evenly modulo 1, and keep in step with no loop of the user's."""


@dataclass(frozen=True)
class Link:
    """An input that is a view of the output or state `name` of an earlier call, of this `shape`."""

    call: "Call"
    name: str
    shape: tuple[int, ...]
    view: View


@dataclass(eq=False)
class Call:
    """Each input and state is either `given` or in `links`. `size` is the bytes in and out."""

    part: str
    number: int
    given: dict[str, np.ndarray]
    links: Mapping[str, Link]
    size: int

    @cached_property
    def parts(self) -> set[str]:
        """Its own, and those that it depends on."""
        return {self.part}.union(*(link.call.parts for link in self.links.values()))


@dataclass(frozen=True)
class Tape:
    """The `calls` that were kept, in order, of `counts` by part. `digest` covers all of them.

    The `inner` outputs, as `part.output`, only lead to others.
    """

    calls: Sequence[Call]
    counts: Mapping[str, int]
    inner: Collection[str]
    digest: str


def with_sources(calls: Iterable[Call]) -> list[Call]:
    """The calls and all that they depend on, in order."""
    found, left = set[Call](), list(calls)
    while left:
        if (call := left.pop()) not in found:
            found.add(call)
            left += (link.call for link in call.links.values())
    return sorted(found, key=lambda call: call.number)


class TapeRecorder:
    """A `Listener` that keeps up to `most` calls of each part, spread over the whole loop.

    Samples with another `phase`, from 0 to 1, keep other steps of it. An output that returns to its
    own part, as a cache does, is recorded and not linked, so a call depends on only a few others.
    """

    def __init__(self, most: int, phase: float) -> None:
        self._most, self._phase = most, phase
        self._counts: Counter[str] = Counter()
        self._chosen: dict[str, list[tuple[float, Call]]] = defaultdict(list)
        self._latest: dict[str, tuple[Call, dict[str, Source]]] = {}
        self._returning: dict[str, set[str]] = defaultdict(set)
        self._hash = hashlib.sha256(f"{_VERSION} {most} {phase}".encode())

    def __call__(self, part: str, given: Arrays, made: Arrays) -> None:
        earlier = self._latest[part][0].given if part in self._latest else {}
        values, links = {}, {}
        for name, value in given.items():
            if name in earlier and np.array_equal(earlier[name], value):
                values[name] = earlier[name]
                self._note(part, name, "as before")
                continue
            link = self._origin(part, value)
            if link is None:
                self._note(part, name, value.shape, hashlib.sha256(value.tobytes()).digest())
            else:
                # Unlike its values, the origin of an input is the same on every machine.
                self._note(part, name, link.call.number, link.name, link.view)
            if link and link.call.part == part:
                self._returning[part].add(link.name)
            if link and part not in link.call.parts:
                links[name] = link
            else:
                values[name] = value.copy()
        size = sum(value.nbytes for value in (*values.values(), *made.values()))
        call = Call(part, self._counts.total(), values, links, size)
        floats = {name: Source(value) for name, value in made.items() if value.dtype.kind == "f"}
        self._latest[part] = call, floats
        self._offer(call)

    def finish(self) -> Tape:
        calls = with_sources(call for own in self._chosen.values() for _, call in own)
        stored = _kept_together({id(own): own for call in calls for own in call.given.values()})
        for call in calls:
            call.given = {name: stored[id(value)] for name, value in call.given.items()}
        inner = {(link.call.part, link.name) for call in calls for link in call.links.values()}
        for part, names in self._returning.items():
            if self._latest[part][1].keys() <= names:
                # Such a part, like a diffusion step with its scheduler, has nothing else to show.
                inner -= {(part, name) for name in names}
            else:
                inner |= {(part, name) for name in names}
        return Tape(calls, self._counts, set(map(".".join, inner)), self._hash.hexdigest())

    def _note(self, *facts: object) -> None:
        self._hash.update(repr(facts).encode())

    def _origin(self, part: str, value: np.ndarray) -> Link | None:
        """Among what the latest call of each part made."""
        if value.dtype.kind != "f" or not (sought := Sought(value)).is_distinctive:
            return None
        others = [own for name, own in self._latest.items() if name != part]
        whole = [*others, *filter(None, [self._latest.get(part)])]
        for find, calls in ((sought.as_whole, whole), (sought.within, others)):
            for call, sources in calls:
                for name, source in sources.items():
                    if view := find(source):
                        return Link(call, name, source.shape, view)
        return None

    def _offer(self, call: Call) -> None:
        chosen = self._chosen[call.part]
        chosen.append(((self._phase + _GOLDEN * self._counts[call.part]) % 1, call))
        chosen.sort(key=lambda pair: pair[0])
        self._counts[call.part] += 1
        del chosen[self._most :]
        # One call is kept whatever its size, with those that it depends on.
        room = _size(chosen[:1]) + (self._most - 1) * _BYTES_A_CALL
        while _size(chosen) > room:
            chosen.pop()


def _kept_together(arrays: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
    """In one block, as the store does not bound small arrays, and a process can map few files."""
    starts = [0, *accumulate(-(-own.nbytes // _ALIGNMENT) * _ALIGNMENT for own in arrays.values())]

    def views(block: np.ndarray) -> dict[int, np.ndarray]:
        places = zip(arrays.items(), starts, strict=False)
        return {key: np.ndarray(own.shape, own.dtype, block, at) for (key, own), at in places}

    block = np.zeros(starts[-1], np.uint8)
    for key, view in views(block).items():
        view[...] = arrays[key]
    return views(kept(block, is_cold=True))


def _size(chosen: Iterable[tuple[float, Call]]) -> int:
    return sum(call.size for call in with_sources(call for _, call in chosen))
