"""An op for many calls at once. A value that varies has the calls on a new first axis.

Products put the calls among their rows, so that a weight or a cache is read once for all.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantlab.mil.program import Function
from quantlab.runtime.cache_writes import UnbatchableError, with_rank
from quantlab.runtime.executor import Instruction
from quantlab.runtime.ops import activations, elementwise, norms, ops_of, reductions, shapes
from quantlab.runtime.ops.linear import linear
from quantlab.runtime.signatures import Adapter, as_is, as_sequence

_ELEMENTWISE = ops_of(elementwise)
_MAPPED = {
    *ops_of(activations, norms, reductions, shapes),
    *("einsum", "fill_like", "one_hot", "slice_by_index", "slice_by_size"),
}
"""Ops that `torch.vmap` takes. Any other op without a rule is run position by position."""

Kernel = Callable[..., Any]


def batched(step: Instruction, function: Function, varying: Collection[str]) -> Instruction:
    """The step for operands of which some are in `varying`."""
    op, kernel = step.op, step.function
    moving = {name for name, _, bound in step.bound if any(a in varying for a in bound)}
    if any(a not in (as_is, as_sequence) for name, a, _ in step.bound if name in moving):
        return _one_by_one(step, varying)
    shapes_of = {name: function.type_of(bound[0]).shape for name, _, bound in step.bound}
    if any(shape is None for shape in shapes_of.values()):
        raise UnbatchableError(f"the {op} has an operand of unknown rank")
    ranks = {name: len(shape or ()) for name, shape in shapes_of.items()}

    def adapted(adapter: Adapter, new: Kernel) -> Instruction:
        bound = [(n, adapter if n in moving else old, b) for n, old, b in step.bound]
        return replace(step, function=new, bound=bound)

    def aligned(values: Sequence[Tensor]) -> Tensor:
        return with_rank(values[0], max(ranks.values()))

    if op.type in _ELEMENTWISE:
        return adapted(aligned, kernel)
    if op.type == "shape":
        return replace(step, function=lambda x: kernel(x[0]))
    if op.type == "softmax":
        return replace(step, function=_softmax)
    if op.type == "linear" and moving == {"x"}:
        return step
    if op.type in ("quantize", "dequantize") and moving == {"input"} and not ranks["scale"]:
        return step
    if op.type == "matmul":
        if min(ranks["x"], ranks["y"]) < 2:
            raise UnbatchableError(f"the {op} has an operand of rank 1")
        return adapted(aligned, kernel if len(moving) == 2 else partial(_matmul, moving == {"x"}))
    if op.type in ("conv", "conv_transpose") and moving == {"x"}:
        batch = (shapes_of["x"] or (1,))[0] or 1
        own = _pointwise if _is_pointwise(step, shapes_of["weight"]) else kernel
        return adapted(
            lambda v: v[0].flatten(0, 1), lambda **given: own(**given).unflatten(0, (-1, batch))
        )
    if op.type == "scaled_dot_product_attention" and moving == {"query", "attn_mask"} & set(ranks):
        return adapted(aligned, partial(_attend, kernel))
    if op.type == "gather" and moving == {"indices"} and not step.fixed.get("batch_dims"):
        axis = step.fixed.get("axis", 0) % ranks["x"]
        return replace(step, function=lambda **given: kernel(**given).movedim(axis, 0))
    if op.type in _MAPPED:
        return _lifted(step, varying, lambda call, tensors: torch.vmap(call)(*tensors))
    return _one_by_one(step, varying)


def _is_pointwise(step: Instruction, weight: Sequence[int | None] | None) -> bool:
    options = step.fixed
    is_padded = options.get("pad_type") == "custom" and any(options.get("pad") or ())
    sizes = {*(weight or ())[2:], *(options.get("strides") or ()), options.get("groups", 1)}
    return step.op.type == "conv" and sizes == {1} and not is_padded


def _pointwise(x: Tensor, weight: Tensor, bias: Tensor | None = None, **_: Any) -> Tensor:
    """As a convolution, many images of one pixel are several times slower."""
    pixels = x.movedim(1, -1)
    rows = linear(pixels.flatten(0, -2), weight.flatten(1), bias)
    return rows.unflatten(0, pixels.shape[:-1]).movedim(-1, 1)


def _softmax(x: Tensor, axis: int = -1) -> Tensor:
    axis %= x.ndim - 1
    if axis < x.ndim - 2:
        return x.softmax(axis + 1)
    # Scores lie in memory with the positions as their rows; any other order would copy them.
    return x.movedim(0, -2).softmax(-1).movedim(-2, 0)


def _matmul(
    x_varies: bool, x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False
) -> Tensor:
    x, y = (x.mT if transpose_x else x).float(), (y.mT if transpose_y else y).float()
    if x_varies:
        return _from_rows(_as_rows(x) @ y, len(x))
    return _from_rows(_as_rows(y.mT) @ x.mT, len(y)).mT


def _attend(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None
) -> Tensor:
    if attn_mask is None:
        return _from_rows(kernel(_as_rows(query), key, value), len(query))
    mask = attn_mask.expand(*attn_mask.shape[:-2], query.shape[-2], -1)
    return _from_rows(kernel(_as_rows(query), key, value, _as_rows(mask)), len(query))


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.movedim(0, -3).flatten(-3, -2)


def _from_rows(tensor: Tensor, positions: int) -> Tensor:
    return tensor.unflatten(-2, (positions, -1)).movedim(-3, 0)


def _one_by_one(step: Instruction, varying: Collection[str]) -> Instruction:
    def stack(results: Sequence[Any]) -> Any:
        if isinstance(results[0], tuple):
            return tuple(map(stack, zip(*results, strict=True)))
        if not all(isinstance(r, Tensor) and r.shape == results[0].shape for r in results):
            raise UnbatchableError(f"the shape of the {step.op} depends on the position")
        return torch.stack(list(results))

    return _lifted(
        step, varying, lambda call, tensors: stack([call(*t) for t in zip(*tensors, strict=True)])
    )


def _lifted(
    step: Instruction,
    varying: Collection[str],
    over_positions: Callable[[Kernel, list[Tensor]], Any],
) -> Instruction:
    """The step with its own function, which `over_positions` calls on the varying tensors."""
    moving = [(n, a, bound) for n, a, bound in step.bound if any(v in varying for v in bound)]
    places = [(n, i) for n, _, bound in moving for i, v in enumerate(bound) if v in varying]

    def function(**arguments: Any) -> Any:
        def call(*tensors: Tensor) -> Any:
            own = dict(zip(places, tensors, strict=True))
            adapted = {
                name: adapter([own.get((name, i), v) for i, v in enumerate(arguments[name])])
                for name, adapter, _ in moving
            }
            return step.function(**arguments | adapted)

        return over_positions(call, [arguments[name][index] for name, index in places])

    names = {name for name, _, _ in moving}
    bound = [(n, as_sequence if n in names else a, b) for n, a, b in step.bound]
    return replace(step, function=function, bound=bound)
