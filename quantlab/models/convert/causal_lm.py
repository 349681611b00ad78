"""Convert and check a causal language model from transformers, in any layout."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from quantlab.mil.package import Package
from quantlab.models.convert.check import check_logits
from quantlab.models.convert.experts import dense_experts, named_weights
from quantlab.models.convert.export import export
from quantlab.models.convert.layouts import Prefill, Stateful, StepDecoder, rotary_tables
from quantlab.models.convert.pretrained import Job, check_length
from quantlab.models.convert.swift_layout import TOKENS, SwiftDecoder, called_logits
from quantlab.runtime.model import Model
from quantlab.support.quiet import silenced
from quantlab.tasks.language.model import LanguageModel

_LAYOUTS: dict[str, Any] = {
    "prefill": Prefill,
    "step": StepDecoder,
    "stateful": Stateful,
    "swift-transformers": SwiftDecoder,
}


def convert_causal_lm(job: Job, layout: str, length: int) -> None:
    source = job.source
    lm = job.load(AutoModelForCausalLM, "causal language model", spare="ForCausalLM")
    config = lm.config.get_text_config()
    check_length(source, length, getattr(config, "max_position_embeddings", None))
    if getattr(config, "attn_logit_softcapping", None):
        lm.set_attn_implementation("eager")  # The fused attention would ignore the cap.
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocab_size, (1, length), generator=generator, dtype=torch.int32)
    job.check_used(lm, lambda: lm(input_ids=tokens[:, :2].long(), use_cache=False))
    with nullcontext() if layout == "prefill" else rotary_tables(lm, length), dense_experts(lm):
        with silenced():
            module = _LAYOUTS[layout](lm, length).eval()
        if isinstance(module, SwiftDecoder):
            program, inputs = module.exported(), module.input_types()
        else:
            example = (tokens,) if isinstance(module, Prefill) else module.example()
            program, inputs = export(module, *example), None
        package = job.write(program, module.outputs, named_weights(lm), inputs=inputs)
        del program
    # The reference uses transformers' own mask and positions.
    with silenced(), torch.inference_mode():
        expected = lm(input_ids=tokens.long(), use_cache=False).logits
    check_logits(lambda precision: _logits(package, precision, tokens), expected, source.name)


def _logits(package: Package, precision: str, tokens: Tensor) -> Tensor:
    model = Model(package, precision=precision, device="cpu")
    if TOKENS in model.inputs:
        return called_logits(model, tokens.numpy())
    return LanguageModel(model).logits(tokens[0].tolist())[:][None]
