"""Load a Hugging Face model from safetensors, and write its converted graph."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from quantlab.mil.package import Package
from quantlab.models.convert.export import Parameters, write_program
from quantlab.models.convert.source import Source
from quantlab.support.errors import InputError, first_line
from quantlab.support.quiet import silenced
from quantlab.support.trust import check_for_code, is_trusted


@dataclass(frozen=True)
class Job:
    """A model to convert to `out`, for the iOS version `os`."""

    source: Source
    task: str
    os: int
    out: Path
    fused_attention: bool

    def write(
        self, program: ExportedProgram, outputs: Iterable[str], weights: Parameters, part: str = ""
    ) -> Package:
        facts = {"source": self.source.name, "revision": self.source.digest, "task": self.task}
        metadata = {f"quantlab.{key}": value for key, value in facts.items()}
        out = self.out / f"{part}.mlpackage" if part else self.out
        return write_program(
            program, outputs, weights, self.os, out, metadata, self.fused_attention
        )


def load_pretrained(
    auto_class: Any, source: Source, kind: str, optional: tuple[str, ...] = ()
) -> Any:
    """`kind` is for messages, as in "causal language model". Only weights whose names contain one
    of `optional` may be missing."""
    remedy = "For another kind of model, set `task` or --task, or give a Core ML package."
    try:
        with silenced():
            model, report = auto_class.from_pretrained(
                source.folder,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=is_trusted(),
                output_loading_info=True,
            )
    except Exception as error:  # transformers and safetensors raise many kinds.
        check_for_code(error, source.name)
        article = "an" if kind[0] in "aeiou" else "a"
        raise InputError(
            f"transformers cannot load {source.name} as {article} {kind} ({first_line(error)}). "
            f"{remedy}"
        ) from error
    missing = [key for key in report["missing_keys"] if not any(o in key for o in optional)]
    if missing:
        raise InputError(
            f"{source.name} is not a complete {kind}: it has no weight '{min(missing)}'. {remedy}"
        )
    return model.eval()


def check_length(source: Source, length: int | None, positions: int | None) -> None:
    if length and positions is not None and length > positions:
        raise InputError(
            f"{source.name} has {positions} positions, fewer than the length {length}; set "
            f"`convert.length` or --length to {positions} or less."
        )
