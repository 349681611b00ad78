"""Run with gradients in bounded memory.

Autograd keeps every weight and activation that it needs, whatever the store drops. So it is given
a way to read each weight again in place of the weight. And a function runs in blocks: once
activations fill the store, a block keeps only its inputs and is run again in the backward pass.
The graph is the same either way, and so are the gradients.
"""

import math
from bisect import bisect
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from quantlab.mil.program import Op
from quantlab.runtime import store
from quantlab.runtime.graph import reads
from quantlab.runtime.state import StateCell

if TYPE_CHECKING:
    from quantlab.runtime.executor import Execution, Executor

LARGEST_BLOCK = 2**28
"""The most bytes of weights and results in a block, unless one op has more."""

_MOST_BLOCKS = 200
"""Each block's inputs are kept, so very many small ones would save nothing."""

_UNKNOWN_SIZE = 256


def advance_in_blocks(execution: "Execution") -> None:
    sizes, live = execution.executor.step_bytes
    most = max(min(LARGEST_BLOCK, store.room() / 8), sizes[-1] / _MOST_BLOCKS)
    while (start := execution.position) < len(live) - 1:
        end = max(start + 1, bisect(sizes, sizes[start] + most) - 1)
        if end < len(live) - 1:
            # Cut where least is live, which in a transformer is between its layers.
            end = min(range(end, (start + end) // 2, -1), key=live.__getitem__)
        if store.make_room(sizes[end] - sizes[start] + most, store.clock()):
            _advance_keeping_activations(execution, end)
        else:
            _advance_keeping_inputs(execution, end)


def step_bytes(executor: "Executor") -> tuple[list[int], list[int]]:
    """Before each step and after the last: the bytes of all results and constants so far, and of
    the results that are live."""
    function, made, live = executor.function, [0], [0]

    def size(name: str) -> int:
        return 4 * math.prod(n or _UNKNOWN_SIZE for n in function.types[name].shape or ())

    for step in executor.steps[function.block]:
        constants = (
            n for n in reads(step.op) if (p := function.producers.get(n)) and p.is_constant
        )
        results = sum(map(size, step.op.outputs))
        made.append(results + sum(map(size, constants)))
        live.append(results - sum(map(size, step.last_reads)))
    return list(accumulate(made)), list(accumulate(live))


def _advance_keeping_activations(execution: "Execution", end: int) -> None:
    readers: WeakKeyDictionary[Any, Callable[[], Tensor]] = WeakKeyDictionary()

    def note(value: Any, read: Callable[[], Tensor]) -> None:
        if isinstance(value, Tensor) and value.nbytes >= store.SMALLEST_MAPPED:
            readers[value.untyped_storage()] = read

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if (read := readers.get(tensor.untyped_storage())) is None:
            return store.counted(tensor.detach()).detach
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: read().detach().as_strided(*view)

    execution.note_constant = note
    try:
        with saved_tensors_hooks(pack, lambda unpack: unpack()):
            execution.advance(end)
    finally:
        execution.note_constant = None
        readers.clear()


def _advance_keeping_inputs(execution: "Execution", end: int) -> None:
    # `run` must not refer to its own results: Python cannot collect a cycle through autograd.
    cells = {n: value for n, value in execution.values.items() if isinstance(value, StateCell)}
    start, states, marked = copy(execution), list(cells), set[Op]()
    start.values = execution.values | {name: cell.value for name, cell in cells.items()}
    start.observers = {op: partial(_noting, see, marked, op) for op, see in start.observers.items()}

    def run() -> tuple[dict[str, Any], dict[str, StateCell]]:
        own, fresh = copy(start), {name: StateCell(start.values[name]) for name in states}
        own.values = start.values | fresh
        own.advance(end)
        # The second time nobody is told, but the same results must need gradients.
        start.watchers, start.observers = {}, dict.fromkeys(marked, lambda _, r: r.requires_grad_())
        return own.values, fresh

    values, after = checkpoint(run, use_reentrant=False)
    for name, cell in cells.items():
        cell.value = after[name].value
    for value in start.values.values():
        store.counted(value)
    execution.values = {name: cells.get(name, value) for name, value in values.items()}
    execution.position = end


def _noting(
    see: Any, marked: set[Op], op: Op, arguments: Mapping[str, Any], result: Tensor
) -> None:
    see(arguments, result)
    marked.update([op] * result.requires_grad)
