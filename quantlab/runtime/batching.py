"""Running a cached decoder's graph for all the calls of a known text at once.

Every call writes its slots of one shared cache, and the graph's own mask hides the future.
That the mask does so cannot be seen from the graph, so callers compare with a few real calls.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from quantlab.mil.program import Block, Function, Op
from quantlab.runtime.batched_ops import batched
from quantlab.runtime.cache_writes import Blends, UnbatchableError, find_write, read_widest
from quantlab.runtime.executor import Executor, Instruction
from quantlab.runtime.fused_attention import Attention, as_attention
from quantlab.runtime.graph import PRODUCTS, downstream, needed_ops, part_of, reads
from quantlab.runtime.signatures import as_is


@dataclass(frozen=True)
class Batching:
    """A graph cut after its last use of a cache. `tail` treats each call alone, so its large
    logits can be made a few calls at a time.

    `varying` are the variables with the calls on a new first axis. `writes` holds the function of
    each op that makes a cache from such variables, and `fused` that of each fused attention.
    """

    body: Function
    tail: Function
    varying: Collection[str]
    writes: Mapping[Op, Callable[..., Tensor]]
    fused: Mapping[Op, Attention]


class BatchedExecutor(Executor):
    """Runs a part of a `Batching`, at the precision and with the constants of `plain`."""

    def __init__(self, part: Function, batching: Batching, plain: Executor) -> None:
        self._batching = batching
        super().__init__(part, plain.device, plain.precision, beside=plain, fuses=False)

    def _step(self, op: Op, last_reads: list[str]) -> Instruction:
        step, varying = super()._step(op, last_reads), self._batching.varying
        if op in self._batching.writes:
            # A write takes the bounds of its slice as tensors, as there is a row per call.
            bounds = [name for name in ("begin", "end") if name in op.inputs]
            bound = [entry for entry in step.bound if entry[0] not in bounds]
            bound += [(name, as_is, op.inputs[name]) for name in bounds]
            return replace(step, function=self._batching.writes[op], bound=bound)
        if op in self._batching.fused:
            step = replace(step, function=self._batching.fused[op])
        if any(name in varying for name in op.reads()):
            return batched(step, self.function, varying)
        return step


def shape_input(name: str) -> str:
    """The input of a `Batching` that takes each call's own shape of an input that grows."""
    return f"{name}.shape"


def batch_calls(
    function: Function,
    *,
    tokens: Collection[str],
    by_call: Collection[str],
    growing: Collection[str],
    caches: Collection[str],
    results: Sequence[str],
    window: int,
    fuse: bool,
) -> Batching:
    """Plan the batching of a function that has no states. The collections hold its inputs.

    `tokens` take tokens, or values made from them. Those of `by_call` that are `growing` are
    padded to the longest call's shape. `fuse` joins the ops of attention into one, which leaves
    out their rounding to fp16.
    """
    function = _with_shape_inputs(function, growing)
    varying, cached = {*tokens, *by_call, *map(shape_input, growing)}, set(caches)
    blends = Blends(function, cached, varying, downstream(function, tokens, stop=("shape",)))
    ops, writes, fused = [], {}, {}
    for op in function.block.ops:
        if not op.is_constant and op.type != "shape":
            op, write = blends.take(op) or (op, find_write(op, cached, varying))
            if growing and _reads_up_to_position(op, cached, varying):
                write = read_widest
            if write:
                writes[op] = partial(write, window)
                cached.update(op.outputs)
            elif not varying.isdisjoint(reads(op)):
                varying.update(op.outputs)
                attention = as_attention(function, op) if fuse else None
                if attention and _attends_to_cache(attention.op, cached, varying):
                    op = attention.op
                    fused[op] = attention
            elif not cached.isdisjoint(reads(op)):
                cached.update(op.outputs)
        ops.append(op)

    ops = [op for op in needed_ops(ops, results) if not op.is_constant]
    cut = 0
    for index, op in enumerate(ops):
        varies, meets_cache = (not names.isdisjoint(reads(op)) for names in (varying, cached))
        if varies and op.blocks:
            raise UnbatchableError(f"the {op} depends on the position")
        if varies and meets_cache and op not in writes and op.type not in PRODUCTS:
            raise UnbatchableError(f"the {op} uses a cache in a way that is not recognised")
        cut = index + 1 if meets_cache else cut
    if (caches and not writes) or not varying.issuperset(results):
        raise UnbatchableError("no op that writes a call's slots of a cache was found")
    tail = part_of(function, ops[cut:], results)
    return Batching(part_of(function, ops[:cut], list(tail.inputs)), tail, varying, writes, fused)


def _with_shape_inputs(function: Function, growing: Collection[str]) -> Function:
    inputs, ops = dict(function.inputs), list(function.block.ops)
    for name in growing:
        for op, _ in function.consumers(name):
            if op.type == "shape" and op in ops:
                inputs[shape_input(name)] = op.outputs[op.output]
                ops[ops.index(op)] = Op("identity", {"x": (shape_input(name),)}, {}, op.outputs)
    block = Block({}, tuple(ops), function.block.outputs)
    return replace(function, inputs=inputs, block=block) if growing else function


def _reads_up_to_position(op: Op, cached: Collection[str], varying: Collection[str]) -> bool:
    moving = [name for name in ("begin", "end") if op.argument(name) in varying]
    return op.type == "slice_by_index" and op.argument("x") in cached and moving == ["end"]


def _attends_to_cache(op: Op, cached: Collection[str], varying: Collection[str]) -> bool:
    reads_cache = all(op.argument(name) in cached for name in ("key", "value"))
    return reads_cache and all(op.argument(name) in varying for name in ("query", "attn_mask"))
