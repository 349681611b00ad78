"""The float model, run one step ahead of a partly quantized one, to compare the two."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from quantlab.fitting.statistics.taps import Tap
from quantlab.mil.program import Op
from quantlab.runtime.executor import Weights
from quantlab.runtime.store import SMALLEST_MAPPED, kept
from quantlab.support.errors import warn
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.runner import Runner

MAX_HELD_BYTES = 2**31

Reading = tuple[Op, str]
"""An op, and the parameter through which it reads a value."""


class FloatStream:
    """Holds what the float model gives each op until the quantized model gets there.

    Both call their recorder in one order, so the values pair up first in, first out. `alone` are
    the taps whose sums belong to one weight, which may then make up for its residual stream.
    """

    def __init__(
        self,
        runner: Runner,
        samples: Sequence[Sample],
        taps: Sequence[Tap],
        alone: Collection[Tap],
        weights: Weights,
    ) -> None:
        top = {op for function in {tap.use.function for tap in taps} for op in function.block.ops}
        # The two models may take different branches, so nothing inside one is compared.
        self._parameters: dict[Op, set[str]] = defaultdict(set)
        for tap in (tap for tap in taps if tap.use.op in top):
            self._parameters[tap.use.op].add(tap.activation)
        self._streams = {tap: reading for tap in alone if (reading := _residual_of(tap))}
        for op, parameter in self._streams.values():
            self._parameters[op].add(parameter)
        self.ops = {*self._parameters, *(tap.use.op for tap in taps)}
        self._held: dict[Op, deque[dict[str, Tensor]]] = defaultdict(deque)
        self._held_bytes, self._dropped = 0, set[Op]()
        self._current: Mapping[str, Tensor] = {}
        self._stream_gaps: dict[Tap, deque[Tensor | None]] = defaultdict(deque)
        self._passes = runner.record_ops(samples, self.ops, self._hold, weights)

    def ahead_of(self, passes: Iterator[set[Op]]) -> Iterator[set[Op]]:
        for _ in self._passes:
            yield next(passes)
            self._held.clear()
            self._held_bytes = 0

    def compare(self, op: Op, arguments: Mapping[str, Any]) -> None:
        """Take up the float values that belong to this call of the quantized model."""
        self._current = self._held[op].popleft() if self._held[op] else {}
        for tap, (reader, parameter) in self._streams.items():
            if reader is op:
                expected, actual = self._current.get(parameter), _operand(arguments[parameter])
                if expected is None or expected.shape != actual.shape:
                    self._stream_gaps[tap].append(None)
                else:
                    self._stream_gaps[tap].append(kept(expected - actual))

    def gaps(self, tap: Tap, arguments: Mapping[str, Any], rows: Tensor) -> dict[str, Tensor]:
        """The float model's input rows and residual stream, less the quantized model's."""
        stream = self._stream_gaps[tap].popleft() if self._stream_gaps[tap] else None
        expected = self._current.get(tap.activation)
        if expected is None or expected.shape != arguments[tap.activation].shape:
            return {}
        gaps = {"inputs": tap.rows({**arguments, tap.activation: expected}) - rows}
        if stream is not None and stream.numel() == rows.shape[1] * len(arguments["weight"]):
            gaps["residual"], weight = stream.reshape(1, rows.shape[1], -1), arguments["weight"]
            if len(weight) <= weight.shape[1]:
                moved = gaps.pop("inputs").to(weight.dtype) @ weight.T
                gaps["residual"] = gaps["residual"] + moved
        return gaps

    def _hold(self, op: Op, sample: Sample, arguments: Mapping[str, Any]) -> None:
        if op in self._dropped:
            return
        values = {name: kept(_operand(arguments[name])) for name in self._parameters.get(op, ())}
        self._held[op].append(values)
        self._held_bytes += _unbounded_bytes(values)
        if self._held_bytes > MAX_HELD_BYTES:
            self._held_bytes -= sum(map(_unbounded_bytes, self._held.pop(op)))
            self._dropped.add(op)
            warn(
                "some layers are not corrected for upstream error, as their inputs on all the "
                f"calibration samples take over {MAX_HELD_BYTES >> 30} GiB; use fewer samples."
            )


def _unbounded_bytes(values: Mapping[str, Tensor]) -> int:
    """The store does not bound small tensors, such as those of a decoder that is stepped."""
    return sum(value.nbytes for value in values.values() if value.nbytes < SMALLEST_MAPPED)


def _operand(argument: Tensor | tuple[Tensor]) -> Tensor:
    """An op that is mapped over a decoder's positions is given each operand in a tuple."""
    return argument[0] if isinstance(argument, tuple) else argument


def _residual_of(tap: Tap) -> Reading | None:
    """Where a stream that a `linear`'s output is simply added to was last read before it."""
    function, op = tap.use.function, tap.use.op
    readers = function.consumers(op.output)
    if op.type != "linear" or op not in function.block.ops or len(readers) != 1:
        return None
    total, parameter = readers[0]
    stream = total.argument("y" if parameter == "x" else "x") if total.type == "add" else None
    if not isinstance(stream, str) or function.types[stream] != function.types[op.output]:
        return None
    producer = function.producers.get(stream)
    if producer is not None and producer.is_constant:
        return None
    # A `matmul` may be fused into attention, and is then never reached.
    ops = function.block.ops
    before = {other for other in ops[: ops.index(op) + 1] if other.type != "matmul"}
    earlier = [(r, p) for r, p in function.consumers(stream) if r in before and p in ("x", "y")]
    return earlier[-1] if earlier else None
