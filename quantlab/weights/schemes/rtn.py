"""Round to nearest. The result matches coremltools bit for bit wherever its values are valid.

Per group, with codes in [lo, hi] and values in [a, b]:

    s = (b - a) / (hi - lo),   z = rint((lo * b - hi * a) / (b - a)),   q = rint(w / s) + z

coremltools rounds every intermediate to the weight's dtype. In fp16 that makes `s` zero for a
tiny group and overflows `s` or `z` for a large one. Only those groups use float64.

A float offset, which coremltools' quantizer does not write, puts the end codes on a and b. In
a group that holds pruned zeros it is a whole number, as only then does a code decode to zero.
"""

from typing import TYPE_CHECKING

import numpy as np

from quantlab.weights.schemes.pruned import pruned_places

if TYPE_CHECKING:
    from quantlab.weights.schemes.affine import Affine

_CHUNK = 2**17
"""Elements worked on at once, few enough to stay in the processor's cache."""


def round_to_nearest(weight: np.ndarray, scheme: "Affine", blocks: int) -> tuple[np.ndarray, ...]:
    """The codes, scales and zero points of a matrix with `blocks` scales per row."""
    rows, columns = weight.shape
    codes = np.empty(weight.shape, scheme.dtype.numpy)
    scale = np.empty((rows, blocks), weight.dtype)
    zero_point = np.empty((rows, blocks), weight.dtype if scheme.float_offset else codes.dtype)
    lowest, highest = _used_codes(scheme)
    zeros = pruned_places(weight) if scheme.float_offset else None
    step = max(1, _CHUNK // columns)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        values = widen(weight[part]).reshape(-1, blocks, columns // blocks)
        low, high = values.min(axis=2), values.max(axis=2)
        choose = float_parameters if scheme.float_offset else _parameters
        scale[part], zero_point[part] = choose(low, high, scheme, weight.dtype)
        if zeros is not None:
            has_zero = zeros[part].reshape(values.shape).any(axis=2)
            np.rint(zero_point[part], out=zero_point[part], where=has_zero)
        values /= scale[part].astype(np.float32)[..., None]
        if not scheme.float_offset:
            if weight.dtype == np.float16:
                _round_quotients_to_half(values)
            np.rint(values, out=values)
        if not scheme.signed:
            values += zero_point[part].astype(np.float32)[..., None]
        if scheme.float_offset:
            np.rint(values, out=values)
        codes[part] = values.clip(lowest, highest, out=values).reshape(-1, columns)
    return codes, scale, zero_point


def float_parameters(
    low: np.ndarray, high: np.ndarray, scheme: "Affine", dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """The scales and float offsets, in `dtype`, whose codes span `low` to `high`."""
    limits, (lo, hi) = np.finfo(dtype), scheme.code_range
    low, high = low.astype(np.float64), high.astype(np.float64)
    peak = np.maximum(np.abs(low), np.abs(high))
    # A step finer than the values' own spacing gains nothing, and its offset could overflow.
    step = np.maximum((high - low) / (hi - lo), peak * float(limits.eps))
    step = np.where(low == high, np.where(peak > 0, peak, limits.tiny), step)
    # Subnormal scales are coarse, so they are rounded up, or the codes would fall short.
    unit = float(limits.smallest_subnormal)
    scale = np.where(step < limits.tiny, np.ceil(step / unit) * unit, step).astype(dtype)
    return scale, (lo - low / scale).astype(dtype)


def _used_codes(scheme: "Affine") -> tuple[int, int]:
    if not scheme.symmetric:
        return scheme.code_range
    reach = 2 ** (scheme.bits - 1) - 1
    return scheme.fixed_zero_point - reach, scheme.fixed_zero_point + reach


def _parameters(
    low: np.ndarray, high: np.ndarray, scheme: "Affine", dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    lo, hi = _used_codes(scheme)
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    if scheme.symmetric:
        high = np.maximum(high, -low)
        low = -high
    with np.errstate(all="ignore"):
        a, b = low.astype(dtype), high.astype(dtype)
        scale = (b - a) / (hi - lo)
        if scheme.symmetric:
            zero_point = np.full(scale.shape, scheme.fixed_zero_point, dtype)
        else:
            zero_point = np.rint((lo * b - hi * a) / (b - a))
    broken = (scale == 0) | ~np.isfinite(scale) | ~np.isfinite(zero_point)
    if broken.any():
        wide_a, wide_b = low[broken].astype(np.float64), high[broken].astype(np.float64)
        wide_scale = np.maximum((wide_b - wide_a) / (hi - lo), np.finfo(dtype).smallest_subnormal)
        scale[broken] = np.where(wide_a == wide_b, np.finfo(dtype).tiny, wide_scale)
        if not scheme.symmetric:
            zero_point[broken] = np.rint(lo - wide_a / scale[broken])
    return scale, zero_point.clip(lo, hi)


def widen(values: np.ndarray) -> np.ndarray:
    """A float32 copy. NumPy converts fp16 in software; a table of all its values is faster."""
    if values.dtype == np.float16:
        return _HALF_VALUES.take(values.view(np.uint16), mode="wrap")
    return values.astype(np.float32, order="C")


_HALF_VALUES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _round_quotients_to_half(values: np.ndarray) -> None:
    """Round float32 values to fp16's 11 significant bits, in place.

    A quotient of two fp16 numbers is never exactly halfway, so ties need no care. Nor do
    fp16's subnormals, which `rint` takes to zero either way.
    """
    bits = values.view(np.uint32)
    bits += np.uint32(0x1000)
    bits &= np.uint32(0xFFFFE000)
