"""Find where a program quantizes its activations, so that gradients can pass straight through.

That is a `quantize` op, or a rounding or a cast to integers written out by hand.
"""

from collections.abc import Iterable

from quantlab.mil.program import Function, Op

_RESCALINGS = ("add", "cast", "clip", "identity", "maximum", "minimum", "mul", "real_div", "sub")
_TAKE_CODES = {
    *("add", "cast", "dequantize", "identity", "maximum", "minimum", "mul", "sub"),
    *("concat", "expand_dims", "flatten2d", "gather", "gather_along_axis", "gather_nd", "pad"),
    *("reduce_max", "reshape", "reshape_like", "reverse", "slice_by_index", "slice_by_size"),
    *("sliding_windows", "split", "squeeze", "stack", "tile", "transpose"),
}
"""The ops that give the same whole numbers whether their operands are integers or floats."""


def has_quantizers(functions: Iterable[Function]) -> bool:
    """Whether any float is rounded with a straight-through gradient."""
    return any(
        op.type == "quantize"
        or (is_quantizer(function, op) and function.type_of(op.inputs["x"][0]).dtype.is_float)
        for function in functions
        for op in function.ops
    )


def is_flat(function: Function, op: Op) -> bool:
    """Whether an op has a slope of zero everywhere."""
    if _rounds(op):
        return not is_quantizer(function, op)
    return op.type in ("fill_like", "floor_div", "sign")


def activation_codes(function: Function) -> set[str]:
    """The integer variables that are only moved or rescaled on their way back to floats.

    They stand for quantized activations, so gradients pass through them. Indices do not.
    """
    returned = {name for op in function.ops for block in op.blocks for name in block.outputs}
    codes: set[str] = set()

    def carries(op: Op, parameter: str) -> bool:
        takes_codes = op.type in _TAKE_CODES and parameter in ("x", "y", "input", "values")
        return takes_codes and all(n in codes or t.dtype.is_float for n, t in op.outputs.items())

    for op in reversed(function.ops):
        for name, declared in () if op.is_constant else op.outputs.items():
            uses = [use for use in function.consumers(name) if use[0].type != "shape"]
            is_inner = uses and name not in returned and name not in function.block.outputs
            if "int" in declared.dtype.name and is_inner and all(carries(*use) for use in uses):
                codes.add(name)
    return codes


def is_quantizer(function: Function, op: Op) -> bool:
    """Whether an op rounds a value to stand in for it, so that gradients pass straight through.

    One that rounds to take a remainder, as `x - floor(x)` does, keeps its true slope of zero.
    """
    if not _rounds(op):
        return False
    rounded = _rescaled(function, op.outputs, op)
    exact = _rescaled(function, _rescaled(function, op.reads(), op, backward=True), op) - rounded
    meetings = [
        reader
        for reader in dict.fromkeys(r for name in exact for r, _ in function.consumers(name))
        if reader.type in ("add", "sub") and not rounded.isdisjoint(reader.reads())
    ]
    # Training code writes a quantizer as `x + (round(x) - x)`, which adds the remainder back.
    is_added_back = len(meetings) == 2 and any(
        a.output in b.reads() for a in meetings for b in meetings
    )
    return not meetings or is_added_back


def _rounds(op: Op) -> bool:
    is_to_integers = op.type == "cast" and any("int" in t.dtype.name for t in op.outputs.values())
    return is_to_integers or op.type in ("ceil", "floor", "round")


def _rescaled(
    function: Function, names: Iterable[str], barred: Op, backward: bool = False
) -> set[str]:
    """The variables and their scaled, shifted or clipped forms; with `backward`, their sources.

    Scales and zero points are left out, as their shapes differ from those of the values.
    """
    found, pending = set[str](), list(names)
    while pending:
        if (name := pending.pop()) in found:
            continue
        found.add(name)
        ops = (
            [function.producers.get(name)] if backward else [r for r, _ in function.consumers(name)]
        )
        for op in ops:
            if op is not None and op is not barred and op.type in _RESCALINGS:
                linked = op.reads() if backward else op.outputs
                shape = function.types[name].shape
                pending += [other for other in linked if function.types[other].shape == shape]
    return found
