"""Working out what fills each of a decoder's other inputs: its positions and its masks.

Names are not trusted. Each meaning that an input's shape allows is tried on the graph, and one is
kept only if every attention then sees what a causal model must.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

from quantlab.mil.program import Op
from quantlab.runtime.model import Model
from quantlab.tasks.calls import input_shape
from quantlab.tasks.decoding.candidates import candidates
from quantlab.tasks.decoding.feeds import Computed, Constant, Counter, Extent, Feed, Mask
from quantlab.tasks.decoding.flow import Flow
from quantlab.tasks.decoding.probes import Bursts, Encodings, Fault, attention_fault
from quantlab.tasks.decoding.trace import Trace
from quantlab.tasks.names import Names

_MOST_COPIES = 4
"""Positions may come once for each section of a rotary embedding, but not for each channel."""


class UnsolvedError(Exception):
    """No meaning of `inputs` passes. `feeds` holds what was known by then."""

    def __init__(
        self,
        puzzle: "Puzzle",
        inputs: Sequence[str],
        fault: Fault | None,
        feeds: Mapping[str, Feed],
    ) -> None:
        self.puzzle, self.inputs, self.fault, self.feeds = puzzle, inputs, fault, feeds


@dataclass(frozen=True)
class Solution:
    """`slots` is how many keys each trace attends over in the first call."""

    feeds: dict[str, Feed]
    slots: dict[Trace, int] = field(default_factory=dict)


class Puzzle:
    """One package. `known` are the feeds that need no trial, and `flows` its programs."""

    def __init__(
        self, model: Model, flows: Sequence[Flow], known: Mapping[str, Feed], names: Names
    ) -> None:
        self.model, self.flows, self.known, self._names = model, flows, known, names
        self.open = [name for name in model.inputs if name not in known]
        has_caches = any(flow.carried for flow in flows)
        alike = (
            [group for flow in flows for group in _alike(flow)] if self.open or has_caches else []
        )
        self.traces = [Trace(flow, attentions[:1]) for flow, attentions in alike]
        self.traces = [trace for trace in self.traces if trace.is_possible]
        self._groups = alike
        self._encodings = {
            name: [Encodings(flow, name) for flow in flows if name in flow.function.inputs]
            for name in self.open
        }

    def solve(
        self,
        counts: Sequence[int],
        bursts: Bursts,
        periods: Collection[int] = (),
        hint: Solution | None = None,
    ) -> Solution:
        """The feeds of an earlier solution, `hint`, are tried first."""
        solution = Solution(dict(self.known))
        feeds, slots = solution.feeds, hint.slots if hint else {}

        def options(name: str, is_writer: bool) -> list[Computed]:
            found = candidates(self.model, name, counts, self._names, periods, is_writer)
            found.sort(key=lambda feed: hint is not None and feed != hint.feeds.get(name))
            return [feed for feed in found if self._suits(name, feed, bursts)]

        # An input that long and short caches share is settled by the long ones.
        for trace in sorted(self.traces, key=lambda own: -slots.get(own, 0)):
            unknown = [name for name in trace.inputs if name not in feeds]
            choices = {name: options(name, name in trace.writers) for name in unknown}
            chosen = self._choose(trace, feeds, choices, bursts)
            if chosen is not None:
                feeds |= chosen
                _, (attended,) = next(trace.run(feeds, bursts[0]))
                solution.slots[trace] = attended.keys.shape[1]
        for name in [name for name in self.open if name not in feeds]:
            if (feed := self._unseen(name, options(name, False))) is None:
                raise UnsolvedError(self, [name], None, feeds)
            feeds[name] = feed
        return solution

    def check_all(self, solution: Solution, bursts: Bursts) -> None:
        """`solve` tries one of each group of attentions that look alike. This tries them all."""
        for flow, attentions in self._groups:
            if (
                flow.carried
                and attentions[1:]
                and any(t.attentions[0] is attentions[0] for t in solution.slots)
            ):
                trace = Trace(flow, attentions)
                if fault := trace.is_possible and attention_fault(trace, solution.feeds, bursts):
                    raise UnsolvedError(self, trace.inputs, fault, self.known)

    def _choose(
        self,
        trace: Trace,
        feeds: Mapping[str, Feed],
        choices: Mapping[str, Sequence[Computed]],
        bursts: Bursts,
    ) -> dict[str, Computed] | None:
        """None if the trace cannot be run, and the user has said what its inputs take."""
        if lacking := [name for name, own in choices.items() if not own]:
            raise UnsolvedError(self, lacking, None, feeds)
        faults, miswritten = [], set()
        for picked in product(*choices.values()):
            chosen = dict(zip(choices, picked, strict=True))
            writing = tuple(chosen.get(name) for name in trace.writers)
            if writing not in miswritten:
                if (fault := attention_fault(trace, {**feeds, **chosen}, bursts)) is None:
                    return chosen
                faults.append(fault)
                miswritten |= {writing} if fault.is_in_writing else set()
        is_said = all(map(self._names.says_what_fills, trace.inputs))
        if is_said and all(fault.is_error and not fault.calls_passed for fault in faults):
            return None
        furthest = max(faults, key=lambda fault: (fault.calls_passed, fault.stage))
        blamed = trace.writers if furthest.is_in_writing else trace.inputs
        unsettled = [name for name in blamed if name in choices]
        raise UnsolvedError(self, unsettled or blamed, furthest, feeds)

    def _suits(self, name: str, feed: Computed, bursts: Bursts) -> bool:
        calls = [call for burst in bursts for call in burst]
        shapes = (feed.shape(*c) if isinstance(feed, Mask) else feed.extent.of(c[1]) for c in calls)
        if not all(map(self.model.input_shapes(name).allows, shapes)):
            return False
        if not isinstance(feed, Counter):
            return True
        is_free = not feed.period or name in self._names.rings
        return all(
            (is_free or own.allows_ring(feed.period or 0)) and not own.fault(feed, bursts)
            for own in self._encodings[name]
        )

    def _unseen(self, name: str, options: Sequence[Computed]) -> Feed | None:
        """For an input that no attention depends on: what the user says, a position that is
        encoded as one, or the default of an optional input."""
        feature = self.model.input_features[name]
        if self._names.says_what_fills(name):
            return next(iter(options), None)
        counters = (own for own in options if isinstance(own, Counter))
        plain = (own for own in counters if math.prod(own.extent.of(1)) <= _MOST_COPIES)
        if any(self._encodings[name]) and (counter := next(plain, None)):
            return counter
        if feature.default is not None:
            return Constant(Extent(input_shape(self.model, name)), feature.default, "its default")
        return None


def _alike(flow: Flow) -> Iterator[tuple[Flow, list[Op]]]:
    """The attentions, in groups that read the same inputs and caches of the same shapes."""
    groups: dict[object, list[Op]] = {}
    for op in flow.attentions:
        trace = Trace(flow, [op], renews=False)
        caches = frozenset(flow.function.types[name] for name in trace.caches)
        key = *trace.inputs, caches, op.outputs[op.output], trace.is_possible
        groups.setdefault(key, []).append(op)
    return ((flow, ops) for ops in groups.values())
