"""Raising a package to a later opset, and completing what its writer left out."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy

from quantlab.mil.emit import Emitter, blocks_in, body_of, set_name
from quantlab.mil.package import Package, Stage, pipeline_of, stage_specs
from quantlab.mil.program import Block, Function, Op
from quantlab.mil.proto import Message
from quantlab.mil.upgrade.defaults import omitted_by, write_defaults
from quantlab.mil.upgrade.ops import REWRITES, Edit
from quantlab.mil.upgrade.repairs import (
    drop_defaults,
    mistyped_defaults,
    narrow_inputs,
    widened_inputs,
)
from quantlab.mil.validate import place_of
from quantlab.mil.validate.description import needed_os
from quantlab.mil.validate.ops import check_function, keywords
from quantlab.mil.validate.scope import about, reported
from quantlab.mil.versions import OPSET_NAMES, SPECIFICATION_VERSIONS, parse_os
from quantlab.support.errors import InputError, warn

Rewrite = Callable[[Edit], None]


def upgrade(package: Package, os: int) -> Package:
    """An equivalent package whose functions all have the opset of `os`, or a later one.

    Whatever the opset, omitted defaults and op names are written and specification versions are
    put right. The result shares the weight files; it is `package` itself if nothing had to change.
    """
    os = parse_os(str(os))
    targets = [_target(stage, os) if stage.functions else 0 for stage in package.stages]
    package = rewritten(package, widened_inputs, narrow_inputs)
    package = rewritten(package, mistyped_defaults, drop_defaults)
    if _pipelines_are_current(package.spec) and all(map(_is_current, package.stages, targets)):
        return package
    # The rewrites trust each op to be well formed in the opset that it has now.
    for stage in package.stages:
        for name, function in stage.functions.items():
            with reported(place_of(stage, name)):
                check_function(function, stage.spec.mlProgram.functions[name], complete=False)

    spec, models = _copy(package)
    for stage, model, target in zip(package.stages, models, targets, strict=True):
        if stage.functions:
            _raise_stage(stage, model, target)
    _raise_pipelines(spec)
    # Defaults come last, so that the ops that were just emitted get theirs too.
    return rewritten(Package(package.path, spec, package.blobs), omitted_by, write_defaults)


def _copy(package: Package) -> tuple[Message, list[Message]]:
    """A copy of the `Model` message, and each stage's message inside it."""
    spec = deepcopy(package.spec)
    return spec, [model for _, model in stage_specs(spec)]


def rewritten(
    package: Package, applies: Callable[[Function, Op], object], rewrite: Rewrite
) -> Package:
    chosen = {op: rewrite for f in package.functions for op in f.ops if applies(f, op)}
    if not chosen:
        return package
    spec, models = _copy(package)
    for stage, model in zip(package.stages, models, strict=True):
        for name, function in stage.functions.items():
            with reported(place_of(stage, name)):
                _rewrite(function, model.mlProgram.functions[name], chosen)
    return Package(package.path, spec, package.blobs)


def _target(stage: Stage, os: int) -> int:
    """A stage has one opset, which is never older than what the stage already asks of a device."""
    version = stage.spec.specificationVersion
    newest = max(SPECIFICATION_VERSIONS.values())
    if version > newest:
        raise InputError(
            f"the model has specification version {version}, and quantlab knows none after "
            f"{newest}; export it for iOS {max(OPSET_NAMES)} or earlier."
        )
    declared = min(os for os, known in SPECIFICATION_VERSIONS.items() if known >= version)
    target = max(os, declared, *(function.os for function in stage.functions.values()))
    needed, feature = needed_os(stage.spec.description)
    if needed > target:
        warn(f"the model is raised to iOS {needed}, which {feature} needs.")
    return max(target, needed)


def _is_current(stage: Stage, os: int) -> bool:
    return all(
        function.os == os
        and stage.spec.specificationVersion == SPECIFICATION_VERSIONS[os]
        and not any(omitted_by(function, op) for op in function.ops)
        and all(
            "name" in operation.attributes
            for block in blocks_in(body_of(stage.spec.mlProgram.functions[name]))
            for operation in block.operations
        )
        for name, function in stage.functions.items()
    )


def _pipelines_are_current(spec: Message) -> bool:
    pipeline = pipeline_of(spec)
    return pipeline is None or all(
        model.specificationVersion <= spec.specificationVersion and _pipelines_are_current(model)
        for model in pipeline.models
    )


def _raise_pipelines(spec: Message) -> None:
    pipeline = pipeline_of(spec)
    for model in pipeline.models if pipeline is not None else ():
        _raise_pipelines(model)
        spec.specificationVersion = max(spec.specificationVersion, model.specificationVersion)


def _raise_stage(stage: Stage, model: Message, os: int) -> None:
    model.specificationVersion = SPECIFICATION_VERSIONS[os]
    for name, function in stage.functions.items():
        message = model.mlProgram.functions[name]
        _name_ops(body_of(message))
        if function.os == os:
            continue
        rewrites = {
            op: REWRITES[op.type][1]
            for op in function.ops
            if op.type in REWRITES and function.os < REWRITES[op.type][0] <= os
        }
        with reported(place_of(stage, name)):
            _rewrite(function, message, rewrites)
        for word in sorted(keywords(os) & function.types.keys()):
            _rename_keyword(function, message, word, os)
        message.block_specializations[OPSET_NAMES[os]].CopyFrom(body_of(message))
        del message.block_specializations[message.opset]
        message.opset = OPSET_NAMES[os]


def _name_ops(body: Message) -> None:
    for block in blocks_in(body):
        for index, operation in enumerate(block.operations):
            if "name" not in operation.attributes:
                outputs = operation.outputs
                set_name(operation, outputs[0].name if outputs else f"{operation.type}_{index}")


def _rename_keyword(function: Function, message: Message, word: str, os: int) -> None:
    if word in function.inputs or word in function.block.outputs:
        raise InputError(
            f"the model's feature '{word}' has a name that iOS {os} reserves. Target iOS 17 or "
            "earlier, or rename it first with coremltools.utils.rename_feature."
        )
    name = Emitter(word, set(function.types)).fresh("renamed")
    for block in blocks_in(body_of(message)):
        block.outputs[:] = [name if output == word else output for output in block.outputs]
        mentions = list(block.inputs)
        for operation in block.operations:
            mentions += operation.outputs
            mentions += (b for bound in operation.inputs.values() for b in bound.arguments)
        for mention in mentions:
            if mention.name == word:
                mention.name = name


def _rewrite(function: Function, message: Message, rewrites: Mapping[Op, Rewrite]) -> None:
    taken = set(function.types)
    released: set[str] = set()

    def rewrite_block(block: Block, block_message: Message) -> None:
        operations = block_message.operations
        # Backwards, so that an insertion does not move the ops that are still to come.
        for index, op in reversed(list(enumerate(block.ops))):
            for position, inner in enumerate(op.blocks):
                rewrite_block(inner, operations[index].blocks[position])
            if op not in rewrites:
                continue
            edit = Edit(function, op, deepcopy(operations[index]), Emitter(op.output, taken))
            with about(f"the {op}"):
                rewrites[op](edit)
            kept = {name for new in edit.emit.operations for name in _reads(new)}
            released.update(set(op.reads()) - kept)
            del operations[index]
            for operation in reversed(edit.emit.operations):
                operations.insert(index, operation)

    rewrite_block(function.block, body_of(message))
    if released:
        _drop_unused_constants(body_of(message), released)


def _reads(operation: Message) -> Iterator[str]:
    return (binding.name for bound in operation.inputs.values() for binding in bound.arguments)


def _drop_unused_constants(body: Message, names: set[str]) -> None:
    blocks = list(blocks_in(body))
    for block in blocks:
        names = names.difference(block.outputs, *map(_reads, block.operations))
    for block in blocks:
        for index, operation in reversed(list(enumerate(block.operations))):
            if operation.type == "const" and any(o.name in names for o in operation.outputs):
                del block.operations[index]
