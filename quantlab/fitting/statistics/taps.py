"""Turning the activation that meets a weight into the input rows of that weight's matrix."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantlab.fitting.statistics.statistics import Split
from quantlab.mil.constexpr import constant_value
from quantlab.mil.program import Op
from quantlab.runtime.ops import OPS
from quantlab.weights.sites import Site
from quantlab.weights.sites.uses import CONVOLUTIONS, Use

MAX_INPUTS = 2**14
"""A layer whose Hessians hold more than this squared, a gigabyte, is rounded instead."""


@dataclass(frozen=True)
class Tap:
    """A use whose inputs calibration records. Taps with one `key` see the same rows."""

    use: Use
    key: Hashable
    problems: int
    split: Split

    @property
    def activation(self) -> str:
        """The op's parameter that meets the weight."""
        return "y" if self.use.parameter == "x" else "x"

    def output_rows(self, result: Tensor) -> Tensor:
        """The op's result with the weight's rows last, and positions in the order of `rows`."""
        if self.use.op.type in CONVOLUTIONS:
            return result.movedim(1, -1)
        if self.use.op.type == "matmul" and self.problems > 1 and self.split == "rows":
            return _stacked_rows(result, self.use)
        return result.mT if self.activation == "y" and result.ndim > 1 else result

    def rows(self, arguments: Mapping[str, Any]) -> Tensor:
        """[problems, positions, inputs], from the arguments of the op."""
        if self.use.op.type == "linear":
            return arguments["x"].reshape(1, -1, arguments["x"].shape[-1])
        if self.use.op.type == "matmul":
            return _matmul_rows(arguments, self.use.parameter)
        patches = _patches(self.use.op.type, arguments)
        rows = patches.flatten(2).unflatten(1, (self.problems, -1))
        return rows.permute(1, 0, 3, 2).flatten(1, 2)


def find_taps(site: Site) -> list[Tap]:
    """The site's uses as a `linear`, `matmul` or convolution that agree with its layout."""
    taps: dict[Hashable, Tap] = {}
    for use in site.uses:
        is_product = use.op.type in ("linear", "matmul", *CONVOLUTIONS)
        seen = use.stack_layout if site.layout.stacked else use.layout
        if is_product and use.whole and seen(site.layout.shape) == site.layout:
            tap = _tap(use, site)
            inputs = site.layout.columns // (1 if tap.split == "rows" else tap.problems)
            if tap.problems * inputs**2 <= MAX_INPUTS**2:
                taps.setdefault(tap.key, tap)
    found = list(taps.values())
    return [
        tap for tap in found if (tap.problems, tap.split) == (found[0].problems, found[0].split)
    ]


def find_lookups(site: Site) -> list[Op]:
    """The `gather` ops that return whole rows of the site's matrix."""
    if site.layout.order != (0, 1) or site.layout.columns > MAX_INPUTS:
        return []
    return [
        use.op
        for use in site.uses
        if (use.op.type, use.parameter, use.axes, use.whole) == ("gather", "x", (0, 1), True)
        and use.option("axis", 0) in (0, -2)
    ]


def _tap(use: Use, site: Site) -> Tap:
    op, function, layout = use.op, use.function, site.layout
    activation = op.argument("y" if use.parameter == "x" else "x")
    options = []
    for name in op.inputs:
        if name not in ("x", "y", "weight", "bias"):
            value = constant_value(function, op.argument(name))
            options.append((name, op.argument(name) if value is None else value.tobytes()))
    rest = tuple(layout.shape[axis] for axis in layout.order[2:])
    split: Split = "rows"
    if op.type == "matmul":
        problems, split = math.prod(rest), "rows" if layout.stacked else "interleaved columns"
    else:
        problems = use.option("groups", 1)
        if op.type == "conv_transpose" and layout.rows != problems * _operand(use)[1]:
            split = "columns"
    operand = _operand(use)[:-2] if op.type == "matmul" else _operand(use)[2:]
    split = split if problems > 1 else "rows"
    key = function, op.type, use.parameter, activation, operand, split, *options
    return Tap(use, key, problems, split)


def _operand(use: Use) -> tuple[int, ...]:
    return use.function.type_of(use.op.inputs[use.parameter][0]).fixed_shape


def _matmul_rows(arguments: Mapping[str, Any], weight: str) -> Tensor:
    other = "y" if weight == "x" else "x"
    rows = arguments[other]
    if rows.ndim == 1:
        rows = rows[None]
    elif (other == "y") != arguments.get(f"transpose_{other}", False):
        rows = rows.mT
    batch = torch.broadcast_shapes(rows.shape[:-2], arguments[weight].shape[:-2])
    own = (1,) * (len(batch) - arguments[weight].ndim + 2) + arguments[weight].shape[:-2]
    # Each of the weight's own matrices is a problem. It meets every row that broadcasts to it.
    axes = [axis for axis, size in enumerate(own) if size > 1]
    rows = rows.expand(*batch, -1, -1).movedim(axes, list(range(len(axes))))
    return rows.reshape(math.prod(own), -1, rows.shape[-1])


def _stacked_rows(result: Tensor, use: Use) -> Tensor:
    """The result of a `matmul` with a stack, as [*positions, each matrix's outputs in turn]."""
    other = use.op.inputs["y" if use.parameter == "x" else "x"][0]
    if len(use.function.type_of(other).shape or ()) == 1:
        result = result.unsqueeze(-2)
    elif use.parameter == "x":
        result = result.mT
    shape = _operand(use)
    axes = [axis for axis in range(-len(shape), -2) if shape[axis] > 1]
    return result.movedim(axes, list(range(-1 - len(axes), -1))).flatten(-1 - len(axes))


def _patches(op_type: str, arguments: Mapping[str, Any]) -> Tensor:
    """[batch, channels * taps, *positions]: what each tap of the kernel sees.

    Running the op itself with one-hot kernels gets every kind of padding and stride right.
    """
    x, kernel = arguments["x"], arguments["weight"].shape[2:]
    channels, taps = x.shape[1], math.prod(kernel)
    one_hot = torch.eye(taps, device=x.device).reshape(taps, *kernel)
    options = {key: value for key, value in arguments.items() if key != "bias"}
    # Channels go in the batch, which is faster than a group for each.
    options |= {"x": x.flatten(0, 1)[:, None], "groups": 1}
    options["weight"] = one_hot[:, None] if op_type == "conv" else one_hot[None]
    if "output_shape" in options:
        options["output_shape"] = [len(x) * channels, taps, *options["output_shape"][2:]]
    return OPS[op_type](**options).unflatten(0, (len(x), channels)).flatten(1, 2)
