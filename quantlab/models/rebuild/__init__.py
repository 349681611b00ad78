"""A runnable package from a dump, which has a program but no weights.

`readers` finds the ops that compute with each constant, `purposes` concludes what it is for,
`values` makes it, `codes` stores it as the dump does, and `stand_ins` serves the results as blobs.
"""

from collections.abc import Hashable
from functools import partial
from pathlib import Path

from quantlab.mil.package import Package
from quantlab.mil.program import Function, Op
from quantlab.mil.upgrade import upgrade
from quantlab.mil.validate import validate_program
from quantlab.mil.write import Replacement, StoredConstant, write_package
from quantlab.models.rebuild.dump import read_weightless
from quantlab.models.rebuild.stand_ins import StandIns, StandInStore, identity
from quantlab.support import progress
from quantlab.support.errors import InputError, warn
from quantlab.weights.sites.graph import is_part

METADATA_KEY = "quantlab.rebuilt"
"""The user metadata that marks a rebuilt package. It holds the dump's file name."""


def rebuild(dump: Path, out: Path, as_float: bool = False) -> Package:
    """Write the program in `dump` to `out` with seeded stand-ins for its weights.

    `as_float` stores each compressed constant as a plain one of the same name.
    """
    blobs = StandInStore(dump)
    package = read_weightless(dump, blobs)
    package = upgrade(package, package.os)
    validate_program(package)
    stand_ins = blobs.stand_ins = StandIns(package)
    replacements = _as_float(package, stand_ins) if as_float else []
    with progress.stage(f"Writing {out.name}"):
        try:
            return write_package(package, out, replacements, {METADATA_KEY: dump.resolve().name})
        except OSError as error:
            raise InputError(f"cannot write {out}: {error.strerror}.") from error


def _as_float(package: Package, stand_ins: StandIns) -> list[Replacement]:
    shared: dict[Hashable, list[tuple[Function, Op]]] = {}
    for function in package.functions:
        for op in function.ops:
            if op.type.startswith("constexpr_") and not is_part(function, op):
                shared.setdefault(identity(function, op), []).append((function, op))
    if any(op.type == "dequantize" for function in package.functions for op in function.ops):
        warn("the dump also has quantize and dequantize ops, which stay; only constants are float.")

    def build(function: Function, op: Op) -> StoredConstant:
        values = stand_ins.unquantized(function, op)
        return StoredConstant("const", {"val": (values, op.outputs[op.output].dtype)})

    return [Replacement([op for _, op in own], partial(build, *own[0])) for own in shared.values()]
