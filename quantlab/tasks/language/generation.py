"""Write text with a language model, a token at a time."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantlab.support.errors import InputError
from quantlab.tasks.language.text_model import TextModel
from quantlab.tasks.metrics import NonFiniteOutputError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Answer:
    """The new tokens, with the end token if one came. `stop` says what ended them: `end`, the
    count of `tokens`, the model's `window`, or a `text` that was waited for."""

    text: str
    token_ids: list[int]
    stop: str


def answer(
    model: TextModel,
    prompt: Sequence[int],
    count: int,
    *,
    temperature: float = 0,
    seed: int = 0,
    until: Sequence[str] = (),
    advance: Callable[[], None] = lambda: None,
) -> Answer:
    """At most `count` tokens, which are the likeliest unless there is a `temperature`. The texts
    of `until` are sought in the new tokens alone, special ones included."""
    if not 0 < len(prompt) <= model.length:
        raise InputError(
            f"the prompt has {len(prompt)} tokens, but the model takes 1 to {model.length}; change "
            "the prompt, or convert the model with a longer --length."
        )
    feed, words, generator = model.start(), model.words, torch.Generator().manual_seed(seed)
    tokens, stop = list[int](), ""
    with torch.no_grad():
        while not stop:
            tokens.append(_pick(feed(tokens[-1:] or prompt), temperature, generator))
            advance()
            if tokens[-1] in words.ends:
                stop = "end"
            elif until and any(map(words.tokenizer.decode(tokens).__contains__, until)):
                stop = "text"
            elif len(tokens) >= count:
                stop = "tokens"
            elif len(prompt) + len(tokens) > model.length:
                stop = "window"
    return Answer(words.continuation(prompt, tokens), tokens, stop)


def first_difference(ours: Answer, theirs: Answer) -> int | None:
    """The index of the first token in which two answers differ, as far as both go."""
    pairs = enumerate(zip(ours.token_ids, theirs.token_ids, strict=False))
    return next((index for index, (a, b) in pairs if a != b), None)


def printable(text: str) -> str:
    """A model may write control codes, which a terminal would obey and a table cannot hold."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def _pick(logits: Tensor, temperature: float, generator: torch.Generator) -> int:
    """Sampling adds Gumbel noise, so that under one seed two models part only where they differ."""
    if not (best := logits.max()).isfinite():
        raise NonFiniteOutputError("the model's logits hold NaN or inf.")
    if temperature:
        noise = -torch.empty(len(logits)).exponential_(generator=generator).log()
        logits = (logits - best).cpu() + temperature * noise
    return int(logits.argmax())
