"""Finding how many tokens a decoder holds, with the feeds that work up to the last of them."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

import torch

from quantlab.mil.constexpr import constant_value
from quantlab.tasks.decoding.feeds import Call, Mask
from quantlab.tasks.decoding.meanings import Puzzle, Solution, UnsolvedError
from quantlab.tasks.decoding.probes import Bursts
from quantlab.tasks.decoding.sizes import sizes
from quantlab.tasks.decoding.trace import Trace

_FEW = 3
"""So many tokens tell a call's first position from its last, and show a mask's direction."""


@dataclass(frozen=True)
class Fit:
    """See `Interface`. `slots` is how many keys each trace attends over, if that does not grow."""

    solutions: Sequence[Solution]
    counts: Sequence[int]
    length: int
    resumes: bool
    kept: int
    slots: dict[Trace, int]


@torch.no_grad()
def fit(puzzles: Sequence[Puzzle], counts: Sequence[int]) -> Fit:
    """A first call shows the sizes of the caches. Calls around their ends then settle the rest."""
    few = _few(counts)
    firsts = [puzzle.solve(counts, [[(0, few)]]) for puzzle in puzzles]
    if not any(puzzle.model.states or flow.carried for puzzle in puzzles for flow in puzzle.flows):
        return Fit(firsts, counts, counts[-1], False, counts[-1], {})
    slots = {t: n for first in firsts for t, n in first.slots.items() if not _grows(t, n, few)}
    # Attention spans more than a cache if the new tokens are joined to it.
    held = {
        t: [n for n in (size, size - few) if n in cache_sizes(t)] or [size]
        for t, size in slots.items()
    }
    lengths = _lengths(puzzles, firsts, held)
    failures = []
    for length in lengths:
        short = sorted(
            {own[0] for own in held.values() if own[0] < length and own[0] not in lengths}
        )
        # A call of many tokens could overrun a short cache.
        usable = [1] if short and 1 in counts else counts[: bisect_right(counts, length)]
        if not usable:
            continue
        if not any(length % count == 0 for count in usable):
            length -= length % usable[-1]
        try:
            bursts = _bursts(usable, length, short)
            solutions = [
                p.solve(usable, bursts, short, f) for p, f in zip(puzzles, firsts, strict=True)
            ]
            for puzzle, solution in zip(puzzles, solutions, strict=True):
                puzzle.check_all(solution, bursts[:1])
        except UnsolvedError as error:
            failures.append(error)
            if len(usable) > 1 and usable[-1] == length and not short:
                # Some graphs start at their first slot in every call.
                with suppress(UnsolvedError):
                    whole = [p.solve(usable, [[(0, few)], [(0, length)]]) for p in puzzles]
                    return Fit(whole, usable, length, False, length, slots)
        else:
            spans = {t: n for own in solutions for t, n in own.slots.items() if t in slots}
            return Fit(solutions, usable, length, True, min([length, *short]), spans)
    if failures:
        raise failures[0]
    return Fit(firsts, counts[:1], counts[0], False, counts[0], slots)


def _few(counts: Sequence[int]) -> int:
    return next((count for count in counts if count >= _FEW), counts[-1])


def _grows(trace: Trace, slots: int, count: int) -> bool:
    """Whether attention spans only the tokens so far."""
    return not trace.caches or (slots <= count + 1 and not _declared_spans(trace))


def _declared_spans(trace: Trace) -> list[int]:
    """The keys that the graph declares for an attention, and one fewer; nothing if they vary."""
    function, (op,) = trace.flow.function, trace.attentions
    axis = -2 if "key" in op.inputs else constant_value(function, op.argument("axis"))
    shape = function.type_of(op.inputs["key" if "key" in op.inputs else "x"][0]).shape
    span = shape and shape[-1 if axis is None else int(axis)]
    return [span, span - 1] if span else []


def cache_sizes(trace: Trace) -> set[int]:
    return {size for name in trace.caches for size in trace.flow.function.types[name].fixed_shape}


def _lengths(
    puzzles: Sequence[Puzzle], firsts: Sequence[Solution], held: dict[Trace, list[int]]
) -> list[int]:
    """Those that the decoder might have, longest first."""
    traces = [trace for first in firsts for trace in first.slots]
    if traces and all(trace in held for trace in traces):
        # A cache that shifts may hold a call's tokens fewer than the context, which is rounder.
        longest = max(held, key=held.__getitem__)
        span = next(first.slots[longest] for first in firsts if longest in first.slots)
        return sorted(
            {span, *held[longest]}, key=lambda n: (n & -n, n in held[longest]), reverse=True
        )
    # Any axis of a cache may be its slots, and a mask that grows may stop short of them.
    types = [p.model.inputs.get(n) or p.model.states[n] for p in puzzles for n in _stores(p)]
    found = {size for kind in types for size in kind.fixed_shape}
    limits = [
        sizes(puzzle.model, name)[feed.slots][-1] - feed.spare
        for puzzle, first in zip(puzzles, firsts, strict=True)
        for name, feed in first.feeds.items()
        if isinstance(feed, Mask) and feed.spare is not None
    ]
    unseen = [t for p, first in zip(puzzles, firsts, strict=True) for t in p.untraced(first)]
    found = found.intersection(span for trace in unseen for span in _declared_spans(trace)) or found
    most = min(limits, default=max(found))
    return sorted({min(size, most) for size in found if size > 1}, reverse=True)


def _stores(puzzle: Puzzle) -> list[str]:
    carried = (name for flow in puzzle.flows for name in flow.carried)
    return [*puzzle.model.states, *(name for name in carried if name in puzzle.model.inputs)]


def _bursts(counts: Sequence[int], length: int, short: Sequence[int]) -> Bursts:
    """The first calls, those on either side of the end of each short cache, and the last."""
    least = counts[0]

    def burst(start: int, *own: int) -> list[Call]:
        starts = accumulate(own, initial=start)
        return [call for call in zip(starts, own, strict=False) if sum(call) <= length]

    starts = [*((size // least - 1) * least for size in short), length - 2 * least]
    later = [burst(start, least, least, least) for start in starts if start > 0]
    return [burst(0, _few(counts), least, least), *later]
