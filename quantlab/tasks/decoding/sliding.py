"""Settling which masks have a sliding window, and how long it is.

A cache that is as short as its window shows it. One that is longer does not: only the caller's
mask hides the older tokens, so the window has to be stated.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from quantlab.mil.package import Package
from quantlab.mil.part_files import parameters
from quantlab.support.errors import InputError, warn
from quantlab.tasks.decoding.feeds import WRITING, Feed, Mask
from quantlab.tasks.decoding.interface import DoubtError, Part, quoted
from quantlab.tasks.decoding.lengths import Fit, cache_sizes
from quantlab.tasks.decoding.trace import Trace
from quantlab.tasks.names import Names

WINDOW_KEY = "co.huggingface.exporters.sliding_window"

_SLIDING = re.compile("slid|local|window|swa", re.IGNORECASE)


@dataclass(frozen=True)
class _Reach:
    """One attention mask: the `slots` that it covers, and the attentions that are its `readers`.
    It `is_exact` if it covers just a cache, with no slot for a new token that is joined to it."""

    slots: int
    readers: set[Trace]
    is_exact: bool


def with_windows(package: Package, parts: Sequence[Part], found: Fit, names: Names) -> list[Part]:
    masks: dict[str, _Reach] = {}
    for solution in found.solutions:
        for trace in solution.slots:
            for name in sorted(trace.valued):
                feed = solution.feeds[name]
                if isinstance(feed, Mask) and feed.kind not in (None, *WRITING):
                    slots = found.slots.get(trace, found.length)
                    readers = {trace, *(masks[name].readers if name in masks else ())}
                    is_exact = slots in cache_sizes(trace) and feed.order != "earlier"
                    masks[name] = _Reach(slots, readers, is_exact)
    windows = _windows(package, masks, found.length, found.counts[-1], names, parts)

    def narrowed(name: str, feed: Feed) -> Feed:
        return replace(feed, window=windows.get(name)) if isinstance(feed, Mask) else feed

    return [replace(p, feeds={n: narrowed(n, f) for n, f in p.feeds.items()}) for p in parts]


def _windows(
    package: Package,
    masks: Mapping[str, _Reach],
    length: int,
    count: int,
    names: Names,
    parts: Sequence[Part],
) -> Mapping[str, int]:
    """The window of each mask that needs one. `count` is the most tokens in a call."""

    def doubt(doubted: Sequence[str], why: str) -> DoubtError:
        problem = f"quantlab cannot tell how many tokens {quoted(doubted)} lets a token see: {why}."
        return DoubtError(problem, {"windows": doubted}, names, parts)

    if others := [name for name in names.windows if name not in masks]:
        raise InputError(
            f"{quoted(others)} is no attention mask; remove it from `interface.windows`."
        )
    stated = _stated(package)
    windows = dict(names.windows)
    short = [name for name in masks if masks[name].slots < length]
    long = [name for name in masks if name not in short]
    hinted = [name for name in long if _SLIDING.search(name)]
    for name in (name for name in (*short, *hinted) if name not in windows):
        if stated:
            windows[name] = stated
        elif name in hinted:
            raise doubt([name], "its name speaks of a sliding window, but the package states none")
        elif count > 1:
            raise doubt([name], "its cache is shorter than the context, and a call has many tokens")
        elif not masks[name].is_exact:
            warn(
                f"the mask '{name}' is taken to have a sliding window of {masks[name].slots} "
                "tokens, one more than its cache holds; state the window under `interface.windows`."
            )
    if not windows.keys() & set(long):
        apart = [
            a for a in long if any(masks[a].readers.isdisjoint(masks[b].readers) for b in long)
        ]
        if apart:
            raise doubt(apart, "different layers read them, so one may have a sliding window")
        if long and stated and stated < length and not short:
            raise doubt(long, f"the package states a window of {stated}, but not for which mask")
    return windows


def _stated(package: Package) -> int | None:
    value = package.metadata.get(WINDOW_KEY) or parameters(package).get("sliding_window")
    return int(str(value)) if str(value).isdecimal() else None
