"""A dump read as a package that has no weights yet."""

from pathlib import Path

import numpy as np

from quantlab.errors import InputError, warn
from quantlab.mil.blobs import BlobStore
from quantlab.mil.compiled import PROGRAM, Compiled, read_compiled, rebuild_model
from quantlab.mil.package import Package
from quantlab.mil.program import Block, Function, Op
from quantlab.mil.proto import Message
from quantlab.mil.read import MANIFEST
from quantlab.mil.text import read_program
from quantlab.mil.text.pasted import read_pasted
from quantlab.mil.values import Constant, inline_message
from quantlab.rebuild.values import MASKED


def read_weightless(path: Path, blobs: BlobStore) -> Package:
    """The model in a dump, with finite factors in place of infinite ones. No blob is opened."""
    try:
        spec, _, caveats = _read(path)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}.") from error
    for caveat in caveats:
        warn(caveat)
    package = Package(path, spec, blobs)
    for function in package.functions:
        message = spec.mlProgram.functions[function.name]
        _bound_factors(function, function.block, message.block_specializations[message.opset])
    return Package(path, spec, blobs)


def _read(path: Path) -> Compiled:
    if (path / MANIFEST).is_file():
        raise InputError(
            f"{path} is a package already, not a dump; give MIL text or a .mlmodelc folder."
        )
    if path.is_dir():
        if any(path.glob("weights/*.bin")):
            warn(f"{path} has weights, which are not used; every other command reads it as it is.")
        return read_compiled(path)
    kind, text = read_pasted(path)
    if kind != "mil":
        raise InputError(
            f"{path} cannot be rebuilt: it is a printed torch graph, which has no Core ML ops. "
            "`quantlab inspect` reads it, and `quantlab convert` takes the model as a .pt2 file."
        )
    if path.name == PROGRAM and (path.parent / "metadata.json").is_file():
        return read_compiled(path)
    if "tensor" in text and "<" not in text:
        raise InputError(
            f"{path} cannot be rebuilt: it has lost its <...> types, as happens when text is "
            "pasted through a web page, so its dtypes and shapes are unknown. Use the model.mil "
            "file itself; `quantlab inspect` reads what is left."
        )
    return rebuild_model(read_program(text, str(path)), None, path.parent)


def _bound_factors(function: Function, block: Block, message: Message) -> None:
    """`(1 - mask) * -inf` is NaN wherever the mask is 1, so no weights could keep it finite."""
    for op, operation in zip(block.ops, message.operations, strict=True):
        if op.type == "mul":
            for parameter, bound in op.inputs.items():
                if bound and isinstance(bound[0], Constant):
                    _bound(op, bound[0], operation.inputs[parameter].arguments[0].value)
        elif op.type == "const" and "val" in op.attributes:
            for reader, _ in function.consumers(op.output):
                if reader.type == "mul":
                    _bound(reader, op.attributes["val"], operation.attributes["val"])
        for inner, inner_message in zip(op.blocks, operation.blocks, strict=True):
            _bound_factors(function, inner, inner_message)


def _bound(product: Op, factor: Constant, message: Message) -> None:
    if factor.blob or factor.type.kind != "tensor" or not factor.type.dtype.is_float:
        return
    values = factor.array()
    if np.isinf(values).any():
        warn(
            f"the {product} multiplies by infinity, which makes NaN of a zero; the rebuilt "
            f"package has the magnitude {-MASKED:,.0f} there instead."
        )
        finite = np.asarray(np.nan_to_num(values, nan=np.nan, posinf=-MASKED, neginf=MASKED))
        message.CopyFrom(inline_message(finite, factor.type.dtype))
