"""Causal language models from transformers, in the `prefill` layout."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from quantlab.convert.export import export
from quantlab.convert.source import Source
from quantlab.errors import InputError, first_line, warn
from quantlab.mil.package import Package
from quantlab.quiet import silenced
from quantlab.runtime.half import HalfPrecisionError
from quantlab.runtime.model import Model

MASKED = -30000.0
"""Finite, and far enough from fp16's limit that adding a score to it cannot overflow."""

MAX_KL = 1e-3
"""Nats per token from the source. Rounding weights to fp16 costs a hundredth of this or less."""


class Prefill(torch.nn.Module):
    """Tokens to logits. transformers' own masks and positions use ops that do not convert."""

    def __init__(self, lm: Any, length: int) -> None:
        super().__init__()
        self.lm = lm
        config = lm.config.get_text_config()
        self.window = getattr(config, "sliding_window", None)
        self.mixes_windows = "sliding_attention" in (getattr(config, "layer_types", None) or ())
        if getattr(config, "layer_types", None) and not self.mixes_windows:
            self.window = None
        self.register_buffer("positions", torch.arange(length)[None])
        self.register_buffer("causal_mask", _mask(length, length))
        self.register_buffer("window_mask", _mask(length, self.window or length))

    def forward(self, input_ids: Tensor) -> Tensor:
        mask: Any = self.window_mask if self.window else self.causal_mask
        if self.mixes_windows:
            mask = {"full_attention": self.causal_mask, "sliding_attention": self.window_mask}
        return self.lm(
            input_ids=input_ids, attention_mask=mask, position_ids=self.positions, use_cache=False
        ).logits


def _mask(length: int, window: int) -> Tensor:
    distance = torch.arange(length)[:, None] - torch.arange(length)
    return torch.where((distance >= 0) & (distance < window), 0.0, MASKED)[None, None]


def convert_causal_lm(source: Source, length: int, os: int, out: Path) -> None:
    lm = _load(source)
    config = lm.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    if limit is not None and length > limit:
        raise InputError(
            f"{source.name} has {limit} positions, fewer than the length {length}; set "
            f"`convert.length` or --length to {limit} or less."
        )
    if getattr(config, "attn_logit_softcapping", None):
        lm.set_attn_implementation("eager")  # The fused attention would ignore the cap.
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocab_size, (1, length), generator=generator, dtype=torch.int32)
    metadata = {
        "quantlab.source": source.name,
        "quantlab.revision": source.digest,
        "quantlab.task": "causal-lm",
    }
    package = export(
        Prefill(lm, length).eval(),
        (tokens,),
        outputs=["logits"],
        parameters=lm.named_parameters(),
        os=os,
        out=out,
        metadata=metadata,
    )
    _check(package, lm, tokens, source.name)


def _load(source: Source) -> Any:
    try:
        with silenced():
            lm, report = AutoModelForCausalLM.from_pretrained(
                source.folder,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
    except Exception as error:  # transformers and safetensors raise many kinds.
        raise InputError(
            f"transformers cannot load {source.name} as a causal language model "
            f"({first_line(error)}). For another kind of model, give a Core ML package."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{source.name} is not a whole causal language model: it has no weights for "
            f"'{missing[0]}'. For another kind of model, give a Core ML package."
        )
    return lm.eval()


def _check(package: Package, lm: Any, tokens: Tensor, name: str) -> None:
    """Compare with transformers run in its ordinary way, with its own mask and positions."""
    inputs = {"input_ids": tokens.numpy()}
    with silenced(), torch.inference_mode():
        expected = lm(input_ids=tokens.long(), use_cache=False).logits.log_softmax(-1)
        actual = torch.from_numpy(Model(package, device="cpu").predict(inputs)["logits"])
        kl = (expected.exp() * (expected - actual.log_softmax(-1))).sum(-1).mean().item()
    if not kl <= MAX_KL:
        raise InputError(
            f"the conversion of {name} differs from its source (KL {kl:.3g}, above {MAX_KL}), so "
            "it was discarded. Convert the model yourself, and give quantlab the package."
        )
    try:
        Model(package, precision="fp16", device="cpu").predict(inputs)
    except HalfPrecisionError as error:
        warn(str(error))
