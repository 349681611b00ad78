"""A Core ML model in memory: its protobuf, its stages and functions, and its weight files."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from quantlab.mil.blobs import BlobStore
from quantlab.mil.program import MAX_DEPTH, Function, read_function
from quantlab.mil.proto import Message
from quantlab.mil.values import Constant
from quantlab.support.errors import InputError


@dataclass(frozen=True, eq=False)
class Stage:
    """A model that is not itself a pipeline. Only an `mlProgram` has functions."""

    name: str
    spec: Message
    functions: Mapping[str, Function]

    @property
    def kind(self) -> str:
        return self.spec.WhichOneof("Type") or "empty model"

    @property
    def default_function(self) -> str:
        return self.spec.description.defaultFunctionName or "main"

    def description(self, function: str) -> Message:
        return description_of(self.spec, function)


class Package:
    """Read-only. To change one, edit a copy of `spec` and make a new `Package` of it.

    Anything but a pipeline has one stage. `path` is where the model was read from.
    """

    def __init__(self, path: Path, spec: Message, blobs: BlobStore) -> None:
        self.path = path
        self.spec = spec
        self.blobs = blobs
        self.stages = tuple(
            Stage(name, model, _read_functions(model, blobs)) for name, model in stage_specs(spec)
        )

    @property
    def parts(self) -> Mapping[str, "Package"]:
        """The packages on disk that make up the model, by name. A lone one has no name."""
        return {"": self}

    @property
    def functions(self) -> list[Function]:
        return [function for stage in self.stages for function in stage.functions.values()]

    @property
    def os(self) -> int:
        """The oldest iOS that runs every function."""
        return max(function.os for function in self.functions)

    @property
    def metadata(self) -> Mapping[str, str]:
        return self.spec.description.metadata.userDefined

    def literals(self) -> Iterator[Constant]:
        return (c for function in self.functions for op in function.ops for c in op.literals())

    @cached_property
    def digest(self) -> str:
        """Identifies the programs and their weights, whatever the metadata and the path."""
        digest = hashlib.sha256()
        for stage in self.stages:
            digest.update(stage.spec.mlProgram.SerializeToString(deterministic=True))
        for constant in {c.blob: c for c in self.literals() if c.blob}.values():
            digest.update(constant.raw().data)
        return digest.hexdigest()


def description_of(spec: Message, function: str) -> Message:
    """The message that lists a function's `input`, `output` and `state` features."""
    return next((f for f in spec.description.functions if f.name == function), spec.description)


def pipeline_of(spec: Message) -> Message | None:
    """A model's `Pipeline` message, if it is any kind of pipeline."""
    kind = spec.WhichOneof("Type")
    if kind in ("pipelineClassifier", "pipelineRegressor"):
        return getattr(spec, kind).pipeline
    return spec.pipeline if kind == "pipeline" else None


def stage_specs(spec: Message, name: str = "", depth: int = 0) -> Iterator[tuple[str, Message]]:
    """The name and `Model` message of each stage, in running order."""
    pipeline = pipeline_of(spec)
    if pipeline is None:
        yield name, spec
        return
    if depth >= MAX_DEPTH:
        raise InputError(f"the model nests pipelines past the limit of {MAX_DEPTH} levels.")
    for index, model in enumerate(pipeline.models):
        own = pipeline.names[index] if index < len(pipeline.names) else f"model{index}"
        yield from stage_specs(model, f"{name}/{own}" if name else own, depth + 1)


def _read_functions(spec: Message, blobs: BlobStore) -> dict[str, Function]:
    functions = spec.mlProgram.functions
    return {name: read_function(name, functions[name], blobs) for name in sorted(functions)}
