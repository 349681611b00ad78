"""Convert speech models that label each frame of a waveform, such as wav2vec2 and HuBERT."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import parametrize
from transformers import AutoModelForCTC

from quantlab.models.convert.check import check_encoder
from quantlab.models.convert.encoders import export_encoder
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


class _ChannelNorm(torch.nn.Module):
    """A group norm with a group for each channel. As an instance norm it converts to one op,
    where it would otherwise square a whole utterance in fp16."""

    def __init__(self, norm: torch.nn.GroupNorm) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps

    def forward(self, x: Tensor) -> Tensor:
        return F.instance_norm(x, weight=self.weight, bias=self.bias, eps=self.eps)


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
    _simplify(model)
    program = export_encoder(_Logits(model), cases[0], None if length else (shortest, LONGEST))
    package = job.write(program, ["logits"], model.named_parameters())
    check_encoder(package, cases, expected, source.name)


def _simplify(model: torch.nn.Module) -> None:
    for module in list(model.modules()):
        if parametrize.is_parametrized(module, "weight"):
            parametrize.remove_parametrizations(module, "weight")  # Folds the weight norm.
        for name, child in module.named_children():
            if isinstance(child, torch.nn.GroupNorm) and child.num_groups == child.num_channels:
                setattr(module, name, _ChannelNorm(child))
