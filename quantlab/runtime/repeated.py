"""Calling a model many times while some inputs, such as an encoder's outputs, stay the same."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from quantlab.runtime.executor import Executor, Watchers, Weights
from quantlab.runtime.graph import downstream, part_of, reads

Call = Callable[[Mapping[str, Any]], Mapping[str, Any]]


class Repeated:
    """Ops that read only the inputs `fixed` run once for all calls."""

    def __init__(self, executor: Executor, fixed: Collection[str]) -> None:
        self._once: Executor | None
        self._once, self._each = _split(executor, fixed) if fixed else (None, executor)

    def start(
        self,
        fixed: Mapping[str, Any],
        weights: Weights | None = None,
        watchers: Watchers | None = None,
    ) -> Call:
        """A function from the other inputs to the outputs."""
        shared = self._once.start(fixed, weights, watchers).finish() if self._once else {}
        known = {**fixed, **shared}
        return lambda values: self._each.start({**values, **known}, weights, watchers).finish()


def _split(plain: Executor, fixed: Collection[str]) -> tuple[Executor, Executor]:
    function = plain.function
    changing = downstream(function, function.inputs.keys() - set(fixed))
    ops = function.block.ops
    each = part_of(
        function, [op for op in ops if not changing.isdisjoint(reads(op))], function.block.outputs
    )
    shared = [name for name in each.inputs if name not in function.inputs]
    once = part_of(function, [op for op in ops if changing.isdisjoint(reads(op))], shared)
    first, second = (Executor(f, plain.device, plain.precision, beside=plain) for f in (once, each))
    return first, second
