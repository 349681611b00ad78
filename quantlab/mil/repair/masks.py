"""Finding the attention masks that are infinite in fp16, or become so, and making them finite.

A huge constant is a mask where all that it flows into is a softmax, which gives a hidden position
a weight of exactly zero at -30,000 as it does at -inf. Each use of a constant is judged alone.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from quantlab.mil.program import Argument, Op
from quantlab.mil.repair.graph import FP16_MAX, Graph, Patch, other
from quantlab.mil.values import inline_message

_ROOM = 60000.0
"""What the masks of one softmax may add up to. The rest of fp16's range is left to the score."""

_HUGE = 2.0**15
_ORDINARY = 1e4
"""A mask's values are either past `_HUGE`, and hide a position, or within `_ORDINARY`."""

_MIN_DEPTH = 900.0
"""How far below its score a hidden position must still lie when it reaches the softmax."""

_MOVES = (
    *("band_part", "cast", "concat", "expand_dims", "fill", "fill_like", "gather", "gather_nd"),
    *("gather_along_axis", "identity", "pad", "reshape", "reverse", "select", "slice_by_index"),
    *("slice_by_size", "slice_update", "split", "squeeze", "stack", "tile", "transpose"),
)
_SCATTERS = ("scatter", "scatter_along_axis", "scatter_nd")
_BOUNDS = ("clip", "maximum", "minimum")
_DATA = ("a", "b", "constant_val", "data", "update", "updates", "value", "values", "x", "y")
_EQUALITIES = ("equal", "not_equal")
_COMPARISONS = (*_EQUALITIES, "greater", "greater_equal", "less", "less_equal")


@dataclass(frozen=True)
class _Fate:
    """What becomes of a value that only softmaxes depend on.

    `scale` is the least that it is multiplied by on the way, and None if it reaches no softmax.
    """

    scale: float | None = None
    is_half: bool = False
    can_grow: bool = False


@dataclass(frozen=True)
class Mask:
    """One use of a constant as a mask. `level` is the largest magnitude that it holds."""

    op: Op
    parameter: str
    constant: Argument
    level: float


class Masks:
    """The masks of one function that need a repair, and the magnitude that they are to have."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._fates: dict[str, _Fate | None] = {}
        self._switches: dict[Argument, frozenset[str] | None] = {}
        self._levels: dict[Argument, float] = {}
        self._products: list[tuple[Op, str]] = []
        for op in reversed(graph.function.ops):
            if not op.is_constant:
                self._fates.update((name, self._fate_of(name)) for name in op.outputs)
        uses = dict(self._uses())
        risky = {mask: fate.scale or 0 for mask, fate in uses.items() if _is_risky(mask, fate)}
        constants = {mask.constant for mask in risky}
        # A use that is only compared with zero follows the others, so that no copy is needed.
        masks = [m for m in uses if m in risky or (m.constant in constants and not uses[m].scale)]
        count = self._most_added(masks)
        # One share of the room is left to a mask that the caller passes in.
        self.magnitude = float(np.float16(_ROOM / (count + 1)))
        is_deep = self.magnitude * min(risky.values(), default=0) >= _MIN_DEPTH
        self.found = [mask for mask in masks if is_deep and mask.level * count > _ROOM]

    @property
    def inputs(self) -> set[str]:
        """The model's inputs that multiply a mask, and so are taken to hold zeros and ones."""
        factors = [op.inputs[other(key)][0] for op, key in self._products]
        return {name for factor in factors for name in self._switch(factor) or ()}

    def write(self, patch: Patch) -> None:
        """A constant that is only ever a mask keeps its name; any other stays, and gets a copy."""
        graph = self._graph
        uses: dict[Argument, list[Mask]] = defaultdict(list)
        for mask in self.found:
            uses[mask.constant].append(mask)
        copied: dict[Op, set[tuple[str, Argument]]] = defaultdict(set)
        for constant, masks in uses.items():
            maker = graph.maker(constant)
            is_own = maker and len(masks) == len(graph.readers(maker.output))
            if maker and is_own and not graph.escapes(maker.output):
                patch.replace(maker)
                self._write_constant(patch, constant, maker.output)
            else:
                for mask in masks:
                    copied[mask.op].add((mask.parameter, constant))
        for op, bindings in copied.items():
            patch.replace(op)
            inputs = {
                key: [
                    self._write_constant(patch, a, patch.emit.fresh("mask"))
                    if (key, a) in bindings
                    else a
                    for a in bound
                ]
                for key, bound in op.inputs.items()
            }
            patch.copy(op, op.output, **inputs)

    def _write_constant(self, patch: Patch, constant: Argument, name: str) -> str:
        declared, values = self._graph.function.type_of(constant), self._graph.values(constant)
        assert values is not None
        finite = np.where(np.abs(values) >= _HUGE, np.copysign(self.magnitude, values), values)
        finite = finite.astype(declared.dtype.numpy)
        operation = patch.emit.add("const", {name: declared})
        operation.attributes["val"].CopyFrom(inline_message(finite, declared.dtype))
        return name

    def _uses(self) -> Iterator[tuple[Mask, _Fate]]:
        """Each use of a huge constant that would do the same with a less huge one."""
        graph = self._graph
        for op in graph.function.ops:
            for key in (*_DATA, "attn_mask") if len(op.outputs) == 1 else ():
                for argument in op.inputs.get(key, ()):
                    maker = graph.maker(argument)
                    is_literal = not isinstance(argument, str) or (maker and maker.is_constant)
                    if not is_literal or (op.type in _BOUNDS and graph.is_scalar(argument)):
                        continue
                    if (fate := self._fate_through(op, key)) and (level := self._level(argument)):
                        yield Mask(op, key, argument, level), fate

    def _level(self, constant: Argument) -> float:
        """The largest magnitude in a constant that can be a mask, else 0."""
        if constant not in self._levels:
            values, self._levels[constant] = self._graph.values(constant), 0.0
            if values is not None and values.dtype.kind == "f":
                large = np.unique(values[~(np.abs(values) <= _ORDINARY)]).astype(np.float64)
                # Two finite levels would rank the positions of a row that has no others.
                is_mask = ((large <= -_HUGE) | (large >= FP16_MAX)).all()
                if large.size and is_mask and np.isfinite(large).sum() <= 1:
                    self._levels[constant] = float(np.abs(large).max())
        return self._levels[constant]

    def _most_added(self, masks: list[Mask]) -> float:
        """The largest multiple of a mask's magnitude that any value can reach."""
        starts = {(mask.op, mask.parameter, mask.constant) for mask in masks}
        counts: dict[Argument, float] = {}
        for op in self._graph.function.ops if masks else ():
            reached = [
                (key, count)
                for key, bound in op.inputs.items()
                for a in bound
                if (count := 1.0 if (op, key, a) in starts else counts.get(a))
            ]
            self._products += [(op, key) for key, _ in reached if op.type == "mul"]
            if terms := [(self._factor(op, key) or 0) * count for key, count in reached]:
                total = sum(terms) if op.type in ("add", "sub") else max(terms)
                counts.update(dict.fromkeys(op.outputs, total))
        return max([1.0, *counts.values()])

    def _fate_of(self, name: str) -> _Fate | None:
        """None if anything but a softmax can tell how huge the variable's huge values are."""
        if self._graph.escapes(name):
            return None
        return _joined([self._fate_through(*use) for use in self._graph.readers(name)])

    def _fate_through(self, op: Op, parameter: str) -> _Fate | None:
        graph = self._graph
        is_half = graph.is_half(op.inputs[parameter][0])
        if op.type == "softmax" or parameter == "attn_mask":
            is_plain = op.type == "softmax"
            return None if self._is_tested_for_nan(op) else _Fate(1.0, is_half, not is_plain)
        if op.type in _COMPARISONS:
            bound = graph.number(op, other(parameter))
            return _Fate() if bound is not None and abs(bound) < _MIN_DEPTH else None
        if op.type == "cast" and op.outputs[op.output].dtype.name == "bool":
            return _Fate()
        fate = _joined([self._fates.get(name) for name in op.outputs])
        if fate is None or (factor := self._factor(op, parameter)) is None:
            return None
        scale = None if fate.scale is None else fate.scale * factor
        can_grow = fate.can_grow or op.type in ("add", "sub") or factor > 1
        return replace(fate, scale=scale, is_half=fate.is_half or is_half, can_grow=can_grow)

    def _is_tested_for_nan(self, op: Op) -> bool:
        """A graph may count on the NaN that an infinite mask makes of a wholly hidden row."""
        return any(
            self._is_tested_for_nan(reader) if reader.type == "cast" else reader.type in _EQUALITIES
            for reader, _ in self._graph.readers(op.output)
        )

    def _factor(self, op: Op, parameter: str) -> float | None:
        """What an op multiplies a huge value by, unless it drops it. None if that is unknown."""
        graph = self._graph
        if parameter not in _DATA or not all(t.dtype.is_float for t in op.outputs.values()):
            return None
        if op.type in _SCATTERS:
            mode = graph.values(op.argument("mode"))
            return 1.0 if mode is not None and mode.item() == "update" else None
        if op.type in ("add", "sub", *_BOUNDS, *_MOVES) and op.outputs:
            return 1.0
        if op.type != "mul" and (op.type, parameter) != ("real_div", "x"):
            return None
        if number := abs(graph.number(op, other(parameter)) or 0):
            return (number if op.type == "mul" else 1 / number) if number < _HUGE else None
        is_switched = op.type == "mul" and self._switch(op.inputs[other(parameter)][0]) is not None
        return 1.0 if is_switched else None

    def _switch(self, argument: Argument) -> frozenset[str] | None:
        """The inputs behind a value that only turns a mask on and off; None for any other value."""
        if argument not in self._switches:
            self._switches[argument] = self._find_switch(argument)
        return self._switches[argument]

    def _find_switch(self, argument: Argument) -> frozenset[str] | None:
        graph = self._graph
        declared, op = graph.function.type_of(argument), graph.maker(argument)
        if isinstance(argument, str) and argument in graph.function.inputs:
            return frozenset([argument])
        if declared.dtype.name == "bool":
            return frozenset()
        if op is None or op.is_constant:
            values = graph.values(argument)
            return frozenset() if values is not None and np.isin(values, (-1, 0, 1)).all() else None
        if op.type not in ("abs", "add", "maximum", "minimum", "mul", "sub", *_MOVES):
            return None
        found = [self._switch(a) for key in _DATA for a in op.inputs.get(key, ())]
        return None if None in found else frozenset(name for f in found for name in f or ())


def _is_risky(mask: Mask, fate: _Fate) -> bool:
    """Whether a use hides positions from a softmax, and can be infinite in fp16."""
    hides = (fate.scale or 0) * _ROOM / 2 >= _MIN_DEPTH
    return hides and fate.is_half and (mask.level > FP16_MAX or fate.can_grow)


def _joined(fates: list[_Fate | None]) -> _Fate | None:
    known = [fate for fate in fates if fate is not None]
    if len(known) < len(fates):
        return None
    scale = min((fate.scale for fate in known if fate.scale is not None), default=None)
    return _Fate(scale, any(f.is_half for f in known), any(f.can_grow for f in known))
