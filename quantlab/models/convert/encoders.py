"""What converting speech, text and image encoders has in common."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from transformers import masking_utils

from quantlab.mil.package import Package
from quantlab.models.convert.export import conversion_errors, write_program
from quantlab.models.convert.torch_model import MAX_ERROR
from quantlab.runtime.half import HalfPrecisionError
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, warn
from quantlab.tasks.step_masks import MASKS

Inputs = Mapping[str, Tensor]

aten = torch.ops.aten


def write_encoder(
    module: torch.nn.Module,
    example: Inputs,
    lengths: tuple[int, int] | None,
    *,
    outputs: list[str],
    named: torch.nn.Module,
    metadata: Mapping[str, str],
    os: int,
    out: Path,
) -> Package:
    """`lengths` is the range of the inputs' second axis, if it is flexible. Weights are called
    after the parameters of `named`."""
    shapes = None
    if lengths is not None:
        length = torch.export.Dim.DYNAMIC(min=lengths[0], max=lengths[1])
        shapes = {name: {1: length} for name in example}
    with conversion_errors(), finite_masks():
        program = torch.export.export(module.eval(), (), dict(example), dynamic_shapes=shapes)
        _infer_lengths(program.graph)
        _plain_logic(program.graph)
        program.graph.eliminate_dead_code()
        program.graph_module.recompile()
    return write_program(
        program,
        outputs=outputs,
        parameters=named.named_parameters(),
        os=os,
        out=out,
        metadata=metadata,
    )


def check_encoder(
    package: Package, cases: Sequence[Inputs], outputs: Sequence[Tensor], name: str
) -> None:
    """Compare the first output with `outputs`, from transformers run in its ordinary way."""
    model = Model(package, device="cpu")
    for inputs, expected in zip(cases, outputs, strict=True):
        try:
            actual = torch.from_numpy(next(iter(model.predict(inputs).values())))
        except InputError as error:
            raise _discarded(name, "does not run") from error
        is_alike = actual.shape == expected.shape
        if not (is_alike and (actual - expected).norm() <= MAX_ERROR * expected.norm()):
            raise _discarded(name, "differs from its source")
    try:
        Model(package, precision="fp16", device="cpu").predict(cases[0])
    except HalfPrecisionError as error:
        warn(str(error))


def _discarded(name: str, fault: str) -> InputError:
    return InputError(
        f"the conversion of {name} {fault}, so it was discarded. Try a fixed `convert.length`, or "
        "convert the model yourself and give quantlab the package."
    )


def _infer_lengths(graph: fx.Graph) -> None:
    """Write each reshape's one flexible size as -1. coremltools would compute it from the input's
    length in int16 and fp16, wrongly for long inputs, and lose the sizes that are fixed."""
    for node in graph.nodes:
        if node.target in (aten.view.default, aten.reshape.default):
            sizes = [size if isinstance(size, int) else -1 for size in node.meta["val"].shape]
            if sizes.count(-1) == 1:
                node.args = (node.args[0], sizes)


def _plain_logic(graph: fx.Graph) -> None:
    """transformers combines masks by `&` and `|` from a constant; coremltools lacks those ops."""
    logical = {
        aten.__and__.Tensor: (aten.logical_and.default, aten.new_ones.default),
        aten.__or__.Tensor: (aten.logical_or.default, aten.new_zeros.default),
    }
    for node in graph.nodes:
        if node.target in logical and node.meta["val"].dtype == torch.bool:
            node.target, neutral = logical[node.target]
            first, second = node.args
            if first.target is neutral and first.meta["val"].ndim == 0:
                node.replace_all_uses_with(second)


@contextmanager
def finite_masks() -> Iterator[None]:
    """transformers' own masks hold -inf once they are fp16, and are built even to hide nothing."""
    makers = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    kinds = ("sdpa", "eager")
    makers.update(dict.fromkeys(kinds, _finite_mask))
    try:
        yield
    finally:
        for kind in kinds:
            del makers[kind]


def _finite_mask(
    *,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Tensor | None:
    visible = None if attention_mask is None else attention_mask[:, None, None].float()
    if mask_function is not masking_utils.bidirectional_mask_function:
        queries, keys = torch.arange(q_length)[:, None], torch.arange(kv_length)[None]
        pattern = mask_function(0, 0, queries, keys)[None, None].float()
        visible = pattern if visible is None else pattern * visible
    return None if visible is None else (1 - visible) * MASKS["additive"][1]
