"""Convert and check a causal language model from transformers, in any layout."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from quantlab.mil.package import Package
from quantlab.models.convert.check import check_logits
from quantlab.models.convert.export import export, write_program
from quantlab.models.convert.pretrained import check_length, load_pretrained, source_metadata
from quantlab.models.convert.source import Source
from quantlab.models.convert.step_layouts import Stateful, StepDecoder, rotary_tables
from quantlab.runtime.model import Model
from quantlab.support.quiet import silenced
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.decoding.decoder import decoder
from quantlab.tasks.language.inputs import find_interface
from quantlab.tasks.runner import whole
from quantlab.tasks.step_interface import StepInterface

MASKED = -30000.0
"""Finite, and far enough from fp16's limit that adding a score to it cannot overflow."""


class Prefill(torch.nn.Module):
    """Supplies the masks and positions, since those of transformers do not convert."""

    def __init__(self, lm: Any, length: int) -> None:
        super().__init__()
        self.lm = lm
        self.window, self.mixes_windows = _windows(lm)
        distance = (torch.arange(length)[:, None] - torch.arange(length))[None, None]
        self.register_buffer("positions", torch.arange(length)[None])
        self.register_buffer("causal_mask", _mask(distance, None))
        self.register_buffer("window_mask", _mask(distance, self.window))

    def forward(self, input_ids: Tensor) -> Tensor:
        mask: Any = self.window_mask if self.window else self.causal_mask
        if self.mixes_windows:
            mask = {"full_attention": self.causal_mask, "sliding_attention": self.window_mask}
        return self.lm(
            input_ids=input_ids, attention_mask=mask, position_ids=self.positions, use_cache=False
        ).logits


def _windows(lm: Any) -> tuple[int | None, bool]:
    """The sliding window, if there is one, and whether only some layers use it."""
    config = lm.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ()
    is_mixed = "sliding_attention" in kinds
    return getattr(config, "sliding_window", None) if is_mixed or not kinds else None, is_mixed


def _mask(distance: Tensor, window: int | None) -> Tensor:
    """`distance` is how far each key lies behind each query."""
    visible = distance >= 0
    if window is not None:
        visible = torch.logical_and(visible, distance < window)
    return torch.where(visible, 0.0, MASKED)


def _step_masks(window: int | None, mixes_windows: bool, distance: Tensor) -> Any:
    if not mixes_windows:
        return _mask(distance, window)
    return {"full_attention": _mask(distance, None), "sliding_attention": _mask(distance, window)}


def convert_causal_lm(source: Source, layout: str, length: int, os: int, out: Path) -> None:
    lm = load_pretrained(AutoModelForCausalLM, source, "causal language model")
    config = lm.config.get_text_config()
    check_length(source, length, getattr(config, "max_position_embeddings", None))
    if getattr(config, "attn_logit_softcapping", None):
        lm.set_attn_implementation("eager")  # The fused attention would ignore the cap.
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocab_size, (1, length), generator=generator, dtype=torch.int32)
    with nullcontext() if layout == "prefill" else rotary_tables(lm, length):
        module: torch.nn.Module
        example: tuple[Tensor, ...]
        if layout == "prefill":
            module, example, outputs = Prefill(lm, length), (tokens,), ["logits"]
        else:
            kind = StepDecoder if layout == "step" else Stateful
            with silenced():
                cached = kind(lm, length, partial(_step_masks, *_windows(lm)))
            module, example, outputs = cached, cached.example(), list(cached.outputs)
        package = write_program(
            export(module.eval(), *example),
            outputs=outputs,
            parameters=lm.named_parameters(),
            os=os,
            out=out,
            metadata=source_metadata(source, "causal-lm"),
        )
    # The reference uses transformers' own mask and positions.
    with silenced(), torch.inference_mode():
        expected = lm(input_ids=tokens.long(), use_cache=False).logits
    check_logits(lambda precision: _logits(package, precision, tokens), expected, source.name)


def _logits(package: Package, precision: str, tokens: Tensor) -> Tensor:
    model = Model(package, precision=precision, device="cpu")
    interface = find_interface(model)
    if not isinstance(interface, StepInterface):
        return torch.from_numpy(model.predict({"input_ids": tokens.numpy()})["logits"])
    runner = decoder(model, interface, lambda _: tokens[0].numpy())
    return whole(runner.run(Sample("random tokens", "", dict))["logits"])[None]
