"""Rewriting a norm so that it squares `x / s`, where `s` follows the largest magnitude of `x`.

Any positive `s` gives the same result once each epsilon is divided by `s` or its square too, so
the choice of `s` only has to keep every value inside fp16's range.
"""

import math
from itertools import pairwise

import numpy as np

from quantlab.mil.dtypes import DTYPES
from quantlab.mil.opsets import definition
from quantlab.mil.program import Op
from quantlab.mil.repair.graph import FP16_MAX, Graph, Patch, other
from quantlab.mil.repair.norms import MOVES, Norm, Step
from quantlab.mil.values import ValueType

_FP32_MAX = float(np.finfo(np.float32).max)
_TINY = 2.0**-14
"""The smallest normal fp16 number."""

_FLEXIBLE_COUNT = 2**19
"""Stands for the number of squares in a sum whose length is known only as the model runs."""


class Scaling:
    """Emits one norm's new ops. `size` is `s`, in the shape of the chain's value so far."""

    def __init__(self, graph: Graph, patch: Patch, norm: Norm) -> None:
        self._graph, self._patch, self._norm = graph, patch, norm
        self._type = graph.function.types[norm.x]
        sizes = self._type.shape or ()
        self._kept = tuple(1 if axis in norm.axes else size for axis, size in enumerate(sizes))
        counts = [sizes[axis] for axis in norm.axes]
        count = _FLEXIBLE_COUNT if None in counts else math.prod(n or 1 for n in counts)
        self._peak = _peak(norm, count)
        # Below this, an epsilon decides the result, and a smaller `s` would make it overflow.
        roots = [s.epsilon ** (1 / p.degree) for p, s in pairwise(norm.steps) if s.epsilon]
        self._floor = max([_TINY, _TINY / self._peak, *roots])
        self._is_centred = any(step.kind == "centre" for step in norm.steps)
        self._scaled = self._size = ""

    def write(self) -> None:
        graph, patch, steps = self._graph, self._patch, self._norm.steps
        last = steps[-1].op.output
        direct = {op: key for op, key in graph.readers(last) if self._normalizes(op, key)}
        is_shared = graph.escapes(last) or len(direct) < len(graph.readers(last))
        for before, step in pairwise((steps[0], *steps)):
            patch.replace(step.op)
            is_renamed = is_shared and step is steps[-1]
            result = patch.emit.fresh("scaled") if is_renamed else step.op.output
            self._write_step(step, before.degree, result)
            self._follow(step)
        if is_shared:
            undo = "mul" if steps[-1].degree > 0 else "real_div"
            wide = patch.cast(result, self._type.dtype)
            if patch.types[last].dtype == self._type.dtype:
                patch.like(undo, wide, last, y=self._size)
            else:
                narrow = patch.cast(patch.like(undo, wide, y=self._size), patch.types[last].dtype)
                patch.like("identity", narrow, last)
        for op, key in direct.items():
            patch.replace(op)
            scaled = patch.cast(self._scaled, patch.types[op.output].dtype)
            patch.copy(op, op.output, **{key: result, other(key): scaled})

    def _write_step(self, step: Step, degree: int, name: str) -> None:
        patch, op = self._patch, step.op
        if step is self._norm.steps[0]:
            self._write_scale()
            patch.copy(op, name, **dict.fromkeys("xy" if op.type == "mul" else "x", self._scaled))
        elif step.kind == "centre":
            patch.like("identity", step.source, name)
            patch.ops[self._graph.function.producers[str(op.argument("y"))]] = []
        elif step.kind == "offset":
            source, version = step.source, definition(op.type, self._graph.function.os)
            assert version is not None
            if step.epsilon:
                source = patch.like("add", source, y=self._epsilon(step, degree))
            # From iOS 17, coremltools keeps the epsilon in fp32 whatever the type of `x`.
            dtype = DTYPES["fp32"] if version.since >= 17 else patch.types[source].dtype
            patch.copy(op, name, x=source, epsilon=patch.emit.const(0, dtype, "epsilon"))
        elif step.epsilon:
            op_type = "add" if step.kind == "add" else "maximum"
            patch.like(op_type, step.source, name, y=self._epsilon(step, degree))
        else:
            patch.copy(op, name)

    def _write_scale(self) -> None:
        patch, x, peak = self._patch, self._norm.x, self._peak
        if self._is_centred:
            x = patch.like("sub", x, y=self._reduce("reduce_mean", x))
        largest = self._reduce("reduce_max", patch.like("abs", x))
        # The upper bound keeps `s` finite where the peak is below 1.
        limit = (FP16_MAX if self._graph.is_half(self._norm.x) else _FP32_MAX) * min(peak, 1)
        self._size = patch.like("clip", largest, alpha=self._floor * peak, beta=limit)
        if peak != 1:
            self._size = patch.like("mul", self._size, y=1 / peak)
        self._scaled = patch.like("real_div", x, y=self._size)

    def _reduce(self, op_type: str, x: str) -> str:
        emit = self._patch.emit
        axes = emit.const(self._norm.axes, hint="axes")
        keep = emit.const(True, DTYPES["bool"], "keep_dims")
        kept = ValueType(self._type.dtype, self._kept)
        return self._patch.op(op_type, kept, x=x, axes=axes, keep_dims=keep)

    def _follow(self, step: Step) -> None:
        """Give `size` the shape of a step's result, if a later op may need it."""
        patch, op, dtype = self._patch, step.op, self._type.dtype
        shape = op.outputs[op.output].shape
        later = self._norm.steps[self._norm.steps.index(step) + 1 :]
        last = self._norm.steps[-1].op.output
        is_needed = any(s.epsilon for s in later) or self._graph.escapes(last)
        if not is_needed and all(self._normalizes(*use) for use in self._graph.readers(last)):
            return
        if op.type in MOVES:
            self._size = patch.copy(op, patch.emit.fresh("size"), dtype, x=self._size)
        elif step.kind == "reduce" and len(shape or ()) < len(self._kept):
            axes = patch.emit.const(self._norm.axes, hint="axes")
            self._size = patch.op("squeeze", ValueType(dtype, shape), x=self._size, axes=axes)

    def _epsilon(self, step: Step, degree: int) -> str:
        """`epsilon / s**degree`, as `factor * (base / s)**degree` with both constants normal."""
        patch, dtype = self._patch, self._type.dtype
        # fp16 holds few epsilons exactly, but some pair of constants comes within about 1e-6.
        bases = 2.0 ** math.floor(math.log2(self._floor)) * (1 + np.arange(1024) / 1024)
        exact, shifts = step.epsilon / bases**degree, 0
        while exact.min() < _TINY:
            exact, shifts = exact / _TINY, shifts + 1
        factors = exact.astype(dtype.numpy)
        best = int(np.abs(factors / exact - 1).argmin())
        base = patch.emit.const(bases[best], dtype, "base")
        ratio = patch.op("real_div", patch.types[self._size], x=base, y=self._size)
        term = patch.like("mul", ratio, y=float(factors[best]))
        if degree == 2:
            term = patch.like("mul", term, y=ratio)
        for _ in range(shifts):
            term = patch.like("mul", term, y=_TINY)
        return patch.cast(term, patch.types[step.source].dtype)

    def _normalizes(self, op: Op, parameter: str) -> bool:
        """Whether `op` divides `x` itself by its norm, row for row, so that `s` cancels."""
        graph, steps = self._graph, self._norm.steps
        divides = (
            (op.type, parameter) == ("real_div", "y") if steps[-1].degree > 0 else op.type == "mul"
        )
        if not divides or self._is_centred:
            return False
        # A tile that repeats the norm along the reduced axes is only a broadcast.
        moved = [step.op for step in steps if step.op.type in MOVES or step.kind == "reduce"]
        shaped = moved[-2] if moved[-1].type == "tile" else moved[-1]
        shape = shaped.outputs[shaped.output].shape or ()
        is_aligned = (1,) * (len(self._kept) - len(shape)) + shape == self._kept
        return is_aligned and graph.uncast(op.argument(other(parameter))) == graph.uncast(
            self._norm.x
        )


def _peak(norm: Norm, count: int) -> float:
    """The largest magnitude of `x / s`: a power of two that is high, as small squares underflow.

    No sum may overflow. Nor should a mean's, in case a device adds it up in fp16, unless the
    mean itself could then underflow.
    """
    gain = highest = 1.0
    for index, step in enumerate(norm.steps):
        if index == 0 or step.degree == 2:
            is_sum = step.kind == "reduce" and step.op.type != "reduce_mean"
            gain *= count if is_sum else step.factor
            highest = max(highest, gain)
    room = FP16_MAX / 2
    square = min(room / highest, max(room / count, 4 * count * _TINY))
    return 2.0 ** math.floor(math.log2(square) / 2)
