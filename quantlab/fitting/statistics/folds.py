"""Finding the channels whose scale can move from the op that writes them to those that read them.

Each element of a writer's output is labelled with its channel, and the labels are pushed through
the graph. An op passes them on only if a positive factor commutes with it. Any other op, and any
output of the function, pins the channels that reach it, so the float model never changes.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from quantlab.fitting.statistics.statistics import Fold
from quantlab.fitting.statistics.vectors import Vector
from quantlab.mil.constexpr import constant_value
from quantlab.mil.program import Argument, Function, Op
from quantlab.runtime.executor import Executor, Instruction
from quantlab.runtime.graph import reads
from quantlab.weights.sites import Site
from quantlab.weights.sites.graph import producer
from quantlab.weights.sites.uses import ATTENTION

_ANY_SIZE = 3
"""Stands for a size that is known only as the model runs."""

_COMMUTING = ("cast", "identity", "leaky_relu", "relu")
_POOLS = ("avg_pool", "max_pool")
_RESHAPES = ("expand_dims", "reshape", "squeeze")
_MOVES = ("slice_by_index", "split", "tile", "transpose")


@dataclass(frozen=True)
class _Graph:
    """`weights` and `vectors` are those with a single use, which alone can be rescaled."""

    function: Function
    steps: Mapping[Op, Instruction]
    weights: Mapping[Op, Site]
    vectors: Mapping[Op, Vector]

    def shape(self, name: str) -> list[int] | None:
        declared = self.function.types[name].shape
        return None if declared is None else [size or _ANY_SIZE for size in declared]

    def vector(self, argument: Argument | None) -> Vector | None:
        return self.vectors.get(op) if (op := producer(self.function, argument)) else None

    def channel_axes(self, op: Op) -> tuple[str, int, int] | None:
        """A product's activation, its axis of channels, and that of the product's output."""
        use = self.weights[op].uses[0]
        if not use.whole or use.layout(self.weights[op].layout.shape) != self.weights[op].layout:
            return None
        if op.type == "linear":
            return "x", -1, -1
        if op.type == "conv":
            return ("x", 1, 1) if use.option("groups", 1) == 1 else None
        if op.type == "matmul" and use.parameter == "y" and len(use.axes or ()) == 2:
            return "x", -2 if use.option("transpose_x", False) else -1, -1
        return None


@dataclass
class _Trace:
    """The labels of one writer's channels, on their way through a graph."""

    graph: _Graph
    pinned: Tensor
    labels: dict[str, Tensor] = field(default_factory=dict)
    readers: dict[Hashable, Tensor] = field(default_factory=dict)
    writers: dict[Hashable, Tensor] = field(default_factory=dict)
    vectors: dict[Hashable, Tensor] = field(default_factory=dict)

    def shift(self, bias: Argument | None, labels: Tensor) -> bool:
        """Whether an added constant can be rescaled along with these labels of its elements."""
        values = constant_value(self.graph.function, bias)
        if bias is None or (values is not None and not values.any()):
            return True
        vector = self.graph.vector(bias)
        if vector is None or vector.values.size != labels.numel():
            return False
        self.vectors[vector] = labels.reshape(vector.values.shape)
        return True

    def follow(self, ops: Sequence[Op]) -> None:
        for op in ops:
            seen = [name for name in reads(op) if name in self.labels]
            if op.type == ATTENTION and seen.count(value := str(op.argument("value"))) == 1:
                # One weight may write the queries and keys too.
                self._pin(name for name in seen if name != value)
                seen = [value]
            if seen:
                results = self._through(op, seen[0]) if len(seen) == 1 and not op.blocks else None
                self._pin(seen if results is None else ())
                if self.pinned.all():
                    return
                for name, labels in zip(op.outputs, results or (), strict=False):
                    self.labels[name] = labels
        self._pin(self.labels.keys() & self.graph.function.block.outputs)

    def _pin(self, names: Iterable[str]) -> None:
        for name in names:
            self.pinned[self.labels[name].flatten()] = True

    def _through(self, op: Op, name: str) -> Sequence[Tensor] | None:
        """The labels of an op's outputs; none if it undoes the factors, None if it cannot."""
        labels, graph = self.labels[name], self.graph
        parameter = next(key for key, bound in op.inputs.items() if name in bound)
        if op in graph.weights:
            axes = graph.channel_axes(op)
            channels = _along(labels, axes[1]) if axes and axes[0] == parameter else None
            if channels is None:
                return None
            site = graph.weights[op]
            self.readers[site] = channels.repeat_interleave(site.layout.columns // len(channels))
            return ()
        if op.type == "shape":
            return ()
        shape = graph.shape(op.output) if op.outputs else None
        if shape is None or not op.outputs[op.output].dtype.is_float:
            return None
        if op.type in _COMMUTING:
            return [labels]
        if op.type in _POOLS:
            channels = _along(labels, 1)
            spread = [1] * (len(shape) - 2)
            return None if channels is None else _broadcast(channels.view(-1, *spread), shape)
        if op.type in _RESHAPES:
            return [labels.reshape(shape)] if labels.numel() == torch.Size(shape).numel() else None
        is_sized = op.type == "transpose" or None not in (graph.function.types[name].shape or ())
        if op.type in _MOVES and is_sized and len((step := graph.steps[op]).bound) == 1:
            moved = step.function(x=labels, **step.fixed)
            return moved if isinstance(moved, tuple) else [moved]
        if op.type == "mul" or (op.type, parameter) == ("real_div", "x"):
            return _broadcast(labels, shape)
        if op.type == "add" and list(labels.shape) == shape:
            bias = op.argument("y" if parameter == "x" else "x")
            own = list(graph.function.type_of(bias or name).shape or [1])
            channels = _along(labels, own.index(max(own, key=lambda n: n or 0)) - len(own))
            return [labels] if channels is not None and self.shift(bias, channels) else None
        is_values = (op.type, parameter) == (ATTENTION, "value")
        if is_values or ((op.type, parameter) == ("matmul", "y") and labels.ndim > 1):
            labels = labels.mT if graph.steps[op].fixed.get("transpose_y") else labels
            first = labels[..., :1, :]
            return _broadcast(first, shape) if (labels == first).all() else None
        return None


def _broadcast(labels: Tensor, shape: list[int]) -> list[Tensor] | None:
    sizes = zip(reversed(labels.shape), reversed(shape), strict=False)
    fits = labels.ndim <= len(shape) and all(ours in (1, theirs) for ours, theirs in sizes)
    return [labels.expand(shape)] if fits else None


def _along(labels: Tensor, axis: int) -> Tensor | None:
    """The label of each place on an axis, if no other axis changes it."""
    rows = labels.movedim(axis, -1).reshape(-1, labels.shape[axis])
    return rows[0].clone() if (rows == rows[0]).all() else None


def find_folds(
    executors: Sequence[Executor], sites: Collection[Site], vectors: Sequence[Vector]
) -> Iterator[Fold]:
    """Folds among `sites`, keyed by `Site` and `Vector`, in the order of the graph."""
    weights = {s.uses[0].op: s for s in sites if len(s.uses) == 1 and s.uses[0].is_weight}
    own = {vector.ops[0]: vector for vector in vectors if vector.uses == 1}
    for function, executor in {e.function: e for e in executors}.items():
        steps = {step.op: step for step in executor.unfused().steps[function.block]}
        graph, ops = _Graph(function, steps, weights, own), list(steps)
        for index, op in enumerate(ops):
            if (trace := _start(graph, op)) is not None:
                trace.follow(ops[index + 1 :])
                if trace.readers and not trace.pinned.all():
                    yield Fold(trace.pinned, trace.readers, trace.writers, trace.vectors)


def _start(graph: _Graph, op: Op) -> _Trace | None:
    """A trace from an op whose constants set the scale of each of its output's channels."""
    shape = graph.shape(op.output) if op.outputs else None
    gains = {"mul": ("x", "y"), "layer_norm": ("gamma",)}.get(op.type, ())
    gain = next(filter(None, (graph.vector(op.argument(name)) for name in gains)), None)
    if not shape:
        return None
    if op in graph.weights and (axes := graph.channel_axes(op)):
        axis, bias = axes[2], op.argument("bias")
    elif gain and op.type == "mul":
        axis, bias = int(np.argmax(gain.values.shape)) - gain.values.ndim, None
    elif gain and len(normalized := graph.steps[op].fixed.get("axes", [])) == 1:
        axis, bias = normalized[0], op.argument("beta")
    else:
        return None
    channels = torch.arange(shape[axis])
    trace = _Trace(graph, torch.zeros(len(channels), dtype=torch.bool))
    if op in graph.weights:
        trace.writers[graph.weights[op]] = channels
    elif gain and gain.values.size == len(channels):
        trace.vectors[gain] = channels.reshape(gain.values.shape)
    else:
        return None
    later_axes = len(shape) - 1 - axis % len(shape)
    trace.labels[op.output] = channels.view(-1, *[1] * later_axes).expand(shape)
    return trace if trace.shift(bias, channels) else None
