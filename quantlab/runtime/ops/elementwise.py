"""Arithmetic, comparisons and casts, element by element."""

from collections.abc import Callable

import torch
from torch import Tensor

from quantlab.runtime.ops.arguments import bad_choice

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "abs": torch.abs,
    "acos": torch.acos,
    "asin": torch.asin,
    "atan": torch.atan,
    "atanh": torch.atanh,
    "ceil": torch.ceil,
    "cos": torch.cos,
    "cosh": torch.cosh,
    "erf": torch.erf,
    "exp": torch.exp,
    "exp2": torch.exp2,
    "floor": torch.floor,
    "logical_not": torch.logical_not,
    "round": torch.round,
    "sign": torch.sign,
    "sin": torch.sin,
    "sinh": torch.sinh,
    "sqrt": torch.sqrt,
    "square": torch.square,
    "tan": torch.tan,
    "tanh": torch.tanh,
}

_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "equal": torch.eq,
    "greater": torch.gt,
    "greater_equal": torch.ge,
    "less": torch.lt,
    "less_equal": torch.le,
    "logical_and": torch.logical_and,
    "logical_or": torch.logical_or,
    "logical_xor": torch.logical_xor,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "mod": torch.remainder,
    "mul": torch.mul,
    "not_equal": torch.ne,
    "sub": torch.sub,
}

_NARROW_RANGES = {
    "int8": range(-(2**7), 2**7),
    "uint8": range(2**8),
    "int16": range(-(2**15), 2**15),
    "uint16": range(2**16),
}


def unary(kernel: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """A torch kernel under MIL's parameter name."""

    def op(x: Tensor) -> Tensor:
        return kernel(x)

    return op


def _binary(kernel: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def op(x: Tensor, y: Tensor) -> Tensor:
        return kernel(x, y)

    return op


def cast(x: Tensor, dtype: str) -> Tensor:
    """Floats truncate toward zero, and a value outside a narrow type's range wraps around."""
    if dtype in ("fp16", "fp32"):
        return x.float()
    if dtype == "bool":
        return x.bool()
    if dtype == "int32":
        return x.int()
    if dtype not in _NARROW_RANGES:
        raise bad_choice("dtype", dtype, ["fp16", "fp32", "bool", "int32", *_NARROW_RANGES])
    span = _NARROW_RANGES[dtype]
    return (x.int() - span.start) % len(span) + span.start


def clip(x: Tensor, alpha: float, beta: float) -> Tensor:
    return x.clamp(alpha, beta)


def threshold(x: Tensor, alpha: float) -> Tensor:
    return x.clamp(min=alpha)


def inverse(x: Tensor, epsilon: float = 1e-4) -> Tensor:
    return torch.reciprocal(x + epsilon)


def log(x: Tensor, epsilon: float = 1e-45) -> Tensor:
    return torch.log(x + epsilon)


def rsqrt(x: Tensor, epsilon: float = 1e-12) -> Tensor:
    return torch.rsqrt(x + epsilon)


def floor_div(x: Tensor, y: Tensor) -> Tensor:
    return torch.div(x, y, rounding_mode="floor")


def real_div(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc")


def pow(x: Tensor, y: Tensor) -> Tensor:
    # Only a Python exponent reaches the CPU kernels for squares and roots, which are far faster.
    is_scalar = y.numel() == 1 and y.ndim <= x.ndim
    if is_scalar and y.is_cpu and y.is_floating_point() and not y.requires_grad:
        return torch.pow(x, y.item())
    return torch.pow(x, y)


def select(cond: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(cond.bool(), a, b)


KERNEL_OPS = {
    **{name: unary(kernel) for name, kernel in _UNARY.items()},
    **{name: _binary(kernel) for name, kernel in _BINARY.items()},
}
