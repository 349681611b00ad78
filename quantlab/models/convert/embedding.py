"""Convert a sentence embedder: an encoder with its pooling, dense and normalizing stages."""

import inspect
import re
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModel, AutoModelForTextEncoding

from quantlab.models.convert.check import check_encoder
from quantlab.models.convert.encoders import Inputs, export_encoder, position_limit
from quantlab.models.convert.export import conversion_errors
from quantlab.models.convert.general import convert_call
from quantlab.models.convert.pretrained import Job, check_length
from quantlab.models.convert.source import Source
from quantlab.support.errors import InputError
from quantlab.tasks.embedding.pooling import Pooling, pools_prompt, read_pooling, read_settings
from quantlab.tasks.tokenizer import load_tokenizer

_SHORTEST = 2
_UNSTATED_LENGTH = 512
_CHECKED_LENGTH = 600
"""Longer than the usual sliding windows, but short enough for a quick check."""

_PRETRAINING = r"For[A-Z]\w*|cls|m?lm_\w+|vocab_\w+|\w*predictions|generator_lm_head|sop_classifier"
"""An embedder often keeps the class, and the head that predicted tokens, of its pretraining."""


class _Embedder(torch.nn.Module):
    def __init__(self, model: Any, pooling: Pooling) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling
        self._takes = inspect.signature(model.forward).parameters

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        options: dict[str, Any] = {"use_cache": False} if "use_cache" in self._takes else {}
        segments = getattr(self.model.config, "type_vocab_size", 0)
        if segments and "token_type_ids" in self._takes:
            options["token_type_ids"] = torch.zeros(1, 1, dtype=torch.int32)
        states = self.model(input_ids=input_ids, attention_mask=attention_mask, **options)[0]
        return self.pooling(states, attention_mask)


def convert_embedding(job: Job, length: int | None) -> None:
    """Without `length`, the package takes any length up to the model's own limit."""
    source = job.source
    if "vision_config" in source.config and hasattr(
        getattr(transformers, source.architecture, None), "get_text_features"
    ):
        _convert_text_tower(job, length)
        return
    pooling = read_pooling(source.folder, source.name)
    if read_settings(source.folder).prompt and not pools_prompt(source.folder):
        raise InputError(
            f"{source.name} leaves its default prompt out of the pooling, which a converted "
            "package cannot do; remove `default_prompt_name` from the model."
        )
    # An encoder-decoder model such as T5 embeds with its encoder alone.
    is_half = source.config.get("model_type") in ("t5", "mt5", "umt5")
    auto_class = AutoModelForTextEncoding if is_half else AutoModel
    is_language_model = re.search(
        "LM|PreTraining|Generation", source.architecture.partition("For")[2]
    )
    spare = _PRETRAINING + ("|head|decoder" if is_language_model else "")
    model = job.load(auto_class, "text encoder", ("pooler.",), spare)
    if model.main_input_name != "input_ids":
        raise InputError(f"{source.name} does not take text; set `task` or --task to what it does.")
    positions = position_limit(model, model.config)
    check_length(source, length, positions)
    longest = length or _longest(source, positions)
    sizes = [length] if length else [min(longest, _CHECKED_LENGTH), _SHORTEST]
    cases = [_tokens(model, size) for size in sizes]
    job.check_used(model, lambda: model(input_ids=_tokens(model, _SHORTEST)["input_ids"].long()))
    ranges = None if length else {name: {1: (_SHORTEST, longest)} for name in cases[0]}
    named = torch.nn.ModuleDict({**dict(model.named_children()), "pooling": pooling})
    program = export_encoder(_Embedder(model, pooling), cases[0], ranges)
    package = job.write(program, ["embedding"], named.named_parameters())

    def unpadded(case: Inputs) -> Tensor:
        tokens = case["input_ids"][:, : int(case["attention_mask"].sum())].long()
        return pooling(model(input_ids=tokens)[0], torch.ones_like(tokens))

    with conversion_errors():
        expected = [unpadded(case) for case in cases]
    check_encoder(package, cases, expected, source.name)


def _convert_text_tower(job: Job, length: int | None) -> None:
    """That of a model such as CLIP, which pools and projects by itself."""
    model = job.load(getattr(transformers, job.source.architecture), "text and image model")

    def call(**inputs: Tensor) -> dict[str, Tensor]:
        return {"embedding": model.get_text_features(**inputs).pooler_output}

    convert_call(job, model, call, length, only_text=True)


def _longest(source: Source, positions: int | None) -> int:
    stated = read_settings(source.folder).length
    if stated is None:
        stated = load_tokenizer(source.pinned).model_max_length
    longest = min(stated, positions or stated)
    # A tokenizer with no limit gives 1e30.
    return longest if longest < 2**31 else _UNSTATED_LENGTH


def _tokens(model: Any, length: int) -> Inputs:
    """Random tokens, of which the last few are padding."""
    generator = torch.Generator().manual_seed(0)
    vocabulary = model.get_input_embeddings().num_embeddings
    tokens = torch.randint(vocabulary, (1, length), generator=generator)
    mask = torch.arange(length)[None] < length - length // 8
    return {"input_ids": tokens.int(), "attention_mask": mask.int()}
