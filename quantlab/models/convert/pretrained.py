"""Load a Hugging Face model from safetensors, and write its converted graph."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from quantlab.mil.package import Package
from quantlab.mil.provenance import HUB_NAME, RUNTIME
from quantlab.models.convert import heads
from quantlab.models.convert.export import Parameters, conversion_errors, write_program
from quantlab.models.convert.kinds import is_timm
from quantlab.models.convert.lazy_tensor import loading_lazily
from quantlab.models.convert.source import Source
from quantlab.support.errors import InputError, first_line
from quantlab.support.quiet import silenced
from quantlab.support.trust import check_for_code, is_trusted

_MOST_NAMED = 4
_REMEDY = "For another kind of model, set `task` or --task, or give a Core ML package."


@dataclass(frozen=True)
class Job:
    """A model to convert to `out`, for the iOS version `os`. `runtime` is its layout, if that is
    made for one. `left_out` collects the parts of the checkpoint that the package will lack."""

    source: Source
    task: str
    os: int
    out: Path
    fused_attention: bool
    runtime: str | None = None
    left_out: set[str] = field(default_factory=set)

    def load(
        self, auto_class: Any, kind: str, optional: tuple[str, ...] = (), spare: str = ""
    ) -> Any:
        """`kind` is for messages, as in "causal language model". Only weights whose names contain
        one of `optional` may be missing. The pattern `spare` matches the checkpoint's parts that
        such a model has no use for."""
        source = self.source
        model, report = load_pretrained(auto_class, source, kind)
        parts = heads.unloaded_parts(model, report["unexpected_keys"], source.folder)
        for found in (parts, heads.unloaded_head(model, source.architecture)):
            if not self.left_out:
                self._leave_out(part for part in found if not re.fullmatch(spare, part))
        missing = [key for key in report["missing_keys"] if not any(o in key for o in optional)]
        if missing:
            raise InputError(
                f"{source.name} is not a complete {kind}: it has no weight '{min(missing)}'. "
                f"{_REMEDY}"
            )
        return model.eval()

    def check_used(self, model: torch.nn.Module, run: Callable[[], object]) -> None:
        """`run` calls the model as the package will."""
        with conversion_errors():
            unread = heads.unread_parts(model, run)
        self._leave_out(unread)

    def _leave_out(self, parts: Iterable[str]) -> None:
        # Many checkpoints keep the pooler of their pretraining, which no head of theirs reads.
        self.left_out.update(part for part in parts if not part.endswith("pooler"))
        if self.left_out:
            self.source.check_may_lack(self._lacks)

    @property
    def _lacks(self) -> str:
        names = sorted(self.left_out)
        return ", ".join(names[:_MOST_NAMED]) + " and more" * (len(names) > _MOST_NAMED)

    def write(
        self,
        program: ExportedProgram,
        outputs: Iterable[str],
        weights: Parameters,
        part: str = "",
        notes: Mapping[str, str] | None = None,
        **options: Any,
    ) -> Package:
        """`notes` go in the metadata, and `options` are those of `write_program`."""
        facts = {"source": self.source.name, "revision": self.source.digest, "task": self.task}
        facts["lacks"] = self._lacks
        metadata = {f"quantlab.{key}": value for key, value in facts.items() if value}
        metadata |= notes or {}
        if self.runtime:
            # A folder's path is private, and would not name a repository anyway.
            name = self.source.name if self.source.revision else self.source.folder.resolve().name
            metadata |= {RUNTIME: self.runtime, HUB_NAME: name}
        out = self.out / f"{part}.mlpackage" if part else self.out
        return write_program(
            program, outputs, weights, self.os, out, metadata, self.fused_attention, **options
        )


def load_pretrained(auto_class: Any, source: Source, kind: str) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report of the weights that did not fit."""
    # The library that decodes a quantized checkpoint needs its tensors as they are stored.
    is_quantized = "quantization_config" in source.config
    # timm saves the number of classes among its arguments too, and transformers would pass both.
    arguments = dict(source.config.get("model_args") or {}) if is_timm(source.config) else {}
    options = {} if arguments.pop("num_classes", None) is None else {"model_args": arguments}
    try:
        with silenced(), nullcontext() if is_quantized else loading_lazily():
            return auto_class.from_pretrained(
                source.folder,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=is_trusted(),
                output_loading_info=True,
                **options,
            )
    except InputError:
        raise
    except Exception as error:  # transformers and safetensors raise many kinds.
        check_for_code(error, source.name)
        if isinstance(error, ImportError) and "timm" in str(error):
            raise lacks_timm(source) from error
        article = "an" if kind[0] in "aeiou" else "a"
        raise InputError(
            f"transformers cannot load {source.title} as {article} {kind} ({first_line(error)}). "
            f"{_REMEDY}"
        ) from error


def lacks_timm(source: Source) -> InputError:
    return InputError(
        f"{source.title} is or holds a timm model; run `pip install 'quantlab[timm]'`."
    )


def check_length(source: Source, length: int | None, positions: int | None) -> None:
    if length and positions is not None and length > positions:
        raise InputError(
            f"{source.name} has {positions} positions, fewer than the length {length}; set "
            f"`convert.length` or --length to {positions} or less."
        )
