"""Running a step graph on all the positions of a known text at once.

Every position writes its slot of one shared cache, and the graph's own mask hides the future.
That the mask does so cannot be seen from the graph, so callers compare with a few real steps.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from quantlab.mil.program import Function, Op
from quantlab.runtime.batched_ops import batched
from quantlab.runtime.cache_writes import UnbatchableError, as_select, find_write
from quantlab.runtime.executor import Executor, Instruction
from quantlab.runtime.fused_attention import Attention, as_attention
from quantlab.runtime.graph import PRODUCTS, downstream, needed_ops, part_of, reads
from quantlab.runtime.signatures import as_is


@dataclass(frozen=True)
class Batching:
    """A step graph cut after its last use of a cache. `tail` treats each position alone, so its
    large logits can be made a few positions at a time.

    `varying` are the variables with the positions on a new first axis. `writes` holds the
    function of each op that writes to a cache, and `fused` that of each fused attention.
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
            # A write takes the bounds of its slice as tensors, as there is a row per position.
            bounds = [name for name in ("begin", "end") if name in op.inputs]
            bound = [entry for entry in step.bound if entry[0] not in bounds]
            bound += [(name, as_is, op.inputs[name]) for name in bounds]
            return replace(step, function=self._batching.writes[op], bound=bound)
        if op in self._batching.fused:
            step = replace(step, function=self._batching.fused[op])
        if any(name in varying for name in op.reads()):
            return batched(step, self.function, varying)
        return step


def batch_positions(
    function: Function,
    *,
    tokens: str,
    by_position: Collection[str],
    caches: Collection[str],
    logits: str,
    window: int,
    fuse: bool,
) -> Batching:
    """Plan the batching. `by_position` and `caches` are inputs; states count as caches.

    `fuse` joins the ops of attention into one, which leaves out their rounding to fp16.
    """
    from_tokens = downstream(function, [tokens])
    varying, cached = {tokens, *by_position}, set(caches)
    ops, writes, fused = [], {}, {}
    for op in function.block.ops:
        if not op.is_constant:
            select = as_select(function, op, cached, from_tokens)
            if write := find_write(select or op, cached, varying):
                op = select or op
                writes[op] = partial(write, window)
                cached.update(op.outputs)
            elif op.type != "shape" and not varying.isdisjoint(reads(op)):
                varying.update(op.outputs)
                attention = as_attention(function, op) if fuse else None
                if attention and _attends_to_cache(attention.op, cached, varying):
                    op = attention.op
                    fused[op] = attention
            elif op.type != "shape" and not cached.isdisjoint(reads(op)):
                cached.update(op.outputs)
        ops.append(op)

    ops = [op for op in needed_ops(ops, [logits], keep_writes=True) if not op.is_constant]
    cut = 0
    for index, op in enumerate(ops):
        varies, meets_cache = (not names.isdisjoint(reads(op)) for names in (varying, cached))
        if varies and op.blocks:
            raise UnbatchableError(f"the {op} depends on the position")
        if varies and meets_cache and op not in writes and op.type not in PRODUCTS:
            raise UnbatchableError(f"the {op} uses a cache in a way that is not recognised")
        cut = index + 1 if meets_cache else cut
    if not writes or logits not in varying:
        raise UnbatchableError("no op that writes one slot of a cache was found")
    tail = part_of(function, ops[cut:], [logits])
    return Batching(part_of(function, ops[:cut], list(tail.inputs)), tail, varying, writes, fused)


def _attends_to_cache(op: Op, cached: Collection[str], varying: Collection[str]) -> bool:
    reads_cache = all(op.argument(name) in cached for name in ("key", "value"))
    return reads_cache and all(op.argument(name) in varying for name in ("query", "attn_mask"))
