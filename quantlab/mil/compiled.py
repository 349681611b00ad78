"""Turn a compiled model, an `.mlmodelc` folder, back into the `Model` message of its package.

`model.mil` holds the program, and its blob offsets carry over as they are. `metadata.json`, which
only Xcode's compiler writes, holds the rest of the description.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from quantlab.mil import compiled_features as features
from quantlab.mil.blobs import inside, read_fetched
from quantlab.mil.compiled_program import (
    plain_value,
    remove_compiler_versions,
    restore_classify,
    restore_ops,
)
from quantlab.mil.emit import body_of
from quantlab.mil.proto import Message, model_pb
from quantlab.mil.text import read_program
from quantlab.mil.values import read_type
from quantlab.mil.versions import SPECIFICATION_VERSIONS, os_of_opset
from quantlab.support.errors import InputError, first_line

PROGRAM = "model.mil"
METADATA = "metadata.json"

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
_SHAPES = "FlexibleShapeInformation"
_DEFAULTS = "CoreML_InputDefaultValues"
_SCHEMAS = {"input": "inputSchema", "output": "outputSchema", "state": "stateSchema"}
_METADATA_FIELDS = {
    "shortDescription": "shortDescription",
    "version": "versionString",
    "author": "author",
    "license": "license",
}


class Compiled(NamedTuple):
    """`root` stands for `@model_path`. `caveats` say what had to be guessed or left out."""

    spec: Message
    root: Path
    caveats: tuple[str, ...]


def is_compiled(path: Path) -> bool:
    """Whether a path is a compiled model's folder, or a program's text.

    A Manifest.json alone does not make a package: people add one to satisfy a loader.
    """
    if not path.is_dir():
        return path.suffix == ".mil"
    if (path / "Data").is_dir() and (path / "Manifest.json").exists():
        return path.suffix == ".mlmodelc" and (path / PROGRAM).exists()
    return path.suffix == ".mlmodelc" or any(
        (path / name).exists() for name in (PROGRAM, "coremldata.bin")
    )


def read_compiled(path: Path) -> Compiled:
    """Read a folder or a text file. The weights are not opened, and need not be there."""
    root, file = (path, _find_program(path)) if path.is_dir() else (path.parent, path)
    program = read_program(read_fetched(file), str(file))
    metadata = _read_metadata(root) if path.is_dir() or path.name == PROGRAM else None
    return rebuild_model(program, metadata, root)


def rebuild_model(program: Message, metadata: Mapping[str, Any] | None, root: Path) -> Compiled:
    """The model of a compiled `Program` and, if there is one, the object in its metadata.json."""
    spec = model_pb.Model(mlProgram=program)
    functions = spec.mlProgram.functions
    names = sorted(functions)
    os = max(os_of_opset(functions[name].opset) for name in names)
    spec.specificationVersion = SPECIFICATION_VERSIONS[os]
    if names != ["main"] or (metadata and metadata.get("functions")):
        spec.specificationVersion = max(spec.specificationVersion, SPECIFICATION_VERSIONS[18])
        spec.description.defaultFunctionName = "main" if "main" in names else names[0]
        described = {name: model_pb.FunctionDescription(name=name) for name in names}
    else:
        described = {"main": spec.description}
    remove_compiler_versions(spec.mlProgram)
    for name in names:
        _describe(name, functions[name], described[name])
        restore_ops(body_of(functions[name]))
    caveats = _drop_attributes(spec.mlProgram)
    if metadata is None:
        caveats.append(_unknown_without_metadata(root, spec.description.defaultFunctionName, names))
    else:
        with _blaming(f"{root / METADATA} is damaged or belongs to another model"):
            names = _apply_metadata(metadata, spec, described)
    for name in names:
        caveats += _assume_unknown_shapes(functions[name], described[name])
    if spec.description.defaultFunctionName:
        spec.description.functions.extend(described[name] for name in names)
    return Compiled(spec, root, tuple(caveats))


def _find_program(folder: Path) -> Path:
    file = inside(folder, PROGRAM)
    if file.is_file():
        return file
    if (folder / "model0").is_dir():
        stages = ", ".join(str(text.parent) for text in sorted(folder.glob(f"model*/{PROGRAM}")))
        raise InputError(
            f"{folder} is a compiled pipeline, which quantlab cannot rebuild; use its .mlpackage"
            + (f", or one of its program stages: {stages}." if stages else ".")
        )
    if (folder / "model.espresso.net").exists():
        raise InputError(
            f"{folder} is a compiled legacy model (neuralNetwork), not an ML Program; convert its "
            'source again with coremltools and convert_to="mlprogram".'
        )
    raise InputError(
        f"{folder} has no {PROGRAM}: it is incomplete, encrypted or not an ML Program. Copy it "
        "again, or use the model's .mlpackage."
    )


def _read_metadata(root: Path) -> Mapping[str, Any] | None:
    file = inside(root, METADATA)
    if not file.is_file():
        return None
    with _blaming(f"{file} is damaged"):
        match json.loads(read_fetched(file)):
            case [dict() as metadata]:
                return metadata
        raise ValueError("it is not an array of one object")


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    """Report data of the wrong form, which shows as any of Python's and protobuf's errors."""
    try:
        yield
    except InputError:
        raise
    except _MALFORMED as error:
        cause = f"{error} is missing or unknown" if type(error) is KeyError else first_line(error)
        raise InputError(f"{culprit}: {cause}. Copy or compile the model again.") from error


def _describe(name: str, function: Message, described: Message) -> None:
    """List a function's features from its text alone."""
    os, block = os_of_opset(function.opset), body_of(function)
    declared = {variable.name: read_type(variable.type) for variable in function.inputs}
    for feature, kind in declared.items():
        listed = described.state if kind.kind == "state" else described.input
        listed.append(features.describe(feature, kind, os))
    types = {v.name: v.type for v in function.inputs}
    types.update((v.name, v.type) for op in block.operations for v in op.outputs)
    described.output.extend(features.describe(o, read_type(types[o]), os) for o in block.outputs)

    inputs = {feature.name: feature for feature in described.input}
    attributes = function.attributes
    with _blaming(f"the attributes of function '{name}' are damaged"):
        if _SHAPES in attributes:
            features.add_flexible_shapes(inputs, dict(plain_value(attributes[_SHAPES])))
        if _DEFAULTS in attributes:
            for feature, value in plain_value(attributes[_DEFAULTS]).items():
                features.add_default(inputs[feature], value)


def _assume_unknown_shapes(function: Message, described: Message) -> list[str]:
    shapes = {variable.name: read_type(variable.type).shape for variable in function.inputs}
    caveats = []
    for feature in described.input:
        array, shape = feature.type.multiArrayType, shapes[feature.name]
        if shape and feature.type.HasField("multiArrayType") and not array.shape:
            array.shape.extend(1 if size is None else size for size in shape)
            features.set_ranges(array, [(1, -1) if n is None else (n, n) for n in shape])
            caveats.append(
                f"the program does not say which shapes the input '{feature.name}' takes; any "
                "size from 1 up is assumed."
            )
    return caveats


def _drop_attributes(program: Message) -> list[str]:
    """A package has no attributes on its functions, and only `buildInfo` on its program."""
    dropped = set(program.attributes) - {"buildInfo"}
    for key in dropped:
        del program.attributes[key]
    for function in program.functions.values():
        dropped |= set(function.attributes) - {_SHAPES, _DEFAULTS}
        function.attributes.clear()
    listed = ", ".join(sorted(dropped))
    return [f"a package has no place for these attributes, left out: {listed}."] if dropped else []


def _unknown_without_metadata(root: Path, default: str, functions: Sequence[str]) -> str:
    caveat = (
        f"the model in {root} has no {METADATA}, so its image types, class labels and user "
        "metadata are unknown: every input and output is taken to be an array."
    )
    if len(functions) > 1:
        caveat += f" Its default function is unknown too, and is taken to be '{default}'."
    return caveat


def _apply_metadata(
    metadata: Mapping[str, Any], spec: Message, described: Mapping[str, Message]
) -> list[str]:
    """Complete the description, and return the functions' names in their listed order."""
    version = metadata.get("specificationVersion", 0)
    spec.specificationVersion = max(spec.specificationVersion, version)
    for key, field in _METADATA_FIELDS.items():
        if key in metadata:
            setattr(spec.description.metadata, field, metadata[key])
    spec.description.metadata.userDefined.update(metadata.get("userDefinedMetadata", {}))
    if spec.description.defaultFunctionName:
        spec.description.defaultFunctionName = metadata.get(
            "defaultFunctionName", spec.description.defaultFunctionName
        )
    default = spec.description.defaultFunctionName or "main"
    entries = {entry["name"]: entry for entry in metadata.get("functions", ())}
    entries[default] = {**metadata, **entries.get(default, {})}
    if entries.keys() != described.keys():
        raise ValueError(f"it lists the functions {sorted(entries)}, not {sorted(described)}")
    for name, entry in entries.items():
        if entry.get("classLabels"):
            _restore_classifier(entry, body_of(spec.mlProgram.functions[name]), described[name])
        for field, key in _SCHEMAS.items():
            _apply_schemas(entry.get(key, ()), getattr(described[name], field), field)
    return list(entries)


def _restore_classifier(entry: Mapping[str, Any], block: Message, described: Message) -> None:
    kinds = {schema["name"]: schema["type"] for schema in entry["outputSchema"]}
    labels = [name for name, kind in kinds.items() if kind in ("String", "Int64")]
    dictionaries = [name for name, kind in kinds.items() if kind == "Dictionary"]
    if len(labels) != 1 or len(dictionaries) != 1:
        raise ValueError("it has class labels, but not one label output and one dictionary")
    restore_classify(block, entry["classLabels"], labels + dictionaries, set(kinds))
    described.predictedFeatureName, described.predictedProbabilitiesName = labels + dictionaries
    known = {feature.name: feature for feature in described.output}
    _replace(
        described.output,
        [known.get(name) or model_pb.FeatureDescription(name=name) for name in block.outputs],
    )


def _apply_schemas(schemas: Sequence[features.Schema], listed: Message, role: str) -> None:
    known = {feature.name: feature for feature in listed}
    names = [schema["name"] for schema in schemas]
    if sorted(names) != sorted(known):
        raise ValueError(f"it lists the {role}s {sorted(names)}, the program {sorted(known)}")
    for schema in schemas:
        features.apply_schema(known[schema["name"]], schema)
    _replace(listed, [known[name] for name in names])


def _replace(listed: Message, items: Sequence[Message]) -> None:
    # The items may be the list's own, so the copies are made before the originals go.
    count = len(listed)
    listed.extend(items)
    del listed[:count]
