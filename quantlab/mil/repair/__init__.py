"""Rewriting the norms and masks that overflow fp16 into forms that give the same fp32 results."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from quantlab.mil.package import Package
from quantlab.mil.parts import joined
from quantlab.mil.program import Op
from quantlab.mil.proto import Message
from quantlab.mil.repair.graph import FP16_MAX, Graph, Patch
from quantlab.mil.repair.masks import Masks
from quantlab.mil.repair.norms import unsafe_norms
from quantlab.mil.repair.scaling import Scaling
from quantlab.mil.upgrade import rewritten
from quantlab.mil.validate import place_of
from quantlab.mil.validate.ops import check_function
from quantlab.mil.validate.scope import reported
from quantlab.support.amounts import counted

KINDS = ("mask", "norm")


@dataclass(frozen=True)
class Repair:
    """`op` names a norm's square, or a mask's constant, in the source.

    `part` is empty for a model of one package, and `stage` for any but a pipeline.
    """

    kind: str
    op: str
    function: str
    part: str
    stage: str
    sentence: str


def repair(package: Package, kinds: Collection[str] = KINDS) -> tuple[Package, list[Repair]]:
    """The repaired model, which shares the weight files, and what was repaired.

    A model or a part that needs no repair is returned as the same object.
    """
    results = {name: _repair_part(name, part, kinds) for name, part in package.parts.items()}
    repairs = [found for _, listed in results.values() for found in listed]
    parts = {name: part for name, (part, _) in results.items()}
    return joined(parts) if repairs else package, repairs


def summary(repairs: Sequence[Repair]) -> str:
    counts = Counter(one.kind for one in repairs)
    found = " and ".join(counted(count, kind) for kind, count in counts.items())
    return f"Repaired {found or 'nothing'} that could overflow fp16"


def _repair_part(name: str, part: Package, kinds: Collection[str]) -> tuple[Package, list[Repair]]:
    new: dict[Op, list[Message]] = {}
    repairs = []
    for stage in part.stages:
        for key, function in stage.functions.items():
            graph, patch = Graph(function), Patch(function)
            try:
                found = [(kind, *one) for kind in kinds for one in _REPAIRS[kind](graph, patch)]
            except (LookupError, TypeError, ValueError):
                # The matchers trust each op to be well formed; this names one that is not.
                with reported(place_of(stage, key)):
                    check_function(function, stage.spec.mlProgram.functions[key], complete=False)
                raise
            repairs += [Repair(kind, op, key, name, stage.name, text) for kind, op, text in found]
            new |= patch.ops
    repaired = rewritten(
        part, lambda _, op: op in new, lambda edit: edit.emit.operations.extend(new[edit.op])
    )
    return repaired, repairs


def _repair_masks(graph: Graph, patch: Patch) -> Iterator[tuple[str, str]]:
    masks = Masks(graph)
    masks.write(patch)
    levels = {
        m.constant if isinstance(m.constant, str) else m.op.output: m.level for m in masks.found
    }
    for name, level in levels.items():
        fault = "was infinite in fp16" if level > FP16_MAX else "could overflow fp16 in a sum"
        yield name, f"The mask '{name}' {fault}, and now has the magnitude {masks.magnitude:,.0f}."


def _repair_norms(graph: Graph, patch: Patch) -> Iterator[tuple[str, str]]:
    for norm in unsafe_norms(graph):
        Scaling(graph, patch, norm).write()
        name = norm.steps[0].op.output
        yield (
            name,
            f"The norm at '{name}' could overflow fp16 in its squares, and now scales its input "
            "by the largest magnitude first.",
        )


_REPAIRS = {"mask": _repair_masks, "norm": _repair_norms}
