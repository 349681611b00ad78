"""Writing a package by patching a copy of its protobuf and streaming its blobs.

Whatever is not replaced is carried over untouched: state, flexible shapes, metadata, and the
stages of a pipeline that are not programs. Only one replaced weight is in memory at a time.
"""

import hashlib
import json
import shutil
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantlab.mil.blobs import WEIGHT_FILE, BlobWriter, footprint, inside
from quantlab.mil.dtypes import DType, pack
from quantlab.mil.emit import Emitter, Operand, bind, body_of, set_name
from quantlab.mil.opsets import definition
from quantlab.mil.package import Package, stage_specs
from quantlab.mil.parts import file_names, joined
from quantlab.mil.program import Block, Function, Op
from quantlab.mil.proto import Message
from quantlab.mil.read import MANIFEST, has_manifest, read_manifest, read_package
from quantlab.mil.validate import validate
from quantlab.mil.values import Constant, blob_message, inline_message
from quantlab.support.errors import InputError
from quantlab.support.files import check_apart, staged, staged_together

MIN_BLOB_ELEMENTS = 10
"""Smaller tensors are stored inline, as coremltools stores them."""

_VENDOR = "com.apple.CoreML"
_ITEMS = {"model.mlmodel": "CoreML Model Specification", "weights": "CoreML Model Weights"}

# Equal zero points share a blob. Codes and scales are all but never equal, so are not hashed.
_SHARED_PARAMETERS = ("zero_point", "offset")


@dataclass(frozen=True)
class StoredConstant:
    """A constant as it is to be stored: its op, and each parameter's values and element type.
    `data` is another of the same type, which gives the op its parameter of that name."""

    op_type: str
    parameters: Mapping[str, tuple[np.ndarray, DType]]
    data: "StoredConstant | None" = None


@dataclass(frozen=True, eq=False)
class Replacement:
    """New storage for the constant that each of `ops` defines. `build` is called once."""

    ops: Sequence[Op]
    build: Callable[[], StoredConstant]


def write_package(
    package: Package,
    out: Path,
    replacements: Sequence[Replacement] = (),
    metadata: Mapping[str, str] | None = None,
) -> Package:
    """Write `package` to `out`, replacing what is there, and return it as read back from disk.

    For a model of several packages, `out` is the folder that they go in.
    """
    is_lone = len(package.parts) == 1
    names = dict(zip(package.parts, [""] if is_lone else file_names(package), strict=True))
    for name, part in package.parts.items():
        check_apart(out / names[name], part.path)
    with staged(out) if is_lone else staged_together(out) as draft:
        written = {
            name: _write_part(part, draft / names[name], replacements, metadata)
            for name, part in package.parts.items()
        }
    # The weights are mapped, and stay so through the move; a second reading would add nothing.
    for name, part in written.items():
        part.path = out / names[name]
        part.blobs.root = part.path / "Data" / _VENDOR
    return joined(written)


def _write_part(
    package: Package,
    out: Path,
    replacements: Sequence[Replacement],
    metadata: Mapping[str, str] | None,
) -> Package:
    spec = deepcopy(package.spec)
    if metadata:
        spec.description.metadata.userDefined.update(metadata)
    root = out / "Data" / _VENDOR
    (root / "weights").mkdir(parents=True)
    with (root / "weights" / "weight.bin").open("wb") as file:
        blobs = BlobWriter(file)
        patcher = _Patcher(blobs, replacements)
        for stage, (_, model) in zip(package.stages, stage_specs(spec), strict=True):
            for name, function in stage.functions.items():
                patcher.patch(function, model.mlProgram.functions[name])
        blobs.finish()
    (root / "model.mlmodel").write_bytes(spec.SerializeToString(deterministic=True))
    _write_manifest(package.path, out)
    written = read_package(out)
    validate(written)
    return written


def belongs_in_blob(constant: Constant) -> bool:
    """Whether a rewrite puts a literal in the weight file. Wide integers stay where they are,
    as only iOS 18 reads them from there."""
    if constant.blob:
        return True
    dtype = constant.type.dtype
    is_weight_type = dtype.blob is not None and (dtype.is_float or dtype.bits <= 8)
    return is_weight_type and constant.type.kind == "tensor" and constant.size >= MIN_BLOB_ELEMENTS


def stored_size(dtype: DType, count: int) -> int:
    """The most that a new tensor adds to the weight file."""
    return footprint(dtype.byte_count(count)) if count >= MIN_BLOB_ELEMENTS else 0


def superseded(function: Function, replaced: set[Op]) -> set[Op]:
    """The constant ops that only `replaced` ops read, directly or through each other."""
    returned = {name for op in function.ops for block in op.blocks for name in block.outputs}
    returned.update(function.block.outputs)
    dead: set[Op] = set()
    for op in reversed(function.ops):
        if op.is_constant and returned.isdisjoint(op.outputs):
            readers = [reader for name in op.outputs for reader, _ in function.consumers(name)]
            if readers and all(reader in replaced or reader in dead for reader in readers):
                dead.add(op)
    return dead


class _Patcher:
    """Rewrites ops in place, appending each blob that they need exactly once."""

    def __init__(self, blobs: BlobWriter, replacements: Sequence[Replacement]) -> None:
        self._blobs = blobs
        self._replacements = {op: r for r in replacements for op in r.ops}
        self._built: dict[Replacement, list[tuple[str, dict[str, Message]]]] = {}
        self._names: set[str] = set()
        self._offsets: dict[Hashable, int] = {}

    def patch(self, function: Function, message: Message) -> None:
        # Blocks for other opsets would keep offsets into the old weight file.
        if len(message.block_specializations) > 1:
            raise InputError(
                f"function '{function.name}' has blocks for several opsets, which quantlab "
                "cannot rewrite; export it for one deployment target."
            )
        dead, self._names = superseded(function, set(self._replacements)), set(function.types)
        self._patch_block(function.block, body_of(message), function.os, dead)

    def _patch_block(self, block: Block, message: Message, os: int, dead: set[Op]) -> None:
        before: dict[Op, list[Message]] = {}
        for op, operation in zip(block.ops, message.operations, strict=True):
            if op in dead:
                continue
            if op in self._replacements:
                before[op] = self._replace(op, operation, os)
                continue
            for constant, value in _literal_messages(op, operation):
                if constant.blob or (op.is_constant and belongs_in_blob(constant)):
                    value.blobFileValue.offset = self._copy(constant)
                    value.blobFileValue.fileName = WEIGHT_FILE
            for inner, inner_message in zip(op.blocks, operation.blocks, strict=True):
                self._patch_block(inner, inner_message, os, dead)
        for index in reversed(range(len(block.ops))):
            if block.ops[index] in dead:
                del message.operations[index]
            for added in reversed(before.get(block.ops[index], [])):
                message.operations.insert(index, added)

    def _links(self, stored: StoredConstant) -> list[tuple[str, dict[str, Message]]]:
        """The type and the parameters of each op, in their order in the program."""
        earlier = self._links(stored.data) if stored.data else []
        values = {name: self._store(name, *value) for name, value in stored.parameters.items()}
        return [*earlier, (stored.op_type, values)]

    def _replace(self, op: Op, operation: Message, os: int) -> list[Message]:
        """Returns the ops that must go before it."""
        if (replacement := self._replacements[op]) not in self._built:
            self._built[replacement] = self._links(replacement.build())
        *earlier, (operation.type, values) = self._built[replacement]
        emitter, data = Emitter(op.output, self._names), dict[str, Operand]()
        for op_type, own in earlier:
            name = emitter.fresh("unscaled")
            data = {"data": emitter.op(op_type, op.outputs[op.output], name, **own, **data)}
        operation.inputs.clear()
        for key in set(operation.attributes) - {"name"}:
            del operation.attributes[key]
        if "name" not in operation.attributes:
            set_name(operation, operation.outputs[0].name)
        defined = definition(operation.type, os)
        assert defined is not None
        for parameter, value in (data | values).items():
            if defined.takes_attributes:
                operation.attributes[parameter].CopyFrom(value)
            else:
                bind(operation, parameter, value)
        return emitter.operations

    def _copy(self, constant: Constant) -> int:
        key = constant.key
        if key not in self._offsets:
            self._offsets[key] = self._blobs.append(
                constant.raw(), constant.type.dtype, constant.size
            )
        return self._offsets[key]

    def _store(self, parameter: str, values: np.ndarray, dtype: DType) -> Message:
        if values.size < MIN_BLOB_ELEMENTS:
            return inline_message(values, dtype)
        stream = pack(values, dtype)
        if parameter in _SHARED_PARAMETERS:
            key = dtype.name, values.shape, hashlib.sha256(stream.data).digest()
            if key not in self._offsets:
                self._offsets[key] = self._blobs.append(stream, dtype, values.size)
            offset = self._offsets[key]
        else:
            offset = self._blobs.append(stream, dtype, values.size)
        return blob_message(dtype, values.shape, WEIGHT_FILE, offset)


def _literal_messages(op: Op, operation: Message) -> Iterator[tuple[Constant, Message]]:
    for key, constant in op.attributes.items():
        yield constant, operation.attributes[key]
    for parameter, bound in op.inputs.items():
        for index, argument in enumerate(bound):
            if isinstance(argument, Constant):
                yield argument, operation.inputs[parameter].arguments[index].value


def _write_manifest(source: Path, draft: Path) -> None:
    # Identifiers come from names, so that the same input always gives the same bytes.
    items = {
        str(uuid.uuid5(uuid.NAMESPACE_URL, f"{_VENDOR}/{name}")).upper(): {
            "author": _VENDOR,
            "description": description,
            "name": name,
            "path": f"{_VENDOR}/{name}",
        }
        for name, description in _ITEMS.items()
    }
    root = next(iter(items))
    if has_manifest(source):
        items |= _copy_other_items(source, draft)
    manifest = {"fileFormatVersion": "1.0.0", "itemInfoEntries": items, "rootModelIdentifier": root}
    (draft / MANIFEST).write_text(json.dumps(manifest, indent=4, sort_keys=True) + "\n")


def _copy_other_items(source: Path, draft: Path) -> dict[str, dict[str, str]]:
    """Carry over what else the manifest lists, such as the descriptions that Xcode adds."""
    root, items = read_manifest(source)
    others = {
        identifier: item
        for identifier, item in items.items()
        if identifier != root and item.get("name") != "weights"
    }
    for item in others.values():
        origin, copy = inside(source / "Data", item["path"]), inside(draft / "Data", item["path"])
        if not origin.exists() or copy.exists():
            raise InputError(
                f"the manifest of {source} lists '{item['path']}', which is missing or overlaps "
                "the model itself; copy the package again."
            )
        for file in sorted(origin.rglob("*")) if origin.is_dir() else [origin]:
            if inside(source, str(file)).is_file():
                target = copy / file.relative_to(origin)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)
        if origin.is_dir():
            copy.mkdir(parents=True, exist_ok=True)
    return others
