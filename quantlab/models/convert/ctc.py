"""Convert speech models that label each frame of a waveform, such as wav2vec2 and HuBERT."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCTC

from quantlab.models.convert.check import check_encoder
from quantlab.models.convert.encoders import export_encoder, simplify_norms
from quantlab.models.convert.export import conversion_errors
from quantlab.models.convert.pretrained import Job
from quantlab.support.errors import InputError

LONGEST = 640_000
"""40 s at 16 kHz, which holds any utterance of LibriSpeech. Longer audio is chunked."""

_FEWEST_FRAMES = 4
_PRETRAINING = "quantizer|project_q|project_hid"

_CHECKED_LENGTH = 2**16 + 1001
"""Too large for 16 bits, so the check catches a graph that computes with the length."""


class _Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_values: Tensor) -> Tensor:
        return self.model(input_values).logits


def convert_ctc(job: Job, length: int | None) -> None:
    """`length` is in samples. Without it the package takes any length, since zero padding
    changes the result of a norm over time."""
    source = job.source
    model = job.load(AutoModelForCTC, "CTC model", ("masked_spec_embed",), _PRETRAINING)
    if model.main_input_name != "input_values":
        raise InputError(
            f"{source.name} takes spectrograms, and quantlab converts only CTC models that take "
            "a waveform. Convert it yourself, and use the tensors task."
        )
    shortest = _FEWEST_FRAMES * model.config.inputs_to_logits_ratio
    if length is not None and length < shortest:
        raise InputError(
            f"the length of a CTC model counts audio samples, and {length} is too few; use "
            f"{shortest} or more (160000 is 10 s at 16 kHz), or leave it out for a flexible one."
        )
    generator = torch.Generator().manual_seed(0)
    sizes = [length] if length else [_CHECKED_LENGTH, shortest]
    cases = [{"input_values": torch.randn(1, n, generator=generator)} for n in sizes]
    job.check_used(model, lambda: model(**cases[-1]))
    with conversion_errors():
        expected = [model(**case).logits for case in cases]
    simplify_norms(model)
    ranges = None if length else {"input_values": {1: (shortest, LONGEST)}}
    program = export_encoder(_Logits(model), cases[0], ranges)
    package = job.write(program, ["logits"], model.named_parameters())
    check_encoder(package, cases, expected, source.name)
