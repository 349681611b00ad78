"""How a constant is stored now: its literals, its scheme and its bytes."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from quantlab.mil.blobs import ALIGNMENT, footprint
from quantlab.mil.constexpr import constant_value
from quantlab.mil.package import Package
from quantlab.mil.program import Argument, Function, Op
from quantlab.mil.values import Constant, ValueType
from quantlab.mil.write import belongs_in_blob
from quantlab.weights.schemes.layout import Layout
from quantlab.weights.sites.graph import producer

_SCALED = (
    "constexpr_affine_dequantize",
    "constexpr_blockwise_shift_scale",
    "constexpr_sparse_blockwise_shift_scale",
)


def chain(function: Function, op: Op) -> Iterator[Op]:
    """A constant op, and the constant ops that it is decoded from."""
    pending, seen = [op], {op}
    while pending:
        link = pending.pop()
        yield link
        for name in reversed(list(link.reads())):
            source = function.producers.get(name)
            if source is not None and source not in seen:
                seen.add(source)
                pending.append(source)


def known_value(function: Function, argument: Argument | None) -> np.ndarray | None:
    """What a constant holds. None for anything else, and for one whose weight file is absent."""
    if isinstance(argument, str):
        op = function.producers.get(argument)
        links = chain(function, op) if op is not None and op.is_constant else ()
        is_readable = all(c.is_readable for link in links for c in link.literals())
    else:
        is_readable = argument is not None and argument.is_readable
    return constant_value(function, argument) if is_readable else None


def literal_bytes(literals: Iterable[Constant]) -> int:
    """The most that these add to a weight file, with shared ones counted once."""
    stored = {constant.key: constant for constant in literals if belongs_in_blob(constant)}
    return sum(footprint(c.type.dtype.byte_count(c.size)) for c in stored.values())


def weight_bytes(package: Package) -> int:
    """The size of the weight files, plus that of any weights stored inline."""
    literals = list(package.literals())
    files = {package.blobs.file(c.blob[0]) for c in literals if c.blob}
    inline = literal_bytes(constant for constant in literals if not constant.blob)
    return (sum(file.size for file in files) or ALIGNMENT) + inline


def coding_op(function: Function, op: Op) -> Op:
    """The op that decodes the values that pruning kept, or the op itself if there is none."""
    is_pruned = op.type == "constexpr_sparse_to_dense"
    source = producer(function, op.argument("nonzero_data")) if is_pruned else None
    return source if source is not None and len(source.outputs) == 2 else op


def describe_scheme(function: Function, op: Op, layout: Layout, *, symmetric: bool = False) -> str:
    """The name of the scheme that a constant is stored in, or the closest that names allow.

    `symmetric` says what to take a zero point for if its values cannot be read.
    """
    name = _describe_codes(function, coding_op(function, op), layout, symmetric)
    is_pruned = any("sparse" in link.type for link in chain(function, op))
    return "-".join(filter(None, (name, "sparse" if is_pruned or not name else "")))


def _describe_codes(function: Function, op: Op, layout: Layout, symmetric: bool) -> str:
    """Empty for pruned floats."""

    def type_of(*parameters: str) -> ValueType:
        return function.type_of(next(a for p in parameters if (a := op.argument(p)) is not None))

    if op.type in ("const", "constexpr_cast"):
        return type_of("val", "source_val").dtype.name
    if op.type.startswith("constexpr_lut_to_"):
        name = _describe_palette(type_of("lut").fixed_shape, layout)
        axis = known_value(function, op.argument("vector_axis")) if "-v" in name else None
        if axis is not None and axis.item() % len(layout.shape) != layout.order[0]:
            name += "-across"
        table = producer(function, op.argument("lut"))
        entries = table and (table.argument("data") or table.argument("quantized_data"))
        if not entries:
            return name
        return f"{name}-{'scaled' if function.type_of(entries).dtype.is_float else 'quantized'}"
    if op.type not in _SCALED:
        return ""
    source = producer(function, op.argument("data") or op.argument("nonzero_data"))
    source = source and coding_op(function, source)
    if source is not None and source.type.startswith("constexpr_lut_to_"):
        return f"{_describe_codes(function, source, layout, symmetric)}-scaled"
    codes = type_of("quantized_data", "data", "nonzero_data").dtype
    scale = type_of("scale").fixed_shape
    name, is_unsigned = codes.name, codes.name.startswith("uint")
    zero_point, offset = op.argument("zero_point") or op.argument("offset"), ""
    if zero_point and function.type_of(zero_point).dtype.is_float and not codes.is_float:
        name, offset = name if is_unsigned else f"{name}-offset", "-float"
    elif zero_point:
        if (values := known_value(function, zero_point)) is not None:
            if op.type == "constexpr_affine_dequantize" and (values == 128).all():
                return "int8"  # As `as_unsigned` stores it.
            symmetric = bool((values == (2 ** (codes.bits - 1) - 1 if is_unsigned else 0)).all())
        if is_unsigned and symmetric:
            name += "-sym"
        elif not is_unsigned and not symmetric:
            name += "-offset"
    blocks = scale[layout.order[1]] // layout.groups if len(scale) == len(layout.shape) else 1
    return f"{name}-b{layout.inputs // blocks}{offset}" if blocks > 1 else name + offset


def _describe_palette(lut: tuple[int, ...], layout: Layout) -> str:
    """Tables that do not follow the output channels, and tables of vectors, are named as such."""
    *counts, entries, width = lut if len(lut) > 1 else (*lut, 1)
    name = f"lut{int(math.log2(entries))}"
    if (tables := math.prod(counts)) > 1:
        # The matrices of a stack may share their tables.
        for own in (layout, replace(layout, stacked=0)):
            if (group := own.rows // tables) and own.table_counts(group) == tuple(counts):
                name += f"-g{group}"
                break
        else:
            cut = zip(layout.shape, counts, strict=False)
            name += f"-g{next((size // count for size, count in cut if count > 1), 0)}-across"
    return f"{name}-v{width}" if width > 1 else name
