"""Calling a model many times while some inputs, such as an encoder's outputs, stay the same."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from quantlab.runtime.executor import Executor, Watchers, Weights
from quantlab.runtime.graph import downstream, part_of, reads
from quantlab.runtime.model import Model

Call = Callable[[Mapping[str, Any]], Mapping[str, Any]]


class Repeated:
    """Ops that read only the inputs `fixed` run once for all calls. A pipeline is run whole."""

    def __init__(self, model: Model, fixed: Collection[str]) -> None:
        self._model = model
        is_split = fixed and len(model.executors) == 1 and not model.runs_whole
        self._split = _split(model.executors[0], fixed) if is_split else None

    def start(
        self,
        fixed: Mapping[str, Any],
        weights: Weights | None = None,
        watchers: Watchers | None = None,
    ) -> Call:
        """A function from the other inputs to the outputs."""
        if self._split is None:
            return lambda values: self._model.forward({**values, **fixed}, weights, watchers)
        once, each = self._split
        known = {**fixed, **once.start(fixed, weights, watchers).finish()}
        return lambda values: each.start({**values, **known}, weights, watchers).finish()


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
