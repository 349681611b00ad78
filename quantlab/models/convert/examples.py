"""Make inputs on which to export and check a model, from what its `forward` takes."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from quantlab.models.convert.encoders import Inputs, Ranges, position_limit
from quantlab.models.convert.kinds import has_head
from quantlab.models.convert.pretrained import check_length
from quantlab.models.convert.source import Source
from quantlab.support.errors import InputError
from quantlab.tasks.preprocessors import (
    SOUND_INPUTS,
    load_feature_extractor,
    load_image_processor,
    pixels_of,
)
from quantlab.tasks.token_inputs import token_limit
from quantlab.tasks.tokenizer import load_tokenizer

_SHORTEST = 2
_CHECKED_LENGTHS = (150, 37, 5)
"""The first is past the distance at which T5 stops telling positions apart."""

_USUAL_LENGTH = 512
_SECONDS = (4.2, 1.3, 0.5)
_MOST_SECONDS = 30


@dataclass(frozen=True)
class Examples:
    """`ranges` has the axes that are flexible. The first case is the one to export."""

    cases: Sequence[Inputs]
    ranges: Ranges = field(default_factory=dict)

    def __or__(self, other: "Examples") -> "Examples":
        cases = [{**a, **b} for a, b in zip(self.cases, other.cases, strict=True)]
        return Examples(cases, {**self.ranges, **other.ranges})


def make_examples(
    model: Any, source: Source, length: int | None, is_fixed: bool, only_text: bool = False
) -> Examples:
    """`length` counts samples of sound if the model takes that, and otherwise tokens."""
    takes = inspect.signature(model.forward).parameters
    found = Examples([{}] * len(_CHECKED_LENGTHS))
    if sound := next((name for name in SOUND_INPUTS if name in takes), None):
        found, length = _sounds(source, sound, length, is_fixed), None
    if "pixel_values" in takes and not only_text:
        found |= Examples([{"pixel_values": pixels} for pixels in _squares(source)])
    names = []
    if "input_ids" in takes:
        names = _token_inputs(model, source, takes)
        # One tower of two may have been trained on padded text, as SigLIP's was.
        is_fixed |= only_text or bool(found.cases[0])
    # Another head of an encoder-decoder makes the decoder's tokens from the encoder's.
    if "decoder_input_ids" in takes and (model.can_generate() or not has_head(source.architecture)):
        names.append("decoder_input_ids")
    if names:
        found |= _tokens(model, source, names, length, is_fixed)
    elif length:
        raise InputError(
            f"{source.title} has its processor's size; remove `convert.length` or --length."
        )
    if not found.cases[0]:
        raise InputError(
            f"{source.title} takes {model.main_input_name}, which is not text, audio or an image. "
            "Convert it with quantlab.convert_module, and use the tensors task."
        )
    return found


def random_pictures(*sizes: tuple[int, int]) -> list[Image.Image]:
    """Smooth ones, as noise in each pixel would average to the same grey."""
    generator = np.random.default_rng(0)
    coarse = (generator.integers(256, size=(9, 9, 3), dtype=np.uint8) for _ in sizes)
    return [Image.fromarray(one).resize(size) for one, size in zip(coarse, sizes, strict=True)]


def _squares(source: Source) -> list[Tensor]:
    processor = load_image_processor(source.pinned)
    pictures = random_pictures(*[(320, 320)] * len(_CHECKED_LENGTHS))
    return [torch.from_numpy(pixels_of(processor, picture)).float() for picture in pictures]


def _sounds(source: Source, name: str, length: int | None, is_fixed: bool) -> Examples:
    """The flexible axis is the one that follows the sound's length, if any does."""
    extractor, generator = load_feature_extractor(source.pinned), np.random.default_rng(0)
    rate = extractor.sampling_rate

    def features(count: float) -> Tensor:
        sound = generator.normal(0, 0.1, int(count)).astype(np.float32)
        return extractor(sound, sampling_rate=rate, return_tensors="pt")[name].float()

    if length or is_fixed:
        return Examples([{name: features(length or 10 * rate)} for _ in _SECONDS])
    cases = [{name: features(seconds * rate)} for seconds in _SECONDS]
    ends = zip(cases[-1][name].shape, features(_MOST_SECONDS * rate).shape, strict=True)
    axes = {axis: (least, most) for axis, (least, most) in enumerate(ends) if least < most}
    return Examples(cases, {name: axes} if axes else {})


def _token_inputs(model: Any, source: Source, takes: Collection[str]) -> list[str]:
    """The tokens, and what else the tokenizer gives that the model reads."""
    given = getattr(_tokenizer(source), "model_input_names", ["attention_mask"])
    segments = getattr(model.config, "type_vocab_size", 2 * ("token_type_ids" in given))
    is_masked = "attention_mask" in given or "pixel_values" not in takes
    others = ["attention_mask"] * is_masked + ["token_type_ids"] * (segments > 1)
    return ["input_ids", *(name for name in others if name in takes)]


def _tokenizer(source: Source) -> Any:
    """A model converts without one."""
    with suppress(InputError):
        return load_tokenizer(source.pinned)
    return None


def _tokens(
    model: Any, source: Source, names: Sequence[str], length: int | None, is_fixed: bool
) -> Examples:
    config = model.config.get_text_config(decoder=True)
    positions = position_limit(getattr(model, "text_model", model.base_model), config)
    check_length(source, length, positions)
    longest = length or token_limit(positions, getattr(_tokenizer(source), "model_max_length", 0))
    if is_fixed and not length:
        length = min(longest, _USUAL_LENGTH)
    generator = torch.Generator().manual_seed(0)
    cases = []
    for size in _CHECKED_LENGTHS:
        # No two lengths are equal, or the exporter might take them for one.
        size, other = min(size, longest), max(min(size // 2, longest - 1), _SHORTEST)
        case = _text(config, length or size, size - size // 8, generator)
        case["decoder_input_ids"] = _text(config, length or other, other, generator)["input_ids"]
        cases.append({name: case[name].int()[None] for name in names})
    ranges: Mapping[str, Any] = {name: {1: (_SHORTEST, longest)} for name in names}
    return Examples(cases, {} if length else ranges)


def _text(config: Any, length: int, real: int, generator: torch.Generator) -> dict[str, Tensor]:
    """Random tokens and then padding. Some heads look for the end token, or for the padding."""
    ids = (getattr(config, f"{name}_token_id", None) for name in ("eos", "pad"))
    end, padding = (n if isinstance(n, int) and 0 <= n < config.vocab_size else None for n in ids)
    ordinary = torch.tensor([n for n in range(config.vocab_size) if n not in (end, padding)])
    tokens = ordinary[torch.randint(len(ordinary), (length,), generator=generator)]
    if end is not None:
        tokens[real - 1] = end
    tokens[real:] = padding or 0
    places = torch.arange(length)
    mask, is_second = places < real, places > real // 2
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": mask & is_second}
