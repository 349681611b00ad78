"""Where a graph crosses a reported limit of the Neural Engine. Only types are read, no weights."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quantlab.mil.package import Package
from quantlab.mil.program import Function
from quantlab.mil.proto import Message
from quantlab.models.inspect.report import named
from quantlab.support.amounts import counted

_MAX_SIDE = 16_384
_MAX_CHANNELS = 65_536
_MAX_RANK = 4
_STATE_WIDTH = 32

_Shaped = tuple[str, Sequence[int | None]]
"""A variable's name and shape. None is a size that is not known, and -1 one with no bound."""

_FLEXIBLE = re.compile(r'"DefaultShapes"[^;]*')
_ENTRY = re.compile(r'\{\s*"(\w+)",\s*\[(\s*\[)?([-\d\s,\[\]]*)\]\s*\}')
"""A function's attribute of flexible shapes, and an input in it: `{"x", [1, 8]}` for one shape,
or `{"x", [[1, 1], [1, 512]]}` for ranges."""


class _Flexible(NamedTuple):
    """One enumerated shape of an input, or the top of its ranges."""

    name: str
    shape: Sequence[int]
    is_range: bool = False


@dataclass(frozen=True)
class Finding:
    """`limit` is `size`, `range`, `rank` or `state`. `names` lists every input, state or op that
    crosses it, and `sentence` quotes the first few."""

    limit: str
    sentence: str
    names: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.sentence} This is published guidance, not measured."


def neural_engine_findings(package: Package) -> list[Finding]:
    """At most one finding for each limit, over all parts, stages and functions."""
    descriptions = [part.spec.description for part in package.parts.values()]
    descriptions += [s.description(name) for s in package.stages for name in s.functions]
    flexible = [shape for d in descriptions for feature in d.input for shape in _described(feature)]
    return _findings(package.functions, flexible)


def text_findings(functions: Sequence[Function], text: str) -> list[Finding]:
    """The same for the functions that were read from MIL text. Their flexible shapes are matched
    in the text, as a pasted dump has often lost the types that a parser needs."""
    flexible = []
    for name, is_ranged, listed in _ENTRY.findall("".join(_FLEXIBLE.findall(text))):
        sizes = [int(size) for size in re.findall(r"-?\d{1,19}", listed)]
        top = sizes[1::2] if is_ranged else sizes
        flexible.append(_Flexible(name, top, bool(is_ranged) and sizes[::2] != top))
    return _findings(functions, flexible)


def _findings(functions: Sequence[Function], flexible: Sequence[_Flexible]) -> list[Finding]:
    largest: list[_Shaped] = [(each.name, each.shape) for each in flexible]
    tensors = [tensor for function in functions for tensor in _tensors(function)]
    states = [
        (name, declared.shape)
        for function in functions
        for name, declared in function.inputs.items()
        if declared.kind == "state" and declared.shape
    ]
    findings = [
        _finding(
            "size",
            "tensor",
            [tensor for tensor in largest + tensors if _is_too_large(tensor[1])],
            f"may leave the Neural Engine, which is reported to take at most {_MAX_SIDE:,} on the "
            f"last two axes and {_MAX_CHANNELS:,} on the others.",
        ),
        _finding(
            "range",
            "input",
            [(each.name, each.shape) for each in flexible if each.is_range],
            "with a range of shapes may keep the model off the Neural Engine. Convert it with a "
            "fixed length or enumerated shapes, or load it with the hint `reshapeFrequency` set "
            "to infrequent.",
        ),
        _finding(
            "rank",
            "tensor",
            [(name, shape) for name, shape in tensors if len(shape) > _MAX_RANK],
            f"of a rank above {_MAX_RANK} may keep the model off the Neural Engine, whose compiler "
            "is reported to fail on such graphs.",
        ),
        _finding(
            "state",
            "state",
            [(name, shape) for name, shape in states if (shape[-1] or 0) % _STATE_WIDTH],
            f"whose width is no multiple of {_STATE_WIDTH} may fail to load on the Neural Engine. "
            "Pad the last axis, or use the GPU.",
        ),
    ]
    return [finding for finding in findings if finding.names]


def _finding(limit: str, noun: str, found: Sequence[_Shaped], rest: str) -> Finding:
    names = tuple(dict.fromkeys(name for name, _ in found))
    shape = found[0][1] if found else ()
    sizes = ", ".join({None: "?", -1: "unbounded"}.get(size, str(size)) for size in shape)
    example = f"{'the first ' * (len(names) > 1)}reaches [{sizes}]"
    return Finding(limit, f"{counted(len(names), noun)} ({named(names)}; {example}) {rest}", names)


def _tensors(function: Function) -> Iterator[_Shaped]:
    """Inputs, states and what ops compute. Weights are laid out by the compiler as it likes."""
    for name, declared in function.types.items():
        op = function.producers.get(name)
        if declared.shape and declared.kind in ("tensor", "state") and not (op and op.is_constant):
            yield name, declared.shape


def _is_too_large(shape: Sequence[int | None]) -> bool:
    return any(
        size == -1 or (size or 0) > (_MAX_SIDE if axis < 2 else _MAX_CHANNELS)
        for axis, size in enumerate(reversed(shape))
    )


def _described(feature: Message) -> Iterator[_Flexible]:
    array, image = feature.type.multiArrayType, feature.type.imageType
    for option in array.enumeratedShapes.shapes:
        yield _Flexible(feature.name, option.shape)
    for size in image.enumeratedSizes.sizes:
        yield _Flexible(feature.name, (size.height, size.width))
    ranges = array.shapeRange.sizeRanges
    if image.HasField("imageSizeRange"):
        ranges = image.imageSizeRange.heightRange, image.imageSizeRange.widthRange
    if ranges:
        is_range = any(sizes.lowerBound != sizes.upperBound for sizes in ranges)
        yield _Flexible(feature.name, [max(sizes.upperBound, -1) for sizes in ranges], is_range)
