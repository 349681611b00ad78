"""The shapes of a dump's weights when its types are lost, from the gaps between blob offsets.

A blob is a 64-byte record and then its data, padded to 64 bytes, so the next offset bounds its
size. A weight's scales or bias give its rows, and the rest of its size is columns.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from quantlab.mil.blobs import ALIGNMENT
from quantlab.mil.program import Argument, Function, Op
from quantlab.mil.text.syntax import Type
from quantlab.models.inspect.dump import Restored
from quantlab.weights.sites import MIN_ELEMENTS
from quantlab.weights.sites.graph import literal
from quantlab.weights.sites.stored import known_value
from quantlab.weights.sites.uses import Operand

AFFINE = ("constexpr_affine_dequantize", "constexpr_blockwise_shift_scale")

_PAYLOADS = ("val", "source_val", "quantized_data", "data", "indices", "nonzero_data")
_KEEPS_WIDTH = {
    *("add", "sub", "mul", "real_div", "cast", "identity", "transpose", "expand_dims", "squeeze"),
    *("layer_norm", "batch_norm", "gelu", "relu", "silu", "sigmoid", "tanh", "pad"),
}
_MULTIPLIES = ("linear", "conv")
_MAX_BLOCK_BYTES = 128
_USUAL_BITS = {"per channel": 8, "per block": 4}

Key = tuple[str, str]


@dataclass
class Recovery:
    """By function and constant. Those in `shapeless` have a stand-in shape of the right size, or
    of any size if in `sizeless` too. Those in `rounded` have the roundest of several that fit,
    and those in `folded` have a kernel's taps counted among their inputs."""

    restored: dict[Key, Restored] = field(default_factory=dict)
    shapeless: set[Key] = field(default_factory=set)
    sizeless: set[Key] = field(default_factory=set)
    rounded: set[Key] = field(default_factory=set)
    folded: set[Key] = field(default_factory=set)
    assumed_bits: set[Key] = field(default_factory=set)


def recover(functions: Sequence[Function]) -> Recovery:
    blobs = sorted({c.blob for f in functions for op in f.ops for c in op.literals() if c.blob})
    gaps = {a: b[1] - a[1] - ALIGNMENT for a, b in pairwise(blobs) if a[0] == b[0]}
    recovery = Recovery()
    for function in functions:
        # The first pass finds how wide the codes are where the graph shows it; the second takes
        # the others to be alike, and overwrites the first one's results.
        first = _Recoverer(function, gaps, Recovery(), _USUAL_BITS)
        first.run()
        proven = {kind: bits for (kind, bits), _ in reversed(first.proven_bits.most_common())}
        _Recoverer(function, gaps, recovery, _USUAL_BITS | proven).run()
    return recovery


@dataclass
class _Recoverer:
    """Walks a function, keeping the number of channels of each value where that is plain."""

    _function: Function
    _gaps: dict[tuple[str, int], int]
    _recovery: Recovery
    _usual_bits: dict[str, int]
    _widths: dict[str, int] = field(default_factory=dict)
    _shapes: dict[str, tuple[int, ...] | None] = field(default_factory=dict)
    proven_bits: Counter[tuple[str, int]] = field(default_factory=Counter)

    def run(self) -> None:
        function = self._function
        lost = {
            op.output: op
            for op in function.ops
            if op.is_constant and op.outputs[op.output].shape is None
        }
        for op in function.ops:
            weight = op.argument("weight" if op.type in _MULTIPLIES else "x")
            if op.type in (*_MULTIPLIES, "gather") and isinstance(weight, str) and weight in lost:
                if weight not in self._shapes:
                    self._shapes[weight] = self._restore(lost[weight])
                if shape := self._shapes[weight]:
                    self._widths[op.output] = shape[-1 if op.type == "gather" else 0]
            elif op.type in _KEEPS_WIDTH:
                widths = {self._widths[name] for name in op.reads() if name in self._widths}
                if len(widths) == 1:
                    self._widths[op.output] = widths.pop()
        for name, op in lost.items():
            if name not in self._shapes:
                self._restore(op)

    def _restore(self, op: Op) -> tuple[int, ...] | None:
        """Record a constant's types, and return its shape if that is known."""
        key, dtype = (self._function.name, op.output), op.outputs[op.output].dtype
        floats = dtype.name if dtype.is_float else "fp32"
        size = self._gap(next(filter(None, map(op.argument, _PAYLOADS)), None))
        reader = self._reader(op)
        bits = dtype.bits if op.type == "const" else 16 if op.type == "constexpr_cast" else 8
        shape, blocks = None, 1
        stated = known_value(self._function, op.argument("shape"))
        if stated is not None and stated.dtype.kind in "iu":
            shape = tuple(int(n) for n in stated.reshape(-1))
        elif size and op.type in (*AFFINE, "const", "constexpr_cast"):
            shape, bits, blocks = self._matrix(op, reader, size, bits)
        count = 8 * size // bits if size else 2 * MIN_ELEMENTS
        is_vector = op.type == "const" and reader is None
        typed = shape or ((count if size else 1,) if is_vector else (2, max(1, count // 2)))
        if shape is None:
            self._recovery.shapeless.add(key)
        if not size:
            self._recovery.sizeless.add(key)
        parts = (*op.inputs, *op.attributes)
        blobs = {part: Type("uint8", (self._gap(op.argument(part)) or 1,)) for part in parts}
        if op.type in AFFINE:
            blobs |= self._affine_types(op, typed, bits, blocks, floats, shape is not None)
        elif op.type in ("const", "constexpr_cast"):
            blobs = dict.fromkeys(blobs, Type(floats if op.type == "const" else "fp16", typed))
        self._recovery.restored[key] = Restored(Type(floats, typed), blobs)
        return shape

    def _matrix(
        self, op: Op, reader: Op | None, size: int, bits: int
    ) -> tuple[tuple[int, ...] | None, int, int]:
        """A weight's shape, the bits of an element, and the scales in a row."""
        key, width = (self._function.name, op.output), op.outputs[op.output].dtype.bits // 8
        scales = self._counts(op.argument("scale"), width)
        biases = self._counts(reader.argument("bias"), width) if reader else None
        zeros = self._counts(op.argument("zero_point"), 1)
        source = reader.argument("x") if reader and reader.type in _MULTIPLIES else None
        inputs = self._widths.get(source) if isinstance(source, str) else None
        is_blocked = False
        if op.type == AFFINE[1] and scales:
            is_fine = size <= _MAX_BLOCK_BYTES * scales[-1] and self._has_blocks
            is_blocked = scales[0] > biases[-1] if biases else is_fine
        evidence = [biases] if is_blocked else [biases, scales, zeros]
        ranges = [counts for counts in evidence if counts and counts[-1] > 1]
        rows = range(max(r[0] for r in ranges), min(r[-1] for r in ranges) + 1) if ranges else None
        known = inputs if reader and reader.type == "linear" else None
        if op.type == AFFINE[1]:
            bits = self._bits(key, "per block" if is_blocked else "per channel", rows, known, size)
        if not rows and known and 8 * size >= bits * known:
            rows = range(8 * size // (bits * known), 8 * size // (bits * known) + 1)
        if not rows:
            # The stand-in shape has two rows.
            return None, bits, scales[-1] // 2 if is_blocked and scales else 1
        fits = [
            (r, c)
            for r in rows
            for c in range(8 * size // (bits * r), 0, -1)[: 8 * ALIGNMENT // (bits * r) + 1]
            if _fills(r * c * bits // 8, size)
        ]
        fits = [fit for fit in fits if fit[1] == inputs] or fits
        if not fits:
            return None, bits, 1
        if len(fits) > 1:
            self._recovery.rounded.add(key)
        count, columns = max(fits, key=lambda fit: (_roundness(*fit), fit[0]))
        blocks = max(1, scales[-1] // count) if is_blocked and scales else 1
        if reader and reader.type == "conv":
            return self._kernel(key, reader, count, columns, inputs), bits, blocks
        return ((columns, count) if self._axis(op) else (count, columns)), bits, blocks

    def _bits(self, key: Key, kind: str, rows: range | None, inputs: int | None, size: int) -> int:
        for bits in (8, 4):
            if inputs and any(_fills(count * inputs * bits // 8, size) for count in rows or ()):
                self.proven_bits[kind, bits] += 1
                return bits
        self._recovery.assumed_bits.add(key)
        return self._usual_bits[kind]

    def _kernel(
        self, key: Key, conv: Op, rows: int, columns: int, inputs: int | None
    ) -> tuple[int, ...]:
        strides = known_value(self._function, conv.argument("strides"))
        groups = known_value(self._function, conv.argument("groups"))
        rank = 1 if strides is None else max(1, min(3, strides.size))
        inputs = (inputs or 0) // (1 if groups is None else max(1, int(groups.sum())))
        side = round((columns / inputs) ** (1 / rank)) if inputs else 0
        if inputs * side**rank == columns:
            return rows, inputs, *[side] * rank
        self._recovery.folded.add(key)
        return rows, columns, *[1] * rank

    def _affine_types(
        self, op: Op, shape: tuple[int, ...], bits: int, blocks: int, floats: str, is_known: bool
    ) -> dict[str, Type]:
        """Codes are taken to be signed; how likely that is depends on the zero points."""
        codes, axis = f"int{bits}", self._axis(op) if is_known else 0
        scales = [1] * len(shape)
        scales[axis], scales[1 - axis] = shape[axis], blocks
        if not is_known and blocks == 1:
            counts = self._counts(op.argument("scale"), 2 if floats == "fp16" else 4)
            scales = [counts[-1] if counts else 1]
        per_scale = (math.prod(scales),) if op.type == AFFINE[0] else tuple(scales)
        return {
            **dict.fromkeys(("data", "quantized_data"), Type(codes, shape)),
            **dict.fromkeys(("offset", "zero_point"), Type(codes, per_scale)),
            "scale": Type(floats, per_scale),
        }

    def _axis(self, op: Op) -> int:
        """Which of a matrix's two axes has the scales."""
        axis = known_value(self._function, op.argument("axis"))
        if axis is not None:
            return int(axis.any())
        products = (use for use in self._function.consumers(op.output) if use[0].type == "matmul")
        return int(any((side == "y") != self._is_set(matmul, side) for matmul, side in products))

    def _is_set(self, matmul: Op, operand: str) -> bool:
        flag = known_value(self._function, matmul.argument(f"transpose_{operand}"))
        return flag is not None and bool(flag.any())

    @cached_property
    def _has_blocks(self) -> bool:
        """Whether any weight has more scales than biases, so that scales do not count rows."""
        for op in self._function.ops:
            if op.type == AFFINE[1] and (reader := self._reader(op)):
                scales, biases = self._gap(op.argument("scale")), self._gap(reader.argument("bias"))
                if scales and biases and scales > biases:
                    return True
        return False

    def _reader(self, op: Op) -> Op | None:
        """An op that takes the constant as a weight; one that may have a bias, if there is one."""
        operands = (Operand(self._function, *use) for use in self._function.consumers(op.output))
        readers = [operand.op for operand in operands if operand.is_weight]
        return min(readers, key=lambda reader: reader.type not in _MULTIPLIES, default=None)

    def _counts(self, argument: Argument | None, width: int) -> range | None:
        """How many elements of `width` bytes a constant can have."""
        if (values := known_value(self._function, argument)) is not None:
            return range(values.size, values.size + 1)
        size = self._gap(argument)
        return range(max(0, size - ALIGNMENT) // width + 1, size // width + 1) if size else None

    def _gap(self, argument: Argument | None) -> int | None:
        stored = literal(self._function, argument)
        gap = self._gaps.get(stored.blob, 0) if stored and stored.blob else 0
        return gap if gap > 0 else None


def _roundness(*sizes: int) -> int:
    """The largest power of two that divides their product."""
    return math.prod(size & -size for size in sizes)


def _fills(size: int, gap: int) -> bool:
    return gap - ALIGNMENT < size <= gap
