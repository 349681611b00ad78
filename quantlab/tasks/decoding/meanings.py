"""Working out what fills each of a decoder's other inputs: its positions and its masks.

Names are not trusted. Each meaning that an input's shape allows is tried on the graph, and one is
kept only if every attention then sees what a causal model must.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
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
        self._open = [name for name in model.inputs if name not in known]
        is_fed = self._open or any(flow.carried for flow in flows)
        groups = [(flow, ops) for flow in flows for ops in _alike(flow)] if is_fed else []
        # One attention of each group is tried for all.
        self._groups = {Trace(flow, ops[:1]): ops for flow, ops in groups}
        self._encodings = {
            name: [Encodings(flow, name) for flow in flows if name in flow.function.inputs]
            for name in self._open
        }

    def solve(
        self,
        counts: Sequence[int],
        bursts: Bursts,
        periods: Collection[int] = (),
        hint: Solution | None = None,
    ) -> Solution:
        """The feeds of an earlier solution, `hint`, are tried first."""

        @cache
        def options(name: str, may_write: bool) -> list[Computed]:
            found = candidates(self.model, name, counts, self._names, periods, may_write)
            found.sort(key=lambda feed: hint is not None and feed != hint.feeds.get(name))
            return [feed for feed in found if self._suits(name, feed, bursts)]

        # An input that long and short caches share is settled by the long ones.
        traces = [trace for trace in self._groups if trace.is_possible]
        traces.sort(key=lambda trace: -hint.slots.get(trace, 0) if hint else 0)
        solution = self._extended(Solution(dict(self.known)), traces, options, bursts)
        read = {name for trace in solution.slots for name in trace.valued}
        lacking = []
        for name in self._open:
            feed = solution.feeds.get(name)
            is_length = isinstance(feed, Mask) and feed.kind is None
            if not (name in read or is_length or (feed and self._names.says_what_fills(name))):
                solution.feeds.pop(name, None)
                if feed := self._unseen(name, options(name, False)):
                    solution.feeds[name] = feed
                else:
                    lacking.append(name)
        if lacking:
            raise UnsolvedError(self, lacking, None, solution.feeds)
        return solution

    def check_all(self, solution: Solution, bursts: Bursts) -> None:
        """Try the attentions that `solve` left out, as they look like the ones that it tried."""
        for first, attentions in self._groups.items():
            if first.caches and attentions[1:] and first in solution.slots:
                trace = Trace(first.flow, attentions[1:])
                if fault := trace.is_possible and attention_fault(trace, solution.feeds, bursts):
                    raise UnsolvedError(self, trace.inputs, fault, self.known)

    def untraced(self, solution: Solution) -> list[Trace]:
        return [trace for trace in self._groups if trace not in solution.slots]

    def _extended(
        self,
        solution: Solution,
        traces: Sequence[Trace],
        options: Callable[[str, bool], Sequence[Computed]],
        bursts: Bursts,
    ) -> Solution:
        """With feeds under which these traces pass too. A choice that suits one may have to be
        taken back, as a trace that reads only a mask's length cannot tell its kind."""
        if not traces:
            return solution
        trace, *others = traces
        unknown = [name for name in trace.inputs if name not in solution.feeds]
        choices = [options(name, name in trace.filling) for name in unknown]
        if lacking := [name for name, own in zip(unknown, choices, strict=True) if not own]:
            raise UnsolvedError(self, lacking, None, solution.feeds)
        faults, later, miswritten = list[Fault](), list[UnsolvedError](), set[object]()
        for picked in product(*choices):
            feeds = solution.feeds | dict(zip(unknown, picked, strict=True))
            if (writing := tuple(feeds[name] for name in trace.writers)) in miswritten:
                continue
            if fault := attention_fault(trace, feeds, bursts):
                faults.append(fault)
                miswritten |= {writing} if fault.is_in_writing else set()
                continue
            _, (attended,) = next(trace.run(feeds, bursts[0]))
            slots = solution.slots | {trace: attended.keys.shape[1]}
            try:
                return self._extended(Solution(feeds, slots), others, options, bursts)
            except UnsolvedError as error:
                later.append(error)
        if later:
            raise later[0]
        furthest = max(faults, key=lambda fault: (fault.calls_passed, fault.stage))
        is_said = all(map(self._names.says_what_fills, trace.inputs))
        if is_said and furthest.is_error and not furthest.calls_passed:
            # The trace itself may be at fault. If the model is, a real call will say so.
            return self._extended(solution, others, options, bursts)
        blamed = trace.writers if furthest.is_in_writing else trace.inputs
        unsettled = [name for name in blamed if name in unknown]
        raise UnsolvedError(self, unsettled or blamed, furthest, solution.feeds)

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
        is_encoded = any(own and not own.is_summed for own in self._encodings[name])
        if is_encoded and (counter := next(plain, None)):
            return counter
        if feature.default is not None:
            return Constant(Extent(input_shape(self.model, name)), feature.default, "its default")
        return None


def _alike(flow: Flow) -> Iterable[list[Op]]:
    """The attentions, in groups that read the same inputs and caches of the same shapes."""
    groups: dict[object, list[Op]] = {}
    for op in flow.attentions:
        trace = Trace(flow, [op], renews=False)
        caches = frozenset(flow.function.types[name] for name in trace.caches)
        key = (
            *trace.inputs,
            frozenset(trace.valued),
            caches,
            op.outputs[op.output],
            trace.is_possible,
        )
        groups.setdefault(key, []).append(op)
    return groups.values()
