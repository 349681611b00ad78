"""Turn the inputs of layers by a block Hadamard matrix, as in QuIP# (Tseng et al. 2024,
arXiv:2402.04396), which spreads a weight's outlier columns over their blocks.

The matrix R is symmetric and its own inverse. A weight W is stored as W R, a `linear` takes x R in
place of x, and a row that is looked up is turned back. So the float model stays the same.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from quantlab.mil.emit import Emitter
from quantlab.mil.insert import Variable, twin_ops, with_inserted
from quantlab.mil.package import Package
from quantlab.mil.parts import joined
from quantlab.mil.program import Function, Op
from quantlab.mil.read import read_package
from quantlab.mil.values import ValueType
from quantlab.mil.write import Replacement, StoredConstant, write_package
from quantlab.support import progress
from quantlab.support.cache import cached, fingerprint, reading
from quantlab.support.errors import InputError, warn
from quantlab.weights.schemes.pruned import pruned_places
from quantlab.weights.schemes.rtn import widen
from quantlab.weights.sites import Site
from quantlab.weights.sites.graph import option
from quantlab.weights.sites.hadamard import BLOCK, hadamard

_VERSION = 1
"""Part of the cache key: raise it when the same package would be rotated differently."""

_MOST_AXES = 4
"""Core ML's tensors have at most five, and the blocks take one."""

_ROWS = 1024

Turns = dict[tuple[Function, str], set[Op]]
"""For each variable, the ops that must read it turned."""


def rotated(package: Package, sites: Collection[Site]) -> Package:
    """The same float model, with those of `sites` rotated that can be. It lies in the cache."""
    turns = {site: own for site in sites if (own := _turns(site))}
    if not turns:
        raise InputError(
            f"no weight can be rotated, as that needs a `linear` or a lookup whose inputs are a "
            f"multiple of {BLOCK}; remove `quantize.rotate`."
        )
    if left := [site for site in sites if site not in turns]:
        warn(f"{len(left)} weight(s), such as '{left[0].name}', cannot be rotated, and are not.")
    return joined({name: _rotated_part(part, turns) for name, part in package.parts.items()})


def can_rotate(site: Site) -> bool:
    return bool(_turns(site))


def _turns(site: Site) -> Turns:
    """Empty unless every op that reads the weight can be given a rotated one."""
    layout, turns = site.layout, Turns()
    if layout.order != (0, 1) or layout.columns % BLOCK or not site.has_plain_values:
        return {}
    for function, constant in site.definitions:
        if constant.output in function.block.outputs:
            return {}
        for op, parameter in function.consumers(constant.output):
            name, readers = op.argument("x"), {op}
            if (op.type, parameter) == ("gather", "x") and option(function, op, "axis") in (0, -2):
                name, readers = op.output, {own for own, _ in function.consumers(op.output)}
                if name in function.block.outputs:
                    return {}
            elif (op.type, parameter) != ("linear", "weight"):
                return {}
            if not isinstance(name, str) or not _can_turn(function, name, readers):
                return {}
            turns.setdefault((function, name), set()).symmetric_difference_update(readers)
    some = widen(site.matrix()[:: max(1, layout.rows // _ROWS)])
    return turns if pruned_places(some) is None else {}


def _can_turn(function: Function, name: str, readers: set[Op]) -> bool:
    declared = function.types[name]
    is_returned = any(name in block.outputs for op in function.ops for block in op.blocks)
    if declared.shape is None or is_returned or not readers <= set(function.block.ops):
        return False
    *leading, width = declared.shape
    is_simple = len(leading) < _MOST_AXES and leading.count(None) < 2
    return is_simple and width is not None and declared.dtype.is_float


def _rotated_part(part: Package, turns: dict[Site, Turns]) -> Package:
    if not (own := {s: t for s, t in turns.items() if s.definitions[0][0] in part.functions}):
        return part

    def write(out: Path) -> None:
        edited = _with_turns(part, own.values())
        twins = twin_ops(part, edited)
        with progress.stage("Rotating the weights"):
            new = [Replacement([twins[op] for op in s.ops], partial(_stored, s)) for s in own]
            write_package(edited, out, new)

    names = [site.name for site in own]
    key = fingerprint(_VERSION, part.digest, str(part.spec.description), names)
    with reading(cached(f"conversions/{key}.mlpackage", write)) as entry:
        written = read_package(entry)
    return Package(part.path, written.spec, written.blobs)


def _with_turns(part: Package, turns: Collection[Turns]) -> Package:
    functions = part.functions
    readers: dict[Variable, set[Op]] = defaultdict(set)
    for own in turns:
        for (function, name), ops in own.items():
            # A row that is looked up for a rotated layer needs neither turn.
            readers[functions.index(function), name] ^= ops
    order = {op: i for function in functions for i, op in enumerate(function.block.ops)}
    # The first to be turned in a function defines the matrix for the rest.
    first = {variable: min(order[op] for op in ops) for variable, ops in readers.items() if ops}
    used = sorted(first, key=first.__getitem__)
    matrices: dict[object, str] = {}

    def emit(variable: Variable, declared: ValueType, emitters: Sequence[Emitter]) -> list[str]:
        (emitter,), (*leading, width) = emitters, declared.shape or ()
        assert width is not None
        if (key := (variable[0], declared.dtype)) not in matrices:
            matrices[key] = emitter.const(hadamard(), declared.dtype, "hadamard")
        blocks = ValueType(declared.dtype, (*leading, width // BLOCK, BLOCK))

        def reshaped(x: str, to: ValueType) -> str:
            sizes = emitter.const([-1 if n is None else n for n in to.shape or ()], hint="shape")
            return emitter.op("reshape", to, x=x, shape=sizes)

        bias = emitter.const(np.zeros(BLOCK), declared.dtype, "bias")
        inputs = {"x": reshaped(variable[1], blocks), "weight": matrices[key], "bias": bias}
        return [reshaped(emitter.op("linear", blocks, **inputs), declared)]

    return with_inserted(part, {variable: [[*readers[variable]]] for variable in used}, emit)


def _stored(site: Site) -> StoredConstant:
    matrix = site.matrix()
    out, limit = np.empty_like(matrix), np.finfo(matrix.dtype).max
    for rows in (slice(start, start + _ROWS) for start in range(0, len(matrix), _ROWS)):
        turned = widen(matrix[rows]).reshape(-1, BLOCK) @ hadamard()
        if not np.abs(turned).max() <= limit:
            raise InputError(f"'{site.name}' overflows when rotated; remove `quantize.rotate`.")
        out[rows] = turned.reshape(-1, matrix.shape[1])
    return StoredConstant("const", {"val": (out, site.dtype)})
